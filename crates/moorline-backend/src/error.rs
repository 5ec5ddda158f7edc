//! The errors of backends and sessions.

use serde::{Deserialize, Serialize};

use crate::Feature;

/// Why a session could not start, go on or take a command.
///
/// A turn that the model or the provider ended badly is not one of these: it is a
/// [`TurnResult`](crate::TurnResult) with `is_error` set.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BackendError {
    /// The spec or the command asks for something that this backend cannot do.
    #[error("the {backend} backend does not support {feature}")]
    #[non_exhaustive]
    Unsupported {
        /// The backend's name.
        backend: String,
        /// What was asked for.
        feature: Feature,
    },
    /// The spec or the command can never work as given.
    #[error("{0}")]
    Invalid(String),
    /// The session has ended, or is single-shot and takes no further message.
    #[error("the session takes no more input")]
    Closed,
    /// The session's queue of messages is full.
    #[error("the session already has {0} messages waiting")]
    QueueFull(usize),
    /// The agent could not be reached, started or kept running. Trying again may work once the cause is mended.
    #[error("{message}")]
    #[non_exhaustive]
    Unavailable {
        /// The kind of cause.
        trouble: Trouble,
        /// What happened, and what to do about it.
        message: String,
    },
}

impl BackendError {
    /// Makes [`BackendError::Unsupported`].
    pub fn unsupported(backend: impl Into<String>, feature: Feature) -> Self {
        Self::Unsupported { backend: backend.into(), feature }
    }

    /// Makes [`BackendError::Unavailable`].
    pub fn unavailable(trouble: Trouble, message: impl Into<String>) -> Self {
        Self::Unavailable { trouble, message: message.into() }
    }
}

/// A fault in the surroundings rather than in the work: the same turn may succeed later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Trouble {
    /// A missing, wrong or expired key.
    Auth,
    /// No credit, or a usage limit.
    Quota,
    /// The provider is still down after retries, or the agent program is missing, crashed or hung.
    Provider,
}
