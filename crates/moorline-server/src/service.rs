//! What both protocols ask for, in the engine's terms.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use moorline_backend::{ToolCall, UserMessage};
use moorline_engine::{
    Cancellation, Engine, EngineError, Outcome, Settlement, Task, TaskOptions, TaskRequest,
    WaitOptions,
};
use moorline_store::{ListQuery, StoreError, TaskId, WorkspaceKey};
use prometheus::Registry;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    metrics::Metrics,
    runners::{Runner, Runners},
    uploads::{self, Upload},
};

const REPLICA_SWEEP: Duration = Duration::from_secs(1);
/// Alone, a server has no peer to clean up after, and the file store looks at every task to find the unsettled.
const LONE_SWEEP: Duration = Duration::from_secs(300);
const LIST_PAGE: usize = 10_000;
const CANCEL_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Config {
    pub(crate) name: String,
    pub(crate) public_url: Option<String>,
    pub(crate) token_hash: Option<[u8; 32]>,
    pub(crate) hosts: Vec<String>,
    pub(crate) registry: Registry,
    pub(crate) max_running: usize,
    pub(crate) max_queued: usize,
    pub(crate) key: WorkspaceKey,
    pub(crate) is_replica: bool,
    pub(crate) workspace: PathBuf,
    pub(crate) options: TaskOptions,
}

/// Why the server did not do what a client asked.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("no such task")]
    NotFound,
    #[error("the server is shutting down; its tasks stay resumable")]
    Draining,
    #[error("the server already has {0} tasks running or queued; try again later")]
    Full(usize),
    #[error("{0}")]
    Internal(String),
    #[error(transparent)]
    Engine(EngineError),
}

impl From<EngineError> for Refusal {
    fn from(error: EngineError) -> Self {
        if matches!(error, EngineError::Store(StoreError::NotFound(_))) {
            Self::NotFound
        } else {
            Self::Engine(error)
        }
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        EngineError::from(error).into()
    }
}

/// What the server keeps with the tasks that it made. Having it is what makes a task the server's to resume.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Origin {
    pub(crate) message_id: String,
    /// Paths in the workspace.
    pub(crate) files: Vec<String>,
    /// What the client must be told with the answer.
    pub(crate) notices: Vec<String>,
}

impl Origin {
    pub(crate) fn of(task: &Task) -> Option<Self> {
        Self::deserialize(task.annotations.get("served")?).ok()
    }
}

/// A task to make.
pub(crate) struct Submission {
    pub(crate) id: TaskId,
    pub(crate) context: Option<String>,
    pub(crate) message: UserMessage,
    pub(crate) uploads: Vec<Upload>,
    pub(crate) origin: Origin,
}

pub(crate) struct Service {
    pub(crate) engine: Engine,
    pub(crate) config: Config,
    pub(crate) runners: Arc<Runners>,
    pub(crate) started: SystemTime,
    /// Makes two copies of a message to a running task take turns, so that the second sees the first.
    pub(crate) follow_ups: tokio::sync::Mutex<()>,
}

impl Service {
    pub(crate) fn new(engine: Engine, config: Config) -> prometheus::Result<Arc<Self>> {
        let runners = Runners::new(engine.clone(), &config, Metrics::register(&config.registry)?);
        Ok(Arc::new(Self {
            engine,
            config,
            runners,
            started: SystemTime::now(),
            follow_ups: tokio::sync::Mutex::default(),
        }))
    }

    /// A task of this server's workspace, from a client's text.
    pub(crate) async fn task(&self, handle: &str) -> Result<Task, Refusal> {
        let id = handle
            .parse()
            .ok()
            .filter(|id: &TaskId| id.workspace() == self.config.key)
            .ok_or(Refusal::NotFound)?;
        Ok(self.engine.task(id).await?)
    }

    /// Makes a task, or finds the one that an earlier copy of the submission made, and sees that it is driven.
    pub(crate) async fn submit(
        self: &Arc<Self>,
        submission: Submission,
    ) -> Result<(Task, Runner), Refusal> {
        if let Some(runner) = self.runners.join(submission.id) {
            return Ok((self.engine.task(submission.id).await?, runner));
        }
        let ticket = self.runners.ticket().inspect_err(|refusal| {
            self.runners.metrics.refused.inc_by(matches!(refusal, Refusal::Full(_)).into());
        })?;
        let service = Arc::clone(self);
        let work = async move {
            let Submission { id, context, message, uploads, origin } = submission;
            let (engine, config) = (&service.engine, &service.config);
            let mut request =
                TaskRequest::new(&config.workspace, message).options(config.options.clone());
            if let Some(context) = context {
                request = request.in_context(context);
            }
            let uploads = uploads::keep(&config.workspace, uploads).await?;
            engine.spawn(request.with_id(id).annotated(json!({"served": origin}))).await?;
            for upload in uploads.into_iter().filter(|_| config.is_replica) {
                engine.store().put_blob(id, &upload.path, upload.bytes).await?;
            }
            let task = engine.task(id).await?;
            Ok((task.clone(), service.runners.start(task, ticket)))
        };
        self.runners.detached(work).await
    }

    pub(crate) fn ensure_driven(&self, task: &Task) -> Result<Runner, Refusal> {
        match self.runners.join(task.id) {
            Some(runner) => Ok(runner),
            None => Ok(self.runners.start(task.clone(), self.runners.ticket()?)),
        }
    }

    /// Cancels a task and sees it settle, without its having to wait for a place. `None` if it is slow to stop.
    pub(crate) async fn cancel(&self, id: TaskId) -> Result<Option<Settlement>, Refusal> {
        if let Cancellation::Settled(settlement) = self.engine.cancel(id, None).await? {
            return Ok(Some(*settlement));
        }
        let (engine, metrics) = (self.engine.clone(), self.runners.metrics.clone());
        let options = WaitOptions::new().workspace(&self.config.workspace).timeout(CANCEL_PATIENCE);
        let options = options.observe(move |_, entry| metrics.count(&entry.record));
        let outcome =
            self.runners.detached(async move { Ok(engine.wait(id, options).await?) }).await?;
        self.runners.join(id);
        Ok(if let Outcome::Settled(settlement) = outcome { Some(settlement) } else { None })
    }

    /// The first call that waits for approval, in a task or below it.
    pub(crate) async fn pending_approval(
        &self,
        root: TaskId,
    ) -> Result<Option<(TaskId, ToolCall)>, Refusal> {
        let (mut tasks, mut next) = (vec![root], 0);
        while let Some(&id) = tasks.get(next) {
            let view = self.engine.inspect(id).await?;
            if let Some(call) = view.pending_approvals.into_iter().next() {
                return Ok(Some((id, call)));
            }
            let unseen: Vec<_> =
                view.children.into_iter().filter(|child| !tasks.contains(child)).collect();
            tasks.extend(unseen);
            next += 1;
        }
        Ok(None)
    }

    /// Newest first.
    pub(crate) async fn task_ids(&self, unsettled_only: bool) -> Result<Vec<TaskId>, Refusal> {
        let mut query = ListQuery::newest(LIST_PAGE);
        query.unsettled_only = unsettled_only;
        let mut ids = Vec::new();
        loop {
            let listing = self.engine.store().list(self.config.key, query.clone()).await?;
            ids.extend(listing.tasks);
            if listing.next.is_none() {
                return Ok(ids);
            }
            query.cursor = listing.next;
        }
    }

    pub(crate) fn start_sweeping(self: &Arc<Self>) {
        let service = Arc::clone(self);
        tokio::spawn(async move {
            let sweep_for_ever = async {
                loop {
                    let is_complete = service.adopt_abandoned().await.unwrap_or_else(|_| {
                        service.runners.metrics.sweep_errors.inc();
                        false
                    });
                    tokio::time::sleep(if is_complete && !service.config.is_replica {
                        LONE_SWEEP
                    } else {
                        REPLICA_SWEEP
                    })
                    .await;
                }
            };
            tokio::select! {
                () = service.runners.until_draining() => {}
                () = sweep_for_ever => {}
            }
        });
    }

    /// Takes on the served tasks that nobody drives, oldest first. False if there was no room for them all.
    async fn adopt_abandoned(&self) -> Result<bool, Refusal> {
        for id in self.task_ids(true).await?.into_iter().rev() {
            if self.runners.get(id).is_some() {
                continue;
            }
            // One task that cannot be read must not keep the others from resuming.
            let Ok(task) = self.engine.task(id).await else {
                self.runners.metrics.sweep_errors.inc();
                continue;
            };
            // A lone server waits on a held task too, since it will not look again soon.
            if Origin::of(&task).is_some()
                && !(self.config.is_replica && self.engine.store().is_attached(id).await?)
            {
                let Ok(ticket) = self.runners.ticket() else { return Ok(false) };
                self.runners.start(task, ticket);
            }
        }
        Ok(true)
    }
}
