//! Keeps a rewind from deleting the files that the agent moved here from a place that is not restored.
//!
//! Such a place may be an ignored path or another folder. Each file looks like one that the agent made, but it may be
//! someone's only copy.

use std::collections::HashSet;

use crate::{
    attribution::arrivals::{Age, MARGIN_NS},
    change::Change,
    entry::{Entry, Kind},
    error::{Optional, Result},
    file_plan::FilePlan,
    ledger::{Arrivals, Stretch},
    path::{self, RelPath},
    store::StoreAccess,
    timeline::Timeline,
    tree,
    worktree::Worktree,
};

const KEPT: &str = "kept, since the task moved them here from a place that is not being restored, and they may be the only copies";
const OVERWRITTEN: &str = "the task moved files over these from a place that is not being restored; if those were the only copies, `--undo` brings them back";
const LOST: &str = "the task moved these here from a place that is not being restored, and may then have renamed and changed them; if so, `--undo` brings them back";

impl Timeline {
    /// Takes those files out of the plan, and returns what to tell of them. The work to be rewound began at `began_ns`.
    pub(super) fn spare_moved_in(
        &self,
        access: &StoreAccess,
        worktree: &Worktree,
        plan: &mut FilePlan,
        began_ns: i64,
        moved_in: &MovedInFiles,
    ) -> Result<Vec<String>> {
        let before_ns = began_ns - MARGIN_NS;
        let arrived =
            |path: &RelPath| moved_in.here.get(path).is_some_and(|&made_ns| made_ns < before_ns);
        let is_older = |path: &RelPath| {
            let is_untouched = |age: Age| age.made_ns.max(age.written_ns) < before_ns;
            arrived(path) || Age::of(&worktree.full(path)).is_some_and(is_untouched)
        };
        let ends_an_older_file = |change: &&Change| {
            change.old.is_some_and(|old| old.kind == Kind::File)
                && if change.new.is_none() { is_older(&change.path) } else { arrived(&change.path) }
        };
        let mut older: Vec<_> = plan.changes.values().filter(ends_an_older_file).collect();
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
        let [spared, overwritten] = [true, false].map(|is_deleted| {
            let changes = older.iter().filter(|change| change.new.is_none() == is_deleted);
            changes.map(|change| change.path.clone()).collect::<Vec<_>>()
        });
        for path in &spared {
            plan.changes.remove(path);
            plan.unsure.remove(path);
            plan.conflicts.remove(path);
        }
        let lost = moved_in.lost.iter().filter(|&(_, &made_ns)| made_ns < before_ns);
        let lost = lost.map(|(path, _)| path.clone()).collect();
        let notes = [(KEPT, spared), (OVERWRITTEN, overwritten), (LOST, lost)];
        let notes = notes.into_iter().filter(|(_, paths)| !paths.is_empty());
        Ok(notes.map(|(text, paths)| format!("{text}: {}", path::list(paths.iter()))).collect())
    }
}

/// Follows those files through the work that is to be rewound.
#[derive(Default)]
pub(super) struct MovedInFiles {
    /// By their present names.
    here: Arrivals,
    /// Those that went on to a place that is not known, by their last names.
    lost: Arrivals,
}

impl MovedInFiles {
    pub(super) fn follow(&mut self, stretch: &Stretch, changes: &[Change]) {
        let has_new_names = changes.iter().any(|change| change.old.is_none());
        for left in changes.iter().filter(|change| change.new.is_none()) {
            let Some(made_ns) = self.here.remove(&left.path) else { continue };
            let content = left.old.and_then(Entry::content);
            match changes.iter().find(|change| {
                change.new.and_then(Entry::content) == content && change.new.is_some()
            }) {
                Some(renamed) => drop(self.here.insert(renamed.path.clone(), made_ns)),
                None if has_new_names => drop(self.lost.insert(left.path.clone(), made_ns)),
                // The agent deleted it, which no rewind makes worse.
                None => {}
            }
        }
        let arrived =
            changes.iter().filter_map(|change| stretch.arrivals.get_key_value(&change.path));
        self.here.extend(arrived.map(|(path, &made_ns)| (path.clone(), made_ns)));
    }
}
