//! What is said back at once to a verb that does not wait.

use std::path::PathBuf;

use moorline_backend::CallId;
use moorline_engine::{MessageId, State};
use moorline_store::TaskId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The `state` of a request that has been stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Receipt {
    /// The message will get a reply.
    Accepted,
    /// The task stops now if it is being driven, else at its next attach.
    CancelRequested,
    /// The call may run.
    Approved,
    /// The call will not run.
    Denied,
    /// The task is gone.
    Removed,
    /// The question has its answer.
    Answered,
}

/// What `spawn --resumable` prints, and the MCP tool `spawn_task` returns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Spawned {
    /// The new task.
    pub task: TaskId,
    /// `resumable`, or `running` if a server drives it.
    pub state: State,
    /// The command that drives it. The MCP tools leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
    /// Its private folder, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<PathBuf>,
    /// What the user should know about the configuration.
    #[serde(default)]
    pub notices: Vec<String>,
}

impl Spawned {
    /// A task that waits for the command `next` to drive it.
    pub fn resumable(task: TaskId, next: String, notices: Vec<String>) -> Self {
        Self { task, state: State::Resumable, next: Some(next), folder: None, notices }
    }

    /// A task that a server has taken on.
    pub fn running(task: TaskId) -> Self {
        Self { task, state: State::Running, next: None, folder: None, notices: Vec::new() }
    }
}

/// What `send` prints, and the MCP tool `send_message` returns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Sent {
    /// The task.
    pub task: TaskId,
    /// The message's id.
    pub message: MessageId,
    /// Always `accepted`.
    pub state: Receipt,
    /// The command that waits for the reply. The MCP tools leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

impl Sent {
    /// Describes an accepted message.
    pub fn new(task: TaskId, message: MessageId, next: Option<String>) -> Self {
        Self { task, message, state: Receipt::Accepted, next }
    }
}

/// What `cancel` prints, and the MCP tool `cancel_task` returns, for a task that has not settled yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct CancelRequested {
    /// The task.
    pub task: TaskId,
    /// Always `cancel_requested`.
    pub state: Receipt,
    /// The command that sees it settle. The MCP tools leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

impl CancelRequested {
    /// Describes a stored request.
    pub fn new(task: TaskId, next: Option<String>) -> Self {
        Self { task, state: Receipt::CancelRequested, next }
    }
}

/// What `approve` and `answer` print.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answered {
    /// The task.
    pub task: TaskId,
    /// The call.
    pub call: CallId,
    /// `approved`, `denied` or `answered`.
    pub state: Receipt,
    /// The command that drives the task on.
    pub next: String,
}

impl Answered {
    /// Describes a stored answer.
    pub fn new(task: TaskId, call: CallId, state: Receipt, next: String) -> Self {
        Self { task, call, state, next }
    }
}

/// What `remove` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Removed {
    /// The task.
    pub task: TaskId,
    /// Always `removed`.
    pub state: Receipt,
    /// What the user should know, such as changes that stay in a folder that it shared.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notices: Vec<String>,
}

impl Removed {
    /// Describes a removal.
    pub fn new(task: TaskId) -> Self {
        Self { task, state: Receipt::Removed, notices: Vec::new() }
    }
}

/// What `moorline-temporal submit` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Submitted {
    /// The task.
    pub task: TaskId,
    /// `submitted`, or with `--await` the task's final state.
    pub state: String,
}

impl Submitted {
    /// Describes a submission.
    pub fn new(task: TaskId, state: impl Into<String>) -> Self {
        Self { task, state: state.into() }
    }
}

/// What `export --otlp` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SpansSent {
    /// The task.
    pub task: TaskId,
    /// The trace that they are in, as 32 hex digits.
    pub trace_id: String,
    /// How many the collector has taken.
    pub spans: usize,
    /// What else the user should know.
    pub notices: Vec<String>,
}

impl SpansSent {
    /// An export that has sent nothing. Set the other fields directly.
    pub fn new(task: TaskId) -> Self {
        Self { task, trace_id: String::new(), spans: 0, notices: Vec::new() }
    }
}
