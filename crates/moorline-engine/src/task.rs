//! The request: all that a later process needs to run a task.

use std::{path::PathBuf, time::Duration};

use moorline_backend::{ApprovalMode, CallId, Capability, Image, SystemPrompt, UserMessage};
use moorline_store::TaskId;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{EngineError, Settlement, TraceParent, error::decode, host::child_of_call};

/// The newest stored form of tasks that this release reads and writes. It reads every earlier one.
///
/// A task is written in the oldest form that can hold it, so that earlier releases can still run it.
pub const FORMAT: u64 = 2;

/// A stored request, as in `meta.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Task {
    /// Absent when another tool wrote the task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) format: Option<u64>,
    /// Its handle.
    pub id: TaskId,
    /// The task that it must settle before.
    #[serde(default)]
    pub parent: Option<TaskId>,
    #[serde(default)]
    pub(crate) detached: bool,
    /// The folder that it was spawned in.
    pub workspace: PathBuf,
    #[serde(default)]
    pub(crate) agent_id: String,
    /// What it was asked.
    pub prompt: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) images: Vec<Image>,
    /// How it runs.
    #[serde(default)]
    pub options: TaskOptions,
    /// The task whose conversation it goes on with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub continues: Option<TaskId>,
    /// Set where it takes only its files from that task, and its conversation from elsewhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) thread: Option<ConversationSource>,
    /// Set if a [flow](crate::FlowBody) does its work, and no agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flow: Option<FlowCall>,
    /// The step of its parent, a flow, that asked for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    /// The name of the context that it joined.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context: Option<String>,
    /// Names the private copy of the workspace that it works in. Tasks with the same name share one: a child its parent's,
    /// and a task that of the one which it continues, unless it [asks for its own](TaskOptions::isolate).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub private_folder: Option<String>,
    /// Whatever the spawner wants to find again. Children do not inherit it.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub annotations: Value,
    /// As text, so that a bad one cannot make the task unreadable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) traceparent: Option<String>,
    /// When it is stopped, in Unix milliseconds.
    #[serde(default)]
    pub deadline_at_ms: Option<u64>,
    /// When it was spawned, in Unix milliseconds.
    #[serde(default)]
    pub created_ms: u64,
    #[serde(default)]
    pub(crate) updated_ms: u64,
    /// A completion that another tool recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pending_terminal: Option<Settlement>,
}

/// Where a task's conversation comes from.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ConversationSource {
    /// `None` for a new one.
    after: Option<TaskId>,
}

/// Which flow a task runs, and on what.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FlowCall {
    /// The name that a driver finds its code by.
    pub name: String,
    /// What the code is given.
    #[serde(default)]
    pub input: Value,
}

impl Task {
    pub(crate) fn decode(id: TaskId, json: &[u8]) -> Result<Self, EngineError> {
        #[derive(Deserialize)]
        struct Version {
            format: Option<u64>,
        }
        if let Version { format: Some(format) } = decode_request(id, json)?
            && format > FORMAT
        {
            return Err(EngineError::NewerFormat { task: id, format });
        }
        Ok(Self { id, ..decode_request(id, json)? })
    }

    /// Its prompt, with any pictures.
    pub fn first_message(&self) -> UserMessage {
        let mut message = UserMessage::new(&self.prompt);
        message.images.clone_from(&self.images);
        message
    }

    /// The task that its agent heard from last. That is the one which it [continues](Self::continues), unless it has
    /// only [taken over the folder](TaskRequest::in_conversation_of).
    pub fn previous_in_conversation(&self) -> Option<TaskId> {
        self.thread.map_or(self.continues, |thread| thread.after)
    }

    /// The caller's span that it, or the first of its ancestors, was spawned under.
    pub fn trace_parent(&self) -> Option<TraceParent> {
        TraceParent::parse(self.traceparent.as_ref()?)
    }

    /// Whether this call of its parent has started it.
    pub fn is_child_of_call(&self, call: &CallId) -> bool {
        self.parent.is_some_and(|parent| child_of_call(parent, call) == self.id)
    }

    /// Whether it does part of another agent's work. A flow's agents do their own.
    pub fn is_subagent(&self) -> bool {
        self.parent.is_some() && self.step.is_none()
    }

    /// The oldest format that can hold it. The first release would ignore a private folder, a flow or a separate
    /// conversation, and run the task wrongly, so those need format 2.
    pub(crate) fn oldest_format(&self) -> u64 {
        let is_plain = self.private_folder.is_none() && self.thread.is_none();
        if is_plain && self.flow.is_none() && self.step.is_none() {
            self.options.format()
        } else {
            2
        }
    }

    /// What the agent may do.
    pub fn capability(&self) -> Capability {
        self.options.capability.unwrap_or_default()
    }
}

/// Reads a request. It may start with a byte-order mark, if another tool wrote it.
pub(crate) fn decode_request<T: DeserializeOwned>(
    id: TaskId,
    json: &[u8],
) -> Result<T, EngineError> {
    decode(id, "the request", json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))
}

/// How a task runs. Start from `default()` and set fields. Never put a key here: it is stored as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TaskOptions {
    /// The model; the backend's default if `None`.
    pub model: Option<String>,
    /// How hard the model should think.
    pub effort: Option<String>,
    /// Changes the agent's system prompt.
    pub system_prompt: Option<SystemPrompt>,
    /// A JSON Schema that each answer must pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Value>,
    /// Who decides on calls with effects.
    pub approve: ApprovalMode,
    /// By default the parent's, or else everything.
    pub capability: Option<Capability>,
    /// How long after its spawn the task is stopped, whether or not anyone drove it meanwhile.
    pub deadline_ms: Option<u64>,
    /// The most calls that may start, over all attaches.
    pub tool_budget: Option<u64>,
    /// Once this many tokens are spent, no further call or request is made. An answer that was paid for is kept.
    pub token_budget: Option<u64>,
    /// Once the task and its descendants have spent this many US dollars, none of them makes another request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_budget: Option<f64>,
    /// A command that each answer must pass. The agent gets a failure's output as another turn. It needs a
    /// [`Rig::checker`](crate::Rig::checker).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<String>,
    /// How many answers in a row may fail the check before the task does; [3](Self::DEFAULT_ATTEMPTS) if `None`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    /// The name of the agent that these options describe, if it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// The agents that take over, in order, where the task would pause for a key, a quota or a provider. Each has a
    /// [name](Self::agent), and is used as by [`Engine::move_to_agent`](crate::Engine::move_to_agent).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fallbacks: Vec<TaskOptions>,
    /// How long the task may wait for limits whose end is known, without a reply from a model in between.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_for_reset_ms: Option<u64>,
    /// Whether the agent may ask the user, and then waits for [`Engine::answer`](crate::Engine::answer).
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub questions: bool,
    /// Whether it gets a [private folder](Task::private_folder) of its own, or in a context that of the context.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub isolate: bool,
    /// The commit that this folder starts at. A child of the `spawn` tool starts from its parent's files instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// The names of settings that a driver may not ignore. A provisioner refuses a task that names one it does not
    /// know. Releases that read only format 1 would not look here, so such a task gets format 2.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub required: Vec<String>,
    /// The [`Provisioner`](crate::Provisioner)'s own settings, stored beside the others.
    #[serde(flatten)]
    pub provisioner: Map<String, Value>,
}

impl TaskOptions {
    /// How many [`attempts`](Self::attempts) a task has if it names none.
    pub const DEFAULT_ATTEMPTS: u32 = 3;

    /// The oldest format that can hold a task with these options.
    pub(crate) fn format(&self) -> u64 {
        let is_unattended = self.check.is_some()
            || self.cost_budget.is_some()
            || self.wait_for_reset_ms.is_some()
            || !self.fallbacks.is_empty();
        if self.required.is_empty() && !self.questions && !is_unattended { 1 } else { 2 }
    }

    /// These options with another agent doing the work. It gets no wider a capability.
    pub(crate) fn moved_to(&self, agent: &Self) -> Self {
        let (ours, theirs) =
            (self.capability.unwrap_or_default(), agent.capability.unwrap_or_default());
        let shared =
            [ours, theirs].into_iter().find(|it| it.is_subset_of(ours) && it.is_subset_of(theirs));
        Self {
            agent: agent.agent.clone(),
            model: agent.model.clone(),
            effort: agent.effort.clone(),
            system_prompt: agent.system_prompt.clone(),
            approve: agent.approve,
            capability: Some(shared.unwrap_or(Capability::ReadOnly)),
            required: agent.required.clone(),
            provisioner: agent.provisioner.clone(),
            ..self.clone()
        }
    }
}

/// A task to spawn.
#[derive(Clone, Debug)]
pub struct TaskRequest {
    pub(crate) workspace: PathBuf,
    pub(crate) prompt: UserMessage,
    pub(crate) options: TaskOptions,
    pub(crate) parent: Option<TaskId>,
    pub(crate) continues: Option<TaskId>,
    pub(crate) thread: Option<ConversationSource>,
    pub(crate) flow: Option<FlowCall>,
    pub(crate) step: Option<String>,
    pub(crate) context: Option<String>,
    pub(crate) id: Option<TaskId>,
    pub(crate) annotations: Value,
    pub(crate) trace_parent: Option<TraceParent>,
    pub(crate) blobs: Vec<(String, Vec<u8>)>,
}

impl TaskRequest {
    /// Asks `prompt` in `workspace`, which should be given in canonical form.
    pub fn new(workspace: impl Into<PathBuf>, prompt: impl Into<UserMessage>) -> Self {
        Self {
            workspace: workspace.into(),
            prompt: prompt.into(),
            options: TaskOptions::default(),
            parent: None,
            continues: None,
            thread: None,
            flow: None,
            step: None,
            context: None,
            id: None,
            annotations: Value::Null,
            trace_parent: None,
            blobs: Vec::new(),
        }
    }

    /// Asks for the [flow](crate::FlowBody) of this name to be run in `workspace`.
    pub fn flow(workspace: impl Into<PathBuf>, name: impl Into<String>, input: Value) -> Self {
        let name = name.into();
        let prompt = format!("flow {name}");
        Self { flow: Some(FlowCall { name, input }), ..Self::new(workspace, prompt.as_str()) }
    }

    /// Sets how it runs.
    #[must_use]
    pub fn options(self, options: TaskOptions) -> Self {
        Self { options, ..self }
    }

    /// Sets [`TaskOptions::deadline_ms`].
    #[must_use]
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.options.deadline_ms = Some(u64::try_from(deadline.as_millis()).unwrap_or(u64::MAX));
        self
    }

    /// Makes it a child, with the earlier of the two deadlines and no more than the parent's capability.
    #[must_use]
    pub fn child_of(self, parent: TaskId) -> Self {
        Self { parent: Some(parent), ..self }
    }

    /// The task that it is to be a [child of](Self::child_of).
    pub fn parent(&self) -> Option<TaskId> {
        self.parent
    }

    /// The [options](Self::options) that have been set.
    pub fn chosen_options(&self) -> &TaskOptions {
        &self.options
    }

    /// Goes on with another task's conversation, which is read and not copied. It runs once that task has settled.
    #[must_use]
    pub fn continuing(self, previous: TaskId) -> Self {
        Self { continues: Some(previous), ..self }
    }

    /// With [`continuing`](Self::continuing): takes only the files from that task, and goes on with the conversation of
    /// one that came before it, or with `None` begins a new one.
    #[must_use]
    pub fn in_conversation_of(self, earlier: Option<TaskId>) -> Self {
        Self { thread: Some(ConversationSource { after: earlier }), ..self }
    }

    /// Makes it the [child](Self::child_of) that a flow asks for in this step.
    #[must_use]
    pub fn for_step(self, flow: TaskId, step: impl Into<String>) -> Self {
        Self { step: Some(step.into()), ..self.child_of(flow) }
    }

    /// Continues the newest task of a named conversation of this workspace, and becomes its newest. The first of them may
    /// [continue](Self::continuing) a task from outside.
    #[must_use]
    pub fn in_context(self, context: impl Into<String>) -> Self {
        Self { context: Some(context.into()), ..self }
    }

    /// Chooses the handle, usually with [`TaskId::derived`]. If that task exists, spawning returns it unchanged.
    #[must_use]
    pub fn with_id(self, id: TaskId) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Stores a [blob](moorline_store::Store::blob) with the task, so that whoever finds the task finds it too.
    #[must_use]
    pub fn with_blob(mut self, name: impl Into<String>, bytes: Vec<u8>) -> Self {
        self.blobs.push((name.into(), bytes));
        self
    }

    /// Puts it in a caller's trace. A child is in its parent's, whatever this says.
    #[must_use]
    pub fn trace_parent(self, parent: TraceParent) -> Self {
        Self { trace_parent: Some(parent), ..self }
    }

    /// Sets [`Task::annotations`].
    #[must_use]
    pub fn annotated(self, annotations: Value) -> Self {
        Self { annotations, ..self }
    }
}
