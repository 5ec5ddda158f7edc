#![doc = include_str!("../README.md")]

mod a2a;
mod access;
mod connections;
mod mcp;
mod metrics;
mod review;
mod server;
mod service;
mod uploads;
mod waiting;

pub use connections::Connections;
pub use review::{DiffCall, LandCall, Review, ReviewRefusal, RewindCall};
pub use server::{Server, ServerBuilder, ServerError};
