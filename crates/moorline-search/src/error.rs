//! The crate's error type.

use std::{io, path::PathBuf};

use crate::SearchId;

/// Why a search gave no answer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SearchError {
    /// A path that was asked for by name cannot be read.
    #[error("cannot read {}: {cause}", path.display())]
    Io {
        /// The path.
        path: PathBuf,
        /// The cause.
        #[source]
        cause: io::Error,
    },
    /// A path lies outside the scope, or in a part that it excludes.
    #[error("{} is outside what may be searched", .0.display())]
    OutOfScope(PathBuf),
    /// A regular expression or a glob is malformed.
    #[error("bad pattern: {0}")]
    Pattern(String),
    /// The work was cancelled.
    #[error("the search was cancelled")]
    Cancelled,
    /// A live search was closed, has expired or never existed.
    #[error("there is no open search {0}")]
    UnknownSearch(SearchId),
    /// As many live searches are open as may be.
    #[error("{0} searches are open already; close one")]
    TooManySearches(usize),
    /// The system would not start a thread.
    #[error("cannot start a search: {0}")]
    Thread(#[source] io::Error),
    /// A grammar does not fit its query or the tree-sitter that was linked.
    #[error("cannot load a grammar: {0}")]
    Grammar(String),
    /// A position lies beyond the end of its file.
    #[error("{} has no line {line}", path.display())]
    #[non_exhaustive]
    NoSuchLine {
        /// The file.
        path: PathBuf,
        /// The line that was asked for.
        line: u32,
    },
    /// No language server is configured for a file's extension.
    #[error("no language server is configured for {}", .0.display())]
    NoServer(PathBuf),
    /// A language server did not start, stopped, refused or took too long.
    #[error("language server `{name}` {problem}")]
    #[non_exhaustive]
    Server {
        /// Its name in the configuration.
        name: String,
        /// What it did.
        problem: String,
    },
}

impl SearchError {
    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }
}
