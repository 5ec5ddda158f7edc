//! A workspace's tasks in order of creation, so that a page of them costs the same however many there are.
//!
//! The index is a cache and is never synced. Each entry notes when the folder of tasks was last modified; if the folder
//! has changed since the last entry, as by another tool, the index is rebuilt from it.
//!
//! That time alone is not enough: many file systems give the same time to all changes within a few milliseconds. So
//! before the store changes the folder, it leaves the last entry incomplete, which also causes a rebuild.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use moorline_disk::Locked;

use super::{
    AGENTS,
    disk::{self, Context},
};
use crate::{StoreError, TaskId, WorkspaceKey};

const NAME: &str = "tasks.index";
/// 32 hex digits of id, a space, 16 of time and a newline.
const ENTRY_BYTES: u64 = 50;

/// Locked for as long as it is open.
pub(super) struct Index {
    workspace: WorkspaceKey,
    agents: PathBuf,
    path: PathBuf,
    file: Locked,
    len: u64,
}

impl Index {
    /// Keeps tasks from being created in the workspace, without bringing the index up to date.
    pub(super) fn lock(folder: &Path) -> Result<Locked, StoreError> {
        disk::wait_for_lock(&folder.join(NAME))
    }

    /// As `lock`, and has the index rebuilt by its next user. It needs no free space, so tasks can be deleted from a
    /// full disk.
    pub(super) fn lock_and_invalidate(folder: &Path) -> Result<Locked, StoreError> {
        let (path, file) = (folder.join(NAME), Self::lock(folder)?);
        let bytes = file.0.metadata().at("measure", &path)?.len();
        if bytes > 0 && bytes % ENTRY_BYTES == 0 {
            file.0.set_len(bytes - 1).at("shorten", &path)?;
        }
        Ok(file)
    }

    pub(super) fn open(workspace: WorkspaceKey, folder: &Path) -> Result<Self, StoreError> {
        let (path, file) = (folder.join(NAME), Self::lock(folder)?);
        let bytes = file.0.metadata().at("measure", &path)?.len();
        let mut index =
            Self { workspace, agents: folder.join(AGENTS), path, file, len: bytes / ENTRY_BYTES };
        if bytes % ENTRY_BYTES != 0 || !index.last_entry_is_current()? {
            index.rebuild()?;
        }
        Ok(index)
    }

    fn last_entry_is_current(&self) -> Result<bool, StoreError> {
        let last = self.read(self.len.saturating_sub(1), self.len)?;
        // A power loss can keep an entry and lose its task's folder.
        let has_folder = |id: TaskId| self.agents.join(id.folder_name()).symlink_metadata().is_ok();
        Ok(last.ends_with(self.stamp()?.as_bytes()) && self.task_in(&last).is_some_and(has_folder))
    }

    fn task_in(&self, entry: &[u8]) -> Option<TaskId> {
        TaskId::from_folder_name(self.workspace, str::from_utf8(entry.get(..32)?).ok()?)
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// The tasks at positions `from..to`, oldest first. An entry that a power loss spoiled is `None`.
    pub(super) fn tasks(&self, from: u64, to: u64) -> Result<Vec<Option<TaskId>>, StoreError> {
        let entries = self.read(from, to)?;
        Ok(entries.chunks(ENTRY_BYTES as usize).map(|entry| self.task_in(entry)).collect())
    }

    /// Writes the first part of a task's entry. To be called before the task's folder is put in place.
    pub(super) fn begin_entry(&self, task: TaskId) -> Result<(), StoreError> {
        disk::write(&self.file.0, &self.path, task.folder_name().as_bytes())
    }

    /// Completes the entry that was begun, once the folder is in place.
    pub(super) fn end_entry(self) -> Result<(), StoreError> {
        disk::write(&self.file.0, &self.path, self.stamp()?.as_bytes())
    }

    /// Lists the folder anew. Tasks keep their order, and those that had no entry follow, oldest first.
    fn rebuild(&mut self) -> Result<(), StoreError> {
        let names = disk::names(&self.agents)?;
        let mut present: HashSet<_> = names
            .iter()
            .filter_map(|name| TaskId::from_folder_name(self.workspace, name))
            .collect();
        let mut tasks: Vec<_> = self
            .tasks(0, self.len)?
            .into_iter()
            .flatten()
            .filter(|id| present.remove(id))
            .collect();
        let mut unlisted: Vec<_> = present.into_iter().collect();
        unlisted.sort_by_cached_key(|&id| {
            let meta = fs::metadata(self.agents.join(id.folder_name()).join(super::META));
            (meta.and_then(|meta| meta.modified()).ok(), id)
        });
        tasks.append(&mut unlisted);

        let stamp = self.stamp()?;
        let mut entries = String::new();
        for (position, task) in tasks.iter().enumerate() {
            // Only the last entry gets the folder's time, so a write that is cut short leaves the index out of date.
            let stamp = if position + 1 == tasks.len() { &stamp } else { " 0000000000000000\n" };
            entries.extend([&task.folder_name(), stamp]);
        }
        self.file.0.set_len(0).at("rebuild", &self.path)?;
        self.len = tasks.len() as u64;
        disk::write(&self.file.0, &self.path, entries.as_bytes())
    }

    fn read(&self, from: u64, to: u64) -> Result<Vec<u8>, StoreError> {
        let mut bytes = vec![0; ((to - from) * ENTRY_BYTES) as usize];
        self.file.0.read_exact_at(&mut bytes, from * ENTRY_BYTES).at("read", &self.path)?;
        Ok(bytes)
    }

    /// The end of an entry that is written now: when the folder of tasks was last modified.
    fn stamp(&self) -> Result<String, StoreError> {
        let folder = fs::metadata(&self.agents).at("read", &self.agents)?;
        let nanoseconds =
            folder.mtime().wrapping_mul(1_000_000_000).wrapping_add(folder.mtime_nsec());
        Ok(format!(" {nanoseconds:016x}\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_whose_creator_died_is_listed_though_the_folder_kept_its_time() {
        let (root, workspace) = (tempfile::tempdir().unwrap(), WorkspaceKey::of("/p".as_ref()));
        let [first, second] = [(); 2].map(|()| TaskId::random(workspace).unwrap());
        let agents = root.path().join(AGENTS);
        fs::create_dir_all(agents.join(first.folder_name())).unwrap();
        let time = agents.metadata().unwrap().modified().unwrap();

        Index::open(workspace, root.path()).unwrap().begin_entry(second).unwrap();
        fs::create_dir(agents.join(second.folder_name())).unwrap();
        fs::File::open(&agents).unwrap().set_modified(time).unwrap();

        let index = Index::open(workspace, root.path()).unwrap();
        assert_eq!(index.tasks(0, index.len()).unwrap(), [Some(first), Some(second)]);
    }
}
