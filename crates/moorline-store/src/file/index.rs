//! A workspace's tasks in order of creation, so that a page of them costs the same however many there are.
//!
//! The index is a cache and is never synced. Each entry notes when the folder of tasks was last modified; if the folder
//! has changed since the last entry, by a crash, a deletion or another tool, the index is rebuilt from it.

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

    pub(super) fn open(workspace: WorkspaceKey, folder: &Path) -> Result<Self, StoreError> {
        let (path, file) = (folder.join(NAME), Self::lock(folder)?);
        let bytes = file.0.metadata().at("measure", &path)?.len();
        let mut index =
            Self { workspace, agents: folder.join(AGENTS), path, file, len: bytes / ENTRY_BYTES };
        let last = index.read(index.len.saturating_sub(1), index.len)?;
        if bytes % ENTRY_BYTES != 0 || !last.ends_with(index.stamp()?.as_bytes()) {
            index.rebuild()?;
        }
        Ok(index)
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// The tasks at positions `from..to`, oldest first. An entry that a power loss spoiled is `None`.
    pub(super) fn tasks(&self, from: u64, to: u64) -> Result<Vec<Option<TaskId>>, StoreError> {
        let parse = |entry: &[u8]| {
            TaskId::from_folder_name(self.workspace, str::from_utf8(entry.get(..32)?).ok()?)
        };
        Ok(self.read(from, to)?.chunks(ENTRY_BYTES as usize).map(parse).collect())
    }

    /// Adds tasks whose folders are already in place.
    pub(super) fn extend(&mut self, tasks: &[TaskId]) -> Result<(), StoreError> {
        let stamp = self.stamp()?;
        let mut entries = String::new();
        for (position, task) in tasks.iter().enumerate() {
            // Only the last entry gets the folder's time, so a write that is cut short leaves the index out of date.
            let stamp = if position + 1 == tasks.len() { &stamp } else { " 0000000000000000\n" };
            entries.extend([&task.folder_name(), stamp]);
        }
        self.len += tasks.len() as u64;
        disk::write(&self.file.0, &self.path, entries.as_bytes())
    }

    pub(super) fn rebuild(&mut self) -> Result<(), StoreError> {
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
        self.file.0.set_len(0).at("rebuild", &self.path)?;
        self.len = 0;
        self.extend(&tasks)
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
