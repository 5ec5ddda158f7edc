use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{
    BackendError, CallId, Event, Feature, Features, History, SessionId, SessionSpec, UserMessage,
};

/// Starts sessions of one kind of agent.
#[async_trait]
pub trait AgentBackend: Send + Sync {
    /// A short name for messages, such as `http` or `claude`.
    fn name(&self) -> &str;

    /// What a spec may ask of this backend.
    fn features(&self) -> Features;

    /// Whether its agent acts through tools of its own, which a host can only guard. Otherwise the host provides them.
    fn has_own_tools(&self) -> bool {
        !self.features().has(Feature::HostTools)
    }

    /// Whether its events carry the [activity](Event::activity) of every call of its own that may change files, and its
    /// processes keep the [`SessionSpec::process_log`]. Otherwise all that changes during a turn counts as its work.
    fn tells_of_calls(&self) -> bool {
        false
    }

    /// Starts a session. Begin with [`SessionSpec::check`], so that no field is silently ignored.
    async fn start(&self, spec: SessionSpec) -> Result<Box<dyn AgentSession>, BackendError>;

    /// Drops from `history` what this backend will never need again, such as all that a compaction has summed up. By
    /// default it keeps everything.
    ///
    /// An engine calls this now and then, between any two events, so that a long conversation costs no more memory
    /// and time than its live part. A session must go on from the result, with any later events pushed onto it, as it
    /// would have from the whole; the last [open turn](History::open_turn) must keep its first message. The result is
    /// only ever given to backends of the same [`name`](Self::name).
    fn shorten(&self, _history: &mut History) {}

    /// Told that this process starts no more sessions with that id for now. A backend that keeps its agent between turns
    /// stops it, since another process may resume the conversation. If that `is_over`, it may instead keep the agent for
    /// a session that goes on from its history.
    async fn let_go(&self, _session: &SessionId, _is_over: bool) {}
}

/// One running agent. Dropping it stops the agent and all that it started.
#[async_trait]
pub trait AgentSession: Send {
    /// The session's id.
    fn session_id(&self) -> &SessionId;

    /// The next event, or `None` from the end on. A single-shot session ends after its result; a streaming one waits
    /// for a message or an abort. An error ends the session as [`ExitStatus::Failed`].
    ///
    /// Cancel-safe: dropping the future loses no event and repeats no work.
    async fn next_event(&mut self) -> Result<Option<Event>, BackendError>;

    /// A handle that works while a read is pending.
    fn control(&self) -> Arc<dyn SessionControl>;

    /// `None` until [`next_event`](Self::next_event) has returned `None` or an error, or [`abort`](Self::abort) has returned.
    fn exit_status(&self) -> Option<ExitStatus>;

    /// Queues a message as a later turn; see [`SessionControl::send`].
    async fn send_user_message(&mut self, message: UserMessage) -> Result<(), BackendError> {
        self.control().send(message)
    }

    /// Aborts the session and returns once its work has stopped.
    async fn abort(&mut self) {
        self.control().abort();
        while let Ok(Some(_)) = self.next_event().await {}
    }
}

/// Commands for a session. None of them waits: each takes effect as the session is read.
pub trait SessionControl: Send + Sync {
    /// Queues a message as a later turn. [`BackendError::Closed`] for a single-shot, aborted or ended session.
    fn send(&self, message: UserMessage) -> Result<(), BackendError>;

    /// Offers a message to the running turn, in either mode. It was delivered only if its event, with `steer` set, comes
    /// before the turn's result; otherwise a streaming session runs it as a later turn and a single-shot one drops it.
    /// Needs [`Feature::Steering`](crate::Feature).
    fn steer(&self, message: UserMessage) -> Result<(), BackendError>;

    /// Answers an approval request. [`BackendError::Invalid`] if that call is not waiting.
    fn approve(&self, call: &CallId, approval: Approval) -> Result<(), BackendError>;

    /// Stops the agent and its tools and drops unread events. A pending or later read returns `None` once they are
    /// gone. A session that had already ended keeps its status.
    fn abort(&self);
}

/// The answer to an approval request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "decision", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Approval {
    /// Run the call.
    Allow,
    /// Do not run it.
    Deny {
        /// What the model is told.
        reason: String,
    },
    /// The answer to a [question](crate::Action::Ask). It denies any other call.
    Answer {
        /// The user's words.
        text: String,
    },
}

/// How a session ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitStatus {
    /// Its last turn ended in an answer.
    Completed,
    /// It was aborted.
    Aborted,
    /// Its last turn ended in an error, or it broke.
    Failed,
}
