#![allow(clippy::unwrap_used, missing_docs)]

mod admission;
mod lifecycle;
mod network;
mod relaying;
mod support;
mod usage;
