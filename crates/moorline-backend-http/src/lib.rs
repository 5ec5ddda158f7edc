#![doc = include_str!("../README.md")]

mod backend;
mod catalog;
mod codex_auth;
mod compaction;
mod endpoint;
mod exchange;
mod failure;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod gauge;
mod headers;
mod network;
mod redact;
mod reply;
mod request;
mod retry;
mod session;
mod sse;
mod tool_list;
mod transcript;
mod wire;

pub use backend::{HttpBackend, Prices};
pub use codex_auth::{AuthError, CodexAuth, DeviceLogin};
pub use endpoint::{Endpoint, EndpointSettings, Provider, SelectError};
pub use retry::RetryPolicy;
