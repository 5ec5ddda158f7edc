use std::{future::Future, pin::Pin};

use async_trait::async_trait;

use crate::{Page, Position, Record, StoreError, TaskId, WorkspaceKey};

/// Keeps tasks. A write that has returned survives a power loss, unless its documentation says otherwise.
///
/// Methods that name a task give [`StoreError::NotFound`] if there is none.
#[async_trait]
pub trait Store: Send + Sync {
    /// Records a task, wholly or not at all. A task that already exists is left as it is.
    async fn create(&self, task: NewTask) -> Result<Created, StoreError>;

    /// As [`create`](Self::create), with named [blobs](Self::put_blob) that are there as soon as the task is.
    ///
    /// The default stores them afterwards, so a crash in between leaves the task without them.
    async fn create_with_blobs(
        &self,
        task: NewTask,
        blobs: Vec<(String, Vec<u8>)>,
    ) -> Result<Created, StoreError> {
        let id = task.id;
        let created = self.create(task).await?;
        for (name, bytes) in blobs {
            self.put_blob(id, &name, bytes).await?;
        }
        Ok(created)
    }

    /// The request, as it was created.
    async fn meta(&self, id: TaskId) -> Result<Vec<u8>, StoreError>;

    /// The terminal record, once there is one.
    async fn terminal(&self, id: TaskId) -> Result<Option<Vec<u8>>, StoreError>;

    /// Takes the attach lock and cuts off a torn tail of the journal. `None` while someone else holds the lock.
    async fn try_attach(&self, id: TaskId) -> Result<Option<Box<dyn Attachment>>, StoreError>;

    /// Takes the attach lock without looking at the journal, which may be damaged. The holder may settle or delete the
    /// task, but must not append. The default suits a store whose `try_attach` does not check the journal.
    async fn try_hold(&self, id: TaskId) -> Result<Option<Box<dyn Attachment>>, StoreError> {
        self.try_attach(id).await
    }

    /// Whether someone holds the attach lock now.
    async fn is_attached(&self, id: TaskId) -> Result<bool, StoreError>;

    /// The next records of the journal. A page stops short of damage, and reading on gives [`StoreError::Damaged`].
    async fn read_journal(&self, id: TaskId, from: Position) -> Result<Page, StoreError>;

    /// A place shortly before the journal's last record, for a reader that wants only its end. The start will do.
    async fn journal_tail(&self, _id: TaskId) -> Result<Position, StoreError> {
        Ok(Position::START)
    }

    /// Adds a record to the inbox, from any process. [`StoreError::Closed`] once the inbox is closed.
    async fn post(&self, id: TaskId, body: &[u8]) -> Result<(), StoreError>;

    /// The next records of the inbox.
    async fn read_inbox(&self, id: TaskId, from: Position) -> Result<Page, StoreError>;

    /// Starts listening for changes. Subscribe first and then look, so that none is missed.
    fn subscribe(&self, id: TaskId, interest: Interest) -> Box<dyn Changes>;

    /// A page of a workspace's tasks, newest first.
    async fn list(&self, workspace: WorkspaceKey, query: ListQuery) -> Result<Listing, StoreError>;

    /// Every workspace that has had a task.
    async fn workspaces(&self) -> Result<Vec<WorkspaceKey>, StoreError>;

    /// The tasks whose request names `parent`, for when its inbox is damaged or another tool wrote it. It may be slow.
    async fn scan_for_children(&self, _parent: TaskId) -> Result<Vec<TaskId>, StoreError> {
        Ok(Vec::new())
    }

    /// The newest task of a context; see [`NewTask::in_context`].
    async fn context_head(
        &self,
        workspace: WorkspaceKey,
        context: &str,
    ) -> Result<Option<TaskId>, StoreError>;

    /// Takes a context away from `head`, which is about to be deleted: it goes back to the task `to`, or starts afresh.
    /// False, with nothing changed, if its head is another task. This is atomic with respect to [`create`](Self::create).
    ///
    /// The default only compares, and leaves it to [`delete`](Self::delete) what the context then points to.
    async fn release_context(
        &self,
        context: &str,
        head: TaskId,
        _to: Option<TaskId>,
    ) -> Result<bool, StoreError> {
        Ok(self.context_head(head.workspace(), context).await? == Some(head))
    }

    /// Removes what deleted tasks have left behind in a workspace, such as contexts with no task.
    async fn tidy(&self, _workspace: WorkspaceKey) -> Result<(), StoreError> {
        Ok(())
    }

    /// Sets a value in a workspace's memory. Keys are any text.
    async fn remember(
        &self,
        workspace: WorkspaceKey,
        key: &str,
        value: &str,
    ) -> Result<(), StoreError>;

    /// Reads a value from a workspace's memory.
    async fn recall(
        &self,
        workspace: WorkspaceKey,
        key: &str,
    ) -> Result<Option<String>, StoreError>;

    /// The keys in a workspace's memory. The default says that this store cannot tell.
    async fn memory_keys(&self, _workspace: WorkspaceKey) -> Result<MemoryKeys, StoreError> {
        Err(StoreError::Unavailable("this store cannot list the keys of its memory".into()))
    }

    /// Keeps bytes with a task under a name, which is any text, replacing what had that name. It needs no attachment,
    /// so name a blob by its content when a journal record will point to it.
    async fn put_blob(&self, id: TaskId, name: &str, bytes: Vec<u8>) -> Result<(), StoreError>;

    /// Reads a blob.
    async fn blob(&self, id: TaskId, name: &str) -> Result<Option<Vec<u8>>, StoreError>;

    /// Removes a task with its journal, inbox and blobs.
    async fn delete(&self, id: TaskId) -> Result<(), StoreError>;
}

/// The attach lock, and the only way to write a task's journal and terminal record. Dropping it lets go of the lock.
///
/// After an error from a write, attach again: what was not committed may or may not be in the journal.
#[async_trait]
pub trait Attachment: Send + Sync {
    /// Numbers a record and buffers it. The caller bounds the buffer by flushing.
    fn append(&mut self, body: &[u8]) -> Result<Record, StoreError>;

    /// Makes what was appended visible to readers. It then survives the process, but perhaps not a power loss.
    async fn flush(&mut self) -> Result<(), StoreError>;

    /// Makes what was appended durable.
    async fn commit(&mut self) -> Result<(), StoreError>;

    /// Refuses all later posts. Given `if_read_to`, it does so only if the inbox holds nothing past that place,
    /// and says whether it did.
    async fn close_inbox(&mut self, if_read_to: Option<Position>) -> Result<bool, StoreError>;

    /// Commits, closes the inbox and writes the terminal record. [`StoreError::Closed`] if there already is one.
    async fn settle(&mut self, terminal: &[u8]) -> Result<(), StoreError>;

    /// Resolves when the lock may have passed to someone else. The holder must then stop its work at once.
    fn lost(&self) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(std::future::pending())
    }

    /// Lets go of the lock, and returns once another can take it.
    async fn detach(self: Box<Self>) {}
}

/// Wakes someone who waits on a task.
#[async_trait]
pub trait Changes: Send + Sync {
    /// Returns when something may have changed since the last return, and now and then regardless. Cancel-safe.
    async fn changed(&mut self);
}

/// What a subscriber waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Interest {
    /// Posts.
    Inbox,
    /// Journal records, the terminal record, and the attach lock coming free.
    Progress,
}

/// A task to create.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewTask {
    /// Its handle.
    pub id: TaskId,
    /// Its request.
    pub meta: Vec<u8>,
    /// The context that it joins, and the head that the caller saw there.
    pub context: Option<(String, Option<TaskId>)>,
}

impl NewTask {
    /// A task in no context.
    pub fn new(id: TaskId, meta: Vec<u8>) -> Self {
        Self { id, meta, context: None }
    }

    /// Makes the task the head of a context, whose name is any text. Creation gives [`StoreError::ContextMoved`]
    /// unless the head is still `previous`.
    #[must_use]
    pub fn in_context(self, context: impl Into<String>, previous: Option<TaskId>) -> Self {
        Self { context: Some((context.into(), previous)), ..self }
    }
}

/// What [`Store::create`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Created {
    /// The task is new.
    New,
    /// A task with that handle was already there.
    Existing,
}

/// Which tasks to list.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ListQuery {
    /// The most to return.
    pub limit: usize,
    /// A [`Listing::next`] to go on from. Deleting tasks may shift it.
    pub cursor: Option<u64>,
    /// Leaves out tasks that have a terminal record.
    pub unsettled_only: bool,
}

impl ListQuery {
    /// The newest `limit` tasks.
    pub fn newest(limit: usize) -> Self {
        Self { limit, cursor: None, unsettled_only: false }
    }

    /// Sets [`cursor`](Self::cursor).
    #[must_use]
    pub fn after(self, cursor: Option<u64>) -> Self {
        Self { cursor, ..self }
    }

    /// Sets [`unsettled_only`](Self::unsettled_only).
    #[must_use]
    pub fn unsettled(self) -> Self {
        Self { unsettled_only: true, ..self }
    }
}

/// A page of tasks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// Newest first.
    pub tasks: Vec<TaskId>,
    /// Where the next page starts, if there is one.
    pub next: Option<u64>,
}

impl Listing {
    /// For stores.
    pub fn new(tasks: Vec<TaskId>, next: Option<u64>) -> Self {
        Self { tasks, next }
    }
}

/// The keys in a workspace's memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryKeys {
    /// Sorted, and at most [`MAX_LISTED`](Self::MAX_LISTED).
    pub keys: Vec<String>,
    /// How many values there are besides: those past that limit, those with a very long key, and those that were last
    /// set by a release that did not record keys.
    pub unlisted: usize,
}

impl MemoryKeys {
    /// The most keys that are listed.
    pub const MAX_LISTED: usize = 1000;
    /// A longer key is not recorded, and so not listed.
    pub const MAX_KEY_BYTES: usize = 1024;

    /// For stores: `keys` are some of `total` values.
    pub fn new(mut keys: Vec<String>, total: usize) -> Self {
        keys.sort();
        keys.truncate(Self::MAX_LISTED);
        Self { unlisted: total.saturating_sub(keys.len()), keys }
    }
}
