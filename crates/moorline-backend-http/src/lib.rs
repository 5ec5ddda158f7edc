#![doc = include_str!("../README.md")]

mod backend;
mod catalog;
mod clip;
mod codex_auth;
mod compaction;
mod config;
mod control;
mod endpoint;
mod exchange;
mod failure;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod gauge;
mod headers;
mod network;
mod provider;
mod redact;
mod reply;
mod request;
mod retry;
mod session;
mod sse;
mod tool_list;
mod transcript;
mod wire;

pub use backend::HttpBackend;
pub use codex_auth::{AuthError, CodexAuth, DeviceLogin};
pub use config::Prices;
pub use endpoint::{Endpoint, EndpointSettings};
pub use provider::{Provider, SelectError};
pub use retry::RetryPolicy;
