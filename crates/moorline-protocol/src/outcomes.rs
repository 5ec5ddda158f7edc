//! How a wait ends.

use std::path::PathBuf;

use moorline_backend::ToolCall;
use moorline_engine::{MessageId, Pause, Settlement, State};
use moorline_store::TaskId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::WaitingFor;

/// Whatever `spawn` and `wait` print when they drive a task, and the MCP tool `wait_task` returns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Waited {
    /// It is over.
    Settled(Box<Settled>),
    /// The wait ended first.
    Unfinished(Unfinished),
    /// Its surroundings stopped it.
    Paused(Paused),
    /// The verb was refused.
    Failure(Failure),
}

/// A task that is over, or the reply to one of its messages. It is the same at every later wait.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Settled {
    /// The task.
    pub task: TaskId,
    /// The message that was waited for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<MessageId>,
    /// How it ended.
    #[serde(flatten)]
    pub settlement: Settlement,
}

impl Settled {
    /// Describes the end of a task, or of `message`'s turn.
    pub fn new(task: TaskId, message: Option<MessageId>, settlement: Settlement) -> Self {
        Self { task, message, settlement }
    }
}

/// A task that its surroundings stopped. The next wait goes on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Paused {
    /// The task.
    pub task: TaskId,
    /// The message that was waited for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<MessageId>,
    /// Always `paused`.
    pub state: State,
    /// What to mend.
    #[serde(flatten)]
    pub pause: Pause,
    /// Its private folder, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<PathBuf>,
    /// The command that goes on. The MCP tools leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

impl Paused {
    /// Describes a pause.
    pub fn new(
        task: TaskId,
        message: Option<MessageId>,
        pause: Pause,
        next: Option<String>,
    ) -> Self {
        Self { task, message, state: State::Paused, pause, folder: None, next }
    }
}

/// A wait that ended before its task did. The task is not harmed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Unfinished {
    /// The task.
    pub task: TaskId,
    /// The message that was waited for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<MessageId>,
    /// Why the wait ended.
    pub code: StopCause,
    /// Whether `code` is `timeout`.
    pub timed_out: bool,
    /// Where the task stands.
    pub state: State,
    /// Its private folder, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<PathBuf>,
    /// The command that goes on. The MCP tools leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

/// What ended a wait early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopCause {
    /// Its time was up.
    Timeout,
    /// A signal.
    Interrupted,
}

impl Unfinished {
    /// Describes such a wait.
    pub fn new(
        task: TaskId,
        message: Option<MessageId>,
        code: StopCause,
        state: State,
        next: Option<String>,
    ) -> Self {
        Self {
            task,
            message,
            code,
            timed_out: code == StopCause::Timeout,
            state,
            folder: None,
            next,
        }
    }
}

/// What the MCP tool `wait_task` returns when its time is up, which is early if a call waits for the client.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TimedOut {
    /// The wait.
    #[serde(flatten)]
    pub wait: Unfinished,
    /// The first call that waits for approval or asks a question, in the task, below it, or in one that it is queued behind.
    pub pending_approval: Option<PendingApproval>,
    /// What that call waits for.
    #[serde(default)]
    pub waiting_for: Option<WaitingFor>,
}

/// A call that waits for approval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PendingApproval {
    /// The task that made it.
    pub task: TaskId,
    /// The call.
    pub call: ToolCall,
}

impl PendingApproval {
    /// Describes such a call.
    pub fn new(task: TaskId, call: ToolCall) -> Self {
        Self { task, call }
    }
}

impl TimedOut {
    /// Describes such a wait.
    pub fn new(task: TaskId, state: State, pending: Option<(TaskId, ToolCall)>) -> Self {
        Self {
            wait: Unfinished::new(task, None, StopCause::Timeout, state, None),
            waiting_for: pending.as_ref().map(|(_, call)| match call.action.is_question() {
                true => WaitingFor::Answer,
                false => WaitingFor::Approval,
            }),
            pending_approval: pending.map(|(task, call)| PendingApproval { task, call }),
        }
    }
}

/// Why a verb did nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Failure {
    /// What went wrong, for a person.
    pub error: String,
    /// `usage`, `refused`, `not_found`, `running`, or the code of a pause.
    pub code: String,
}

impl Failure {
    /// Describes a failure.
    pub fn new(code: impl Into<String>, error: impl Into<String>) -> Self {
        Self { error: error.into(), code: code.into() }
    }
}
