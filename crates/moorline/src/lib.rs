#![doc = include_str!("../README.md")]

mod agent;
mod backends;
mod blocking;
mod company;
mod continuation;
mod environment;
mod error;
mod history;
mod hosting;
mod log;
mod passed;
mod pin;
mod piped;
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
// The crates whose types this one's API names, so that one dependency is enough.
pub use moorline_backend as backend;
pub use moorline_backend_http as http;
pub use moorline_backend_subprocess as subprocess;
pub use moorline_checkpoint as checkpoint;
pub use moorline_config as config;
pub use moorline_engine as engine;
pub use moorline_protocol as protocol;
pub use moorline_server as server;
pub use moorline_store as store;
pub use moorline_workspace as workspace;
pub use piped::argument_or_piped;
pub use settings::{BackendKind, Settings};
pub use stack::Moorline;
