//! What `diff`, `rewind` and `gc` print. Paths are relative to the task's folder.

use moorline_store::TaskId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What `diff` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Diff {
    /// The task.
    pub task: TaskId,
    /// What its agent changed, less what was rewound.
    pub files: Vec<FileChange>,
    /// The files with changes that may be someone else's. `--unsure` adds those changes to `files`.
    #[serde(default)]
    pub unsure: Vec<String>,
    /// Whether the agent changed more than was recorded.
    #[serde(default)]
    pub incomplete: bool,
    /// Why it did.
    #[serde(default)]
    pub notices: Vec<String>,
}

impl Diff {
    /// Describes a task's changes.
    pub fn new(task: TaskId, files: Vec<FileChange>) -> Self {
        Self { task, files, unsure: Vec::new(), incomplete: false, notices: Vec::new() }
    }
}

/// How one file differs. Start from `default()` and set fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FileChange {
    /// The file.
    pub path: String,
    /// Such as `added`, `modified` or `deleted`.
    pub change: String,
    /// How many lines were added.
    pub added: usize,
    /// How many lines were removed.
    pub removed: usize,
    /// Whether it is not text.
    pub binary: bool,
    /// The change as `git apply` takes it. `--stat` leaves it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patch: Option<String>,
}

/// What `rewind` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Rewound {
    /// The task.
    pub task: TaskId,
    /// The turn before which the rewind stops.
    pub to_turn: u32,
    /// Whether this reversed the last rewind.
    pub undo: bool,
    /// Whether this reversed the last undo.
    #[serde(default)]
    pub redo: bool,
    /// Whether some of the agent's changes were never recorded or cannot be reversed, and stay. The notices say which.
    #[serde(default)]
    pub incomplete: bool,
    /// Whether nothing was touched.
    pub dry_run: bool,
    /// The files and folders that were put back.
    pub paths: Vec<PathChange>,
    /// Which of `HEAD`, `index`, `operation in progress` and the branches moved.
    pub git: Vec<String>,
    /// The conflicts that were overwritten by force.
    pub forced: Vec<String>,
    /// What the agent touched that the checkpoints left out, and so stays as it is.
    pub skipped: Vec<SkippedPath>,
    /// What else the user should know.
    pub notices: Vec<String>,
}

impl Rewound {
    /// A rewind that changed nothing. Set the other fields directly.
    pub fn new(task: TaskId, to_turn: u32) -> Self {
        Self {
            task,
            to_turn,
            undo: false,
            redo: false,
            incomplete: false,
            dry_run: false,
            paths: Vec::new(),
            git: Vec::new(),
            forced: Vec::new(),
            skipped: Vec::new(),
            notices: Vec::new(),
        }
    }
}

/// What a rewind did to one path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PathChange {
    /// The file or folder.
    pub path: String,
    /// Such as `added`, `modified` or `deleted`.
    pub change: String,
}

impl PathChange {
    /// Describes a change.
    pub fn new(path: impl Into<String>, change: impl Into<String>) -> Self {
        Self { path: path.into(), change: change.into() }
    }
}

/// A path that a rewind did not touch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SkippedPath {
    /// The file or folder.
    pub path: String,
    /// Why, as one word, such as `ignored`.
    pub reason: String,
}

impl SkippedPath {
    /// Describes a path that was left out.
    pub fn new(path: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { path: path.into(), reason: reason.into() }
    }
}

/// What `rewind` prints when it would overwrite later changes. Nothing was touched.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct RewindRefused {
    /// The task.
    pub task: TaskId,
    /// What went wrong, for a person.
    pub error: String,
    /// Always `conflict`.
    pub code: String,
    /// What has been changed since, or may be someone else's.
    pub conflicts: Vec<String>,
    /// Those of them of which it is only unsure whose they are.
    #[serde(default)]
    pub unsure: Vec<String>,
}

impl RewindRefused {
    /// Describes a refusal.
    pub fn new(task: TaskId, error: impl Into<String>, conflicts: Vec<String>) -> Self {
        Self { task, error: error.into(), code: "conflict".into(), conflicts, unsure: Vec::new() }
    }
}

/// What `gc` prints. Start from `default()` and set fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Collected {
    /// The tasks that were deleted, or would be.
    pub tasks: Vec<TaskId>,
    /// The tasks that are kept because they have changes that have not landed.
    #[serde(default)]
    pub unlanded: Vec<TaskId>,
    /// How many objects went from the checkpoints.
    pub objects: usize,
    /// How much smaller the checkpoints became.
    pub bytes: u64,
    /// Whether nothing was deleted.
    pub dry_run: bool,
    /// Why tasks were left, such as that they cannot be read.
    #[serde(default)]
    pub notices: Vec<String>,
}
