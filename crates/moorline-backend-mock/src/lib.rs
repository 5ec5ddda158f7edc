#![doc = include_str!("../README.md")]

mod backend;
mod effects;
pub mod event;
mod guarding;
mod schema;
mod script;
mod session;
mod spending;

pub use backend::{MockBackend, SessionRecord};
pub use script::Script;
