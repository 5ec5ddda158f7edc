#![doc = include_str!("../README.md")]

mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod gateway;
mod headers;
mod mask;
mod meter;
// For Moorline's own crates, which are released only together.
#[doc(hidden)]
#[allow(missing_debug_implementations, reason = "a proxy's URL may hold a password")]
pub mod network;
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
