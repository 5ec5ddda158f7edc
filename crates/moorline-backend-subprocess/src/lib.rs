#![doc = include_str!("../README.md")]

mod activity;
mod backend;
mod confinement;
pub mod dialect;
mod dialects;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod hook;
mod launch;
mod lines;
mod pipe_script;
mod policy;
mod probe;
mod relay;
mod resume;
mod schema;
mod scratch;
mod sequencer;
mod session;
mod shorten;
mod tool_server;
mod trouble;
mod wire_log;

pub use backend::SubprocessBackend;
#[cfg(feature = "acp")]
pub use dialects::Acp;
pub use dialects::{Claude, Codex, Gemini};
pub use probe::Probe;
pub use session::AgentPool;
