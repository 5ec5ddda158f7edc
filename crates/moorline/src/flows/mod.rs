//! Running flows on this engine's agents, sandbox and private folders.

mod host;
mod hosted;
mod moves;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use moorline_checkpoint::CheckpointError;
use moorline_engine::{
    Engine, Progress, Snapshots, Task, TaskOptions, TaskRequest, Update, WaitOptions,
};
use moorline_flow::Flow;
use moorline_store::{TaskId, WorkspaceKey};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use self::host::FlowHost;
pub(crate) use self::hosted::FlowCode;
use crate::{
    Error, Moorline,
    provision::TaskProvisioner,
    stack::existing_folder,
    stored_files::{self, FolderOwner, StoredFiles},
};

/// A flow may wait for a person for days.
const NO_TIMEOUT: Duration = Duration::from_hours(100 * 8766);

type Watcher<'a> = Box<dyn FnMut(&Update) + Send + 'a>;

/// One run of a flow, from [`Moorline::flow`].
#[must_use]
pub struct FlowRequest<'a> {
    moorline: &'a Moorline,
    folder: PathBuf,
    name: String,
    key: String,
    input: Result<Value, serde_json::Error>,
    options: TaskOptions,
    wait: WaitOptions,
    watcher: Option<Watcher<'a>>,
}

impl Moorline {
    /// The flow of this name in `folder`. The same folder, name and [key](FlowRequest::key) always mean the same run:
    /// it goes on where it stopped, and once it has ended it only gives its result again.
    pub fn flow(&self, folder: impl Into<PathBuf>, name: impl Into<String>) -> FlowRequest<'_> {
        let mut options = TaskOptions::default();
        options.cost_budget = self.user_settings().cost_budget;
        FlowRequest {
            moorline: self,
            folder: folder.into(),
            name: name.into(),
            key: String::new(),
            input: Ok(Value::Null),
            options,
            wait: WaitOptions::new().timeout(NO_TIMEOUT),
            watcher: None,
        }
    }
}

impl<'a> FlowRequest<'a> {
    /// Tells this run from others of the same flow, as a ticket's number or a date does.
    pub fn key(self, key: impl fmt::Display) -> Self {
        Self { key: key.to_string(), ..self }
    }

    /// Stores a value with the run, for [`Flow::input`].
    pub fn input(self, input: impl Serialize) -> Self {
        Self { input: serde_json::to_value(input), ..self }
    }

    /// Gives all its agents together this many US dollars, in place of the [engine's](crate::Builder::cost_budget).
    pub fn cost_budget(mut self, usd: f64) -> Self {
        self.options.cost_budget = Some(usd);
        self
    }

    /// Fails it, and stops its agents, this long after it was first spawned.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.options.deadline_ms = Some(deadline.as_millis().try_into().unwrap_or(u64::MAX));
        self
    }

    /// Has [`run`](Self::run) stop in good order when `signal` resolves. The flow can go on later.
    pub fn until(self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { wait: self.wait.until(signal), ..self }
    }

    /// Has [`run`](Self::run) show `watcher` the [progress](Engine::progress) of the flow and its agents, from their start.
    pub fn on_progress(self, watcher: impl FnMut(&Update) + Send + 'a) -> Self {
        Self { watcher: Some(Box::new(watcher)), ..self }
    }

    /// Records the run, unless it exists, and runs nothing. Any engine that [has its code](crate::Builder::flow) can
    /// drive the task.
    ///
    /// # Errors
    /// If the folder is missing, or the run exists with another input or, unless it has ended, with other bounds.
    pub async fn spawn(self) -> Result<TaskId, Error> {
        Ok(self.record().await?.0)
    }

    /// Runs the flow with this code, or waits for the process that is running it, and gives its result.
    ///
    /// # Errors
    /// Those of [`spawn`](Self::spawn), and [`Error::Flow`] if the flow has failed, is paused or was stopped.
    pub async fn run<T: Serialize + DeserializeOwned>(
        self,
        code: impl AsyncFn(Flow) -> moorline_flow::Result<T>,
    ) -> Result<T, Error> {
        let moorline = self.moorline;
        let (task, wait, watcher) = self.record().await?;
        let running = moorline_flow::run(
            moorline.engine(),
            Arc::new(FlowHost(moorline.clone())),
            task,
            wait,
            code,
        );
        let Some(mut watcher) = watcher else { return Ok(running.await?) };
        let mut progress = moorline.engine().progress([task]);
        let result = tokio::select! {
            result = running => result,
            never = follow(&mut progress, &mut watcher) => match never {},
        };
        while let Ok(Some(update)) = progress.try_next().await {
            watcher(&update);
        }
        Ok(result?)
    }

    async fn record(self) -> Result<(TaskId, WaitOptions, Option<Watcher<'a>>), Error> {
        let Self { moorline, folder, name, key, input, options, wait, watcher } = self;
        let input = input.map_err(|error| {
            Error::Invalid(format!("the flow's input cannot be stored: {error}"))
        })?;
        let folder = existing_folder(&folder)?;
        let id =
            TaskId::derived(WorkspaceKey::of(&folder), &[b"flow", name.as_bytes(), key.as_bytes()]);
        let request =
            TaskRequest::flow(folder, &name, input.clone()).options(options.clone()).with_id(id);
        moorline.spawn(request).await?;

        let stored = moorline.engine().task(id).await?;
        let bounds = |options: &TaskOptions| {
            (options.cost_budget.map(|usd| usd as f32), options.deadline_ms)
        };
        // As text and back, since a number need not come out of the store as it went in.
        let as_stored: Option<Value> = serde_json::from_str(&input.to_string()).ok();
        let other = if stored.flow.map(|call| call.input) != as_stored {
            "input"
        } else if bounds(&stored.options) != bounds(&options)
            && moorline.engine().settlement(id).await?.is_none()
        {
            "cost budget or deadline"
        } else {
            return Ok((id, wait, watcher));
        };
        Err(Error::Invalid(format!(
            "the flow `{name}` ({id}) was begun with another {other}; give the same to go on, or another key to start afresh"
        )))
    }
}

async fn follow(progress: &mut Progress, watcher: &mut Watcher<'_>) -> std::convert::Infallible {
    let stopped = |error: &_| tracing::warn!(%error, "a flow's progress can no longer be followed");
    while let Ok(Some(update)) = progress.next().await.inspect_err(stopped) {
        watcher(&update);
    }
    std::future::pending().await
}

impl TaskProvisioner {
    /// See [`Provisioner::files_of_flow`](moorline_engine::Provisioner::files_of_flow).
    pub(crate) async fn bring_files_of_flow(
        &self,
        engine: &Engine,
        flow: &Task,
        folder: &Path,
    ) -> Result<Option<Arc<dyn Snapshots>>, Error> {
        if !self.config.shares_store() {
            return existing_folder(folder).map(|_| None);
        }
        let checkpoints = self.workspaces.checkpoints();
        // First try without reverting anything, even in a worker's own folder: it may hold a landing whose step was cut off.
        match (
            stored_files::bring_into(engine, checkpoints, flow.id, folder, FolderOwner::Person)
                .await,
            self.config.owner_of(folder),
        ) {
            (
                Err(Error::Checkpoint(
                    CheckpointError::Occupied(_) | CheckpointError::Diverged { .. },
                )),
                FolderOwner::Task,
            ) => {
                stored_files::bring_into(engine, checkpoints, flow.id, folder, FolderOwner::Task)
                    .await?
            }
            (brought_now, _) => brought_now?,
        };
        let view = engine.inspect(flow.id).await?;
        Ok(Some(Arc::new(StoredFiles::of(engine, checkpoints, &view, folder).await?)))
    }
}

impl fmt::Debug for FlowRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FlowRequest")
            .field("name", &self.name)
            .field("key", &self.key)
            .finish_non_exhaustive()
    }
}
