//! The calls with which an engine tells a workspace that turns begin and end.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::CallActivity;

/// How an engine tells a workspace that turns begin and end, whichever backend runs them. A workspace takes its
/// checkpoints and runs its hooks here.
///
/// The engine calls [`before_turn`](Self::before_turn), runs the agent, and calls [`after_turn`](Self::after_turn).
/// After a pause or a crash either call may come again for the same turn, from another process.
///
/// ```
/// use moorline_backend::{BoundaryError, TurnBoundary, TurnEnd, TurnOpening, TurnReport, TurnStart, async_trait};
///
/// struct HouseRules;
///
/// #[async_trait]
/// impl TurnBoundary for HouseRules {
///     async fn before_turn(&self, _turn: &TurnStart) -> Result<TurnOpening, BoundaryError> {
///         let mut opening = TurnOpening::default();
///         opening.context.push("Run the tests before you answer.".into());
///         Ok(opening)
///     }
///
///     async fn after_turn(&self, _turn: &TurnEnd) -> Result<TurnReport, BoundaryError> {
///         Ok(TurnReport::default())
///     }
/// }
/// ```
#[async_trait]
pub trait TurnBoundary: Send + Sync {
    /// Called before the agent may act, in a fresh turn and in a resumed one. The future is dropped if the task is
    /// stopped meanwhile.
    ///
    /// # Errors
    /// If the workspace cannot host the turn now. The task pauses.
    async fn before_turn(&self, turn: &TurnStart) -> Result<TurnOpening, BoundaryError>;

    /// Called once the agent has stopped, whatever the outcome, even if `before_turn` failed or was dropped. The engine
    /// waits for it although the task has been told to stop.
    ///
    /// # Errors
    /// If the workspace cannot record the turn. A turn that has its result pauses the task, and is ended again at the
    /// next attach. For a turn that was cut short, the error is only logged.
    async fn after_turn(&self, turn: &TurnEnd) -> Result<TurnReport, BoundaryError>;

    /// Called when the agent has answered and the engine is about to run the task's check. Whatever
    /// [`after_turn`](Self::after_turn) would do to the files belongs here instead, so that the check sees it. The
    /// future is dropped if the task is stopped meanwhile.
    ///
    /// With `false` the check is skipped, and `after_turn` must then ask for another turn with
    /// [`go_on`](TurnReport::go_on).
    async fn accepts_answer(&self) -> bool {
        true
    }

    /// The folder that it records, in canonical form. An engine pauses a task of another folder. `None` suits any task.
    fn watches(&self) -> Option<&Path> {
        None
    }

    /// Whether it wants [`on_call`](Self::on_call). A wrapper passes on both or neither.
    fn follows_calls(&self) -> bool {
        false
    }

    /// Called as the agent's own calls start and stop, in a turn that [tells of them](TurnStart::tells_of_calls). The
    /// session is not read meanwhile.
    ///
    /// # Errors
    /// If the activity cannot be recorded. The call must then not run, so the task pauses.
    async fn on_call(&self, _activity: &CallActivity) -> Result<(), BoundaryError> {
        Ok(())
    }

    /// Asked after each event that leaves no call open, so it must be cheap. A reason ends the turn as failed.
    fn wants_to_stop(&self) -> Option<String> {
        None
    }
}

/// The workspace cannot host the turn now.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BoundaryError {
    /// The workspace is missing, draining or otherwise unusable.
    #[error("{0}")]
    Workspace(String),
    /// What it had to record could not be written.
    #[error("{0}")]
    Storage(String),
}

/// A turn that is about to run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TurnStart {
    /// Counts from 1.
    pub number: u32,
    /// The user's words.
    pub prompt: String,
    /// The model, where known.
    pub model: Option<String>,
    /// How many messages the conversation already holds.
    pub message_count: usize,
    /// Whether the agent has already begun this turn, in a session that was cut off.
    pub resumed: bool,
    /// Turns always-approve mode on or off; `None` leaves it as it is.
    pub always_approve: Option<bool>,
    /// Whether [`TurnBoundary::on_call`] will hear of every call that the agent runs by itself.
    pub tells_of_calls: bool,
}

impl TurnStart {
    /// A fresh turn. Set the other fields directly.
    pub fn new(number: u32, prompt: impl Into<String>) -> Self {
        Self { number, prompt: prompt.into(), ..Self::default() }
    }
}

/// What the workspace says before a turn.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TurnOpening {
    /// Text for the model, to go with the prompt of a fresh turn.
    pub context: Vec<String>,
    /// Set when a guard refuses the prompt; the turn then fails with this reason.
    pub blocked: Option<String>,
    /// Text for the user.
    pub notices: Vec<String>,
    /// For [`SessionSpec::process_log`](crate::SessionSpec::process_log).
    pub process_log: Option<PathBuf>,
}

/// A turn that has stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TurnEnd {
    /// As in [`TurnStart::number`].
    pub number: u32,
    /// How it stopped.
    pub outcome: TurnOutcome,
}

impl TurnEnd {
    /// Describes the end of a turn.
    pub fn new(number: u32, outcome: TurnOutcome) -> Self {
        Self { number, outcome }
    }
}

/// How a turn stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TurnOutcome {
    /// With an answer.
    Completed,
    /// From outside. Under the categories `paused` and `detached` the same turn may be resumed later.
    Cancelled {
        /// A short word, such as `user`, `deadline` or `paused`.
        category: String,
        /// More detail.
        context: Option<String>,
    },
    /// With an error.
    Failed,
}

/// What the workspace recorded about a turn.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct TurnReport {
    /// Text for the user.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notices: Vec<String>,
    /// The `HOST:PORT` targets that the egress proxy refused.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub denied_egress: Vec<String>,
    /// Names the checkpoint taken after the turn, if one was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// Set when a guard is not content with the answer. The agent gets this as another turn, and the messages of this
    /// one are answered by that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub go_on: Option<String>,
}
