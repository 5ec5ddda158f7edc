//! The error type of every store.

use std::path::PathBuf;

use crate::{Damage, MAX_RECORD_BYTES, TaskId};

/// Why a store did not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The store has no such task.
    #[error("no such task: {0}")]
    NotFound(TaskId),
    /// The task has settled or is settling, and takes nothing more.
    #[error("task {0} has settled")]
    Closed(TaskId),
    /// Someone else may be driving the task now. Nothing more can be written through this attachment.
    #[error("the attach lock of task {0} was lost")]
    Lost(TaskId),
    /// Another task joined the context first.
    #[error("the context has a newer task")]
    ContextMoved,
    /// A record that was once whole no longer is.
    #[error(transparent)]
    Damaged(#[from] Damage),
    /// A record is not a JSON object on one line with at least one member.
    #[error("a record must be a non-empty JSON object on one line")]
    NotARecord,
    /// A record is over [`MAX_RECORD_BYTES`].
    #[error("a record of {0} bytes is over the limit of {MAX_RECORD_BYTES}")]
    TooLarge(usize),
    /// A file could not be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was being done.
        action: &'static str,
        /// To what.
        path: PathBuf,
        /// What the system said.
        #[source]
        cause: std::io::Error,
    },
    /// Any other failure of what the store is built on, such as a database that cannot be reached.
    #[error("{0}")]
    Unavailable(String),
}
