#![doc = include_str!("../README.md")]

#[cfg_attr(not(feature = "client"), path = "no_client.rs")]
mod client;
mod config;
mod event;
mod file;

pub use client::McpHub;
pub use config::ServerConfig;
pub use event::HubEvent;
pub use file::ServerFile;
