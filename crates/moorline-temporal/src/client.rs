//! Starting and cancelling workflows. A workflow's id is its task's handle.

use std::fmt;

use moorline::Moorline;
use moorline_engine::{Engine, Settlement};
use moorline_store::TaskId;
use temporalio_client::{
    Client, WorkflowCancelOptions, WorkflowGetResultOptions, WorkflowIdConflictPolicy,
    WorkflowStartOptions,
};

use crate::{Error, error::require_shared_store, workflow::MoorlineTask};

/// Hands a stored task to the workers of `queue`. Doing so twice is harmless.
///
/// `moorline` has the task's store, and its [lease](Moorline::lease) says how soon a silent worker counts as dead.
///
/// # Errors
/// [`Error::StoreNotShared`] with the file store, and [`Error::Start`] if Temporal does not start the workflow. Also if
/// the task cannot be read or the lease is not valid.
pub async fn submit(
    moorline: &Moorline,
    client: &Client,
    queue: &str,
    task: TaskId,
) -> Result<Submission, Error> {
    require_shared_store(moorline)?;
    // Temporal needs over a second to place a task again, so it begins just before the lease runs out.
    let lease_ms = moorline.lease()?.as_millis() as u64;
    let silence_ms = if lease_ms >= 3000 { lease_ms - 1000 } else { lease_ms };
    let engine = moorline.engine().clone();
    engine.task(task).await?;
    let options = WorkflowStartOptions::new(queue, task.to_string())
        .id_conflict_policy(WorkflowIdConflictPolicy::UseExisting);
    let started = client.start_workflow(MoorlineTask::run, (task, silence_ms), options.build());
    started.await.map_err(|cause| Error::Start(cause.into()))?;
    Ok(Submission { engine, client: client.clone(), task })
}

/// Cancels a task's workflow. A worker then cancels the task.
///
/// # Errors
/// [`Error::Cancel`] if Temporal cannot be reached or has no such workflow.
pub async fn cancel(client: &Client, task: TaskId) -> Result<(), Error> {
    let workflow = client.get_workflow_handle::<MoorlineTask>(task.to_string());
    let cancelled = workflow.cancel(WorkflowCancelOptions::default()).await;
    cancelled.map_err(|cause| Error::Cancel(cause.into()))
}

/// A task that the workers have been given. Dropping this leaves it to them.
pub struct Submission {
    engine: Engine,
    client: Client,
    task: TaskId,
}

impl Submission {
    /// Waits until a worker has settled the task. Unlike [`Engine::wait`], it never drives the task itself.
    ///
    /// # Errors
    /// [`Error::Workflow`] or [`Error::NotSettled`] if the wait for the workflow ends and the task has not settled.
    /// Also if the store cannot be read.
    pub async fn settled(&self) -> Result<Settlement, Error> {
        let workflow = self.client.get_workflow_handle::<MoorlineTask>(self.task.to_string());
        let ended = workflow.get_result(WorkflowGetResultOptions::default()).await;
        // A cancelled workflow has no result, but its task has a state.
        match (self.engine.settlement(self.task).await?, ended) {
            (Some(settlement), _) => Ok(settlement),
            (None, Err(cause)) => Err(Error::Workflow(cause.into())),
            (None, Ok(_)) => Err(Error::NotSettled(self.task)),
        }
    }
}

impl fmt::Debug for Submission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submission").field("task", &self.task).finish_non_exhaustive()
    }
}
