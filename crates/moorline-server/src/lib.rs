#![doc = include_str!("../README.md")]

mod a2a;
mod guard;
mod mcp;
mod metrics;
mod runners;
mod server;
mod service;
mod uploads;

pub use server::{Server, ServerBuilder, ServerError};
