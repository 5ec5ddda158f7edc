//! The engine, and what it does without attaching to a task: spawning, cancelling and memory.

use std::{
    fmt,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use moorline_backend::UserMessage;
use moorline_store::{Created, MAX_RECORD_BYTES, NewTask, Store, StoreError, TaskId, WorkspaceKey};

use crate::{
    EngineError, Pause, Provisioner, Record, Settlement, Snapshots, Task, TaskRequest, TraceParent,
    error::{decode, encode},
    inbox::InboxRecord,
    record::TimedRecord,
    signals::Halt,
};

/// The most that a prompt or message may hold, pictures included.
pub const MAX_MESSAGE_BYTES: usize = 10 << 20;
/// The most that a key and value of the workspace's memory may hold together.
pub const MAX_MEMORY_BYTES: usize = 1 << 20;

/// Runs tasks. It holds no state of its own and is cheap to clone; any number of engines may share one store.
#[derive(Clone)]
pub struct Engine {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) provisioner: Arc<dyn Provisioner>,
    pub(crate) max_depth: usize,
    trace_parent: Option<TraceParent>,
    clock: Arc<dyn Fn() -> SystemTime + Send + Sync>,
}

/// What a request to cancel found.
#[derive(Clone, Debug, PartialEq)]
pub enum Cancellation {
    /// The task and its descendants stop now if they are being driven, else at their next attach.
    Requested,
    /// It was already over.
    Settled(Box<Settlement>),
}

impl Engine {
    /// An engine over a store, with a depth limit of 3.
    pub fn new(store: Arc<dyn Store>, provisioner: Arc<dyn Provisioner>) -> Self {
        Self {
            store,
            provisioner,
            max_depth: 3,
            trace_parent: None,
            clock: Arc::new(SystemTime::now),
        }
    }

    /// Sets how many generations of children a task may have.
    #[must_use]
    pub fn with_max_depth(self, max_depth: usize) -> Self {
        Self { max_depth, ..self }
    }

    /// Sets the [`trace_parent`](TaskRequest::trace_parent) of the requests that name none.
    #[must_use]
    pub fn with_trace_parent(self, parent: TraceParent) -> Self {
        Self { trace_parent: Some(parent), ..self }
    }

    /// Sets the clock that deadlines and timestamps use.
    #[must_use]
    pub fn with_clock(self, clock: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        Self { clock: Arc::new(clock), ..self }
    }

    /// The store.
    pub fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    pub(crate) fn now_ms(&self) -> u64 {
        (self.clock)().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
    }

    /// Records a task durably. Nothing runs until someone waits for it.
    ///
    /// # Errors
    /// If the prompt is blank or too large, or the request cannot be stored; if its parent or the task that it
    /// continues does not exist; or if the store fails. A child is also refused if its parent has begun to settle, or
    /// as [`EngineError::TooDeep`] or [`EngineError::WiderCapability`].
    pub async fn spawn(&self, request: TaskRequest) -> Result<TaskId, EngineError> {
        let (task, _) = self.record_task(request).await?;
        Ok(task.id)
    }

    /// As [`spawn`](Self::spawn), and gives the task as it is stored.
    ///
    /// # Errors
    /// As [`spawn`](Self::spawn).
    pub async fn spawn_task(&self, request: TaskRequest) -> Result<Task, EngineError> {
        match self.record_task(request).await? {
            (task, Created::New) => Ok(task),
            (task, _) => self.task(task.id).await,
        }
    }

    /// Gives the task as it was asked for, which is what is stored unless it already existed.
    pub(crate) async fn record_task(
        &self,
        request: TaskRequest,
    ) -> Result<(Task, Created), EngineError> {
        check_message(&request.prompt)?;
        if request.options.cost_budget.is_some_and(|usd| !usd.is_finite() || usd < 0.0) {
            return Err(EngineError::Unstorable("its cost budget is not an amount".into()));
        }
        let now = self.now_ms();
        let mut task = Task {
            format: None,
            id: match request.id {
                Some(id) => id,
                None => TaskId::random(WorkspaceKey::of(&request.workspace))?,
            },
            parent: request.parent,
            detached: request.parent.is_none(),
            workspace: request.workspace,
            agent_id: String::new(),
            prompt: request.prompt.text,
            images: request.prompt.images,
            deadline_at_ms: request
                .options
                .deadline_ms
                .map(|deadline| now.saturating_add(deadline)),
            options: request.options,
            continues: request.continues,
            thread: request.thread,
            flow: request.flow,
            step: request.step,
            context: request.context,
            private_folder: None,
            annotations: request.annotations,
            traceparent: request
                .trace_parent
                .or(self.trace_parent)
                .map(|parent| parent.to_string()),
            created_ms: now,
            updated_ms: now,
            pending_terminal: None,
        };
        if let Some(parent) = task.parent {
            self.inherit(parent, &mut task).await?;
        }
        if let Some(previous) = task.continues {
            self.claim(previous, task.id).await?;
        }
        task.private_folder = self.private_folder_for(&task).await?;
        task.format = task.format.max(Some(task.oldest_format()));
        let created = self.create(&mut task, request.blobs).await?;
        tracing::debug!(task = %task.id, ?created, "spawned");
        let Some(parent) = task.parent else { return Ok((task, created)) };
        // Registered last, so that a parent never waits for a child that does not exist.
        let registered = InboxRecord::Child { task: task.id }.post(&*self.store, parent).await;
        if created == Created::New
            && matches!(registered, Err(EngineError::Store(StoreError::Closed(_))))
        {
            self.store.delete(task.id).await?;
        }
        registered.map(|()| (task, created))
    }

    async fn create(
        &self,
        task: &mut Task,
        blobs: Vec<(String, Vec<u8>)>,
    ) -> Result<Created, EngineError> {
        let new = |task: &Task| {
            let request = encode(task)?;
            check_size("request", request.len(), MAX_RECORD_BYTES)
                .map(|()| NewTask::new(task.id, request))
        };
        let Some(context) = task.context.clone() else {
            return Ok(self.store.create_with_blobs(new(task)?, blobs).await?);
        };
        let before_context = task.continues;
        // Each lost race means that another task got in, so the context as a whole always advances.
        loop {
            let head = self.store.context_head(task.id.workspace(), &context).await?;
            task.continues = head.or(before_context);
            let joining = new(task)?.in_context(&context, head);
            match self.store.create_with_blobs(joining, blobs.clone()).await {
                Err(StoreError::ContextMoved) => {}
                created => return Ok(created?),
            }
        }
    }

    /// Saves the files of a task that has not begun, so that it can begin on another machine. It does nothing to a task
    /// that someone has already attached to, since a driver saves them itself.
    ///
    /// # Errors
    /// If `snapshots` cannot save them, or the task's journal cannot be read or written.
    pub async fn save_files(&self, id: TaskId, snapshots: &dyn Snapshots) -> Result<(), Pause> {
        let mut name = None;
        loop {
            let Some(mut attachment) = self.store.try_attach(id).await? else { return Ok(()) };
            let saving = async {
                if self.follower(id).try_next().await?.is_some() {
                    return Ok(());
                }
                if name.is_none() {
                    name = snapshots.capture().await?;
                }
                let Some(name) = name.clone() else { return Ok(()) };
                let record = Record::Snapshot { name };
                let body = TimedRecord { record, at_ms: self.now_ms(), recap: None };
                attachment.append(&encode(&body)?)?;
                Ok(attachment.commit().await?)
            };
            let saved: Result<(), Halt> = saving.await;
            attachment.detach().await;
            match saved {
                Ok(()) => return Ok(()),
                Err(Halt::Pause(pause)) => return Err(pause),
                Err(Halt::Newer(error)) => return Err(error.into()),
                // A lease can run out while the store is slow.
                Err(halt) => tracing::warn!(task = %id, ?halt, "taking the attach lock again"),
            }
        }
    }

    /// A task's request.
    ///
    /// # Errors
    /// If the task does not exist, or its request is damaged or of a later release, or the store fails.
    pub async fn task(&self, id: TaskId) -> Result<Task, EngineError> {
        Task::decode(id, &self.store.meta(id).await?)
    }

    /// A task's terminal record, once it has one.
    ///
    /// # Errors
    /// If the task does not exist, or that record is damaged, or the store fails.
    pub async fn settlement(&self, id: TaskId) -> Result<Option<Settlement>, EngineError> {
        self.store
            .terminal(id)
            .await?
            .map(|json| decode(id, "the terminal record", &json))
            .transpose()
    }

    /// Asks a task and its descendants to stop. A `caller` may name only itself and its descendants.
    ///
    /// # Errors
    /// [`EngineError::NotDescendant`] if `caller` may not name it. Also if it does not exist or the store fails.
    pub async fn cancel(
        &self,
        id: TaskId,
        caller: Option<TaskId>,
    ) -> Result<Cancellation, EngineError> {
        if let Some(caller) = caller {
            self.check_may_cancel(caller, id).await?;
        }
        if let Some(settlement) = self.settlement(id).await? {
            return Ok(Cancellation::Settled(Box::new(self.reported(id, settlement).await?)));
        }
        self.cancel_tree(id).await.map(|()| Cancellation::Requested)
    }

    /// Durably sets a value in a workspace's memory.
    ///
    /// # Errors
    /// [`EngineError::TooLarge`] above [`MAX_MEMORY_BYTES`], or if the store cannot be written.
    pub async fn commit_memory(
        &self,
        workspace: WorkspaceKey,
        key: &str,
        value: &str,
    ) -> Result<(), EngineError> {
        check_size("memory", key.len() + value.len(), MAX_MEMORY_BYTES)?;
        Ok(self.store.remember(workspace, key, value).await?)
    }

    /// Reads a value from a workspace's memory.
    ///
    /// # Errors
    /// If the store cannot be read. A key that is not set is `None`.
    pub async fn recall_memory(
        &self,
        workspace: WorkspaceKey,
        key: &str,
    ) -> Result<Option<String>, EngineError> {
        Ok(self.store.recall(workspace, key).await?)
    }
}

pub(crate) fn check_message(message: &UserMessage) -> Result<(), EngineError> {
    if message.text.trim().is_empty() && message.images.is_empty() {
        return Err(EngineError::EmptyPrompt);
    }
    check_size("message", message.size_in_bytes(), MAX_MESSAGE_BYTES)
}

fn check_size(what: &'static str, bytes: usize, limit: usize) -> Result<(), EngineError> {
    if bytes > limit { Err(EngineError::TooLarge { what, bytes, limit }) } else { Ok(()) }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("max_depth", &self.max_depth).finish_non_exhaustive()
    }
}
