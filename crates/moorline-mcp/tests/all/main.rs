#![allow(clippy::unwrap_used, missing_docs)]

mod file;
#[cfg_attr(not(feature = "client"), path = "no_client.rs")]
mod hub;
#[cfg(feature = "client")]
mod remote;
