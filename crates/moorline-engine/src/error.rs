//! The engine's errors, and the JSON helpers that produce them.

use std::{fmt, io::ErrorKind};

use moorline_backend::{CallId, Capability};
use moorline_store::{StoreError, TaskId};

use crate::{
    FORMAT, MessageId,
    backlog::{MAX_WAITING_BYTES, MAX_WAITING_MESSAGES},
    message::MAX_ID_BYTES,
};

/// Why the engine refused or could not do something. A task that fails or pauses is an [`Outcome`](crate::Outcome) instead.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// The store failed, has no such task, or says that the task has settled.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A prompt or message has neither text nor pictures.
    #[error("prompt is empty")]
    EmptyPrompt,
    /// An input is over its limit.
    #[error("the {what} is {bytes} bytes, over the limit of {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// Which input.
        what: &'static str,
        /// Its size.
        bytes: usize,
        /// The most that is taken.
        limit: usize,
    },
    /// So much already waits for the task that it takes no more until it has answered some.
    #[error(
        "refused: task {0} already has {MAX_WAITING_MESSAGES} messages or {mib} MiB waiting; send again once it has answered some",
        mib = MAX_WAITING_BYTES >> 20
    )]
    InboxFull(TaskId),
    /// A request cannot be stored as it is, such as one whose folder is not UTF-8.
    #[error("the request cannot be stored: {0}")]
    Unstorable(String),
    /// Something stored is not what this version writes.
    #[error("{what} of task {task} cannot be read: {cause}")]
    Unreadable {
        /// The task.
        task: TaskId,
        /// Which part of it.
        what: String,
        /// What is wrong.
        cause: String,
    },
    /// A later release wrote the task.
    #[error(
        "task {task} has format {format}, and this version reads only up to format {FORMAT}; upgrade Moorline"
    )]
    #[non_exhaustive]
    NewerFormat {
        /// The task.
        task: TaskId,
        /// Its format.
        format: u64,
    },
    /// A later release wrote a record that this one may not skip.
    #[error(
        "task {task} has a `{kind}` record ({place}) that a newer version wrote and this one cannot read; upgrade Moorline"
    )]
    #[non_exhaustive]
    NewerRecord {
        /// The task.
        task: TaskId,
        /// The record's `type`.
        kind: String,
        /// Which record it is.
        place: String,
        /// What this version makes of it.
        source: serde_json::Error,
    },
    /// A sender's id for a message is empty, too long or not printable.
    #[error("a message id must have 1 to {MAX_ID_BYTES} bytes and no control characters")]
    BadMessageId,
    /// The task has already taken another message with this id.
    #[error("refused: task {0} already has a different message with the id {1}")]
    MessageIdTaken(TaskId, MessageId),
    /// Someone holds the attach lock of a task that had to be left alone.
    #[error("task {0} is running; wait for it, or cancel it, first")]
    Attached(TaskId),
    /// The caller's clean-up failed, so the task was not deleted.
    #[error("cannot clean up after task {task}: {source}")]
    #[non_exhaustive]
    CleanUp {
        /// The task.
        task: TaskId,
        /// What the clean-up said.
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    /// The task's inbox has no such message.
    #[error("task {0} has no message {1}")]
    UnknownMessage(TaskId, MessageId),
    /// The call is not waiting for approval.
    #[error("task {0} has no call {1} waiting for approval")]
    NotPending(TaskId, CallId),
    /// The call is a question, which cannot be approved.
    #[error("call {1} of task {0} is a question, which takes an answer and not an approval")]
    IsQuestion(TaskId, CallId),
    /// The call is no question that waits for an answer.
    #[error("task {0} has no question {1} waiting for an answer")]
    NotAsked(TaskId, CallId),
    /// A task tried to cancel one that is neither itself nor its descendant.
    #[error(
        "refused: {target} is {relation} of {caller}, which may cancel only itself and its descendants"
    )]
    #[non_exhaustive]
    NotDescendant {
        /// Who asked.
        caller: TaskId,
        /// Whom for.
        target: TaskId,
        /// What the target is to the caller.
        relation: Relation,
    },
    /// A child asked for more than its parent has.
    #[error("refused: capability {asked} is not a subset of the parent's {parent}")]
    #[non_exhaustive]
    WiderCapability {
        /// What the child asked for.
        asked: Capability,
        /// What the parent has.
        parent: Capability,
    },
    /// The task is a flow, and only an agent can do this.
    #[error(
        "refused: task {0} is a flow and has no agent of its own; `moorline show {0}` lists its agents' tasks"
    )]
    IsFlow(TaskId),
    /// A child would be too far below its root.
    #[error("refused: the child would be past the depth limit of {0}")]
    TooDeep(usize),
}

impl EngineError {
    /// Whether something stored is broken, so that reading it again will not help.
    pub(crate) fn is_damage(&self) -> bool {
        match self {
            Self::Store(StoreError::Damaged(_)) | Self::Unreadable { .. } => true,
            Self::Store(StoreError::Io { cause, .. }) => cause.kind() == ErrorKind::InvalidData,
            _ => false,
        }
    }

    pub(crate) fn is_newer(&self) -> bool {
        matches!(self, Self::NewerFormat { .. } | Self::NewerRecord { .. })
    }

    /// Whether the store has no such task.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Store(StoreError::NotFound(_)))
    }

    /// Whether this lasts and concerns one task alone (it is damaged, newer, or another user's), so that
    /// work on many tasks can report it and go on.
    pub fn is_about_one_task(&self) -> bool {
        let cannot_be_opened = match self {
            Self::Store(StoreError::Io { cause, .. }) => {
                matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::IsADirectory)
            }
            _ => false,
        };
        self.is_damage() || self.is_newer() || cannot_be_opened
    }
}

/// A result, with a task that does not exist as `None`.
pub(crate) fn if_found<T>(
    result: Result<T, impl Into<EngineError>>,
) -> Result<Option<T>, EngineError> {
    match result.map_err(Into::into) {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// What a task that may not be cancelled is to the one that asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Relation {
    /// Its parent, or further up.
    Ancestor,
    /// Anything else.
    Peer,
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ancestor => "an ancestor",
            Self::Peer => "a peer",
        })
    }
}

pub(crate) fn decode<'a, T: serde::Deserialize<'a>>(
    task: TaskId,
    what: impl fmt::Display,
    json: &'a [u8],
) -> Result<T, EngineError> {
    serde_json::from_slice(json).map_err(|cause| EngineError::Unreadable {
        task,
        what: what.to_string(),
        cause: cause.to_string(),
    })
}

pub(crate) fn encode(value: &impl serde::Serialize) -> Result<Vec<u8>, EngineError> {
    serde_json::to_vec(value).map_err(|cause| EngineError::Unstorable(cause.to_string()))
}
