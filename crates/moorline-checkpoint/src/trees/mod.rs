//! Whole states of folders, for code that copies and merges them, as `moorline-checkout` does.
//!
//! A tree is named by an [`Id`]. It lasts until the next [collection](Checkpoints::collect), unless a
//! [note](Trees::add_note) needs it.

mod copy;
mod draft;

use std::{fmt, path::Path, sync::Arc};

pub use draft::Draft;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    apply,
    error::{CheckpointError, Result},
    file_plan,
    folder_lock::FolderLock,
    git::Repo,
    ledger::LedgerRecord,
    log::Survives,
    neighbours::Neighbours,
    store::{Checkpoints, Store, StoreAccess},
    tree,
};
pub use crate::{
    change::Change,
    entry::{Entry, Kind},
    objects::Id,
    path::RelPath,
};

/// Reads and writes a store's trees. No collection runs while it lives. Its calls block.
pub struct Trees {
    store: Arc<Store>,
    access: StoreAccess,
}

impl Checkpoints {
    /// Gives access to the store's trees, once any collection that is running has ended.
    ///
    /// # Errors
    /// [`Io`](CheckpointError::Io) if the store's folder cannot be made or locked.
    pub fn trees(&self) -> Result<Trees> {
        Ok(Trees { access: self.store.access()?, store: Arc::clone(&self.store) })
    }
}

impl Trees {
    /// Saves a folder as it is now.
    ///
    /// # Errors
    /// [`TooLarge`](CheckpointError::TooLarge) if the folder is over a limit, and [`Io`](CheckpointError::Io) if it is
    /// missing or the store cannot be written.
    pub fn snapshot(&self, folder: &Path) -> Result<Id> {
        Ok(self.store.snapshot(&self.access, folder)?.tree)
    }

    /// Every path of a tree, each folder before what it holds.
    ///
    /// # Errors
    /// [`Corrupt`](CheckpointError::Corrupt) if a tree is missing or damaged, as after a collection that no note kept
    /// it from.
    pub fn entries(&self, tree: Id) -> Result<Vec<(RelPath, Entry)>> {
        tree::all_paths(&self.store.objects, tree)
    }

    /// What a tree has at `path`. What lies below something skipped is skipped too.
    ///
    /// # Errors
    /// [`Corrupt`](CheckpointError::Corrupt) if a tree is missing or damaged, as after a collection that no note kept
    /// it from.
    pub fn lookup(&self, tree: Id, path: &RelPath) -> Result<Option<Entry>> {
        match path.is_root() {
            true => Ok(Some(Entry { id: tree, ..Entry::folder(0) })),
            false => tree::lookup(&self.store.objects, tree, path),
        }
    }

    /// The paths that differ, in order.
    ///
    /// # Errors
    /// [`Corrupt`](CheckpointError::Corrupt) if a tree is missing or damaged, as after a collection that no note kept
    /// it from.
    pub fn changes(&self, old: Id, new: Id) -> Result<Vec<Change>> {
        tree::diff(&self.store.objects, old, new)
    }

    /// Starts on new contents and trees.
    ///
    /// # Errors
    /// [`Io`](CheckpointError::Io) if the store's packs cannot be listed.
    pub fn draft(&self) -> Result<Draft<'_>> {
        Ok(Draft { store: &self.store, batch: self.store.objects.batch()? })
    }

    /// As [`Timeline::lock_folder`](crate::Timeline::lock_folder).
    pub fn lock_folder(&self, folder: &Path) -> FolderLock {
        self.store.lock_folder(folder)
    }

    /// Those of the paths that [`write`](Self::write) would leave alone, since someone has changed them.
    ///
    /// # Errors
    /// [`Corrupt`](CheckpointError::Corrupt) if the store lacks part of either tree, and [`Io`](CheckpointError::Io) if
    /// the folder is missing or cannot be used.
    pub fn contested(&self, folder: &Path, from: Id, to: Id) -> Result<Vec<RelPath>> {
        let worktree = self.store.worktree(folder)?;
        Ok(apply::remainder(&worktree, self.changes(from, to)?)?.1)
    }

    /// Durably makes the changes between two trees in a folder that others work in too, as the work of `session`. It
    /// returns the paths that hold neither state, and leaves those alone. Safe to repeat after a crash.
    ///
    /// # Errors
    /// [`Corrupt`](CheckpointError::Corrupt) if the store lacks part of either tree, and [`Io`](CheckpointError::Io) if
    /// the folder is missing or cannot be used.
    pub fn write(&self, folder: &Path, session: &str, from: Id, to: Id) -> Result<Vec<RelPath>> {
        let (worktree, plan) = (self.store.worktree(folder)?, self.changes(from, to)?);
        let (left, mut contested) = apply::remainder(&worktree, plan.clone())?;
        Neighbours::new(&self.store, session, &worktree.path).tell_edited(&left)?;
        let left = file_plan::with_parents(&worktree, &self.store.objects, left)?;
        let full = apply::finish(&worktree, &self.store, &plan, &left)?;
        // A folder that someone has put more in stays, which matters only if a file was to take its place.
        let is_blocked = |change: &&Change| change.new.is_some() && full.contains(&change.path);
        contested.extend(plan.iter().filter(is_blocked).map(|change| change.path.clone()));
        Ok(contested)
    }

    /// Durably turns a folder that is the caller's alone from its snapshot `now` into `tree`. What the snapshot skipped
    /// stays, unless it is in the way. Later snapshots keep the paths of `tree`, whatever the ignore rules say.
    ///
    /// # Errors
    /// [`Corrupt`](CheckpointError::Corrupt) if the store lacks part of either tree, and [`Io`](CheckpointError::Io) if
    /// the folder is missing or cannot be used.
    pub fn restore(&self, folder: &Path, now: Id, tree: Id) -> Result<()> {
        let worktree = self.store.worktree(folder)?;
        self.store.scanner(folder)?.carry(tree)?;
        let changes = worktree.differences(&self.store.objects, now, tree)?;
        let changes = file_plan::with_parents(&worktree, &self.store.objects, changes)?;
        apply::apply(&worktree, &self.store, &changes).map(drop)
    }

    /// Says that a folder has been renamed, so that its next snapshot is quick, or with `None` that it is gone. The paths
    /// must be free of links.
    pub fn folder_moved(&self, from: &Path, to: Option<&Path>) {
        self.store.move_folder(from, to);
    }

    /// The [user's](crate::CheckpointOptions::git_environment) git configuration, and then that of the repository whose
    /// working tree starts at `top`, as names and values. `None` if that repository cannot be read safely.
    pub fn git_settings(&self, top: Option<&Path>) -> Option<Vec<(String, String)>> {
        let repo = match top {
            Some(top) => Some(Repo::around(top).filter(|repo| repo.top == top)?),
            None => None,
        };
        Some(self.store.options.git_user.entries(repo.as_ref()))
    }

    /// Durably adds to the notes of `owner`, and keeps `trees` until that is [forgotten](Checkpoints::forget). No session
    /// may have the same name.
    ///
    /// # Errors
    /// [`Corrupt`](CheckpointError::Corrupt) if the earlier notes are damaged or this one has no JSON form, and
    /// [`Io`](CheckpointError::Io) if it cannot be written.
    pub fn add_note(&self, owner: &str, note: &impl Serialize, trees: Vec<Id>) -> Result<()> {
        let note = serde_json::to_value(note).map_err(CheckpointError::corrupt)?;
        self.store
            .ledger(owner)
            .append(vec![LedgerRecord::Noted { note, trees }], Survives::PowerLoss)
    }

    /// Those notes, oldest first.
    ///
    /// # Errors
    /// [`Corrupt`](CheckpointError::Corrupt) if they are damaged, or one of them is no `T`.
    pub fn notes<T: DeserializeOwned>(&self, owner: &str) -> Result<Vec<T>> {
        let mut log = self.store.ledger(owner);
        log.refresh()?;
        let notes = log.records.into_iter().filter_map(|record| match record {
            LedgerRecord::Noted { note, .. } => Some(serde_json::from_value(note)),
            _ => None,
        });
        notes.collect::<Result<_, _>>().map_err(|error| {
            CheckpointError::corrupt(format_args!(
                "a note of {owner} is from a newer version: {error}"
            ))
        })
    }
}

impl fmt::Debug for Trees {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trees").field("folder", &self.store.options.folder).finish_non_exhaustive()
    }
}
