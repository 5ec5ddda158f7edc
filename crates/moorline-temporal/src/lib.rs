#![doc = include_str!("../README.md")]

mod client;
mod error;
mod host;
mod workflow;

pub use client::{Submission, cancel, submit};
pub use error::Error;
pub use host::TaskHost;

/// Compiles the example on this page of the manual.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/scaling.md")]
struct Manual;
