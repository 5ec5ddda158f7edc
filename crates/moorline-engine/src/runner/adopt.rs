//! Taking on the tasks that an earlier process, or another one, left unsettled.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use moorline_store::{Created, TaskId, WorkspaceKey};

use super::{Runner, RunnerError, RunnerState};
use crate::{EngineError, Task, error::if_found};

const SOON: Duration = Duration::from_secs(1);
/// How often a runner with no peers looks. Nobody abandons tasks to it, and looking is costly, since the file store
/// opens every task.
const SELDOM: Duration = Duration::from_secs(300);

impl Runner {
    /// From now until it drains, takes on the unsettled tasks of `workspace` for which `is_ours` holds, oldest first. It
    /// looks at once, and then every second [among peers](super::RunnerBuilder::among_peers) or every five minutes alone.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn adopt(
        &self,
        workspace: WorkspaceKey,
        is_ours: impl Fn(&Task) -> bool + Send + Sync + 'static,
    ) {
        let runner = Arc::clone(&self.shared);
        self.shared.tracker.spawn(async move {
            let keep_looking = async {
                loop {
                    let is_done = runner.adopt_all(workspace, &is_ours).await;
                    tokio::time::sleep(if is_done && !runner.has_peers { SELDOM } else { SOON })
                        .await;
                }
            };
            runner.draining.run_until_cancelled(keep_looking).await;
        });
    }
}

impl RunnerState {
    /// False if some had to be left for later.
    async fn adopt_all(
        self: &Arc<Self>,
        workspace: WorkspaceKey,
        is_ours: &impl Fn(&Task) -> bool,
    ) -> bool {
        let report = |error: &EngineError| {
            tracing::warn!(%error, "cannot look for abandoned tasks");
            self.adoption_errors.fetch_add(1, Ordering::Relaxed);
        };
        let Ok(unsettled) = self.engine.tasks(workspace, true).await.inspect_err(report) else {
            return false;
        };
        let mut is_done = true;
        for id in unsettled.into_iter().rev().filter(|id| !self.runs.lock().contains_key(id)) {
            match self.abandoned(id, is_ours).await.inspect_err(report) {
                Ok(Some(task)) => match self.ticket() {
                    Ok(ticket) => {
                        self.start(task, Created::Existing, ticket);
                    }
                    Err(RunnerError::Draining) => return true,
                    Err(_) => return false,
                },
                Ok(None) => {}
                // One task that cannot be read must not keep the others from resuming.
                Err(error) => is_done &= error.is_about_one_task(),
            }
        }
        is_done
    }

    async fn abandoned(
        &self,
        id: TaskId,
        is_ours: &impl Fn(&Task) -> bool,
    ) -> Result<Option<Task>, EngineError> {
        // A lone runner waits on a held task too, since it will not look again soon.
        if self.has_peers && if_found(self.engine.store.is_attached(id).await)? != Some(false) {
            return Ok(None);
        }
        Ok(if_found(self.engine.task(id).await)?.filter(is_ours))
    }
}
