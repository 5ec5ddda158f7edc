//! A workspace's tasks in order of creation, so that a page of them costs the same however many there are.
//!
//! The index is a cache and is never synced. Its last entry has a [`Stamp`] of the folder of tasks; if the folder has
//! changed since, as by another tool, the index is rebuilt from it.
//!
//! A stamp can miss a change: many file systems give the same time to all changes within a few milliseconds. So
//! before the store changes the folder, it leaves the last entry incomplete, which also causes a rebuild.
//!
//! A listing's cursor is a position in the index, so a deleted task leaves a gap.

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
/// 32 hex digits of id, a space, 16 of stamp and a newline.
const ENTRY_BYTES: u64 = 50;
/// Stands for the id of a deleted task.
const GAP: &str = "--------------------------------";
/// The gaps are closed once they outnumber the tasks by this many.
const SPARE_GAPS: usize = 10_000;

/// Locked for as long as it is open.
pub(super) struct Index {
    workspace: WorkspaceKey,
    agents: PathBuf,
    path: PathBuf,
    file: Locked,
    len: u64,
    /// Taken before the folder is read, so that a change during a rebuild causes another.
    stamp: Stamp,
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
        let agents = folder.join(AGENTS);
        let stamp = Stamp::of(&agents)?;
        let mut index = Self { workspace, agents, path, file, len: bytes / ENTRY_BYTES, stamp };
        if bytes % ENTRY_BYTES != 0 || !index.last_entry_is_current()? {
            index.rebuild()?;
        }
        Ok(index)
    }

    fn last_entry_is_current(&self) -> Result<bool, StoreError> {
        let last = self.read(self.len.saturating_sub(1), self.len)?;
        // A power loss can keep an entry and lose its task's folder.
        let has_folder = |id: TaskId| self.agents.join(id.folder_name()).symlink_metadata().is_ok();
        Ok(last.ends_with(self.stamp.text().as_bytes())
            && self.task_in(&last).is_some_and(has_folder))
    }

    fn task_in(&self, entry: &[u8]) -> Option<TaskId> {
        TaskId::from_folder_name(self.workspace, str::from_utf8(entry.get(..32)?).ok()?)
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// The tasks at positions `from..to`, oldest first. A gap, or an entry that a power loss spoiled, is `None`.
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
        let now = Stamp::of(&self.agents)?;
        // Another tool has added a task meanwhile. The entry stays incomplete, so that a rebuild finds that task.
        if now.links > self.stamp.links + 1 {
            return Ok(());
        }
        disk::write(&self.file.0, &self.path, now.text().as_bytes())
    }

    /// Lists the folder anew. Tasks keep their positions, and those that had no entry follow, oldest first.
    fn rebuild(&mut self) -> Result<(), StoreError> {
        let names = disk::names(&self.agents)?;
        let mut present: HashSet<_> = names
            .iter()
            .filter_map(|name| TaskId::from_folder_name(self.workspace, name))
            .collect();
        let max_len = 2 * present.len() + SPARE_GAPS;
        let mut tasks = self.tasks(0, self.len)?;
        for task in &mut tasks {
            *task = task.filter(|id| present.remove(id));
        }
        let mut unlisted: Vec<_> = present.into_iter().collect();
        unlisted.sort_by_cached_key(|&id| {
            let meta = fs::metadata(self.agents.join(id.folder_name()).join(super::META));
            (meta.and_then(|meta| meta.modified()).ok(), id)
        });
        tasks.extend(unlisted.into_iter().map(Some));
        if tasks.len() > max_len {
            tasks.retain(Option::is_some);
        }
        // Only an index that ends with a task counts as current.
        while tasks.last() == Some(&None) {
            tasks.pop();
        }

        let stamp = self.stamp.text();
        let mut entries = String::new();
        for (position, task) in tasks.iter().enumerate() {
            // Only the last entry gets the stamp, so a write that is cut short leaves the index out of date.
            let stamp = if position + 1 == tasks.len() { &stamp } else { " 0000000000000000\n" };
            entries.extend([task.map(TaskId::folder_name).as_deref().unwrap_or(GAP), stamp]);
        }
        // Written over the old entries, so that their order outlives a kill here. The locked file can only append.
        let file = fs::File::options().write(true).open(&self.path).at("open", &self.path)?;
        disk::write(&file, &self.path, entries.as_bytes())?;
        self.len = tasks.len() as u64;
        file.set_len(entries.len() as u64).at("rebuild", &self.path)
    }

    fn read(&self, from: u64, to: u64) -> Result<Vec<u8>, StoreError> {
        let mut bytes = vec![0; ((to - from) * ENTRY_BYTES) as usize];
        self.file.0.read_exact_at(&mut bytes, from * ENTRY_BYTES).at("read", &self.path)?;
        Ok(bytes)
    }
}

/// What tells that the folder of tasks has changed.
struct Stamp {
    modified_ns: i64,
    /// On most file systems, each subfolder adds one.
    links: u64,
}

impl Stamp {
    fn of(folder: &Path) -> Result<Self, StoreError> {
        let facts = fs::metadata(folder).at("read", folder)?;
        let modified_ns =
            facts.mtime().wrapping_mul(1_000_000_000).wrapping_add(facts.mtime_nsec());
        Ok(Self { modified_ns, links: facts.nlink() })
    }

    /// The end of an entry, which has room for one number.
    fn text(&self) -> String {
        format!(" {:016x}\n", self.modified_ns.wrapping_add_unsigned(self.links))
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    /// A workspace's folder on a file system whose clock stands still.
    struct Folder(TempDir, WorkspaceKey);

    impl Folder {
        fn new() -> Self {
            let folder = Self(tempfile::tempdir().unwrap(), WorkspaceKey::of("/p".as_ref()));
            fs::create_dir(folder.0.path().join(AGENTS)).unwrap();
            folder
        }

        fn ids<const N: usize>(&self) -> [TaskId; N] {
            [(); N].map(|()| TaskId::random(self.1).unwrap())
        }

        fn add(&self, task: TaskId) {
            let agents = self.0.path().join(AGENTS);
            fs::create_dir(agents.join(task.folder_name())).unwrap();
            fs::File::open(agents).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }

        fn index(&self) -> Index {
            Index::open(self.1, self.0.path()).unwrap()
        }

        fn listed(&self) -> Vec<Option<TaskId>> {
            let index = self.index();
            index.tasks(0, index.len()).unwrap()
        }
    }

    #[test]
    fn a_task_whose_creator_died_is_listed_though_the_folder_kept_its_stamp() {
        let folder = Folder::new();
        let [first, second] = folder.ids();
        let spare = folder.0.path().join(AGENTS).join("spare");
        fs::create_dir(&spare).unwrap();
        folder.add(first);
        folder.index().begin_entry(second).unwrap();
        fs::remove_dir(spare).unwrap();
        folder.add(second);
        assert_eq!(folder.listed(), [Some(first), Some(second)]);
    }

    /// Needs a file system that counts subfolders among a folder's links, which Btrfs does not.
    #[test]
    fn a_task_that_another_tool_adds_during_or_after_a_creation_is_listed() {
        let folder = Folder::new();
        let [ours, during, after] = folder.ids();
        let index = folder.index();
        index.begin_entry(ours).unwrap();
        folder.add(ours);
        folder.add(during);
        index.end_entry().unwrap();
        let listed: HashSet<_> = folder.listed().into_iter().collect();
        assert_eq!(listed, HashSet::from([Some(ours), Some(during)]));

        folder.add(after);
        assert_eq!(folder.listed()[2..], [Some(after)]);
    }

    #[test]
    fn gaps_are_kept_up_to_a_limit() {
        for (gaps, kept) in [(SPARE_GAPS + 1, SPARE_GAPS + 1), (SPARE_GAPS + 2, 0)] {
            let folder = Folder::new();
            let [gone, task] = folder.ids();
            let entry = format!("{} 0000000000000000\n", gone.folder_name());
            fs::write(folder.0.path().join(NAME), entry.repeat(gaps)).unwrap();
            folder.add(task);
            assert_eq!(folder.listed(), [vec![None; kept], vec![Some(task)]].concat());
        }
    }
}
