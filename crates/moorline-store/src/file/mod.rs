//! The store on plain files.

mod attachment;
mod catalog;
mod disk;
mod inbox;
mod index;
mod log;
mod notifier;

use std::{fmt, fs::File, path::PathBuf, sync::Arc};

use async_trait::async_trait;

use self::{
    attachment::FileAttachment,
    catalog::Catalog,
    disk::{Context, blocking},
    log::{Kind, Log},
    notifier::Notifier,
};
use crate::{
    Attachment, Changes, Created, Interest, ListQuery, Listing, NewTask, Page, Position, Store,
    StoreError, TaskId, WorkspaceKey, id,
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
}

impl FileStore {
    /// A store under `root`. Nothing is touched until the first write.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { workspaces: root.into().join("workspaces"), notifier: Notifier::new(true) }
    }

    /// Polls often instead of relying on file events, for file systems that do not send them.
    #[must_use]
    pub fn without_file_events(self) -> Self {
        Self { notifier: Notifier::new(false), ..self }
    }

    fn catalog(&self, workspace: WorkspaceKey) -> Catalog {
        Catalog { workspace, folder: self.workspaces.join(workspace.to_string()) }
    }

    fn folder(&self, id: TaskId) -> PathBuf {
        self.catalog(id.workspace()).task_folder(id)
    }

    fn existing_folder(&self, id: TaskId) -> Result<PathBuf, StoreError> {
        let folder = self.folder(id);
        let meta = folder.join(META);
        meta.metadata().if_present("read", &meta)?.map(|_| folder).ok_or(StoreError::NotFound(id))
    }

    fn read_log(&self, id: TaskId, kind: Kind, from: Position) -> Result<Page, StoreError> {
        let log = Log::new(id, &self.folder(id), kind);
        match File::open(&log.path).if_present("open", &log.path)? {
            Some(file) => log.read_page(&file, from),
            None => self.existing_folder(id).map(|_| Page::new(Vec::new(), from)),
        }
    }
}

/// Names chosen by users become file names only as hashes.
fn hashed_name(name: &str) -> String {
    format!("{:032x}", id::digest(&[name.as_bytes()]))
}

async fn put(folder: PathBuf, name: &str, bytes: Vec<u8>) -> Result<(), StoreError> {
    let name = hashed_name(name);
    blocking(move || {
        disk::ensure_folder(&folder).and_then(|()| disk::replace(&folder, &name, &bytes))
    })
    .await
}

#[async_trait]
impl Store for FileStore {
    async fn create(&self, task: NewTask) -> Result<Created, StoreError> {
        let catalog = self.catalog(task.id.workspace());
        blocking(move || catalog.create(&task)).await
    }

    async fn meta(&self, id: TaskId) -> Result<Vec<u8>, StoreError> {
        disk::read_record(&self.folder(id).join(META))?.ok_or(StoreError::NotFound(id))
    }

    async fn terminal(&self, id: TaskId) -> Result<Option<Vec<u8>>, StoreError> {
        disk::read_record(&self.existing_folder(id)?.join(TERMINAL))
    }

    async fn try_attach(&self, id: TaskId) -> Result<Option<Box<dyn Attachment>>, StoreError> {
        let (folder, notifier) = (self.existing_folder(id)?, Arc::clone(&self.notifier));
        if attachment::is_locked(&folder)? {
            return Ok(None);
        }
        let attachment = blocking(move || FileAttachment::try_new(id, folder, notifier)).await?;
        Ok(attachment.map(|attachment| Box::new(attachment) as Box<dyn Attachment>))
    }

    async fn is_attached(&self, id: TaskId) -> Result<bool, StoreError> {
        attachment::is_locked(&self.existing_folder(id)?)
    }

    async fn read_journal(&self, id: TaskId, from: Position) -> Result<Page, StoreError> {
        self.read_log(id, Kind::Journal, from)
    }

    async fn journal_tail(&self, id: TaskId) -> Result<Position, StoreError> {
        let log = Log::new(id, &self.folder(id), Kind::Journal);
        let file = File::open(&log.path).if_present("open", &log.path)?;
        file.map_or(Ok(Position::START), |file| log.tail(&file))
    }

    async fn post(&self, id: TaskId, body: &[u8]) -> Result<(), StoreError> {
        let (folder, body) = (self.existing_folder(id)?, body.to_vec());
        blocking(move || inbox::post(id, &folder, &body)).await?;
        self.notifier.notify(id, Interest::Inbox);
        Ok(())
    }

    async fn read_inbox(&self, id: TaskId, from: Position) -> Result<Page, StoreError> {
        self.read_log(id, Kind::Inbox, from)
    }

    fn subscribe(&self, id: TaskId, interest: Interest) -> Box<dyn Changes> {
        self.notifier.subscribe(id, self.folder(id), interest)
    }

    async fn list(&self, workspace: WorkspaceKey, query: ListQuery) -> Result<Listing, StoreError> {
        let catalog = self.catalog(workspace);
        blocking(move || catalog.list(&query)).await
    }

    async fn workspaces(&self) -> Result<Vec<WorkspaceKey>, StoreError> {
        Ok(disk::names(&self.workspaces)?.iter().filter_map(|name| name.parse().ok()).collect())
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
        self.catalog(workspace).context_head(context)
    }

    async fn remember(
        &self,
        workspace: WorkspaceKey,
        key: &str,
        value: &str,
    ) -> Result<(), StoreError> {
        put(self.catalog(workspace).folder.join(MEMORY), key, value.into()).await
    }

    async fn recall(
        &self,
        workspace: WorkspaceKey,
        key: &str,
    ) -> Result<Option<String>, StoreError> {
        let value =
            disk::read(&self.catalog(workspace).folder.join(MEMORY).join(hashed_name(key)))?;
        Ok(value.map(|value| String::from_utf8_lossy(&value).into_owned()))
    }

    async fn put_blob(&self, id: TaskId, name: &str, bytes: Vec<u8>) -> Result<(), StoreError> {
        put(self.existing_folder(id)?.join(BLOBS), name, bytes).await
    }

    async fn blob(&self, id: TaskId, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let path = self.existing_folder(id)?.join(BLOBS).join(hashed_name(name));
        blocking(move || disk::read(&path)).await
    }

    async fn delete(&self, id: TaskId) -> Result<(), StoreError> {
        self.existing_folder(id)?;
        let catalog = self.catalog(id.workspace());
        blocking(move || catalog.delete(id)).await
    }
}

impl fmt::Debug for FileStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileStore").field("workspaces", &self.workspaces).finish_non_exhaustive()
    }
}
