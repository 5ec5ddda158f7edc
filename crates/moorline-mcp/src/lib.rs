#![doc = include_str!("../README.md")]

mod config;
mod connection;
mod file;
mod http;
mod hub;
mod listing;
mod tools;

pub use config::ServerConfig;
pub use file::ServerFile;
pub use hub::{HubEvent, McpHub};
