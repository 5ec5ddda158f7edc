//! Finds the files that the agent moved here from a place that the rewind does not restore, such as an ignored path or
//! another folder. Each looks like a file that the agent made, but deleting it would delete someone's only copy.

use std::{collections::HashSet, os::unix::fs::MetadataExt};

use super::plan::FilePlan;
use crate::{
    Timeline,
    attribution::nanos,
    change::Change,
    error::{Optional, Result},
    path::RelPath,
    store::Access,
    tree::{self, Entry, Kind},
    worktree::Worktree,
};

/// The clock that stamps files lags, and a file that the agent made must never pass for an older one.
const MARGIN_NS: i64 = 20_000_000;

impl Timeline {
    /// Takes those files out of the plan, and returns them. The work to be rewound began at `began_ns`.
    pub(super) fn spare_moved_in(
        &self,
        access: &Access,
        worktree: &Worktree,
        plan: &mut FilePlan,
        began_ns: i64,
    ) -> Result<Vec<RelPath>> {
        let deletes_an_older_file = |change: &&Change| {
            change.new.is_none()
                && change.old.is_some_and(|old| old.kind == Kind::File)
                && is_untouched_since(worktree, &change.path, began_ns - MARGIN_NS)
        };
        let mut older: Vec<_> = plan.changes.values().filter(deletes_an_older_file).collect();
        let restored: HashSet<_> =
            plan.changes.values().filter_map(|change| change.new?.content()).collect();
        let is_among = |change: &Change, contents: &HashSet<_>| {
            change.old.and_then(Entry::content).is_some_and(|id| contents.contains(&id))
        };
        older.retain(|change| !is_among(change, &restored));
        // Only now is it worth looking at the whole folder: `sed -i.bak` leaves such a file beside its twin.
        if !older.is_empty()
            && let Some(now) = self.store.snapshot(access, &worktree.path).or_log("look for copies")
        {
            let staying = tree::paths(&self.store.objects, now.tree)?.into_iter();
            let staying = staying.filter(|(path, _)| !plan.changes.contains_key(path));
            let staying = staying.filter_map(|(_, entry)| entry.content()).collect();
            older.retain(|change| !is_among(change, &staying));
        }
        let spared: Vec<_> = older.into_iter().map(|change| change.path.clone()).collect();
        for path in &spared {
            plan.changes.remove(path);
            plan.unsure.remove(path);
            plan.conflicts.remove(path);
        }
        Ok(spared)
    }
}

/// Whether a file was made and last written before then, and has no other name. Copying or unpacking makes a new
/// file, whatever mtime it gets. False where the file system does not say when a file was made.
fn is_untouched_since(worktree: &Worktree, path: &RelPath, then_ns: i64) -> bool {
    worktree.full(path).symlink_metadata().is_ok_and(|file| {
        let times = [file.created(), file.modified()];
        file.nlink() == 1 && times.into_iter().all(|at| at.is_ok_and(|at| nanos(at) < then_ns))
    })
}
