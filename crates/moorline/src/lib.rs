#![doc = include_str!("../README.md")]

mod agent;
mod backends;
mod environment;
mod error;
mod history;
mod hosting;
mod project;
mod provision;
mod settings;
mod setup;
mod stack;
mod stored;
mod travel;
mod workspaces;

pub use agent::Agent;
pub use environment::Environment;
pub use error::Error;
pub use history::{Garbage, RewindTarget};
pub use hosting::Hosting;
pub use settings::{BackendKind, SandboxChoice, Settings};
pub use stack::Moorline;
