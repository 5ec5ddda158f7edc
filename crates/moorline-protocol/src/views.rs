//! What the verbs that only read print.

use std::path::PathBuf;

use moorline_backend::{ToolCall, Usage};
use moorline_engine::{MessageId, MessageView, Pause, Settlement, Spend, State, Task, TaskView};
use moorline_store::TaskId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What `list` prints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TaskList {
    /// Newest first.
    pub tasks: Vec<TaskRow>,
    /// What to give as `--after` for the next page, if there is one.
    pub after: Option<u64>,
    /// Why tasks were left out, such as that they cannot be read.
    pub notices: Vec<String>,
}

/// One task of a list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TaskRow {
    /// The task.
    pub task: TaskId,
    /// Where it stands.
    pub state: State,
    /// The start of its prompt, on one line.
    pub prompt: String,
    /// The task that it must settle before.
    pub parent: Option<TaskId>,
    /// When it was spawned, in Unix milliseconds.
    pub created_ms: u64,
    /// Its private folder, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<PathBuf>,
    /// The backend that it has now, or ended on. A flow has none.
    #[serde(default)]
    pub backend: Option<String>,
    /// The price of its own tokens in US dollars, where known.
    #[serde(default)]
    pub cost_usd: Option<f64>,
    /// Once it has settled: that and its descendants', where known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total_cost_usd: Option<f64>,
    /// What it, or a task below it, cannot go on without.
    #[serde(default)]
    pub waiting_for: Option<WaitingFor>,
    /// In a list of all workspaces: the folder that it was spawned in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workspace: Option<PathBuf>,
}

/// What a task waits for, whether or not anyone drives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WaitingFor {
    /// Leave to run a call.
    Approval,
    /// The answer to a question.
    Answer,
    /// The end of a provider's limit.
    Reset,
}

impl TaskRow {
    /// Describes a task, with `prompt` in the place of its whole prompt.
    pub fn new(task: &Task, state: State, prompt: String) -> Self {
        Self {
            task: task.id,
            state,
            prompt,
            parent: task.parent,
            created_ms: task.created_ms,
            folder: None,
            backend: None,
            cost_usd: None,
            total_cost_usd: None,
            waiting_for: None,
            workspace: None,
        }
    }
}

/// What `inbox` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Inbox {
    /// The task.
    pub task: TaskId,
    /// Where it stands.
    pub state: State,
    /// What was sent to it, in order.
    pub messages: Vec<InboxMessage>,
}

/// A message and its reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct InboxMessage {
    /// Its id.
    pub message: MessageId,
    /// What was said.
    pub text: String,
    /// Whether it was sent to steer.
    pub steer: bool,
    /// How far it has come.
    #[serde(flatten)]
    pub state: MessageState,
}

/// How far a message has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "state", rename_all = "snake_case")]
#[non_exhaustive]
pub enum MessageState {
    /// It waits for its turn.
    Accepted,
    /// The agent has taken it.
    Running,
    /// Its turn is over.
    #[serde(untagged)]
    Answered(Box<Settlement>),
}

impl From<TaskView> for Inbox {
    fn from(view: TaskView) -> Self {
        let messages = view.messages.into_iter().map(InboxMessage::from).collect();
        Self { task: view.task.id, state: view.state, messages }
    }
}

impl From<MessageView> for InboxMessage {
    fn from(view: MessageView) -> Self {
        let state = match view.reply {
            Some(reply) => MessageState::Answered(Box::new(reply)),
            None if view.delivered => MessageState::Running,
            None => MessageState::Accepted,
        };
        Self { message: view.id, text: view.message.text, steer: view.steer, state }
    }
}

/// What `show` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TaskDetails {
    /// The task.
    pub task: TaskId,
    /// Where it stands.
    #[serde(flatten)]
    pub standing: Standing,
    /// What it was asked.
    pub prompt: String,
    /// The folder that it works in now, or in a copy of.
    pub workspace: PathBuf,
    /// Its private folder, if it has one. It stands here and not in `standing`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<PathBuf>,
    /// The task that it must settle before.
    pub parent: Option<TaskId>,
    /// The task whose conversation it goes on with.
    pub continues: Option<TaskId>,
    /// Its children.
    pub children: Vec<TaskId>,
    /// The backend that it has now, or ended on. A flow has none. It stands here and not in `standing`.
    #[serde(default)]
    pub backend: Option<String>,
    /// The model, where known.
    pub model: Option<String>,
    /// How many turns have begun.
    pub turns: u32,
    /// How many calls have started.
    pub tool_calls: usize,
    /// The price of its own tokens in US dollars, where known. It stands here and not in `standing`.
    pub cost_usd: Option<f64>,
    /// The calls that wait for approval.
    pub pending_approvals: Vec<ToolCall>,
    /// The calls that wait for an answer. Each one's action has its questions.
    #[serde(default)]
    pub pending_questions: Vec<ToolCall>,
    /// The calls of its descendants that wait for either.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting_below: Vec<crate::PendingApproval>,
    /// Whether it has been asked to stop.
    pub cancel_requested: bool,
    /// Its journal, without streamed pieces and pinned configuration. Each is a [`JournalRecord`](crate::JournalRecord),
    /// unless a later release wrote it.
    #[schemars(with = "Vec<crate::JournalRecord>")]
    pub transcript: Vec<Value>,
    /// How many records are left out of that, for their size. Only the MCP tool leaves any out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub omitted_records: Option<usize>,
}

/// Where a task stands, and what it has spent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "there is one for each report")]
pub enum Standing {
    /// It is over.
    Settled(Box<Settlement>),
    /// It is not.
    #[non_exhaustive]
    Unsettled {
        /// `resumable`, `running` or `paused`.
        state: State,
        /// Its own tokens so far.
        usage: Usage,
        /// Those and its descendants'.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        total_usage: Option<Usage>,
        /// Their price in US dollars, where known.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        total_cost_usd: Option<f64>,
        /// The named agent that it has now.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        agent: Option<String>,
        /// When it goes on, in Unix milliseconds, if it waits for a limit to end.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        wakes_at_ms: Option<u64>,
        /// Why it is paused, if it is.
        #[serde(flatten)]
        pause: Option<Pause>,
    },
}

impl TaskDetails {
    /// Adds what the task and its descendants have spent.
    #[must_use]
    pub fn with_total(mut self, total: Spend) -> Self {
        let (usage, cost_usd) = match &mut self.standing {
            Standing::Settled(end) => (&mut end.total_usage, &mut end.total_cost_usd),
            Standing::Unsettled { total_usage, total_cost_usd, .. } => {
                (total_usage, total_cost_usd)
            }
        };
        (*usage, *cost_usd) = (Some(total.usage), total.cost_usd);
        self
    }

    /// Describes a task, with these lines of its journal.
    pub fn new(view: TaskView, transcript: Vec<Value>) -> Self {
        let (standing, cost_usd) = match view.settlement {
            Some(mut settlement) => {
                (settlement.folder, settlement.backend) = (None, None);
                let cost_usd = settlement.cost_usd.take().or(view.cost_usd);
                (Standing::Settled(Box::new(settlement)), cost_usd)
            }
            None => {
                let standing = Standing::Unsettled {
                    state: view.state,
                    usage: view.usage,
                    total_usage: None,
                    total_cost_usd: None,
                    agent: view.agent,
                    wakes_at_ms: view.wakes_at_ms,
                    pause: view.pause,
                };
                (standing, view.cost_usd)
            }
        };
        Self {
            task: view.task.id,
            standing,
            prompt: view.task.prompt,
            workspace: view.workspace,
            folder: view.folder,
            parent: view.task.parent,
            continues: view.task.continues,
            children: view.children,
            backend: view.backend,
            model: view.model,
            turns: view.turns,
            tool_calls: view.tool_calls,
            cost_usd,
            pending_approvals: view.pending_approvals,
            pending_questions: view.pending_questions,
            waiting_below: Vec::new(),
            cancel_requested: view.cancel_requested,
            transcript,
            omitted_records: None,
        }
    }
}
