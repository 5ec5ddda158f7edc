use std::{path::PathBuf, sync::OnceLock};

use git2::{Index, IndexEntry};
use rustix::fs::Stat;

use crate::{objects::Id, path::RelPath};

/// A repository's index, read only when first needed.
pub(crate) struct Staged {
    file: PathBuf,
    prefix: RelPath,
    read: OnceLock<Option<(Stat, Vec<IndexEntry>)>>,
}

impl Staged {
    pub(super) fn new(file: PathBuf, prefix: RelPath) -> Self {
        Self { file, prefix, read: OnceLock::new() }
    }

    /// The file's stat, and its entries by path. `None` for a split or sparse index.
    pub(super) fn read(&self) -> Option<&(Stat, Vec<IndexEntry>)> {
        let read = || {
            let stat = rustix::fs::stat(&self.file).ok()?;
            Some((stat, Index::open(&self.file).ok()?.iter().collect()))
        };
        self.read.get_or_init(read).as_ref()
    }

    /// The first entry at or after a path that starts at the top of the repository.
    fn seek(&self, path: &[u8]) -> Option<&IndexEntry> {
        let (_, entries) = self.read()?;
        entries.get(entries.partition_point(|entry| entry.path.as_slice() < path))
    }

    pub(super) fn get(&self, path: &RelPath) -> Option<&IndexEntry> {
        let path = self.prefix.join(&path.0).0;
        self.seek(&path).filter(|entry| entry.path == path)
    }

    /// Whether the path, or anything below it, is tracked.
    pub(crate) fn contains(&self, path: &RelPath) -> bool {
        let below = self.prefix.join(&path.0).join(b"").0;
        self.get(path).is_some() || self.seek(&below).is_some_and(|e| e.path.starts_with(&below))
    }

    /// Names what is staged, without the stat data that `git status` rewrites.
    pub(super) fn digest(&self) -> Option<Id> {
        let mut bytes = Vec::new();
        for entry in &self.read()?.1 {
            bytes.extend_from_slice(entry.id.as_bytes());
            bytes.extend(entry.mode.to_le_bytes());
            bytes.extend(entry.flags.to_le_bytes());
            bytes.extend(entry.flags_extended.to_le_bytes());
            crate::disk::put_field(&mut bytes, &entry.path);
        }
        Some(Id::of(&bytes))
    }
}
