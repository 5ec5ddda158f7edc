//! How a task, a turn or a wait ends: settled, paused or unfinished.

use std::fmt;

use moorline_backend::{BoundaryError, Trouble, TurnResult, Usage};
use moorline_store::{StoreError, TaskId};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Denial, EngineError};

/// What a wait found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
// Not `expect`: the size depends on which features of `serde_json` other crates turn on.
#[allow(
    clippy::large_enum_variant,
    reason = "there is one for each wait, and boxing would break callers"
)]
pub enum Outcome {
    /// The task is over, or, in a wait for one message, that message's turn is.
    Settled(Settlement),
    /// Its surroundings stopped it. The next wait goes on.
    Paused(Pause),
    /// The wait timed out or was stopped, and left the task in this state.
    Unfinished(State),
}

/// How a task or one of its turns ended. For a task, this is its terminal record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Settlement {
    /// The final state.
    pub state: Ending,
    /// The answer, if it succeeded. A task's answer is that of its last turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<String>,
    /// The answer as a value, if there was an output schema.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub structured: Option<Value>,
    /// Why it did not succeed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The bound that tripped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_by: Option<Bound>,
    /// Whether it failed only because its answer did not pass the output schema.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub misfit: bool,
    /// How its [check](crate::TaskOptions::check) went, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<CheckResult>,
    /// The named agent that it ended on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// In a terminal record: the backend that it ended on, such as `http` or `claude`. A flow has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    /// The first 100 of its own calls that were denied.
    #[serde(default)]
    pub denials: Vec<Denial>,
    /// Its own tokens, without its children's.
    #[serde(default)]
    pub usage: Usage,
    /// Their price in US dollars, where known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cost_usd: Option<f64>,
    /// In a terminal record: its tokens and those of all its descendants. The first release did not record them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total_usage: Option<Usage>,
    /// Their price in US dollars, where known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total_cost_usd: Option<f64>,
    /// The `HOST:PORT` targets that it was not allowed to reach.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denied_egress: Vec<String>,
    /// What the user should know about how it ran.
    #[serde(default)]
    pub notices: Vec<String>,
    /// Set if the task was cancelled while something of it could not be read, and says what. Its journal and inbox count
    /// up to that place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub damage: Option<String>,
    /// The private folder that it worked in, if it had one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<std::path::PathBuf>,
    /// When it ended, in Unix milliseconds.
    #[serde(default)]
    pub ended_ms: u64,
}

/// How a task's check went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct CheckResult {
    /// Whether the last answer passed.
    pub passed: bool,
    /// How many answers have been checked, since the last that passed before this one.
    pub attempts: u32,
}

impl Settlement {
    fn new(state: Ending) -> Self {
        Self {
            state,
            result: None,
            structured: None,
            error: None,
            stopped_by: None,
            misfit: false,
            check: None,
            agent: None,
            backend: None,
            denials: Vec::new(),
            total_usage: None,
            total_cost_usd: None,
            usage: Usage::default(),
            cost_usd: None,
            denied_egress: Vec::new(),
            notices: Vec::new(),
            damage: None,
            folder: None,
            ended_ms: 0,
        }
    }

    /// Whether this terminal record was written by the first release, which stored no totals.
    pub(crate) fn is_of_first_release(&self) -> bool {
        self.total_usage.is_none()
    }

    pub(crate) fn failed(error: impl Into<String>) -> Self {
        Self { error: Some(error.into()), ..Self::new(Ending::Failed) }
    }

    pub(crate) fn cancelled() -> Self {
        Self { error: Some("the task was cancelled".into()), ..Self::new(Ending::Cancelled) }
    }

    pub(crate) fn at_bound(bound: Bound) -> Self {
        let error = match bound {
            Bound::Deadline => "the deadline passed",
            Bound::ToolBudget => "the tool budget is spent",
            Bound::TokenBudget => "the token budget is spent",
            Bound::CostBudget => "the cost budget is spent",
            Bound::Attempts => "the check did not pass",
        };
        Self { stopped_by: Some(bound), ..Self::failed(error) }
    }

    pub(crate) fn of_turn(turn: &TurnResult) -> Self {
        if turn.is_error {
            return Self { misfit: turn.misfit, ..Self::failed(&turn.text) };
        }
        Self {
            result: Some(turn.text.clone()),
            structured: turn.structured.clone(),
            ..Self::new(Ending::Succeeded)
        }
    }

    /// The reply to a message that was still unanswered when its task ended like this.
    pub(crate) fn for_unanswered(&self) -> Self {
        let ending = match self.state {
            Ending::Succeeded => Self::failed("the task ended before it read this message"),
            state => {
                Self { error: self.error.clone(), stopped_by: self.stopped_by, ..Self::new(state) }
            }
        };
        let check = self.check.filter(|_| self.stopped_by == Some(Bound::Attempts));
        Self { check, ended_ms: self.ended_ms, ..ending }
    }
}

/// The three final states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// With an answer.
    Succeeded,
    /// With an error, or at a bound.
    Failed,
    /// On request.
    Cancelled,
}

/// Where a task stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Nobody drives it; a wait would.
    Resumable,
    /// Someone holds its attach lock.
    Running,
    /// Its last attach ended in a [`Pause`].
    Paused,
    /// It has a terminal record.
    #[serde(untagged)]
    Settled(Ending),
}

/// A limit that ends a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Bound {
    /// [`TaskOptions::deadline_ms`](crate::TaskOptions::deadline_ms).
    Deadline,
    /// [`TaskOptions::tool_budget`](crate::TaskOptions::tool_budget).
    ToolBudget,
    /// [`TaskOptions::token_budget`](crate::TaskOptions::token_budget).
    TokenBudget,
    /// The [`cost_budget`](crate::TaskOptions::cost_budget) of the task or of one above it.
    CostBudget,
    /// [`TaskOptions::attempts`](crate::TaskOptions::attempts).
    Attempts,
}

/// Trouble in a task's surroundings. It leaves no terminal record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[error("{error}")]
#[non_exhaustive]
pub struct Pause {
    /// What to mend.
    pub code: PauseCode,
    /// What happened.
    pub error: String,
    /// When the limit that it has met ends, in Unix milliseconds, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resets_at_ms: Option<u64>,
    /// The task that met the trouble, if that is another which this one waits for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<TaskId>,
}

impl Pause {
    /// Describes a pause.
    pub fn new(code: PauseCode, error: impl ToString) -> Self {
        Self { code, error: error.to_string(), resets_at_ms: None, origin: None }
    }

    /// Whether another agent might not meet this trouble.
    pub fn is_about_the_agent(&self) -> bool {
        matches!(self.code, PauseCode::Auth | PauseCode::Quota | PauseCode::Provider)
    }

    /// This pause of `task`, for one that waits for it.
    pub(crate) fn passed_up_from(self, task: TaskId) -> Self {
        Self { origin: self.origin.or(Some(task)), ..self }
    }
}

/// The kinds of [`Pause`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PauseCode {
    /// A missing or bad key.
    Auth,
    /// No credit.
    Quota,
    /// The provider or agent is down or not set up.
    Provider,
    /// The store cannot be written or reached.
    Storage,
    /// The workspace is missing or unusable.
    Workspace,
    /// A stored record is damaged.
    Corrupt,
    /// It needs code that this process lacks, such as a flow or a policy, or its flow's code does not fit its record.
    Program,
}

impl From<Trouble> for PauseCode {
    fn from(trouble: Trouble) -> Self {
        match trouble {
            Trouble::Auth => Self::Auth,
            Trouble::Quota => Self::Quota,
            _ => Self::Provider,
        }
    }
}

impl From<BoundaryError> for Pause {
    fn from(error: BoundaryError) -> Self {
        let code = if matches!(error, BoundaryError::Storage(_)) {
            PauseCode::Storage
        } else {
            PauseCode::Workspace
        };
        Self::new(code, error)
    }
}

impl From<EngineError> for Pause {
    fn from(error: EngineError) -> Self {
        let is_corrupt = error.is_damage() || error.is_newer() || error.is_not_found();
        Self::new(if is_corrupt { PauseCode::Corrupt } else { PauseCode::Storage }, error)
    }
}

impl From<StoreError> for Pause {
    fn from(error: StoreError) -> Self {
        EngineError::from(error).into()
    }
}

macro_rules! display_as_stored {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

display_as_stored!(Ending, State, Bound, PauseCode);
