//! What the server needs of the layer that knows about files.

use std::path::PathBuf;

use moorline_backend::async_trait;
use moorline_protocol::{
    Diff, Failure, LandRefused, Landed, RewindRefused, Rewound, TaskDetails, TaskList,
};
use moorline_store::{ListQuery, TaskId, WorkspaceKey};
use serde::{Deserialize, Serialize};

/// Looks at tasks' work, takes it back and lands it, for the MCP tools that do so. `Moorline::server` gives one, so
/// implement this only for a workspace of your own.
///
/// Each method is called once for a client's call, and several may run at once. The server has checked that the task is
/// its own, and that the served agent's capability allows the change. A future is dropped if its client cancels the
/// call. A [`ReviewRefusal`] goes to the client as the tool's error, and must mean that nothing was changed.
///
/// ```
/// use moorline_backend::async_trait;
/// use moorline_protocol::{Diff, Failure, Landed, Rewound, TaskDetails, TaskList};
/// use moorline_server::{DiffCall, LandCall, Review, ReviewRefusal, RewindCall};
/// use moorline_store::{ListQuery, TaskId, WorkspaceKey};
///
/// /// For agents that change no files.
/// struct NoFiles;
///
/// fn refused<T>() -> Result<T, ReviewRefusal> {
///     Err(ReviewRefusal::Other(Failure::new("refused", "this server does not offer that")))
/// }
///
/// #[async_trait]
/// impl Review for NoFiles {
///     async fn diff(&self, call: DiffCall) -> Result<Diff, ReviewRefusal> { Ok(Diff::new(call.task, Vec::new())) }
///     async fn list(&self, _: WorkspaceKey, _: ListQuery) -> Result<TaskList, ReviewRefusal> { refused() }
///     async fn show(&self, _: TaskId, _: usize) -> Result<TaskDetails, ReviewRefusal> { refused() }
///     async fn rewind(&self, _: RewindCall) -> Result<Rewound, ReviewRefusal> { refused() }
///     async fn land(&self, _: LandCall) -> Result<Landed, ReviewRefusal> { refused() }
/// }
/// ```
#[async_trait]
pub trait Review: Send + Sync {
    /// A page of tasks.
    ///
    /// # Errors
    /// If the store cannot be listed.
    async fn list(
        &self,
        workspace: WorkspaceKey,
        query: ListQuery,
    ) -> Result<TaskList, ReviewRefusal>;

    /// A task, with as much of its transcript's end as fits in `max_bytes`.
    ///
    /// # Errors
    /// If the task does not exist or cannot be read.
    async fn show(&self, task: TaskId, max_bytes: usize) -> Result<TaskDetails, ReviewRefusal>;

    /// What a task changed.
    ///
    /// # Errors
    /// If the task or its checkpoints cannot be read.
    async fn diff(&self, call: DiffCall) -> Result<Diff, ReviewRefusal>;

    /// Puts a task's files back.
    ///
    /// # Errors
    /// [`ReviewRefusal::Rewind`] if later changes are in the way, and `Other` for any other reason.
    async fn rewind(&self, call: RewindCall) -> Result<Rewound, ReviewRefusal>;

    /// Lands an isolated task's changes.
    ///
    /// # Errors
    /// [`ReviewRefusal::Land`] for a conflict or a failed check, and `Other` for any other reason.
    async fn land(&self, call: LandCall) -> Result<Landed, ReviewRefusal>;
}

/// The object that a client gets when nothing was done.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum ReviewRefusal {
    /// Later changes are in the way.
    Rewind(Box<RewindRefused>),
    /// There is a conflict, or the check failed.
    Land(Box<LandRefused>),
    /// Any other reason.
    Other(Failure),
}

/// The arguments of `diff_task`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DiffCall {
    /// The task.
    pub task: TaskId,
    /// Leaves out the patches.
    #[serde(default)]
    pub stat: bool,
    /// Includes the changes that may be someone else's.
    #[serde(default)]
    pub unsure: bool,
    /// Takes only these, unless there are none. They are a client's, and may lead anywhere.
    #[serde(default)]
    pub paths: Vec<PathBuf>,
}

/// The arguments of `rewind_task`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RewindCall {
    /// The task.
    pub task: TaskId,
    /// The turn before which to stop; the first if `None`.
    pub to_turn: Option<u32>,
    /// Touches nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// Overwrites later changes.
    #[serde(default)]
    pub force: bool,
    /// Leaves alone what may be someone else's.
    #[serde(default)]
    pub skip_unsure: bool,
    /// Reverses the last rewind.
    #[serde(default)]
    pub undo: bool,
    /// Reverses the last undo.
    #[serde(default)]
    pub redo: bool,
    /// As [`DiffCall::paths`].
    #[serde(default)]
    pub paths: Vec<PathBuf>,
}

/// The arguments of `land_task`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct LandCall {
    /// The task.
    pub task: TaskId,
    /// Makes one commit on this branch instead.
    pub branch: Option<String>,
    /// That commit's message.
    pub message: Option<String>,
    /// First runs the served agent's own check. A client cannot name a command, since no rule or hook would judge it.
    #[serde(default)]
    pub check: bool,
    /// Touches nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// Reverses the last landing.
    #[serde(default)]
    pub undo: bool,
    /// As [`DiffCall::paths`].
    #[serde(default)]
    pub paths: Vec<PathBuf>,
}
