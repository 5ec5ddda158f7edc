#![doc = include_str!("../README.md")]

mod a2a;
mod connections;
mod guard;
mod mcp;
mod metrics;
mod server;
mod service;
mod uploads;

pub use connections::Connections;
pub use server::{Server, ServerBuilder, ServerError};
