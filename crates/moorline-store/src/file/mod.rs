//! The store on plain files.
//!
//! | In a task's folder | Holds |
//! |---|---|
//! | `meta.json`, `terminal.json` | the request and the terminal record |
//! | `events.jsonl` | the journal |
//! | `inbox.jsonl`, `inbox.closed` | the inbox, and whether it is closed |
//! | `attach.lock` | the attach lock, an `flock` |
//! | `blobs/` | the blobs, by the hashes of their names |

mod attachment;
mod catalog;
mod disk;
mod inbox;
mod index;
mod log;
mod memory;
mod notifier;

use std::{
    fmt,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;

use self::{
    attachment::{FileAttachment, Purpose},
    catalog::Catalog,
    disk::{Context, blocking},
    log::{Log, LogKind},
    notifier::{Detection, Notifier},
};
use crate::{
    Attachment, Changes, Created, Interest, ListQuery, Listing, MemoryKeys, NewTask, Page,
    Position, Store, StoreError, TaskId, WorkspaceKey, id,
};

const AGENTS: &str = "agents";
const BLOBS: &str = "blobs";
const MEMORY: &str = "memory";
const META: &str = "meta.json";
const TERMINAL: &str = "terminal.json";

/// Keeps each task in `ROOT/workspaces/KEY/agents/ID/`. Any number of processes may use one root at once.
#[derive(Clone)]
pub struct FileStore {
    workspaces: PathBuf,
    notifier: Arc<Notifier>,
    reads_inline: bool,
}

impl FileStore {
    /// A store under `root`. Nothing is touched until the first write.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self {
            workspaces: root.into().join("workspaces"),
            notifier: Notifier::new(Detection::FileEvents),
            reads_inline: false,
        }
    }

    /// Polls often instead of relying on file events, for file systems that do not send them.
    #[must_use]
    pub fn without_file_events(self) -> Self {
        Self { notifier: Notifier::new(Detection::Polling), ..self }
    }

    /// Reads a task's records on the caller's thread. That is quicker, and is for a runtime with nothing else to do.
    #[must_use]
    pub fn with_inline_reads(self) -> Self {
        Self { reads_inline: true, ..self }
    }

    fn catalog(&self, workspace: WorkspaceKey) -> Catalog {
        Catalog { workspace, folder: self.workspaces.join(workspace.to_string()) }
    }

    fn folder(&self, id: TaskId) -> PathBuf {
        self.catalog(id.workspace()).task_folder(id)
    }

    fn memory(&self, workspace: WorkspaceKey) -> PathBuf {
        self.catalog(workspace).folder.join(MEMORY)
    }

    /// Runs `work` on the folder of a task that exists, away from the async threads.
    async fn in_task<T: Send + 'static>(
        &self,
        id: TaskId,
        work: impl FnOnce(&Path) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let folder = self.folder(id);
        blocking(move || in_existing_task(id, &folder, work)).await
    }

    /// As `in_task`, for work that neither writes nor waits for a lock.
    async fn read_task<T: Send + 'static>(
        &self,
        id: TaskId,
        work: impl FnOnce(&Path) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        match self.reads_inline {
            true => in_existing_task(id, &self.folder(id), work),
            false => self.in_task(id, work).await,
        }
    }

    async fn lock(
        &self,
        id: TaskId,
        purpose: Purpose,
    ) -> Result<Option<Box<dyn Attachment>>, StoreError> {
        let notifier = Arc::clone(&self.notifier);
        let lock =
            move |folder: &Path| FileAttachment::try_new(id, folder.into(), notifier, purpose);
        let attachment = self.in_task(id, lock).await?;
        Ok(attachment.map(|attachment| Box::new(attachment) as Box<dyn Attachment>))
    }

    async fn read_log(
        &self,
        id: TaskId,
        kind: LogKind,
        from: Position,
    ) -> Result<Page, StoreError> {
        self.read_task(id, move |folder| {
            let log = Log::new(id, folder, kind);
            match log.open()? {
                Some(file) => log.read_page(&file, from),
                None => Ok(Page::new(Vec::new(), from)),
            }
        })
        .await
    }
}

fn in_existing_task<T>(
    id: TaskId,
    folder: &Path,
    work: impl FnOnce(&Path) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    if !holds_task(id, folder)? {
        return Err(StoreError::NotFound(id));
    }
    match work(folder) {
        // The task was deleted meanwhile.
        Err(StoreError::Io { .. }) if !holds_task(id, folder)? => Err(StoreError::NotFound(id)),
        outcome => outcome,
    }
}

/// Whether a folder has a request or a journal. A journal alone is a damaged task, which must still be found so that it
/// can be removed.
fn holds_task(id: TaskId, folder: &Path) -> Result<bool, StoreError> {
    let has = |file: &Path| file.metadata().if_present("read", file).map(|found| found.is_some());
    Ok(has(&folder.join(META))? || has(&Log::new(id, folder, LogKind::Journal).path)?)
}

/// A safe file name for any name that a user chooses.
fn hashed_name(name: &str) -> String {
    format!("{:032x}", id::digest(&[name.as_bytes()]))
}

#[async_trait]
impl Store for FileStore {
    async fn create(&self, task: NewTask) -> Result<Created, StoreError> {
        self.create_with_blobs(task, Vec::new()).await
    }

    async fn create_with_blobs(
        &self,
        task: NewTask,
        blobs: Vec<(String, Vec<u8>)>,
    ) -> Result<Created, StoreError> {
        let catalog = self.catalog(task.id.workspace());
        blocking(move || catalog.create(&task, &blobs)).await
    }

    async fn meta(&self, id: TaskId) -> Result<Vec<u8>, StoreError> {
        self.read_task(id, |folder| {
            let path = folder.join(META);
            let missing = || io::Error::new(ErrorKind::InvalidData, "it is missing");
            disk::read_record(&path)?.ok_or_else(missing).at("read", &path)
        })
        .await
    }

    async fn terminal(&self, id: TaskId) -> Result<Option<Vec<u8>>, StoreError> {
        self.read_task(id, |folder| disk::read_record(&folder.join(TERMINAL))).await
    }

    async fn try_attach(&self, id: TaskId) -> Result<Option<Box<dyn Attachment>>, StoreError> {
        self.lock(id, Purpose::Drive).await
    }

    async fn try_hold(&self, id: TaskId) -> Result<Option<Box<dyn Attachment>>, StoreError> {
        self.lock(id, Purpose::Hold).await
    }

    async fn is_attached(&self, id: TaskId) -> Result<bool, StoreError> {
        self.read_task(id, attachment::is_locked).await
    }

    async fn read_journal(&self, id: TaskId, from: Position) -> Result<Page, StoreError> {
        self.read_log(id, LogKind::Journal, from).await
    }

    async fn journal_tail(&self, id: TaskId) -> Result<Position, StoreError> {
        let log = Log::new(id, &self.folder(id), LogKind::Journal);
        blocking(move || log.open()?.map_or(Ok(Position::START), |file| log.tail(&file))).await
    }

    async fn post(&self, id: TaskId, body: &[u8]) -> Result<(), StoreError> {
        let (body, notifier) = (body.to_vec(), Arc::clone(&self.notifier));
        self.in_task(id, move |folder| {
            inbox::post(id, folder, &body)?;
            notifier.notify(id, Interest::Inbox);
            Ok(())
        })
        .await
    }

    async fn read_inbox(&self, id: TaskId, from: Position) -> Result<Page, StoreError> {
        self.read_log(id, LogKind::Inbox, from).await
    }

    fn subscribe(&self, id: TaskId, interest: Interest) -> Box<dyn Changes> {
        self.notifier.subscribe(id, self.folder(id), interest)
    }

    async fn list(&self, workspace: WorkspaceKey, query: ListQuery) -> Result<Listing, StoreError> {
        let catalog = self.catalog(workspace);
        blocking(move || catalog.list(&query)).await
    }

    async fn workspaces(&self) -> Result<Vec<WorkspaceKey>, StoreError> {
        let folder = self.workspaces.clone();
        let names = blocking(move || disk::names(&folder)).await?;
        Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
    }

    async fn scan_for_children(&self, parent: TaskId) -> Result<Vec<TaskId>, StoreError> {
        let mut children = Vec::new();
        for workspace in self.workspaces().await? {
            let catalog = self.catalog(workspace);
            children.extend(blocking(move || catalog.children_of(parent)).await?);
        }
        Ok(children)
    }

    async fn context_head(
        &self,
        workspace: WorkspaceKey,
        context: &str,
    ) -> Result<Option<TaskId>, StoreError> {
        let (catalog, context) = (self.catalog(workspace), context.to_owned());
        blocking(move || catalog.context_head(&context)).await
    }

    async fn release_context(
        &self,
        context: &str,
        head: TaskId,
        to: Option<TaskId>,
    ) -> Result<bool, StoreError> {
        let (catalog, context) = (self.catalog(head.workspace()), context.to_owned());
        blocking(move || catalog.release_context(&context, head, to)).await
    }

    async fn tidy(&self, workspace: WorkspaceKey) -> Result<(), StoreError> {
        let catalog = self.catalog(workspace);
        blocking(move || catalog.tidy()).await
    }

    async fn remember(
        &self,
        workspace: WorkspaceKey,
        key: &str,
        value: &str,
    ) -> Result<(), StoreError> {
        let (folder, key, value) = (self.memory(workspace), key.to_owned(), value.to_owned());
        blocking(move || memory::remember(&folder, &key, &value)).await
    }

    async fn recall(
        &self,
        workspace: WorkspaceKey,
        key: &str,
    ) -> Result<Option<String>, StoreError> {
        let (folder, key) = (self.memory(workspace), key.to_owned());
        blocking(move || memory::recall(&folder, &key)).await
    }

    async fn memory_keys(&self, workspace: WorkspaceKey) -> Result<MemoryKeys, StoreError> {
        let folder = self.memory(workspace);
        blocking(move || memory::keys(&folder)).await
    }

    async fn put_blob(&self, id: TaskId, name: &str, bytes: Vec<u8>) -> Result<(), StoreError> {
        let name = hashed_name(name);
        self.in_task(id, move |folder| {
            let blobs = folder.join(BLOBS);
            // Not its parents too, which would bring back a task that was just deleted.
            disk::ensure_subfolder(folder, &blobs)?;
            disk::replace(&blobs, &name, &bytes)
        })
        .await
    }

    async fn blob(&self, id: TaskId, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let name = hashed_name(name);
        self.read_task(id, move |folder| disk::read(&folder.join(BLOBS).join(name))).await
    }

    async fn delete(&self, id: TaskId) -> Result<(), StoreError> {
        let catalog = self.catalog(id.workspace());
        let notifier = Arc::clone(&self.notifier);
        self.in_task(id, move |_| {
            catalog.delete(id)?;
            notifier.notify(id, Interest::Progress);
            Ok(())
        })
        .await
    }
}

impl fmt::Debug for FileStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileStore").field("workspaces", &self.workspaces).finish_non_exhaustive()
    }
}
