use std::path::PathBuf;

use moorline_backend_http::SelectError;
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
    /// With a shared store, the next attach would bring the rewound files back.
    #[error("task {0} has not settled; wait for it, or cancel it, first")]
    Unsettled(TaskId),
    /// A checkpoint, a rewind or a transfer of files was refused or failed.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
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
    /// The engine or its store refused or failed.
    #[error(transparent)]
    Engine(#[from] EngineError),
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::Engine(error.into())
    }
}
