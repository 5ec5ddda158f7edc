//! The one error type of this crate.

use std::{io, path::PathBuf};

/// Why a child, a sandbox or the proxy could not do its job.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program could not be started.
    #[error("cannot start `{program}`: {cause}")]
    #[non_exhaustive]
    Spawn {
        /// The program as it was named.
        program: String,
        /// The cause; its kind is `NotFound` for a missing program.
        #[source]
        cause: io::Error,
    },
    /// The folder to run in is not there.
    #[error("cannot run in {}: it is not a folder", .0.display())]
    Folder(PathBuf),
    /// The child's exit could not be observed.
    #[error("cannot wait for the child: {0}")]
    Wait(#[source] io::Error),
    /// A running program's lifetime log could not be moved.
    #[error("cannot move the log of a process's lifetime: {0}")]
    MoveLog(#[source] io::Error),
    /// This system cannot enforce the policy.
    #[error("no sandbox is available: {0}")]
    SandboxUnavailable(String),
    /// The text is not `HOST` or `HOST:PORT`.
    #[error("`{0}` is not HOST or HOST:PORT, such as example.com, *.example.com or localhost:8080")]
    HostRule(String),
    /// The proxy could not listen on loopback.
    #[error("cannot start the egress proxy: {0}")]
    Proxy(#[source] io::Error),
    /// The process's variables could not be hidden.
    #[error("cannot conceal variables: {0}")]
    Conceal(&'static str),
}
