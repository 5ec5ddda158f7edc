//! The state that the A2A and MCP routes share, and the operations that both need.

use std::{path::PathBuf, sync::Arc, time::SystemTime};

use moorline_backend::UserMessage;
use moorline_engine::{
    Engine, EngineError, Run, Runner, RunnerError, Task, TaskOptions, TaskRequest, TraceParent,
};
use moorline_store::{StoreError, TaskId, WorkspaceKey};
use prometheus::Registry;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::{
    Review,
    metrics::{Metrics, RunnerMetrics},
    uploads::{self, Upload, UploadFetcher},
};

pub(crate) struct Config {
    pub(crate) name: String,
    pub(crate) public_url: Option<String>,
    pub(crate) token_hash: Option<[u8; 32]>,
    pub(crate) hosts: Vec<String>,
    pub(crate) registry: Registry,
    pub(crate) max_running: u32,
    pub(crate) max_queued: u32,
    pub(crate) key: WorkspaceKey,
    pub(crate) is_replica: bool,
    pub(crate) workspace: PathBuf,
    pub(crate) options: TaskOptions,
    pub(crate) review: Option<Arc<dyn Review>>,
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
    #[error("cannot keep the files under {folder}: {0}", folder = uploads::FOLDER)]
    Uploads(#[source] std::io::Error),
    #[error(transparent)]
    Runner(RunnerError),
    #[error(transparent)]
    Engine(EngineError),
}

impl From<EngineError> for Refusal {
    fn from(error: EngineError) -> Self {
        if error.is_not_found() { Self::NotFound } else { Self::Engine(error) }
    }
}

impl From<RunnerError> for Refusal {
    fn from(error: RunnerError) -> Self {
        match error {
            RunnerError::Draining => Self::Draining,
            RunnerError::Full(capacity) => Self::Full(capacity),
            RunnerError::Engine(error) => error.into(),
            error => Self::Runner(error),
        }
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        EngineError::from(error).into()
    }
}

/// What the server keeps with the tasks and messages that it made. Having it is what makes a task the server's to resume.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ServerNote {
    pub(crate) message_id: String,
    /// Paths in the workspace.
    pub(crate) files: Vec<String>,
    /// What the client must be told with the answer.
    pub(crate) notices: Vec<String>,
    /// When a message that names a task came, in Unix milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) received_ms: Option<u64>,
    /// The words of a reply to a request for approval, of which the engine keeps only the verdict.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reply: Option<String>,
}

impl ServerNote {
    pub(crate) fn of(task: &Task) -> Option<Self> {
        Self::in_annotations(&task.annotations)
    }

    pub(crate) fn in_annotations(annotations: &Value) -> Option<Self> {
        Self::deserialize(annotations.get("served")?)
            .inspect_err(|error| tracing::warn!(%error, "ignoring what a server stored"))
            .ok()
    }

    pub(crate) fn to_annotations(&self) -> Value {
        json!({"served": self})
    }
}

/// A task to make.
pub(crate) struct Submission {
    pub(crate) id: TaskId,
    pub(crate) context: Option<String>,
    pub(crate) message: UserMessage,
    pub(crate) uploads: Vec<Upload>,
    pub(crate) note: ServerNote,
    pub(crate) trace_parent: Option<TraceParent>,
}

pub(crate) fn trace_parent(head: &axum::http::request::Parts) -> Option<TraceParent> {
    TraceParent::parse(head.headers.get("traceparent")?.to_str().ok()?)
}

pub(crate) struct Service {
    pub(crate) engine: Engine,
    pub(crate) config: Config,
    pub(crate) runner: Runner,
    pub(crate) started: SystemTime,
    /// Cancelled once the tasks have been stopped.
    pub(crate) stopped: CancellationToken,
}

impl Service {
    pub(crate) fn start(engine: Engine, config: Config) -> prometheus::Result<Arc<Self>> {
        let metrics = Metrics::register(&config.registry)?;
        let mut runner = Runner::builder(engine.clone())
            .capacity(config.max_running, config.max_queued)
            .workspace(&config.workspace)
            .observe(move |_, entry| metrics.count(&entry.record));
        if config.is_replica {
            runner = runner.among_peers();
        }
        let fetcher =
            UploadFetcher::new(engine.clone(), config.is_replica.then(|| config.workspace.clone()));
        runner = runner.preparation(Arc::new(fetcher));
        let runner = runner.build();
        RunnerMetrics::register(&config.registry, runner.clone())?;
        runner.adopt(config.key, |task| ServerNote::of(task).is_some());
        let (started, stopped) = (SystemTime::now(), CancellationToken::new());
        Ok(Arc::new(Self { engine, config, runner, started, stopped }))
    }

    /// A task of this server's workspace, from a client's text.
    pub(crate) async fn task(&self, handle: &str) -> Result<Task, Refusal> {
        Ok(self.engine.task(self.task_id(handle)?).await?)
    }

    /// Reads nothing, so that it serves for a task whose request is damaged.
    pub(crate) fn task_id(&self, handle: &str) -> Result<TaskId, Refusal> {
        let is_ours = |id: &TaskId| id.workspace() == self.config.key;
        handle.parse().ok().filter(is_ours).ok_or(Refusal::NotFound)
    }

    /// Makes a task, or finds the one that an earlier copy of the submission made, and sees that it is driven.
    pub(crate) async fn submit(&self, submission: Submission) -> Result<Run, Refusal> {
        let (Submission { id, context, message, uploads, note, trace_parent }, config) =
            (submission, &self.config);
        let mut request = TaskRequest::new(&config.workspace, message)
            .options(config.options.clone())
            .with_id(id)
            .annotated(note.to_annotations());
        if let Some(context) = context {
            request = request.in_context(context);
        }
        if let Some(parent) = trace_parent {
            request = request.trace_parent(parent);
        }
        // A full server writes no files.
        if !uploads.is_empty() && self.runner.get(id).is_none() {
            self.runner.require_room()?;
        }
        for upload in self.receive(uploads, config.options.isolate).await? {
            request = request.with_blob(upload.path, upload.bytes);
        }
        Ok(self.runner.spawn(request).await?)
    }

    /// Writes a client's files into the workspace, unless they are for a private folder. Gives those that must be stored
    /// with the task, to be fetched where it runs.
    pub(crate) async fn receive(
        &self,
        uploads: Vec<Upload>,
        is_private: bool,
    ) -> Result<Vec<Upload>, Refusal> {
        if is_private {
            return Ok(uploads);
        }
        let uploads = uploads::keep(&self.config.workspace, uploads).await?;
        Ok(if self.config.is_replica { uploads } else { Vec::new() })
    }
}
