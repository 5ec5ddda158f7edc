#![doc = include_str!("../README.md")]

mod connection;
mod conversation;
mod error;
mod expect;
mod fault;
mod fit;
mod gate;
mod log;
mod mask;
mod provider;
mod queue;
#[cfg(feature = "record")]
mod record;
mod reply;
mod request;
mod response;
mod route;
mod script;
mod seal;
mod sign_in;
mod wire;

pub use conversation::{Call, Conversation, Image, Message, Role, ToolResult};
pub use error::ApiError;
pub use expect::Expect;
pub use fault::Fault;
pub use gate::{Gate, Wait};
pub use provider::{Builder, FakeProvider};
pub use reply::{Reply, ToolCall, Usage};
pub use request::Request;
pub use script::{Script, ScriptError, When};
pub use sign_in::CodexTokens;
pub use wire::Wire;
