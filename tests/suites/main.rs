//! The end-to-end suites, one a module.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::print_stdout)]

mod acp;
mod agents;
mod attribution;
mod cli;
mod cluster;
mod crash;
mod everyday;
mod isolation;
mod lsp;
mod mcp;
mod rewind;
mod sandbox;
mod sdk;
mod serve;
mod traces;
