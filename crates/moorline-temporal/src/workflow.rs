//! One workflow a task. It decides only where the task is driven; all state is in the store.
#![allow(
    unreachable_pub,
    missing_debug_implementations,
    reason = "the SDK's macros need public items"
)]

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::anyhow;
use moorline::Moorline;
use moorline_engine::{EngineError, Outcome, Pause, WaitOptions};
use moorline_store::{StoreError, TaskId};
use temporalio_common::RetryPolicy;
use temporalio_macros::{activities, workflow, workflow_methods};
use temporalio_sdk::{
    ActivityExecutionError, ActivityOptions, ApplicationFailure, WorkflowCancellationToken,
    WorkflowContext, WorkflowResult, WorkflowTermination,
    activities::{ActivityContext, ActivityError},
};

/// Longer than the engine's own longest wait, which then ends an attempt first.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(25 * 3600);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const HEARTBEAT: Duration = Duration::from_millis(250);

#[workflow]
#[derive(Default)]
pub struct MoorlineTask;

#[workflow_methods]
impl MoorlineTask {
    /// Takes the task and the milliseconds of silence after which its worker counts as dead. Gives its final state.
    #[run]
    pub async fn run(
        context: &mut WorkflowContext<Self>,
        input: (TaskId, u64),
    ) -> WorkflowResult<String> {
        let (task, silence_ms) = input;
        let options = || {
            let retry = RetryPolicy::builder()
                .initial_interval(FIRST_RETRY)
                .backoff_coefficient(1.5)
                .maximum_interval(LONGEST_RETRY);
            ActivityOptions::with_start_to_close_timeout(ATTEMPT_TIMEOUT)
                .heartbeat_timeout(Duration::from_millis(silence_ms))
                .retry_policy(retry.build())
        };
        match context.execute_activity(Attacher::drive, task, options().build()).await {
            Err(ActivityExecutionError::Cancelled(_)) => {
                // A token of its own, since the workflow's is already cancelled.
                let options =
                    options().cancellation_token(WorkflowCancellationToken::new()).build();
                context.execute_activity(Attacher::cancel, task, options).await?;
                Err(WorkflowTermination::cancelled())
            }
            state => Ok(state?),
        }
    }
}

type PauseObserver = Box<dyn Fn(TaskId, &Pause) + Send + Sync>;

/// The activities that drive a task on a worker. Do not rename it or the workflow: both names are in the histories of
/// running workflows.
pub struct Attacher {
    pub(crate) moorline: Moorline,
    /// Each task gets a folder here.
    pub(crate) root: PathBuf,
    pub(crate) keeps_folders: bool,
    pub(crate) on_pause: Option<PauseObserver>,
}

#[activities]
impl Attacher {
    #[activity]
    pub async fn drive(
        self: Arc<Self>,
        context: ActivityContext,
        task: TaskId,
    ) -> Result<String, ActivityError> {
        self.attach(context, task).await
    }

    #[activity]
    pub async fn cancel(
        self: Arc<Self>,
        context: ActivityContext,
        task: TaskId,
    ) -> Result<String, ActivityError> {
        self.moorline.engine().cancel(task, None).await.map_err(failure)?;
        self.attach(context, task).await
    }
}

impl Attacher {
    /// Any end but the task's own is an error, which makes Temporal try again, here or elsewhere.
    async fn attach(
        &self,
        context: ActivityContext,
        task: TaskId,
    ) -> Result<String, ActivityError> {
        let folder = self.root.join(task.to_string().replace('/', "-"));
        let withdrawn = context.clone();
        let options =
            WaitOptions::new().workspace(&folder).until(async move { withdrawn.cancelled().await });
        let heartbeat = async {
            while context.record_heartbeat(()).await.is_ok() {
                tokio::time::sleep(HEARTBEAT).await;
            }
        };
        let outcome = tokio::select! {
            outcome = self.moorline.engine().wait(task, options) => outcome.map_err(failure)?,
            () = heartbeat => return Err(anyhow!("a heartbeat could not be sent").into()),
        };
        match outcome {
            Outcome::Settled(settlement) => {
                // The store has its files. A folder that cannot be removed is no reason to drive the task again.
                if !self.keeps_folders
                    && let Err(error) = tokio::fs::remove_dir_all(&folder).await
                {
                    tracing::warn!(%error, folder = %folder.display(), "a settled task's folder stays");
                }
                Ok(settlement.state.to_string())
            }
            Outcome::Paused(pause) => {
                tracing::warn!(%task, code = %pause.code, %pause, "the task is paused, and will be tried again");
                if let Some(observer) = &self.on_pause {
                    observer(task, &pause);
                }
                Err(anyhow!("paused ({}); `moorline show {task}` says why", pause.code).into())
            }
            _ => Err(anyhow!("the worker let go of the task").into()),
        }
    }
}

fn failure(error: EngineError) -> ActivityError {
    match error {
        EngineError::Store(StoreError::NotFound(_)) => {
            ApplicationFailure::non_retryable(error).into()
        }
        error => error.into(),
    }
}
