use std::path::PathBuf;

use moorline_backend_http::SelectError;
use moorline_config::{ConfigError, NoHome};
use moorline_engine::EngineError;
use moorline_store::StoreError;
use moorline_workspace::WorkspaceError;

/// Why the parts could not be wired as asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or variable has a value that cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// A file that someone typed is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// There is no place for data or configuration.
    #[error(transparent)]
    NoHome(#[from] NoHome),
    /// A folder is missing or is not a folder.
    #[error("cannot use the folder {}: {cause}", path.display())]
    Folder {
        /// The folder.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// No model provider can be chosen.
    #[error(transparent)]
    Provider(#[from] SelectError),
    /// The workspace refused or failed.
    #[error(transparent)]
    Workspace(#[from] WorkspaceError),
    /// A diff, a rewind or a collection refused or failed.
    #[error(transparent)]
    Checkpoint(#[from] moorline_checkpoint::CheckpointError),
    /// Someone holds the task's attach lock.
    #[error("task {0} is running; wait for it, or cancel it, first")]
    Running(moorline_store::TaskId),
    /// The engine or its store refused or failed.
    #[error(transparent)]
    Engine(#[from] EngineError),
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::Engine(error.into())
    }
}
