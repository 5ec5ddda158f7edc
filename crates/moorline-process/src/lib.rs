#![doc = include_str!("../README.md")]

mod capture;
mod child;
mod command;
mod conceal;
mod error;
mod hangup;
mod lifetime;
mod proxy;
mod sandbox;
mod supervisor;

pub use capture::Capture;
pub use child::{Child, Killer};
pub use command::{Command, Output, RunOptions};
pub use conceal::conceal_variables;
pub use error::Error;
pub use hangup::ignores_hangup;
pub use proxy::{EgressProxy, HostRule, Refusal};
pub use sandbox::{Network, Sandbox, SandboxPolicy};
