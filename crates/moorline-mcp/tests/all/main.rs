#![allow(clippy::unwrap_used, missing_docs)]

mod file;
mod hub;
