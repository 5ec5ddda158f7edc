//! The client: everything that talks to a server.

mod connection;
mod http;
mod hub;
mod listing;
mod server_run;
mod tools;
mod watched_http;

pub use hub::McpHub;
