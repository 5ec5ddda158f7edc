//! Decides what to write to reverse some changes, and finds the conflicts. It reads only the paths concerned.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    change::Change,
    conflict::Conflict,
    entry::Entry,
    error::{CheckpointError, Result},
    objects::{Batch, Objects},
    path::RelPath,
    worktree::Worktree,
};

const NEW_FOLDER_MODE: u16 = 0o755;

/// The net effect of several changes on one path.
pub(crate) struct NetChange {
    first: Option<Entry>,
    last: Option<Entry>,
    /// Someone else changed it between two of them.
    broken: bool,
    /// One of them may be someone else's.
    unsure: bool,
}

/// What a series of changes comes to, for each path.
#[derive(Default)]
pub(crate) struct NetChanges {
    by_path: BTreeMap<RelPath, NetChange>,
}

impl NetChanges {
    pub(crate) fn contains(&self, path: &RelPath) -> bool {
        self.by_path.contains_key(path)
    }

    /// Adds a change that is known to be the session's own.
    pub(crate) fn add_own(&mut self, change: Change) {
        let unsure = false;
        self.add(change, unsure);
    }

    pub(crate) fn add(&mut self, Change { path, old, new }: Change, unsure: bool) {
        let net = self.by_path.entry(path).or_insert(NetChange {
            first: old,
            last: old,
            broken: false,
            unsure,
        });
        net.unsure |= unsure;
        net.broken |= net.last != old;
        net.last = new;
    }
}

/// The changes that would be written, and what stands in their way.
#[derive(Default)]
pub(crate) struct FilePlan {
    /// From what is there now to what should be.
    pub(crate) changes: BTreeMap<RelPath, Change>,
    pub(crate) conflicts: BTreeSet<RelPath>,
    /// The other paths that need force.
    pub(crate) unsure: BTreeSet<RelPath>,
    /// The files that are as they were before the changes, though nothing here has put them back.
    pub(crate) already_back: BTreeSet<RelPath>,
}

impl FilePlan {
    /// Plans to reverse `history`. What would be overwritten goes into `batch`, for an undo.
    pub(crate) fn reverse(
        worktree: &Worktree,
        batch: &Batch<'_>,
        history: NetChanges,
    ) -> Result<Self> {
        let mut plan = Self::default();
        for (path, NetChange { first, last, broken, unsure }) in history.by_path {
            // Nothing came of the turns here, or the old state was never saved.
            if (first == last && !broken) || first.and_then(Entry::skip_reason).is_some() {
                continue;
            }
            let now = worktree.save(batch, &path, last)?;
            if now == first {
                if [first, last].iter().flatten().any(|entry| !entry.is_folder()) {
                    plan.already_back.insert(path);
                }
                continue;
            }
            if broken || now != last || now.and_then(Entry::skip_reason).is_some() {
                plan.conflicts.insert(path.clone());
            } else if unsure {
                plan.unsure.insert(path.clone());
            }
            plan.changes.insert(path.clone(), Change { path, old: now, new: first });
        }
        Ok(plan)
    }

    /// Adds what has to change around the planned paths.
    pub(crate) fn complete(&mut self, worktree: &Worktree, batch: &Batch<'_>) -> Result<()> {
        self.clear_the_way(worktree, batch)?;
        self.provide_parents(worktree, batch)
    }

    /// A folder that must become a file has to lose whatever else has been put in it.
    fn clear_the_way(&mut self, worktree: &Worktree, batch: &Batch<'_>) -> Result<()> {
        let doomed = self.changes.values().filter(|change| {
            change.old.is_some_and(Entry::is_folder)
                && change.new.is_some_and(|new| !new.is_folder())
        });
        let mut pending: Vec<_> = doomed.map(|change| change.path.clone()).collect();
        while let Some(folder) = pending.pop() {
            for path in worktree.children(&folder)? {
                if !self.changes.contains_key(&path) {
                    let old = worktree.save(batch, &path, None)?;
                    if old.and_then(Entry::skip_reason).is_some() {
                        // Not even by force, since no undo could bring it back.
                        return Err(CheckpointError::Conflicts(vec![Conflict::Path(
                            path.to_path_buf(),
                        )]));
                    }
                    self.conflicts.insert(path.clone());
                    self.changes
                        .insert(path.clone(), Change { path: path.clone(), old, new: None });
                }
                if self.changes[&path].old.is_some_and(Entry::is_folder) {
                    pending.push(path);
                }
            }
        }
        Ok(())
    }

    /// Adds the folders above that are missing, in the way, or read-only and so must be opened for a moment.
    pub(crate) fn provide_parents(&mut self, worktree: &Worktree, batch: &Batch<'_>) -> Result<()> {
        let mut needed = BTreeMap::<RelPath, bool>::new();
        for change in self.changes.values() {
            for parent in change.path.ancestors().filter(|path| !self.changes.contains_key(path)) {
                *needed.entry(parent).or_default() |= change.new.is_some();
            }
        }
        for (path, must_exist) in needed {
            let old = worktree.save(batch, &path, None)?;
            let new = match old {
                Some(folder) if folder.is_folder() && folder.mode & 0o700 != 0o700 => old,
                _ if old.is_some_and(Entry::is_folder) || !must_exist => continue,
                _ => {
                    self.conflicts.extend(old.map(|_| path.clone()));
                    Some(Entry::folder(NEW_FOLDER_MODE))
                }
            };
            self.changes.insert(path.clone(), Change { path, old, new });
        }
        Ok(())
    }
}

/// `changes` in the order of their paths, with the folders above them that must be made or opened.
pub(crate) fn with_parents(
    worktree: &Worktree,
    objects: &Objects,
    changes: Vec<Change>,
) -> Result<Vec<Change>> {
    let mut plan = FilePlan::default();
    plan.changes.extend(changes.into_iter().map(|change| (change.path.clone(), change)));
    plan.provide_parents(worktree, &objects.batch()?)?;
    Ok(plan.changes.into_values().collect())
}
