#![doc = include_str!("../README.md")]

mod backend;
mod calls;
mod effects;
pub mod event;
mod guarding;
mod resume;
mod schema;
mod script;
mod session;
mod spending;
mod when;

pub use backend::{MockBackend, SessionRecord};
pub use script::Script;
pub use when::When;
