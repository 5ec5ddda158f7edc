//! Creating, finding and deleting the tasks of one workspace.

use std::{
    fs,
    io::ErrorKind,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;

use super::{
    AGENTS, BLOBS, META, TERMINAL, attachment,
    disk::{self, Context},
    hashed_name, holds_task, inbox,
    index::Index,
    log::{Log, LogKind},
};
use crate::{Created, ListQuery, Listing, NewTask, StoreError, TaskId, WorkspaceKey, id};

const CONTEXTS: &str = "contexts";
/// Task folders are built and taken apart here, so that they appear and vanish whole.
const STAGING: &str = "staging";
/// Anything this old in the staging folder was left by a crash.
const STAGING_LIFETIME: Duration = Duration::from_secs(3600);
const LIST_BATCH: u64 = 256;

/// A name and its bytes.
type Blob = (String, Vec<u8>);

/// The folder of one workspace's tasks.
pub(super) struct Catalog {
    pub(super) workspace: WorkspaceKey,
    pub(super) folder: PathBuf,
}

impl Catalog {
    pub(super) fn task_folder(&self, id: TaskId) -> PathBuf {
        self.folder.join(AGENTS).join(id.folder_name())
    }

    fn exists(&self, id: TaskId) -> bool {
        // A folder that cannot be read counts as a task, so that whoever reads it reports the error.
        holds_task(id, &self.task_folder(id)).unwrap_or(true)
    }

    fn staging_path(&self) -> Result<PathBuf, StoreError> {
        let staging = self.folder.join(STAGING);
        disk::ensure_folder(&staging)?;
        Ok(staging.join(format!("{:032x}", id::random()?)))
    }

    pub(super) fn create(&self, task: &NewTask, blobs: &[Blob]) -> Result<Created, StoreError> {
        let mut changed = Vec::new();
        let names: &[&str] = if task.context.is_some() { &[CONTEXTS, AGENTS] } else { &[AGENTS] };
        for name in names {
            let path = self.folder.join(name);
            disk::ensure_folder(&path)?;
            changed.push((disk::open_folder(&path)?, path));
        }
        let draft = self.staging_path()?;
        let created = draft_task(task, blobs, &draft).and_then(|()| self.publish(task, &draft));
        if !matches!(created, Ok(Created::New))
            && let Err(error) = fs::remove_dir_all(&draft).if_present("remove", &draft)
        {
            tracing::warn!(%error, "a draft of a task was left for a later clean-up");
        }
        let created = created?;
        // Synced for an existing task too, since its creator may have died just before this point.
        for (folder, path) in &changed {
            disk::sync_open_folder(folder, path)?;
        }
        Ok(created)
    }

    /// Moves a drafted task into place, under the workspace's lock.
    fn publish(&self, task: &NewTask, draft: &Path) -> Result<Created, StoreError> {
        let index = Index::open(self.workspace, &self.folder)?;
        if self.exists(task.id) {
            return Ok(Created::Existing);
        }
        if let Some((context, previous)) = &task.context {
            if self.context_head(context)? != *previous {
                return Err(StoreError::ContextMoved);
            }
            // The link names the old head too, which stays the head if we die before the task is in place.
            self.point_context(context, [task.id].into_iter().chain(*previous))?;
        }
        index.begin_entry(task.id)?;
        disk::rename(draft, &self.task_folder(task.id))?;
        if let Err(error) = index.end_entry() {
            tracing::warn!(%error, "the index missed a task, and is rebuilt by its next user");
        }
        Ok(Created::New)
    }

    fn context_link(&self, context: &str) -> PathBuf {
        self.folder.join(CONTEXTS).join(hashed_name(context))
    }

    /// Points a context's link at these tasks. Its head is the first of them that exists.
    fn point_context(
        &self,
        context: &str,
        heads: impl IntoIterator<Item = TaskId>,
    ) -> Result<(), StoreError> {
        let heads: Vec<_> = heads.into_iter().map(TaskId::folder_name).collect();
        let link = self.staging_path()?.with_extension("link");
        symlink(heads.join(","), &link).at("create", &link)?;
        disk::rename(&link, &self.context_link(context))
    }

    pub(super) fn context_head(&self, context: &str) -> Result<Option<TaskId>, StoreError> {
        self.head_at(&self.context_link(context))
    }

    fn head_at(&self, link: &Path) -> Result<Option<TaskId>, StoreError> {
        let heads = fs::read_link(link).if_present("read", link)?.unwrap_or_default();
        let heads = heads.to_string_lossy();
        Ok(heads
            .split(',')
            .filter_map(|name| TaskId::from_folder_name(self.workspace, name))
            .find(|&id| self.exists(id)))
    }

    pub(super) fn release_context(
        &self,
        context: &str,
        head: TaskId,
        to: Option<TaskId>,
    ) -> Result<bool, StoreError> {
        let _no_creation = Index::lock(&self.folder)?;
        if self.context_head(context)? != Some(head) {
            return Ok(false);
        }
        let link = self.context_link(context);
        match to {
            Some(to) => self.point_context(context, [to])?,
            None => fs::remove_file(&link).at("remove", &link)?,
        }
        disk::sync_folder(&self.folder.join(CONTEXTS)).map(|()| true)
    }

    pub(super) fn tidy(&self) -> Result<(), StoreError> {
        let contexts = self.folder.join(CONTEXTS);
        for link in disk::names(&contexts)?.into_iter().map(|name| contexts.join(name)) {
            // A creation points the link at its task just before the task is in place.
            let _no_creation = Index::lock(&self.folder)?;
            if link.is_symlink() && self.head_at(&link)?.is_none() {
                fs::remove_file(&link).at("remove", &link)?;
            }
        }
        self.sweep_staging()
    }

    pub(super) fn list(&self, query: &ListQuery) -> Result<Listing, StoreError> {
        let mut listing = Listing::new(Vec::new(), None);
        if !self.folder.join(AGENTS).is_dir() {
            return Ok(listing);
        }
        let mut end = query.cursor.unwrap_or(u64::MAX);
        while end > 0 {
            // The lock is let go between batches, so that a long scan holds up no creation.
            let index = Index::open(self.workspace, &self.folder)?;
            end = end.min(index.len());
            let batch = index.tasks(end.saturating_sub(LIST_BATCH), end)?;
            drop(index);
            for id in batch.into_iter().rev() {
                let is_settled = |id| self.task_folder(id).join(TERMINAL).exists();
                if let Some(id) = id
                    && !(query.unsettled_only && is_settled(id))
                    && self.exists(id)
                {
                    if listing.tasks.len() == query.limit {
                        listing.next = Some(end);
                        return Ok(listing);
                    }
                    listing.tasks.push(id);
                }
                end -= 1;
            }
        }
        Ok(listing)
    }

    pub(super) fn children_of(&self, parent: TaskId) -> Result<Vec<TaskId>, StoreError> {
        #[derive(Deserialize)]
        struct Lineage {
            parent: TaskId,
        }
        let mut children = Vec::new();
        for name in disk::names(&self.folder.join(AGENTS))? {
            let Some(id) = TaskId::from_folder_name(self.workspace, &name) else { continue };
            let meta = match disk::read_record(&self.task_folder(id).join(META)) {
                // A file that cannot be a request has no parent to name.
                Err(StoreError::Io { cause, .. }) if cause.kind() == ErrorKind::InvalidData => {
                    continue;
                }
                read => read?.unwrap_or_default(),
            };
            let meta = meta.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&meta);
            if serde_json::from_slice(meta).is_ok_and(|lineage: Lineage| lineage.parent == parent) {
                children.push(id);
            }
        }
        Ok(children)
    }

    pub(super) fn delete(&self, id: TaskId) -> Result<(), StoreError> {
        let doomed = self.staging_path()?;
        let no_creation = Index::lock_and_invalidate(&self.folder)?;
        disk::rename(&self.task_folder(id), &doomed)?;
        drop(no_creation);
        // The task is gone by now, whatever becomes of its files.
        if let Err(error) = fs::remove_dir_all(&doomed) {
            tracing::warn!(%error, path = %doomed.display(), "files were left for a later clean-up");
        }
        self.sweep_staging()
    }

    fn sweep_staging(&self) -> Result<(), StoreError> {
        let staging = self.folder.join(STAGING);
        for path in disk::names(&staging)?.into_iter().map(|name| staging.join(name)) {
            let age = fs::symlink_metadata(&path)
                .and_then(|entry| entry.modified())
                .ok()
                .and_then(|at| at.elapsed().ok());
            if age.is_some_and(|age| age > STAGING_LIFETIME) {
                fs::remove_dir_all(&path).if_present("remove", &path)?;
            }
        }
        Ok(())
    }
}

/// Builds a task's folder in the staging folder. Its empty logs are made now, so that one sync of the folder covers
/// them.
fn draft_task(task: &NewTask, blobs: &[Blob], draft: &Path) -> Result<(), StoreError> {
    disk::make_folder(draft).at("create", draft)?;
    disk::open_appending(&Log::new(task.id, draft, LogKind::Journal).path)?;
    disk::open_appending(&draft.join(attachment::LOCK))?;
    inbox::ensure(task.id, draft)?;
    disk::write_new(&draft.join(META), &task.meta)?;
    if !blobs.is_empty() {
        let folder = draft.join(BLOBS);
        disk::make_folder(&folder).at("create", &folder)?;
        for (name, bytes) in blobs {
            disk::replace(&folder, &hashed_name(name), bytes)?;
        }
    }
    disk::sync_folder(draft)
}
