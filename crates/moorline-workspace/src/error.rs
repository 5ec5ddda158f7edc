//! The crate's error type, and a helper that logs an error which can be lived with.

use std::{
    io,
    path::{Path, PathBuf},
};

use moorline_backend::{Capability, SessionId};

/// Why the workspace did not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WorkspaceError {
    /// A root, or a session's folder, is missing or unusable.
    #[error("cannot use the folder {}: {cause}", path.display())]
    #[non_exhaustive]
    Folder {
        /// The folder.
        path: PathBuf,
        /// The cause.
        #[source]
        cause: io::Error,
    },
    /// A session's folder lies outside its root.
    #[error("{} is outside the session's root", .0.display())]
    OutsideRoot(PathBuf),
    /// No root has this name.
    #[error("there is no root named `{0}`")]
    UnknownRoot(String),
    /// A session id is empty or blank.
    #[error("a session id cannot be empty")]
    EmptyId,
    /// A live session has this id.
    #[error("session `{0}` already exists")]
    DuplicateId(SessionId),
    /// No live session has this id.
    #[error("there is no session `{0}`")]
    UnknownSession(SessionId),
    /// A fork names a parent that is not a live session.
    #[error("cannot fork: there is no session `{0}`")]
    UnknownParent(SessionId),
    /// A session asks for a tool that is neither built in nor from a configured server.
    #[error("there is no tool `{0}`")]
    UnknownTool(String),
    /// The workspace takes no new sessions or turns.
    #[error("the workspace is draining")]
    Draining,
    /// One session tried to drop another.
    #[error("session `{caller}` may not drop session `{target}`")]
    #[non_exhaustive]
    NotOwner {
        /// Who asked.
        caller: SessionId,
        /// Whom it named.
        target: SessionId,
    },
    /// A fork asks for something that its parent lacks.
    #[error("the capability `{asked}` is not a subset of the parent's `{parent}`")]
    #[non_exhaustive]
    WiderCapability {
        /// The parent's capability.
        parent: Capability,
        /// What was asked for.
        asked: Capability,
    },
    /// The parent's fork budget is zero.
    #[error("session `{0}` is at the depth limit and cannot start another")]
    ForkBudget(SessionId),
    /// The sandbox is required and unavailable, or the proxy could not start.
    #[error(transparent)]
    Process(#[from] moorline_process::Error),
    /// Files could not be exported, imported or restored.
    #[error(transparent)]
    Checkpoint(#[from] moorline_checkpoint::CheckpointError),
    /// A search or a language server failed.
    #[error(transparent)]
    Search(#[from] moorline_search::SearchError),
    /// State or configuration could not be read or written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The cause.
        #[source]
        cause: io::Error,
    },
}

/// For work that can be done without, such as tidying up.
pub(crate) trait Optional<T> {
    /// Logs an error as the reason why it `cannot` be done to `path`. A missing file is no news.
    fn or_log(self, cannot: &str, path: impl AsRef<Path>) -> Option<T>;
}

impl<T> Optional<T> for io::Result<T> {
    fn or_log(self, cannot: &str, path: impl AsRef<Path>) -> Option<T> {
        use io::ErrorKind::{NotADirectory, NotFound};
        if let Err(error) = &self
            && !matches!(error.kind(), NotFound | NotADirectory)
        {
            tracing::debug!(path = ?path.as_ref(), %error, "cannot {cannot}");
        }
        self.ok()
    }
}

impl WorkspaceError {
    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }
}
