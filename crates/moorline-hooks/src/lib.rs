#![doc = include_str!("../README.md")]

mod answer;
mod claude;
mod copied_paths;
mod file;
mod foreign;
mod hook;
mod input;
mod launch;
mod matcher;
mod private_copy;
mod registry;
mod run;
mod scripts;

pub use answer::{Decision, HookOutcome};
pub use foreign::as_own_call;
pub use hook::{Hook, HookEvent, Origin};
pub use input::{HookContext, HookInput};
pub use matcher::{InvalidMatcher, Matcher};
pub use registry::{HookRegistry, HookSet};
