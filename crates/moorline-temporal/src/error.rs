//! The errors of hosting, submitting and cancelling tasks.

use std::{io, path::PathBuf};

use moorline::Moorline;
use moorline_engine::EngineError;
use moorline_store::TaskId;
use temporalio_client::errors::{
    WorkflowGetResultError, WorkflowInteractionError, WorkflowStartError,
};
use temporalio_sdk::WorkflowRegistrationError;

/// Why tasks could not be hosted, or one could not be submitted, awaited or cancelled.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// With the file store, a task's files would not reach its worker.
    #[error("set MOORLINE_STORE to the postgres:// URL that the workers share")]
    StoreNotShared,
    /// The root of the tasks' folders cannot be made.
    #[error("cannot use the folder {}: {cause}", path.display())]
    #[non_exhaustive]
    Folder {
        /// The folder.
        path: PathBuf,
        /// The cause.
        #[source]
        cause: io::Error,
    },
    /// The worker already has a workflow named `MoorlineTask`.
    #[error(transparent)]
    Register(#[from] WorkflowRegistrationError),
    /// Temporal did not start the workflow. The task is still stored, and can be submitted again.
    #[error(transparent)]
    Start(Box<WorkflowStartError>),
    /// The workflow ended before its task did, or Temporal could not be asked.
    #[error(transparent)]
    Workflow(Box<WorkflowGetResultError>),
    /// Temporal did not take the cancellation.
    #[error(transparent)]
    Cancel(Box<WorkflowInteractionError>),
    /// The workflow has completed, but this store has no end for its task.
    #[error("the workflow has completed, but task {0} has not settled in this store")]
    NotSettled(TaskId),
    /// The task could not be read.
    #[error(transparent)]
    Engine(#[from] EngineError),
    /// The lease is not valid, or the `Moorline` already has another root.
    #[error(transparent)]
    Moorline(#[from] moorline::Error),
}

pub(crate) fn require_shared_store(moorline: &Moorline) -> Result<(), Error> {
    if moorline.shares_store() { Ok(()) } else { Err(Error::StoreNotShared) }
}
