//! The driver, against recordings and shell stubs. The `agents` end-to-end suite runs the real programs.
#![allow(clippy::unwrap_used, missing_docs)]

#[cfg(feature = "acp")]
mod denials;
mod pool;
mod process;
mod recordings;
#[cfg(feature = "acp")]
mod requests;
mod resume;
mod support;
mod truth;
