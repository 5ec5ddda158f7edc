//! What `land` prints. Paths are relative to the task's folder.

use moorline_store::TaskId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::PathChange;

/// Where a task's changes are after `land`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LandState {
    /// They are at the destination, or with `dry_run` would be.
    Landed,
    /// They have been taken out of it again, or with `dry_run` would be.
    Undone,
}

/// A landing, or its undoing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Landed {
    /// The task.
    pub task: TaskId,
    /// Which of the two it was.
    pub state: LandState,
    /// Whether nothing was touched.
    pub dry_run: bool,
    /// The files that changed at the destination. There are none if the changes had landed already.
    pub paths: Vec<PathChange>,
    /// The branch, if it was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// The commit that holds the changes, or that an undo has put the branch back at.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// The task that went on from this one to resolve a conflict or a failed check.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolved_by: Option<TaskId>,
    /// What else the user should know.
    pub notices: Vec<String>,
}

impl Landed {
    /// A landing that changed nothing. Set the other fields directly.
    pub fn new(task: TaskId, state: LandState) -> Self {
        Self {
            task,
            state,
            dry_run: false,
            paths: Vec::new(),
            branch: None,
            commit: None,
            resolved_by: None,
            notices: Vec::new(),
        }
    }
}

/// A landing that changed nothing, because of a conflict or a failed check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct LandRefused {
    /// The task.
    pub task: TaskId,
    /// What went wrong, for a person.
    pub error: String,
    /// `conflict` or `check`.
    pub code: String,
    /// The files that both the task and someone else have changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conflicts: Vec<String>,
    /// What the check printed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
}

impl LandRefused {
    /// Describes a conflict.
    pub fn conflict(task: TaskId, error: impl Into<String>, conflicts: Vec<String>) -> Self {
        Self { task, error: error.into(), code: "conflict".into(), conflicts, output: None }
    }

    /// Describes a failed check.
    pub fn check(task: TaskId, error: impl Into<String>, output: String) -> Self {
        Self {
            task,
            error: error.into(),
            code: "check".into(),
            conflicts: Vec::new(),
            output: Some(output),
        }
    }
}
