//! The crate's error type, and helpers that add a path to an I/O error or log one.

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::conflict::Conflict;

pub(crate) type Result<T, E = CheckpointError> = std::result::Result<T, E>;

/// Why a checkpoint, a rewind or a transfer did not happen.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// A file or folder could not be read or written.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The cause.
        #[source]
        cause: io::Error,
    },
    /// The folder is over one of the [limits](crate::CheckpointOptions).
    #[error("{} is too large to snapshot: {limit}", folder.display())]
    #[non_exhaustive]
    TooLarge {
        /// The folder.
        folder: PathBuf,
        /// Which limit it passed.
        limit: String,
    },
    /// Stored data or a bundle is damaged, incomplete or from a newer version.
    #[error("checkpoint data is unusable: {0}")]
    Corrupt(String),
    /// The repository refused a change, or a diff could not be made.
    #[error("git: {0}")]
    Git(String),
    /// Someone else has changed what would be restored. Nothing was touched.
    #[error("{} of the paths to restore changed since, so nothing was touched", .0.len())]
    Conflicts(Vec<Conflict>),
    /// The session is in the middle of a turn.
    #[error("a turn is running")]
    TurnRunning,
    /// No rewind is left to reverse.
    #[error("there is no rewind to undo")]
    NothingToUndo,
    /// The file has changed since the hunk was listed.
    #[error("there is no hunk {0}; list the hunks again")]
    UnknownHunk(String),
    /// A path leaves the folder, or names `.git`.
    #[error("{} is not a path inside the folder", .0.display())]
    OutsideFolder(PathBuf),
    /// This bundle must be imported first.
    #[error("bundle {0} has not been imported")]
    UnknownBundle(String),
    /// The folder holds work that is not this session's. Nothing was touched.
    #[error("{} holds other work; choose an empty folder", .0.display())]
    Occupied(PathBuf),
    /// A bundle holds only what [another session's files](crate::Timeline::export_beyond) lack, and those are not here.
    #[error("the files were stored as changes to those of an earlier task, which are missing")]
    MissingBase,
    /// No undo is left to reverse.
    #[error("there is no undo to take back")]
    NothingToRedo,
    /// A path that was asked for is not in the folder, and the session has never changed it.
    #[error("there is no {}, and the task never changed such a path", .0.display())]
    UnknownPath(PathBuf),
    /// The session has changed these paths elsewhere, and someone has changed them here. Nothing was touched.
    #[error(
        "cannot go on in {}: the task has changed the same files elsewhere that were changed here ({}); choose an empty folder, or save your versions elsewhere and put those files back as they were",
        folder.display(),
        crate::path::list(paths.iter())
    )]
    #[non_exhaustive]
    Diverged {
        /// The folder.
        folder: PathBuf,
        /// Relative to it.
        paths: Vec<PathBuf>,
    },
}

impl CheckpointError {
    pub(crate) fn corrupt(what: impl ToString) -> Self {
        Self::Corrupt(what.to_string())
    }
}

/// Adds the path to an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
    /// `None` if the file does not exist.
    fn if_present(self, path: &Path) -> Result<Option<T>>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| CheckpointError::Io { path: path.into(), cause: error.into() })
    }

    fn if_present(self, path: &Path) -> Result<Option<T>> {
        match self.map_err(Into::into) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some).at(path),
        }
    }
}

/// For work that a checkpoint can do without, such as a cache or a shortcut.
pub(crate) trait Optional<T> {
    /// Logs an error under the message "cannot …", and gives `None` in its place.
    fn or_log(self, cannot: &str) -> Option<T>;
}

impl<T, E: std::fmt::Display> Optional<T> for Result<T, E> {
    fn or_log(self, cannot: &str) -> Option<T> {
        self.inspect_err(|error| tracing::debug!(%error, "cannot {cannot}")).ok()
    }
}

/// A function rather than `From`, to keep git2 out of the public API.
pub(crate) fn git_error(error: git2::Error) -> CheckpointError {
    CheckpointError::Git(error.message().into())
}
