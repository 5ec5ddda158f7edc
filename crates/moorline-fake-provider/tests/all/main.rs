#![allow(clippy::unwrap_used, missing_docs)]

#[cfg(feature = "cli")]
mod binary;
mod client;
mod faults;
mod fitting;
mod lifecycle;
mod replay;
mod scripts;
mod sign_in;
mod strictness;
mod wires;
