//! Tools that run in the host's process: their definitions, calls and results.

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
///
/// A backend offers the model what [`tools`](Self::tools) lists. It takes each call through [`action`](Self::action)
/// and [`judge`](Self::judge), reports it as started, and runs it with [`call`](Self::call). Only `tools` and `call`
/// have no default.
///
/// ```
/// use std::sync::Arc;
///
/// use moorline_backend::{ToolCall, ToolDefinition, ToolEffect, ToolOutput, ToolProvider, async_trait};
/// use serde_json::json;
///
/// struct WordCount {
///     definitions: Arc<[ToolDefinition]>,
/// }
///
/// impl WordCount {
///     fn new() -> Self {
///         let parameters = json!({"type": "object", "properties": {"text": {"type": "string"}}});
///         let tool = ToolDefinition::new("count_words", "Counts words", parameters, ToolEffect::ReadOnly);
///         Self { definitions: Arc::new([tool]) }
///     }
/// }
///
/// #[async_trait]
/// impl ToolProvider for WordCount {
///     fn tools(&self) -> Arc<[ToolDefinition]> {
///         Arc::clone(&self.definitions)
///     }
///
///     async fn call(&self, call: &ToolCall) -> ToolOutput {
///         match call.arguments["text"].as_str() {
///             Some(text) => ToolOutput::ok(text.split_whitespace().count().to_string()),
///             None => ToolOutput::error("`text` must be a string"),
///         }
///     }
/// }
/// ```
#[async_trait]
pub trait ToolProvider: Send + Sync {
    /// The tools on offer now. Asked before each request; return the same allocation while nothing has changed.
    fn tools(&self) -> Arc<[ToolDefinition]>;

    /// The least capability that a session needs to be offered this tool. By default every session is offered it.
    fn capability_for(&self, _tool: &ToolDefinition) -> Capability {
        Capability::ReadOnly
    }

    /// The folder that these tools are bound to, in canonical form. An engine gives them to no task of another folder.
    fn works_in(&self) -> Option<&Path> {
        None
    }

    /// Only for tools that do what an agent CLI's own tools do, such as reading and editing files. With a guard, such
    /// an agent keeps its own tools and is not given these, and the guard holds its tools to the same limits. With
    /// `None`, the agent is given these tools beside its own.
    fn guard_for_agent(&self) -> Option<Arc<dyn Guard>> {
        None
    }

    /// Called before the model is asked for a reply. By then it has been given the results of all earlier calls. The
    /// calls of one reply are all written before any of them has a result.
    fn before_reply(&self) {}

    /// Called when earlier results have been summarised or cut, so that a tool can tell the model again what it must
    /// know.
    fn after_compaction(&self) {}

    /// Applies these tools' own guards; [`Admission`] says what each answer does. It is asked after the earlier calls
    /// with effects have finished and before this one is recorded as started. So it may be asked again after a crash,
    /// and it is dropped if the session is aborted.
    async fn admit(&self, _call: &ToolCall) -> Admission {
        Admission::Allow
    }

    /// What a call of one of these tools does, for guards and for display. It may be asked several times for one call.
    fn action(&self, call: &ToolCall) -> Action {
        call.action.clone()
    }

    /// As [`admit`](Self::admit), but it can also allow or rewrite a call, as a [`Guard`] can. A backend calls only
    /// this method, whose default calls `admit`. After a rewrite, [`call`](Self::call) gets the rewritten call.
    ///
    /// # Errors
    /// The result that the model gets in place of running the call.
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

    /// Runs an admitted call. A failure is an [error output](ToolOutput::error), which the model hears of.
    ///
    /// Dropping the future must stop the work and its processes. The tool's [`ToolEffect`] decides whether the call may
    /// run beside others, and whether it runs again after a crash.
    async fn call(&self, call: &ToolCall) -> ToolOutput;

    /// Applies the guards of these tools to a call of one that was [added](crate::SessionSpec::added_tools) beside them.
    async fn judge_added(&self, _call: &ToolCall) -> Ruling {
        Ruling::default()
    }

    /// Runs a call of an added tool, by passing it to `added`. Override this to record what such a call changes, as for
    /// your own.
    async fn call_added(&self, call: &ToolCall, added: &dyn ToolProvider) -> ToolOutput {
        added.call(call).await
    }
}

/// What tools need of the engine above them: child tasks, and the workspace's memory.
///
/// `moorline-engine` implements it and gives one to whoever builds a task's tools. Any method may be dropped with the
/// call that uses it. Where trouble pauses the task, a method never returns, and its call is taken up again at the next
/// attach.
///
/// ```
/// use moorline_backend::{ToolCall, ToolHost, ToolOutput};
///
/// async fn delegate(host: &dyn ToolHost, call: &ToolCall, prompt: &str) -> ToolOutput {
///     match host.spawn_child(&call.id, prompt, None).await {
///         Ok(answer) => ToolOutput::ok(answer),
///         Err(error) => ToolOutput::error(error.to_string()),
///     }
/// }
/// ```
#[async_trait]
pub trait ToolHost: Send + Sync {
    /// Runs a child task and returns its answer. The same `call` always means the same child, so this is
    /// [`ToolEffect::Idempotent`]. With no `capability` the child gets its parent's; a wider one is refused.
    ///
    /// # Errors
    /// [`HostError::Refused`] if the child may not be made, as when it is too deep. [`HostError::Failed`] if it fails,
    /// is cancelled or has been removed.
    async fn spawn_child(
        &self,
        call: &CallId,
        prompt: &str,
        capability: Option<Capability>,
    ) -> Result<String, HostError>;

    /// As [`spawn_child`](Self::spawn_child), in a private copy of the folder. Nothing that the child changes reaches
    /// the folder before [`land_child`](Self::land_child).
    ///
    /// # Errors
    /// As `spawn_child`, and [`HostError::Refused`] if the host has no private folders.
    async fn spawn_isolated_child(
        &self,
        _call: &CallId,
        _prompt: &str,
        _capability: Option<Capability>,
    ) -> Result<String, HostError> {
        Err(HostError::Refused("this host cannot isolate a child".into()))
    }

    /// Merges the changes of that child into the folder, once however often it is asked, and says what they were.
    ///
    /// # Errors
    /// If the host has no private folders, or the changes cannot be merged.
    async fn land_child(&self, _call: &CallId) -> Result<String, HostError> {
        Err(HostError::Refused("this host cannot isolate a child".into()))
    }

    /// The session id that the child of this `call` has, if that is known beforehand.
    fn child_session(&self, _call: &CallId) -> Option<SessionId> {
        None
    }

    /// Durably sets a value in the workspace's memory.
    ///
    /// # Errors
    /// If the key and value are too large, or the store cannot be written.
    async fn commit_memory(&self, key: &str, value: &str) -> Result<(), HostError>;

    /// Reads a value from the workspace's memory.
    ///
    /// # Errors
    /// If the store cannot be read. A key that is not set is `None`.
    async fn recall_memory(&self, key: &str) -> Result<Option<String>, HostError>;

    /// The keys in the workspace's memory, sorted, and how many more values there are whose keys cannot be listed.
    ///
    /// # Errors
    /// If the store cannot be read, or the host cannot list its memory.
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
