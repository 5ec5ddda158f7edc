//! The traits that a backend implements: starting a session, reading it and controlling it.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{
    BackendError, CallId, Event, Feature, Features, History, SessionId, SessionSpec, UserMessage,
};

/// Starts sessions of one kind of agent.
///
/// One backend serves any number of sessions, also at the same time. An engine starts a single-shot session for each
/// turn, and passes the earlier events in [`SessionSpec::history`]. So a backend needs no storage of its own to survive
/// a crash.
///
/// This backend answers each prompt with the prompt itself:
///
/// ```
/// use std::collections::VecDeque;
/// use std::sync::{Arc, atomic::{AtomicBool, Ordering}};
///
/// use moorline_backend::{
///     AgentBackend, AgentSession, Approval, BackendError, CallId, Event, EventKind, ExitStatus, Feature, Features,
///     Reply, SessionControl, SessionId, SessionSpec, TurnResult, UserMessage, async_trait,
/// };
///
/// struct Echo;
///
/// #[async_trait]
/// impl AgentBackend for Echo {
///     fn name(&self) -> &str { "echo" }
///     fn features(&self) -> Features { Features::default() }
///
///     async fn start(&self, spec: SessionSpec) -> Result<Box<dyn AgentSession>, BackendError> {
///         spec.check(self)?;
///         let prompt = spec.prompt.unwrap_or_default();
///         let events = VecDeque::from([
///             EventKind::init(spec.session_id.clone(), None, None),
///             EventKind::user_message(prompt.clone(), false),
///             EventKind::Text { text: prompt.text.clone() },
///             EventKind::ReplyComplete(Reply::default()),
///             EventKind::Result(TurnResult::answer(prompt.text)),
///         ]);
///         Ok(Box::new(EchoSession { id: spec.session_id, events, control: Arc::default(), status: None }))
///     }
/// }
///
/// struct EchoSession {
///     id: SessionId,
///     events: VecDeque<EventKind>,
///     control: Arc<EchoControl>,
///     status: Option<ExitStatus>,
/// }
///
/// #[async_trait]
/// impl AgentSession for EchoSession {
///     fn session_id(&self) -> &SessionId { &self.id }
///     fn control(&self) -> Arc<dyn SessionControl> { self.control.clone() }
///     fn exit_status(&self) -> Option<ExitStatus> { self.status }
///
///     async fn next_event(&mut self) -> Result<Option<Event>, BackendError> {
///         if self.control.is_aborted.load(Ordering::SeqCst) {
///             self.events.clear();
///             self.status.get_or_insert(ExitStatus::Aborted);
///         } else if self.events.is_empty() {
///             self.status = Some(ExitStatus::Completed);
///         }
///         Ok(self.events.pop_front().map(Event::from))
///     }
/// }
///
/// #[derive(Default)]
/// struct EchoControl {
///     is_aborted: AtomicBool,
/// }
///
/// impl SessionControl for EchoControl {
///     fn send(&self, _: UserMessage) -> Result<(), BackendError> { Err(BackendError::Closed) }
///     fn steer(&self, _: UserMessage) -> Result<(), BackendError> {
///         Err(BackendError::unsupported("echo", Feature::Steering))
///     }
///     fn approve(&self, call: &CallId, _: Approval) -> Result<(), BackendError> {
///         Err(BackendError::Invalid(format!("call {call} is not waiting for approval")))
///     }
///     fn abort(&self) { self.is_aborted.store(true, Ordering::SeqCst) }
/// }
/// ```
#[async_trait]
pub trait AgentBackend: Send + Sync {
    /// A short name for messages, such as `http` or `claude`.
    fn name(&self) -> &str;

    /// What a spec may ask of this backend. It is asked often, so it must be cheap and always give the same set.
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
    ///
    /// An engine calls this once a turn, with the same session id each time, and again to resume a turn that was cut
    /// off. It drops the future if the task is stopped meanwhile, which must stop whatever has been started.
    ///
    /// # Errors
    /// [`BackendError::Unavailable`] if the agent cannot be started now; an engine pauses the task.
    /// [`BackendError::Unsupported`] or [`BackendError::Invalid`] if the spec can never work; an engine fails the turn.
    async fn start(&self, spec: SessionSpec) -> Result<Box<dyn AgentSession>, BackendError>;

    /// Drops from `history` what this backend will never need again, such as all that a compaction has summed up. By
    /// default it keeps everything.
    ///
    /// An engine calls this now and then, between any two events, so that a long conversation costs no more memory
    /// and time than its live part. A session must go on from the result, with any later events pushed onto it, as it
    /// would have from the whole; the last [open turn](History::open_turn) must keep its first message. The result is
    /// only ever given to backends of the same [`name`](Self::name).
    fn shorten(&self, _history: &mut History) {}

    /// Tells the backend that this process starts no more sessions with that id for now. An engine calls it when it
    /// stops driving a task or gives it to another agent, but not if it is killed.
    ///
    /// A backend that keeps its agent running between turns must stop it, since another process may resume the
    /// conversation. If `is_over`, nobody will resume it, so the backend may instead keep the agent for a session that
    /// goes on from its history.
    async fn let_go(&self, _session: &SessionId, _is_over: bool) {}
}

/// One running agent, read as a stream of events. Dropping it stops the agent and all that it started.
///
/// The events come in the order that [`EventKind`](crate::EventKind) describes. The reader stores each one before it
/// asks for the next, so what follows from an event, such as running a call that was reported as started, must wait for
/// the next read. [`AgentBackend`] shows an implementation. This is how one is read:
///
/// ```
/// use moorline_backend::{AgentSession, BackendError, History};
///
/// async fn read_to_end(session: &mut dyn AgentSession) -> Result<History, BackendError> {
///     let mut history = History::new();
///     while let Some(event) = session.next_event().await? {
///         history.push(event.kind);
///     }
///     Ok(history)
/// }
/// ```
#[async_trait]
pub trait AgentSession: Send {
    /// The session's id.
    fn session_id(&self) -> &SessionId;

    /// The next event, or `None` at the end and at every call after it. A single-shot session ends after its result; a
    /// streaming one waits for a message or an abort.
    ///
    /// It must be cancel-safe: an engine often drops the future and calls again, and that may lose no event and repeat
    /// no work.
    ///
    /// # Errors
    /// If the agent crashes, hangs or breaks its protocol. The session then ends as [`ExitStatus::Failed`]. A turn that
    /// the model or the provider ended badly is no error, but a result with `is_error` set.
    async fn next_event(&mut self) -> Result<Option<Event>, BackendError>;

    /// A handle that works while a read is pending.
    fn control(&self) -> Arc<dyn SessionControl>;

    /// `None` until [`next_event`](Self::next_event) has returned `None` or an error, or [`abort`](Self::abort) has returned.
    fn exit_status(&self) -> Option<ExitStatus>;

    /// Queues a message as a later turn; see [`SessionControl::send`].
    ///
    /// # Errors
    /// As [`SessionControl::send`].
    async fn send_user_message(&mut self, message: UserMessage) -> Result<(), BackendError> {
        self.control().send(message)
    }

    /// Aborts the session and returns once its work has stopped.
    async fn abort(&mut self) {
        self.control().abort();
        while let Ok(Some(_)) = self.next_event().await {}
    }
}

/// Commands for a session, which may be given from any thread and while a read is pending. None of them waits: each
/// takes effect as the session is read.
///
/// [`AgentBackend`] shows an implementation. This is how one is used:
///
/// ```
/// use moorline_backend::{AgentSession, Approval, BackendError, EventKind};
///
/// async fn allow_everything(session: &mut dyn AgentSession) -> Result<(), BackendError> {
///     let control = session.control();
///     while let Some(event) = session.next_event().await? {
///         if let EventKind::ApprovalRequest { call, .. } = event.kind {
///             control.approve(&call.id, Approval::Allow)?;
///         }
///     }
///     Ok(())
/// }
/// ```
pub trait SessionControl: Send + Sync {
    /// Queues a message as a later turn.
    ///
    /// # Errors
    /// [`BackendError::Closed`] for a single-shot, aborted or ended session, [`BackendError::QueueFull`] if too many
    /// messages wait, and [`BackendError::Unsupported`] for pictures that the backend cannot take.
    fn send(&self, message: UserMessage) -> Result<(), BackendError>;

    /// Offers a message to the running turn, in either mode. It was delivered only if its event, with `steer` set,
    /// comes before the turn's result; otherwise a streaming session runs it as a later turn and a single-shot one
    /// drops it.
    ///
    /// # Errors
    /// [`BackendError::Unsupported`] without [`Feature::Steering`]. Otherwise as [`send`](Self::send), except that a
    /// single-shot session takes it.
    fn steer(&self, message: UserMessage) -> Result<(), BackendError>;

    /// Answers an approval request. It may be called as soon as the request has been read, and once for each request.
    ///
    /// # Errors
    /// [`BackendError::Invalid`] if that call is not waiting.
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
