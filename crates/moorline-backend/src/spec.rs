//! The description of a session to start, and the optional features that it may need.

use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    AgentBackend, BackendError, Capability, Guard, History, SessionId, ToolProvider, UserMessage,
};

/// What to run, in no vendor's terms.
#[derive(Clone)]
#[non_exhaustive]
pub struct SessionSpec {
    /// The session's id.
    pub session_id: SessionId,
    /// The folder that the agent works in.
    pub cwd: PathBuf,
    /// Opens a new turn. Calls that the history left unanswered are then never run: the model is told that they were
    /// interrupted or not run.
    ///
    /// With no prompt, the history's open turn is resumed: a reply that was not committed is asked for again, a
    /// finished call's result is reused, a call that never started or is repeatable runs, one that waits for approval
    /// asks again, and any other gets [`ToolOutput::interrupted`](crate::ToolOutput::interrupted). A committed final
    /// reply becomes the result with no new request.
    pub prompt: Option<UserMessage>,
    /// Whether the session outlives its first turn.
    pub mode: SessionMode,
    /// The conversation so far. Its events are not emitted again.
    pub history: History,
    /// The model; the backend's default if `None`.
    pub model: Option<String>,
    /// How hard the model should think, such as `low` or `high`.
    pub effort: Option<String>,
    /// Changes the agent's own system prompt.
    pub system_prompt: Option<SystemPrompt>,
    /// What the agent may do. Host [`tools`](Self::tools) that [need](ToolProvider::capability_for) more are not offered.
    pub capability: Capability,
    /// Who decides on calls with effects.
    pub approval: ApprovalMode,
    /// A JSON Schema that the answer must pass, or the turn fails.
    pub output_schema: Option<Value>,
    /// Variables for the agent's process.
    pub env: BTreeMap<String, String>,
    /// The host's tools, for a backend that has none of its own.
    pub tools: Option<Arc<dyn ToolProvider>>,
    /// Runs even read-only host tools one at a time, so that stopping at any `ToolStarted` leaves the earlier calls done.
    pub sequential_tools: bool,
    /// For a backend that [tells of its calls](AgentBackend::tells_of_calls): the file for
    /// `moorline_process::Command::log_lifetime`.
    pub process_log: Option<PathBuf>,
    /// Judges every call, the agent's own and the host's, after the [tools' own guards](ToolProvider::judge).
    pub guard: Option<Arc<dyn Guard>>,
    /// Tools of the host that go beside the agent's own, or beside [`tools`](Self::tools), on any backend. They pass the
    /// same guards, and begin only once their `ToolStarted` has been read. Those with effects need [`Capability::All`].
    pub added_tools: Option<Arc<dyn ToolProvider>>,
    /// Lets the agent ask the user. A question is an approval request for an [`Action::Ask`](crate::Action::Ask), and
    /// waits for [`Approval::Answer`](crate::Approval::Answer).
    pub questions: bool,
    /// For a reader that keeps a budget in money. Every request is then announced by
    /// [`Requesting`](crate::EventKind::Requesting), and a session that cannot count its requests is refused.
    pub metered: bool,
}

/// How many turns a session takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SessionMode {
    /// One turn, then the session ends.
    #[default]
    SingleShot,
    /// A turn for each message, until aborted.
    Streaming,
}

/// A change to the agent's system prompt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum SystemPrompt {
    /// Goes after the agent's own.
    Append(String),
    /// Stands in for the agent's own.
    Replace(String),
}

/// Who decides on calls with effects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum ApprovalMode {
    /// They run.
    #[default]
    Always,
    /// Each waits for an answer to its approval request.
    Prompt,
    /// They are denied.
    Never,
}

/// Something that a backend may or may not be able to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// [`SessionMode::Streaming`].
    Streaming,
    /// A non-empty [`SessionSpec::history`].
    Resume,
    /// [`SessionControl::steer`](crate::SessionControl::steer).
    Steering,
    /// [`ApprovalMode::Prompt`].
    Approvals,
    /// [`SessionSpec::tools`] and [`SessionSpec::sequential_tools`]. Such a backend has no tools of its own, so nothing
    /// happens while its session is not read.
    HostTools,
    /// [`SessionSpec::model`].
    Model,
    /// [`SessionSpec::effort`].
    Effort,
    /// [`SystemPrompt::Append`].
    AppendSystemPrompt,
    /// [`SystemPrompt::Replace`].
    ReplaceSystemPrompt,
    /// A [`SessionSpec::capability`] other than `All`.
    Capability,
    /// [`SessionSpec::output_schema`].
    OutputSchema,
    /// [`SessionSpec::env`].
    Environment,
    /// Pictures in a message.
    Images,
    /// [`SessionSpec::guard`].
    Guard,
    /// [`SessionSpec::added_tools`].
    AddedTools,
    /// [`SessionSpec::questions`].
    Questions,
    /// [`SessionSpec::metered`].
    Metering,
}

impl Feature {
    pub(crate) const ALL: [Self; 17] = [
        Self::Streaming,
        Self::Resume,
        Self::Steering,
        Self::Approvals,
        Self::HostTools,
        Self::Model,
        Self::Effort,
        Self::AppendSystemPrompt,
        Self::ReplaceSystemPrompt,
        Self::Capability,
        Self::OutputSchema,
        Self::Environment,
        Self::Images,
        Self::Guard,
        Self::AddedTools,
        Self::Questions,
        Self::Metering,
    ];
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Streaming => "streaming sessions",
            Self::Resume => "resuming a conversation",
            Self::Steering => "steering a running turn",
            Self::Approvals => "asking for approval",
            Self::HostTools => "tools of the host",
            Self::Model => "choosing the model",
            Self::Effort => "setting the effort",
            Self::AppendSystemPrompt => "appending to the system prompt",
            Self::ReplaceSystemPrompt => "replacing the system prompt",
            Self::Capability => "a narrowed capability",
            Self::OutputSchema => "an output schema",
            Self::Environment => "environment variables",
            Self::Images => "images",
            Self::Guard => "rules, hooks and other guards on its calls",
            Self::AddedTools => "tools added by the host",
            Self::Questions => "questions for the user",
            Self::Metering => "a cost budget",
        })
    }
}

/// A set of [`Feature`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(u32);

impl Features {
    /// The set of the given features.
    pub fn of(features: impl IntoIterator<Item = Feature>) -> Self {
        features.into_iter().fold(Self::default(), Self::with)
    }

    /// Every feature, those of later releases too. Meant for test doubles.
    pub fn all() -> Self {
        Self::of(Feature::ALL)
    }

    /// Adds a feature.
    #[must_use]
    pub fn with(self, feature: Feature) -> Self {
        Self(self.0 | 1 << feature as u32)
    }

    /// Removes a feature.
    #[must_use]
    pub fn without(self, feature: Feature) -> Self {
        Self(self.0 & !(1 << feature as u32))
    }

    /// Whether the set has this feature.
    pub fn has(self, feature: Feature) -> bool {
        self.with(feature) == self
    }
}

impl SessionSpec {
    /// A single-shot spec with no prompt yet, which asks for no optional feature.
    pub fn new(session_id: impl Into<SessionId>, cwd: impl Into<PathBuf>) -> Self {
        Self {
            session_id: session_id.into(),
            cwd: cwd.into(),
            prompt: None,
            mode: SessionMode::default(),
            history: History::new(),
            model: None,
            effort: None,
            system_prompt: None,
            capability: Capability::default(),
            approval: ApprovalMode::default(),
            output_schema: None,
            env: BTreeMap::new(),
            tools: None,
            sequential_tools: false,
            process_log: None,
            guard: None,
            added_tools: None,
            questions: false,
            metered: false,
        }
    }

    /// Sets [`prompt`](Self::prompt).
    #[must_use]
    pub fn with_prompt(self, prompt: impl Into<UserMessage>) -> Self {
        Self { prompt: Some(prompt.into()), ..self }
    }

    /// Sets [`mode`](Self::mode).
    #[must_use]
    pub fn with_mode(self, mode: SessionMode) -> Self {
        Self { mode, ..self }
    }

    /// Sets [`history`](Self::history).
    #[must_use]
    pub fn with_history(self, history: History) -> Self {
        Self { history, ..self }
    }

    /// Sets [`model`](Self::model).
    #[must_use]
    pub fn with_model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Sets [`effort`](Self::effort).
    #[must_use]
    pub fn with_effort(self, effort: impl Into<String>) -> Self {
        Self { effort: Some(effort.into()), ..self }
    }

    /// Sets [`system_prompt`](Self::system_prompt).
    #[must_use]
    pub fn with_system_prompt(self, system_prompt: SystemPrompt) -> Self {
        Self { system_prompt: Some(system_prompt), ..self }
    }

    /// Sets [`capability`](Self::capability).
    #[must_use]
    pub fn with_capability(self, capability: Capability) -> Self {
        Self { capability, ..self }
    }

    /// Sets [`approval`](Self::approval).
    #[must_use]
    pub fn with_approval(self, approval: ApprovalMode) -> Self {
        Self { approval, ..self }
    }

    /// Sets [`output_schema`](Self::output_schema).
    #[must_use]
    pub fn with_output_schema(self, schema: Value) -> Self {
        Self { output_schema: Some(schema), ..self }
    }

    /// Adds a variable to [`env`](Self::env).
    #[must_use]
    pub fn with_env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets [`tools`](Self::tools).
    #[must_use]
    pub fn with_tools(self, tools: Arc<dyn ToolProvider>) -> Self {
        Self { tools: Some(tools), ..self }
    }

    /// Sets [`guard`](Self::guard).
    #[must_use]
    pub fn with_guard(self, guard: Arc<dyn Guard>) -> Self {
        Self { guard: Some(guard), ..self }
    }

    /// Sets [`added_tools`](Self::added_tools).
    #[must_use]
    pub fn with_added_tools(self, tools: Arc<dyn ToolProvider>) -> Self {
        Self { added_tools: Some(tools), ..self }
    }

    /// Sets [`questions`](Self::questions).
    #[must_use]
    pub fn with_questions(self, questions: bool) -> Self {
        Self { questions, ..self }
    }

    /// Checks that `backend` can run this spec.
    ///
    /// # Errors
    /// [`BackendError::Unsupported`] for the first feature that it needs and `backend` does not declare.
    /// [`BackendError::Invalid`] for a single-shot spec with neither a prompt nor an open turn.
    pub fn check(&self, backend: &dyn AgentBackend) -> Result<(), BackendError> {
        let features = backend.features();
        if let Some(feature) =
            Feature::ALL.into_iter().find(|&feature| self.needs(feature) && !features.has(feature))
        {
            return Err(BackendError::unsupported(backend.name(), feature));
        }
        if self.mode == SessionMode::SingleShot
            && self.prompt.is_none()
            && self.history.open_turn().is_none()
        {
            return Err(BackendError::Invalid(
                "a single-shot session needs a prompt or an open turn to resume".into(),
            ));
        }
        Ok(())
    }

    fn needs(&self, feature: Feature) -> bool {
        match feature {
            Feature::Streaming => self.mode == SessionMode::Streaming,
            Feature::Resume => !self.history.events().is_empty(),
            Feature::Steering => false,
            Feature::Approvals => self.approval == ApprovalMode::Prompt,
            Feature::HostTools => self.tools.is_some() || self.sequential_tools,
            Feature::Model => self.model.is_some(),
            Feature::Effort => self.effort.is_some(),
            Feature::AppendSystemPrompt => {
                matches!(self.system_prompt, Some(SystemPrompt::Append(_)))
            }
            Feature::ReplaceSystemPrompt => {
                matches!(self.system_prompt, Some(SystemPrompt::Replace(_)))
            }
            Feature::Capability => self.capability != Capability::All,
            Feature::OutputSchema => self.output_schema.is_some(),
            Feature::Environment => !self.env.is_empty(),
            Feature::Guard => self.guard.is_some(),
            Feature::AddedTools => self.added_tools.is_some(),
            Feature::Questions => self.questions,
            Feature::Metering => self.metered,
            Feature::Images => self.prompt.as_ref().is_some_and(|prompt| !prompt.images.is_empty()),
        }
    }
}

impl fmt::Debug for SessionSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionSpec")
            .field("session_id", &self.session_id)
            .field("cwd", &self.cwd)
            .field("prompt", &self.prompt)
            .field("mode", &self.mode)
            .field("model", &self.model)
            .field("capability", &self.capability)
            .field("approval", &self.approval)
            // Names only: the values may be keys.
            .field("env", &self.env.keys())
            .finish_non_exhaustive()
    }
}
