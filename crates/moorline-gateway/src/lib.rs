#![doc = include_str!("../README.md")]

mod error;
mod gateway;
mod headers;
mod mask;
mod meter;
mod network;
mod outline;
mod refusal;
mod relay;
mod reply;
mod route;
mod server;
mod token;
mod traffic;
mod upstream;

pub use error::Error;
pub use gateway::{Gateway, GatewayBuilder};
pub use traffic::{Pass, Shortfall, Spent, Traffic};
pub use upstream::{Api, Upstream};
