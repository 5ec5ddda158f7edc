//! The store against a private PostgreSQL server.
#![allow(clippy::unwrap_used)]

// Under this name, so that `cargo xtask test` reports it with the other suite that needs a server.
mod cluster;
