//! The one error type of this crate.

use std::path::PathBuf;

use crate::http::SelectError;
use moorline_checkpoint::CheckpointError;
use moorline_config::{ConfigError, NoHome};
use moorline_engine::{EngineError, Pause};
use moorline_store::{StoreError, TaskId};
use moorline_workspace::WorkspaceError;

/// Why the parts could not be wired as asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or variable has a value that cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// Settings cannot be stored with a task, or what is stored is not settings.
    #[error("the task's settings cannot be stored or read: {0}")]
    Settings(#[source] serde_json::Error),
    /// A later release gave the task a setting that this one would have to ignore.
    #[error("the task needs the setting `{0}`, which this version does not know; upgrade Moorline")]
    NewerSetting(String),
    /// Work that was handed to another thread panicked, or the runtime is shutting down.
    #[error("an internal error stopped the work: {0}")]
    Internal(#[from] tokio::task::JoinError),
    /// A file that someone typed is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// There is no place for data or configuration.
    #[error(transparent)]
    NoHome(#[from] NoHome),
    /// A folder is missing or is not a folder.
    #[error("cannot use the folder {}: {cause}", path.display())]
    #[non_exhaustive]
    Folder {
        /// The folder.
        path: PathBuf,
        /// What the system said.
        #[source]
        cause: std::io::Error,
    },
    /// No model provider can be chosen.
    #[error(transparent)]
    Provider(#[from] SelectError),
    /// The workspace refused or failed.
    #[error(transparent)]
    Workspace(#[from] WorkspaceError),
    /// Someone holds the task's attach lock.
    #[error("task {0} is running; wait for it, or cancel it, first")]
    Running(TaskId),
    /// Its changes cannot land yet, or with a shared store the next attach would bring the rewound files back.
    #[error("task {0} has not settled; wait for it, or cancel it, first")]
    Unsettled(TaskId),
    /// A checkpoint, a rewind or a transfer of files was refused or failed.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// A private folder could not be made, or its changes did not land.
    #[error(transparent)]
    Checkout(#[from] moorline_checkout::CheckoutError),
    /// With this task's journal, the run is more than a script may hold.
    #[error("the run is larger than the 256 MiB that a script may hold, at task {0}")]
    TooLargeForScript(TaskId),
    /// The task has no folder of its own.
    #[error("task {0} was not isolated, so its changes are in the folder that it ran in already")]
    NotIsolated(TaskId),
    /// The check that was to pass before a landing did not. Nothing was touched.
    #[error("the check failed on the merged files, so nothing was touched")]
    #[non_exhaustive]
    Check {
        /// What it printed.
        output: String,
    },
    /// The task that was to mend a conflict or a failed check did not succeed.
    #[error("task {task} was to mend what kept the changes from landing, but {why}")]
    #[non_exhaustive]
    Unresolved {
        /// That task.
        task: TaskId,
        /// How it stands.
        why: String,
    },
    /// Deleting the task would lose work.
    #[error("task {0} has changes that have not landed; land them, or add --force")]
    Unlanded(TaskId),
    /// The task was to go on in another folder, but its files never reached the shared store.
    #[error("the store has no files of task {task}, so it can run only in {}", workspace.display())]
    #[non_exhaustive]
    NoFiles {
        /// The task.
        task: TaskId,
        /// Where it was spawned.
        workspace: PathBuf,
    },
    /// A task's files could not be saved to the shared store.
    #[error(transparent)]
    Unsaved(#[from] Pause),
    /// No task fits a [`Handle`](crate::Handle).
    #[error("{0}")]
    NoTask(String),
    /// The id is of no conversation in the folder.
    #[error("there is no conversation `{0}` in this folder")]
    NoConversation(String),
    /// A flow gave no result.
    #[error(transparent)]
    Flow(#[from] moorline_flow::RunError),
    /// The engine or its store refused or failed.
    #[error(transparent)]
    Engine(#[from] EngineError),
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::Engine(error.into())
    }
}
