//! The server's own waits, one a task. They belong to no request, so a client that leaves stops nothing.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use moorline_engine::{Engine, Outcome, Pause, PauseCode, Settlement, Task, WaitOptions};
use moorline_store::TaskId;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    metrics::Metrics,
    service::{Config, Refusal},
    uploads,
};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub(crate) enum Phase {
    Active,
    /// It will be tried again.
    Paused(Pause),
    Settled(Arc<Settlement>),
}

/// Its channel closes when the server stops driving the task, settled or not.
#[derive(Clone)]
pub(crate) struct Runner {
    pub(crate) phase: watch::Receiver<Phase>,
    retry_now: Arc<Notify>,
}

/// A place among the tasks that the server has taken on.
pub(crate) type Ticket = OwnedSemaphorePermit;

pub(crate) struct Runners {
    engine: Engine,
    workspace: PathBuf,
    is_replica: bool,
    pub(crate) metrics: Metrics,
    by_task: Mutex<HashMap<TaskId, Runner>>,
    tickets: Arc<Semaphore>,
    capacity: usize,
    places: Semaphore,
    tracker: TaskTracker,
    draining: CancellationToken,
    pub(crate) stop: CancellationToken,
}

impl Runners {
    pub(crate) fn new(engine: Engine, config: &Config, metrics: Metrics) -> Arc<Self> {
        let (capacity, stop) = (config.max_running + config.max_queued, CancellationToken::new());
        Arc::new(Self {
            engine,
            workspace: config.workspace.clone(),
            is_replica: config.is_replica,
            metrics,
            by_task: Mutex::default(),
            tickets: Arc::new(Semaphore::new(capacity)),
            capacity,
            places: Semaphore::new(config.max_running),
            tracker: TaskTracker::new(),
            draining: stop.child_token(),
            stop,
        })
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    pub(crate) async fn until_draining(&self) {
        self.draining.cancelled().await;
    }

    pub(crate) async fn drain(&self, grace: Duration) {
        self.draining.cancel();
        self.tracker.close();
        let _ = tokio::time::timeout(grace, self.tracker.wait()).await;
        self.stop.cancel();
        self.tracker.wait().await;
    }

    /// Runs work that must not be cut short by a client leaving.
    pub(crate) async fn detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Refusal>> + Send + 'static,
    ) -> Result<T, Refusal> {
        self.tracker.spawn(work).await.map_err(|error| Refusal::Internal(error.to_string()))?
    }

    pub(crate) fn ticket(&self) -> Result<Ticket, Refusal> {
        if self.is_draining() {
            return Err(Refusal::Draining);
        }
        Arc::clone(&self.tickets).try_acquire_owned().map_err(|_| Refusal::Full(self.capacity))
    }

    pub(crate) fn get(&self, task: TaskId) -> Option<Runner> {
        self.by_task.lock().get(&task).cloned()
    }

    /// The task's runner, with the phases so far marked as seen. If it is paused it is tried again now.
    pub(crate) fn join(&self, task: TaskId) -> Option<Runner> {
        let mut runner = self.get(task)?;
        runner.phase.mark_unchanged();
        runner.retry_now.notify_one();
        Some(runner)
    }

    pub(crate) fn start(self: &Arc<Self>, task: Task, ticket: Ticket) -> Runner {
        let mut by_task = self.by_task.lock();
        if let Some(runner) = by_task.get(&task.id) {
            return runner.clone();
        }
        let (publish, phase) = watch::channel(Phase::Active);
        let runner = Runner { phase, retry_now: Arc::default() };
        by_task.insert(task.id, runner.clone());
        let before = task.continues.and_then(|previous| by_task.get(&previous).cloned());
        let (runners, retry_now) = (Arc::clone(self), Arc::clone(&runner.retry_now));
        self.metrics.accepted.inc();
        self.tracker.spawn(async move {
            runners.run(&task, before, &publish, &retry_now).await;
            runners.by_task.lock().remove(&task.id);
            runners.metrics.accepted.dec();
            drop(ticket);
        });
        runner
    }

    async fn run(
        &self,
        task: &Task,
        before: Option<Runner>,
        publish: &watch::Sender<Phase>,
        retry_now: &Notify,
    ) {
        // The engine keeps a context in order by itself; this only keeps a waiting task from holding a place.
        if let Some(mut before) = before {
            let _ = before.phase.wait_for(|phase| !matches!(phase, Phase::Active)).await;
        }
        let mut delay = FIRST_RETRY;
        loop {
            let Some(Ok(place)) = self.draining.run_until_cancelled(self.places.acquire()).await
            else {
                return;
            };
            self.metrics.running.inc();
            let outcome = self.drive(task).await.unwrap_or_else(Outcome::Paused);
            self.metrics.running.dec();
            drop(place);
            match outcome {
                Outcome::Settled(settlement) => {
                    return drop(publish.send_replace(Phase::Settled(Arc::new(settlement))));
                }
                Outcome::Paused(pause) => publish.send_replace(Phase::Paused(pause)),
                _ => continue,
            };
            self.draining
                .run_until_cancelled(tokio::time::timeout(delay, retry_now.notified()))
                .await;
            delay = LONGEST_RETRY.min(delay * 2);
            publish.send_replace(Phase::Active);
        }
    }

    async fn drive(&self, task: &Task) -> Result<Outcome, Pause> {
        if self.is_replica {
            let fetched = uploads::fetch_missing(&self.engine, &self.workspace, task).await;
            fetched.map_err(|error| Pause::new(PauseCode::Storage, error))?;
        }
        let metrics = self.metrics.clone();
        let options = WaitOptions::new()
            .workspace(&self.workspace)
            .until(self.stop.clone().cancelled_owned())
            .observe(move |_, entry| metrics.count(&entry.record));
        Ok(self.engine.wait(task.id, options).await?)
    }
}
