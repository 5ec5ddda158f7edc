//! Driving many tasks in one process.

mod adopt;
mod place;
mod run;

use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use moorline_backend::async_trait;
use moorline_store::{Created, TaskId};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};
use tracing::Instrument;

pub(crate) use self::place::Place;
pub use self::run::Run;
use crate::{
    Cancellation, Engine, EngineError, Entry, Outcome, Pause, Task, TaskRequest, WaitOptions,
    wait::Observer,
};

/// How long [`Runner::cancel`] waits for a task to stop.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

/// Drives tasks in the background: a bounded number at once, each conversation in order, and a paused task again after
/// 2 s, doubling up to five minutes. A task that waits for an approval or for another process lets others run meanwhile.
///
/// The tasks belong to no caller, so dropping a future or a [`Run`] stops nothing. Dropping the last clone of the runner
/// stops them all, and they stay resumable; [`drain`](Self::drain) also waits for that.
///
/// ```
/// # use std::sync::Arc;
/// # use moorline_backend_mock::{MockBackend, Script};
/// use moorline_engine::{Engine, Outcome, Rig, Runner, TaskRequest};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let store = Arc::new(moorline_store::FileStore::new(folder.path()));
/// # let backend = Arc::new(MockBackend::with_scripts([Script::text("done")]));
/// let engine = Engine::new(store, Arc::new(Rig::new(backend)));
/// let runner = Runner::builder(engine).capacity(8, 100).build();
///
/// let mut run = runner.spawn(TaskRequest::new(folder.path(), "fix the build")).await?;
/// assert!(matches!(run.next_stop().await?, Outcome::Settled(_)));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Runner {
    shared: Arc<RunnerState>,
    _stop_on_drop: Arc<DropGuard>,
}

/// The runner's state. Background work holds this and not the [`Runner`], so that dropping the last `Runner` still
/// stops it.
struct RunnerState {
    engine: Engine,
    workspace: Option<PathBuf>,
    observer: Option<Observer>,
    preparation: Option<Arc<dyn Preparation>>,
    has_peers: bool,
    runs: Mutex<HashMap<TaskId, Run>>,
    /// One for each task that has been taken on, running or not.
    tickets: Arc<Semaphore>,
    capacity: usize,
    places: Arc<Semaphore>,
    max_running: usize,
    refused: AtomicU64,
    adoption_errors: AtomicU64,
    tracker: TaskTracker,
    draining: CancellationToken,
    stop: CancellationToken,
}

/// Brings to this machine what a task needs and another machine may have received, such as a client's files. Give one
/// to [`RunnerBuilder::preparation`].
///
/// Any method may be called again for the same thing, and is dropped if the task is stopped.
///
/// ```
/// use moorline_backend::async_trait;
/// use moorline_engine::{Pause, PauseCode, Preparation, Task};
/// use serde_json::Value;
/// # async fn download(_: &Value) -> std::io::Result<()> { Ok(()) }
///
/// struct Attachments;
///
/// #[async_trait]
/// impl Preparation for Attachments {
///     async fn before_attach(&self, task: &Task) -> Result<(), Pause> {
///         self.before_message(task, &task.annotations).await
///     }
///
///     async fn before_message(&self, _task: &Task, annotations: &Value) -> Result<(), Pause> {
///         download(&annotations["files"]).await.map_err(|error| Pause::new(PauseCode::Storage, error))
///     }
/// }
/// ```
#[async_trait]
pub trait Preparation: Send + Sync {
    /// Called before an attach runs its first turn, once the earlier tasks of the conversation have settled.
    ///
    /// # Errors
    /// If what the task needs cannot be fetched. The task pauses.
    async fn before_attach(&self, task: &Task) -> Result<(), Pause>;

    /// Called before a message that was [annotated](crate::Message::annotated) like this begins its turn, and before
    /// the agent hears [such an answer](Engine::approve_annotated).
    ///
    /// # Errors
    /// If what the task needs cannot be fetched. The task pauses.
    async fn before_message(&self, task: &Task, annotations: &Value) -> Result<(), Pause>;

    /// Called after either of those for a task with a [private folder](crate::Rig::folder), once that is there. A
    /// message has its `annotations`.
    ///
    /// # Errors
    /// If what the task needs cannot be fetched. The task pauses.
    async fn in_private_folder(
        &self,
        _task: &Task,
        _folder: &Path,
        _annotations: Option<&Value>,
    ) -> Result<(), Pause> {
        Ok(())
    }
}

/// Why a runner did not take or finish a task.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunnerError {
    /// The runner is stopping.
    #[error("the runner is shutting down; its tasks stay resumable")]
    Draining,
    /// It already has this many tasks.
    #[error("there are already {0} tasks running or queued; try again later")]
    Full(usize),
    /// The engine refused or failed.
    #[error(transparent)]
    Engine(#[from] EngineError),
    /// The work panicked, or the runtime is shutting down.
    #[error("an internal error stopped the work: {0}")]
    Internal(#[from] tokio::task::JoinError),
}

/// A runner's figures at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunnerStats {
    /// The tasks that it has taken on: running, queued, parked or paused.
    pub unsettled: usize,
    /// Those that hold a place.
    pub running: usize,
    /// How many new tasks it has refused because it was full.
    pub refused: u64,
    /// How often it could not list or read the tasks to [adopt](Runner::adopt).
    pub adoption_errors: u64,
}

/// Settings for a [`Runner`].
#[must_use]
pub struct RunnerBuilder {
    engine: Engine,
    workspace: Option<PathBuf>,
    observer: Option<Observer>,
    preparation: Option<Arc<dyn Preparation>>,
    has_peers: bool,
    max_running: usize,
    max_queued: usize,
}

impl RunnerBuilder {
    /// How many tasks run at once (by default 1,024), and how many more may wait (4,096) before new ones are refused.
    pub fn capacity(self, running: u32, queued: u32) -> Self {
        Self { max_running: running.max(1) as usize, max_queued: queued as usize, ..self }
    }

    /// Runs every task in this folder, and not in the one that it names.
    pub fn workspace(self, folder: impl Into<PathBuf>) -> Self {
        Self { workspace: Some(folder.into()), ..self }
    }

    /// As [`WaitOptions::observe`], for all its tasks.
    pub fn observe(self, observer: impl Fn(TaskId, &Entry) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// Sets what is done on this machine before a task runs.
    pub fn preparation(self, preparation: Arc<dyn Preparation>) -> Self {
        Self { preparation: Some(preparation), ..self }
    }

    /// Says that other runners [adopt](Runner::adopt) the same tasks, so that it leaves theirs alone until they stop.
    pub fn among_peers(self) -> Self {
        Self { has_peers: true, ..self }
    }

    /// A runner with no tasks yet.
    pub fn build(self) -> Runner {
        let Self { engine, workspace, observer, preparation, has_peers, max_running, max_queued } =
            self;
        let max_running = max_running.min(Semaphore::MAX_PERMITS);
        let capacity = max_running.saturating_add(max_queued).min(Semaphore::MAX_PERMITS);
        let stop = CancellationToken::new();
        let shared = RunnerState {
            engine,
            workspace,
            observer,
            preparation,
            has_peers,
            runs: Mutex::default(),
            tickets: Arc::new(Semaphore::new(capacity)),
            capacity,
            places: Arc::new(Semaphore::new(max_running)),
            max_running,
            refused: AtomicU64::new(0),
            adoption_errors: AtomicU64::new(0),
            tracker: TaskTracker::new(),
            draining: stop.child_token(),
            stop: stop.clone(),
        };
        Runner { shared: Arc::new(shared), _stop_on_drop: Arc::new(stop.drop_guard()) }
    }
}

impl Runner {
    /// Starts from the engine that the tasks run on.
    pub fn builder(engine: Engine) -> RunnerBuilder {
        RunnerBuilder {
            engine,
            workspace: None,
            observer: None,
            preparation: None,
            has_peers: false,
            max_running: 1024,
            max_queued: 4096,
        }
    }

    /// The engine.
    pub fn engine(&self) -> &Engine {
        &self.shared.engine
    }

    /// Records a task and drives it. A request [with the handle](TaskRequest::with_id) of an existing task joins that one.
    ///
    /// # Errors
    /// [`RunnerError::Full`] and [`RunnerError::Draining`] before anything is stored, or the engine's own.
    pub async fn spawn(&self, request: TaskRequest) -> Result<Run, RunnerError> {
        if let Some(run) = request.id.and_then(|id| self.shared.join(id)) {
            return Ok(run);
        }
        let (ticket, runner) = (self.shared.ticket_for_new_task()?, Arc::clone(&self.shared));
        // This runs as its own Tokio task, so that a caller who leaves cannot leave the task stored and not driven.
        let spawning = async move {
            // A new task is not read back, since an error after it is stored would report as refused a task that will
            // run.
            let (task, created) = runner.engine.record_task(request).await?;
            let task = match created {
                Created::New => task,
                Created::Existing => runner.engine.task(task.id).await?,
            };
            Ok(runner.start(task, created, ticket))
        };
        self.shared.tracker.spawn(spawning.in_current_span()).await?
    }

    /// Fails as [`spawn`](Self::spawn) would if it has no room, for a caller that has costly work to do before spawning.
    ///
    /// # Errors
    /// [`RunnerError::Full`] or [`RunnerError::Draining`].
    pub fn require_room(&self) -> Result<(), RunnerError> {
        self.shared.ticket_for_new_task().map(drop)
    }

    /// Sees that a stored task is driven. If it is paused here, it is tried again now.
    ///
    /// # Errors
    /// [`RunnerError::Full`] or [`RunnerError::Draining`], unless the runner has the task already.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn drive(&self, task: &Task) -> Result<Run, RunnerError> {
        match self.shared.join(task.id) {
            Some(run) => Ok(run),
            None => Ok(self.shared.start(task.clone(), Created::Existing, self.shared.ticket()?)),
        }
    }

    /// The task's run, if this runner has it. Nothing is tried again.
    pub fn get(&self, task: TaskId) -> Option<Run> {
        self.shared.runs.lock().get(&task).cloned()
    }

    /// Cancels a task and sees it settle, without its having to wait for a place. [`Cancellation::Requested`] if it has
    /// not stopped after 10 s.
    ///
    /// # Errors
    /// If the task does not exist or is of a later release, or the store fails.
    pub async fn cancel(&self, task: TaskId) -> Result<Cancellation, RunnerError> {
        let runner = Arc::clone(&self.shared);
        let cancelling = async move {
            if let settled @ Cancellation::Settled(_) = runner.engine.cancel(task, None).await? {
                return Ok(settled);
            }
            let options = runner.wait_options().timeout(CANCEL_TIMEOUT);
            let outcome = runner.engine.wait(task, options).await?;
            if let Some(run) = runner.runs.lock().get(&task) {
                run.wake();
            }
            Ok(match outcome {
                Outcome::Settled(settlement) => Cancellation::Settled(Box::new(settlement)),
                _ => Cancellation::Requested,
            })
        };
        self.shared.tracker.spawn(cancelling.in_current_span()).await?
    }

    /// Its figures now.
    pub fn stats(&self) -> RunnerStats {
        let runner = &self.shared;
        RunnerStats {
            unsettled: runner.runs.lock().len(),
            running: runner.max_running - runner.places.available_permits(),
            refused: runner.refused.load(Ordering::Relaxed),
            adoption_errors: runner.adoption_errors.load(Ordering::Relaxed),
        }
    }

    /// Whether it has begun to stop, and so refuses new work.
    pub fn is_draining(&self) -> bool {
        self.shared.draining.is_cancelled()
    }

    /// Stops all its tasks without waiting for that. They stay resumable.
    pub fn stop(&self) {
        self.shared.stop.cancel();
    }

    /// Refuses new work, gives running tasks `grace` to finish, and stops the rest, which stay resumable.
    pub async fn drain(&self, grace: Duration) {
        let runner = &self.shared;
        runner.draining.cancel();
        runner.tracker.close();
        if tokio::time::timeout(grace, runner.tracker.wait()).await.is_err() {
            tracing::info!(
                tasks = self.stats().unsettled,
                "stopping the tasks that did not finish"
            );
        }
        self.stop();
        runner.tracker.wait().await;
    }
}

impl RunnerState {
    fn ticket(&self) -> Result<OwnedSemaphorePermit, RunnerError> {
        if self.draining.is_cancelled() {
            return Err(RunnerError::Draining);
        }
        Arc::clone(&self.tickets).try_acquire_owned().or(Err(RunnerError::Full(self.capacity)))
    }

    fn ticket_for_new_task(&self) -> Result<OwnedSemaphorePermit, RunnerError> {
        let ticket = self.ticket();
        if matches!(ticket, Err(RunnerError::Full(_))) {
            self.refused.fetch_add(1, Ordering::Relaxed);
        }
        ticket
    }

    fn join(&self, task: TaskId) -> Option<Run> {
        self.runs.lock().get(&task).map(Run::join)
    }

    fn wait_options(&self) -> WaitOptions {
        let mut options = WaitOptions::new().until(self.stop.clone().cancelled_owned());
        options.workspace.clone_from(&self.workspace);
        options.observer.clone_from(&self.observer);
        options.preparation.clone_from(&self.preparation);
        options
    }

    fn start(self: &Arc<Self>, task: Task, created: Created, ticket: OwnedSemaphorePermit) -> Run {
        let mut runs = self.runs.lock();
        if let Some(run) = runs.get(&task.id) {
            return run.join();
        }
        let (id, before) = (task.id, task.continues.and_then(|id| runs.get(&id).cloned()));
        let (run, publish) = Run::new(task);
        runs.insert(id, run.clone());
        drop(runs);
        let (entry, driven) =
            (RunRegistration { runner: Arc::clone(self), task: id, _ticket: ticket }, run.clone());
        self.tracker.spawn(async move {
            driven.drive(&entry.runner, created, before, &publish).await;
            drop(entry);
        });
        run
    }
}

/// Takes a task off the runner's list when its loop ends, even by a panic.
struct RunRegistration {
    runner: Arc<RunnerState>,
    task: TaskId,
    _ticket: OwnedSemaphorePermit,
}

impl Drop for RunRegistration {
    fn drop(&mut self) {
        self.runner.runs.lock().remove(&self.task);
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("stats", &self.stats()).finish_non_exhaustive()
    }
}

impl fmt::Debug for RunnerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunnerBuilder")
            .field("max_running", &self.max_running)
            .field("max_queued", &self.max_queued)
            .finish_non_exhaustive()
    }
}
