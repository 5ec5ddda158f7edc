use std::{path::Path, sync::Arc};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Action, CallId, Capability, Guard, Image, Ruling, SessionId, Verdict};

/// A tool as the model is told of it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolDefinition {
    /// At most 64 characters of `A-Z a-z 0-9 _ -`.
    pub name: String,
    /// What it does and when to use it.
    pub description: String,
    /// A JSON Schema for its arguments.
    pub parameters: Value,
    /// Decides ordering, approval and recovery.
    pub effect: ToolEffect,
}

impl ToolDefinition {
    /// Describes a tool.
    pub fn new(
        name: impl Into<String>,
        description: impl Into<String>,
        parameters: Value,
        effect: ToolEffect,
    ) -> Self {
        Self { name: name.into(), description: description.into(), parameters, effect }
    }
}

/// What running a tool does to the world.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolEffect {
    /// Nothing. It needs no approval, may run beside other such calls, and runs again after a crash.
    ReadOnly,
    /// It has effects and runs in order, but a second run with the same call id joins the first, so it runs again
    /// after a crash.
    Idempotent,
    /// It has effects and runs in order. Once started it never runs again.
    Mutating,
}

/// A call that the model asked for. Its action follows from the rest, and does not count when calls are compared.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct ToolCall {
    /// Unique within the conversation.
    pub id: CallId,
    /// The tool.
    pub name: String,
    /// Normally an object. Arguments that were not JSON are kept as a string.
    pub arguments: Value,
    /// What it does, in no vendor's terms.
    #[serde(default)]
    pub action: Action,
}

impl PartialEq for ToolCall {
    fn eq(&self, other: &Self) -> bool {
        (&self.id, &self.name, &self.arguments) == (&other.id, &other.name, &other.arguments)
    }
}

impl ToolCall {
    /// Describes a call.
    pub fn new(id: impl Into<CallId>, name: impl Into<String>, arguments: Value) -> Self {
        let name = name.into();
        let action = Action::of_mcp_tool(&name).unwrap_or_default();
        Self { id: id.into(), name, arguments, action }
    }

    /// Sets [`action`](Self::action).
    #[must_use]
    pub fn with_action(self, action: Action) -> Self {
        Self { action, ..self }
    }
}

/// What the model is told about a call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct ToolOutput {
    /// The output, or what went wrong.
    pub text: String,
    /// Pictures that the model is shown with the text.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Image>,
    /// Whether the call failed, was denied or was interrupted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_error: bool,
    /// Whether a guard or a person stopped it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub denied: bool,
    /// Whether it was cut off and may have taken effect.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub interrupted: bool,
    /// What a command that failed exited with, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// Whether its command has not ended, but goes on in the background, where the agent says so.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_background: bool,
}

/// How a call ended, in the same terms on every backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It worked.
    Done,
    /// It failed, with this exit code if it was a command.
    Failed(Option<i32>),
    /// It was not allowed to run.
    Denied,
    /// It was cut off, and may have taken effect.
    Interrupted,
}

impl ToolOutput {
    /// The call worked.
    pub fn ok(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// Adds a picture.
    #[must_use]
    pub fn with_image(mut self, image: Image) -> Self {
        self.images.push(image);
        self
    }

    /// The call failed.
    pub fn error(text: impl Into<String>) -> Self {
        Self { is_error: true, ..Self::ok(text) }
    }

    /// Says what its command exited with. Any code but 0 makes it a failure.
    #[must_use]
    pub fn with_exit_code(self, code: Option<i32>) -> Self {
        let exit_code = code.filter(|&code| code != 0);
        Self { is_error: self.is_error || exit_code.is_some(), exit_code, ..self }
    }

    /// Sets [`in_background`](Self::in_background).
    #[must_use]
    pub fn with_background(self, in_background: bool) -> Self {
        Self { in_background, ..self }
    }

    /// How the call ended.
    pub fn outcome(&self) -> Outcome {
        match self {
            Self { denied: true, .. } => Outcome::Denied,
            Self { interrupted: true, .. } => Outcome::Interrupted,
            Self { is_error: true, .. } => Outcome::Failed(self.exit_code),
            _ => Outcome::Done,
        }
    }

    /// The call was not allowed to run.
    pub fn denied(reason: impl Into<String>) -> Self {
        Self { denied: true, ..Self::error(reason) }
    }

    /// The call had started when its session died.
    pub fn interrupted() -> Self {
        let text = "This call was interrupted before it finished and was not run again. \
                    It may have taken effect, wholly or in part: check before you repeat it.";
        Self { interrupted: true, ..Self::error(text) }
    }
}

/// What the guards say about a call before it starts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Admission {
    /// The session's approval mode decides.
    Allow,
    /// A person must approve it. Only [`ApprovalMode::Prompt`](crate::ApprovalMode) has one to ask; otherwise it is denied.
    Ask {
        /// Why.
        reason: String,
    },
    /// It does not run, and the model is told this.
    Refuse(ToolOutput),
}

/// Tools that run in the host's process. [`Toolbox`](crate::Toolbox) makes one of closures.
#[async_trait]
pub trait ToolProvider: Send + Sync {
    /// The tools on offer now. Asked before each request; return the same allocation while nothing has changed.
    fn tools(&self) -> Arc<[ToolDefinition]>;

    /// What a session needs to be offered this tool. By default any session is.
    fn capability_for(&self, _tool: &ToolDefinition) -> Capability {
        Capability::ReadOnly
    }

    /// The folder that these tools are bound to, in canonical form. An engine gives them to no task of another folder.
    fn works_in(&self) -> Option<&Path> {
        None
    }

    /// For a set that does what an agent CLI's own tools do. Such an agent keeps its own, and this guard holds them to the
    /// limits of these. With `None`, the agent is given these tools beside its own.
    fn guard_for_agent(&self) -> Option<Arc<dyn Guard>> {
        None
    }

    /// Told before the model is asked for a reply. It will have seen the results of all calls so far, while the calls of
    /// that reply are written without sight of one another's.
    fn before_reply(&self) {}

    /// Told when earlier results have been summarised or cut, so that what must be known can be said again.
    fn after_compaction(&self) {}

    /// Runs the guards. Asked after the calls with effects before this one have finished and before this one is
    /// recorded as started, so it may be asked again after a crash.
    async fn admit(&self, _call: &ToolCall) -> Admission {
        Admission::Allow
    }

    /// What a call of one of these tools does.
    fn action(&self, call: &ToolCall) -> Action {
        call.action.clone()
    }

    /// As [`admit`](Self::admit), in the terms of a [`Guard`](crate::Guard). A backend asks only this, and by default it
    /// asks that. After a rewrite, [`call`](Self::call) gets the rewritten call.
    async fn judge(&self, call: &ToolCall) -> Result<Ruling, ToolOutput> {
        match self.admit(call).await {
            Admission::Allow => Ok(Verdict::Pass.into()),
            Admission::Ask { reason } => Ok(Verdict::Doubt(reason).into()),
            Admission::Refuse(output) => Err(output),
        }
    }

    /// Whether a call with effects may run beside its neighbours of which the same is true, as a child with a folder of
    /// its own may. It must be [`ToolEffect::Idempotent`].
    fn runs_side_by_side(&self, _call: &ToolCall) -> bool {
        false
    }

    /// Runs an admitted call. Dropping the future stops the work and its processes.
    async fn call(&self, call: &ToolCall) -> ToolOutput;

    /// Applies the guards of these tools to a call of one that was [added](crate::SessionSpec::added_tools) beside them.
    async fn judge_added(&self, _call: &ToolCall) -> Ruling {
        Ruling::default()
    }

    /// Has `added` run such a call. A provider that records what its own calls change does so for this one too.
    async fn call_added(&self, call: &ToolCall, added: &dyn ToolProvider) -> ToolOutput {
        added.call(call).await
    }
}

/// What tools need of the engine above them.
#[async_trait]
pub trait ToolHost: Send + Sync {
    /// Runs a child task and returns its answer. The same `call` always means the same child, so this is
    /// [`ToolEffect::Idempotent`]. With no `capability` the child gets its parent's; a wider one is refused.
    async fn spawn_child(
        &self,
        call: &CallId,
        prompt: &str,
        capability: Option<Capability>,
    ) -> Result<String, HostError>;

    /// As [`spawn_child`](Self::spawn_child), in a private copy of the folder. Nothing that the child changes reaches
    /// the folder before [`land_child`](Self::land_child).
    async fn spawn_isolated_child(
        &self,
        _call: &CallId,
        _prompt: &str,
        _capability: Option<Capability>,
    ) -> Result<String, HostError> {
        Err(HostError::Refused("this host cannot isolate a child".into()))
    }

    /// Merges the changes of that child into the folder, once however often it is asked, and says what they were.
    async fn land_child(&self, _call: &CallId) -> Result<String, HostError> {
        Err(HostError::Refused("this host cannot isolate a child".into()))
    }

    /// The session id that the child of this `call` has, if that is known beforehand.
    fn child_session(&self, _call: &CallId) -> Option<SessionId> {
        None
    }

    /// Durably sets a value in the workspace's memory.
    async fn commit_memory(&self, key: &str, value: &str) -> Result<(), HostError>;

    /// Reads a value from the workspace's memory.
    async fn recall_memory(&self, key: &str) -> Result<Option<String>, HostError>;

    /// The keys in the workspace's memory, sorted, and how many more values there are whose keys cannot be listed.
    async fn list_memory(&self) -> Result<(Vec<String>, usize), HostError> {
        Err(HostError::Refused("this host cannot list its memory".into()))
    }
}

/// Why the host did not do what a tool asked. The text is for the model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HostError {
    /// It is not allowed.
    #[error("{0}")]
    Refused(String),
    /// It was tried and failed.
    #[error("{0}")]
    Failed(String),
}
