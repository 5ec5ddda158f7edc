//! The [`Store`] trait, with the types that its methods take and give.

use std::{future::Future, pin::Pin};

use async_trait::async_trait;

use crate::{Page, Position, Record, StoreError, TaskId, WorkspaceKey};

/// Keeps tasks between processes. Implement it to keep them somewhere new, and check it with the suite of the
/// `conformance` feature.
///
/// | A task has | Which is | Written by |
/// |---|---|---|
/// | a request | bytes that never change | [`create`](Self::create) |
/// | a journal | the records of what has happened | the holder of the attach lock, through an [`Attachment`] |
/// | an inbox | the records that others send it | anyone, with [`post`](Self::post) |
/// | a terminal record | how it ended | [`Attachment::settle`] |
/// | blobs | named bytes | anyone, with [`put_blob`](Self::put_blob) |
///
/// The store never looks at what a record means. These rules hold for every method:
///
/// - Any number of calls may run at once, in any number of processes.
/// - A write that has returned survives a power loss, unless its documentation says otherwise.
/// - A future may be dropped midway. Its write must then happen wholly or not at all.
/// - A method that names a task gives [`StoreError::NotFound`] if there is none.
///
/// This follows a task's journal until the task has settled:
///
/// ```
/// use moorline_store::{Interest, Position, Record, Store, StoreError, TaskId};
///
/// async fn follow(store: &dyn Store, id: TaskId, show: impl Fn(&Record)) -> Result<(), StoreError> {
///     let mut changes = store.subscribe(id, Interest::Progress);
///     let mut position = Position::START;
///     loop {
///         // Asked first, so that the page below has the last records of a task that has settled.
///         let has_settled = store.terminal(id).await?.is_some();
///         let page = store.read_journal(id, position).await?;
///         page.records.iter().for_each(&show);
///         position = page.next;
///         if page.records.is_empty() {
///             if has_settled {
///                 return Ok(());
///             }
///             changes.changed().await;
///         }
///     }
/// }
/// ```
#[async_trait]
pub trait Store: Send + Sync {
    /// Records a task, wholly or not at all. A task that already exists is left as it is, and gives
    /// [`Created::Existing`], so the call is safe to repeat. [`StoreError::ContextMoved`] if it joins a
    /// [context](NewTask::in_context) whose head is no longer the one that the caller saw.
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

    /// The task's request: the bytes that it was created with.
    async fn meta(&self, id: TaskId) -> Result<Vec<u8>, StoreError>;

    /// The record that the task [settled](Attachment::settle) with. `None` until then.
    async fn terminal(&self, id: TaskId) -> Result<Option<Vec<u8>>, StoreError>;

    /// Takes the attach lock and cuts off a torn tail of the journal. Whoever is to drive a task calls this first, and
    /// so does each later driver after a pause or a crash.
    ///
    /// It does not wait. `None` means that someone holds the lock, in this process or another; the caller may [wait for
    /// progress](Interest::Progress) and try again. [`StoreError::Damaged`] if the store checks the journal here and
    /// finds damage. If the future is dropped, the lock must come free by itself.
    async fn try_attach(&self, id: TaskId) -> Result<Option<Box<dyn Attachment>>, StoreError>;

    /// Takes the attach lock without looking at the journal, which may be damaged. The holder may settle or delete the
    /// task, but must not append. The default suits a store whose `try_attach` does not check the journal.
    async fn try_hold(&self, id: TaskId) -> Result<Option<Box<dyn Attachment>>, StoreError> {
        self.try_attach(id).await
    }

    /// Whether someone holds the attach lock now. Asking must not make a [`try_attach`](Self::try_attach) fail.
    async fn is_attached(&self, id: TaskId) -> Result<bool, StoreError>;

    /// The next records of the journal after `from`, which is [`Position::START`] or an earlier [`Page::next`]. Anyone
    /// may read at any time, also while a driver appends.
    ///
    /// An empty page means that there are no more yet. A page stops short of damage, and reading on gives
    /// [`StoreError::Damaged`].
    async fn read_journal(&self, id: TaskId, from: Position) -> Result<Page, StoreError>;

    /// A place shortly before the journal's last record, for a reader that wants only its end. A list of tasks is
    /// quick if that is 48 records or 256 KiB back. The default gives the start, which is correct but slow for a long journal.
    async fn journal_tail(&self, _id: TaskId) -> Result<Position, StoreError> {
        Ok(Position::START)
    }

    /// Adds a record to the inbox, from any process. `body` is a JSON object on one line. Each call adds another, so a
    /// post that was dropped midway and is sent again may arrive twice.
    ///
    /// Once the inbox is [closed](Attachment::close_inbox) it gives [`StoreError::Closed`], and nothing is added.
    async fn post(&self, id: TaskId, body: &[u8]) -> Result<(), StoreError>;

    /// As [`read_journal`](Self::read_journal), for the inbox. Reading removes nothing.
    async fn read_inbox(&self, id: TaskId, from: Position) -> Result<Page, StoreError>;

    /// Starts listening for changes to a task. It does no I/O, and cannot fail. Subscribe first and then look, so that
    /// no change falls in between.
    fn subscribe(&self, id: TaskId, interest: Interest) -> Box<dyn Changes>;

    /// A page of a workspace's tasks, newest first. It is empty for a workspace that has none.
    async fn list(&self, workspace: WorkspaceKey, query: ListQuery) -> Result<Listing, StoreError>;

    /// Every workspace that has had a task.
    async fn workspaces(&self) -> Result<Vec<WorkspaceKey>, StoreError>;

    /// The tasks whose request names `parent`, for when its inbox is damaged or another tool wrote it. It may be slow.
    /// The default finds none.
    async fn scan_for_children(&self, _parent: TaskId) -> Result<Vec<TaskId>, StoreError> {
        Ok(Vec::new())
    }

    /// The newest task of a context, or `None` if it has none; see [`NewTask::in_context`].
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

    /// Removes what deleted tasks have left behind in a workspace, such as contexts with no task. It may run beside any
    /// other call. The default does nothing.
    async fn tidy(&self, _workspace: WorkspaceKey) -> Result<(), StoreError> {
        Ok(())
    }

    /// Sets a value in a workspace's memory, in place of any that the key had. Keys are any text.
    async fn remember(
        &self,
        workspace: WorkspaceKey,
        key: &str,
        value: &str,
    ) -> Result<(), StoreError>;

    /// Reads a value from a workspace's memory. `None` if the key was never set.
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

    /// Reads a [blob](Self::put_blob). `None` if the task has none of that name.
    async fn blob(&self, id: TaskId, name: &str) -> Result<Option<Vec<u8>>, StoreError>;

    /// Removes a task with its journal, inbox and blobs. It does not ask for the attach lock, so [hold](Self::try_hold)
    /// the task first if someone may be driving it.
    async fn delete(&self, id: TaskId) -> Result<(), StoreError>;
}

/// The attach lock, and the only way to write a task's journal and terminal record. [`Store::try_attach`] gives one,
/// and dropping it lets go of the lock.
///
/// Records are [appended](Self::append) to a buffer, and then [flushed](Self::flush) or [committed](Self::commit)
/// together. After an error from a write, attach again: what was not committed may or may not be in the journal.
///
/// This ends a task, unless a message has come that its driver has not read:
///
/// ```
/// use moorline_store::{Attachment, Position, StoreError};
///
/// async fn finish(attachment: &mut dyn Attachment, inbox_read_to: Position) -> Result<bool, StoreError> {
///     attachment.append(br#"{"type":"answer","text":"done"}"#)?;
///     attachment.commit().await?;
///     if !attachment.close_inbox(Some(inbox_read_to)).await? {
///         return Ok(false);
///     }
///     attachment.settle(br#"{"state":"completed"}"#).await?;
///     Ok(true)
/// }
/// ```
#[async_trait]
pub trait Attachment: Send + Sync {
    /// Gives a record the journal's next number, and buffers it. It does no I/O; the caller bounds the buffer by
    /// flushing. The returned [`Record`] is the line as it will be stored.
    ///
    /// # Errors
    /// As [`Record::seal`], in which case no number is used up. A store may also refuse records from one who only
    /// [holds](Store::try_hold) the task.
    fn append(&mut self, body: &[u8]) -> Result<Record, StoreError>;

    /// Makes what was appended visible to readers, and wakes them. It then survives the process, but perhaps not a
    /// power loss. If the future is dropped, the records may still be written, and later ones follow them in order.
    async fn flush(&mut self) -> Result<(), StoreError>;

    /// As [`flush`](Self::flush), and makes all that was appended durable. The engine calls this before an effect that
    /// must not be repeated. [`StoreError::Lost`] if the lock has passed to someone else.
    async fn commit(&mut self) -> Result<(), StoreError>;

    /// Refuses all later posts. The driver calls this when the task is about to settle, and may call it again.
    ///
    /// Given `if_read_to`, it closes only if the inbox holds nothing past that place. False means that a post has come,
    /// which the driver should read first. The check and the closing are one step, so every post is either read or
    /// refused.
    async fn close_inbox(&mut self, if_read_to: Option<Position>) -> Result<bool, StoreError>;

    /// Commits, closes the inbox and writes the terminal record, which ends the task for good. [`StoreError::Closed`]
    /// if there already is one, which then stays.
    async fn settle(&mut self, terminal: &[u8]) -> Result<(), StoreError>;

    /// Resolves when the lock may have passed to someone else. The holder must then stop its work at once. It may be
    /// called any number of times. The default never resolves, which suits a lock that cannot run out.
    fn lost(&self) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(std::future::pending())
    }

    /// Lets go of the lock, and returns once another can take it. What was appended and not flushed is dropped. The
    /// default suits a lock that is free as soon as the attachment is dropped.
    async fn detach(self: Box<Self>) {}
}

/// Wakes someone who waits on a task. [`Store::subscribe`] makes one.
///
/// A wake-up only means "look again", so a store that cannot tell when things change may simply poll:
///
/// ```
/// use std::time::Duration;
///
/// use async_trait::async_trait;
/// use moorline_store::Changes;
/// use tokio::time::{Interval, interval};
///
/// struct Polling(Interval);
///
/// #[async_trait]
/// impl Changes for Polling {
///     async fn changed(&mut self) {
///         self.0.tick().await;
///     }
/// }
///
/// fn subscribe() -> Box<dyn Changes> {
///     Box::new(Polling(interval(Duration::from_millis(100))))
/// }
/// ```
#[async_trait]
pub trait Changes: Send + Sync {
    /// Returns when something may have changed since the last return, and now and then regardless. It is called in a
    /// loop, often in a `select!`, so dropping the future must lose no wake-up.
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
    /// A [`Listing::next`] to go on from. After thousands of deletions, the page may repeat tasks.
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
