//! The client: everything that talks to a server.

mod connection;
mod http;
mod hub;
mod listing;
mod tools;

pub use hub::McpHub;
