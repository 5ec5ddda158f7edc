use std::fmt;

use moorline_backend::{CallId, Capability};
use moorline_store::{StoreError, TaskId};

use crate::{
    FORMAT, MessageId,
    mailbox::{MAX_WAITING_BYTES, MAX_WAITING_MESSAGES},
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
    /// The task's inbox has no such message.
    #[error("task {0} has no message {1}")]
    UnknownMessage(TaskId, MessageId),
    /// The call is not waiting for approval.
    #[error("task {0} has no call {1} waiting for approval")]
    NotPending(TaskId, CallId),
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
    /// A child would be too far below its root.
    #[error("refused: the child would be past the depth limit of {0}")]
    TooDeep(usize),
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
