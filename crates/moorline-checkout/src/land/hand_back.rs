//! Gives a merge that has conflicts back to the task, to be resolved in its own folder.

use std::{collections::BTreeMap, path::PathBuf};

use moorline_checkpoint::trees::{Entry, Id, RelPath, Trees};

use super::{Plan, files::ChangeSet};
use crate::{
    create::SplitSnapshot,
    error::{Result, refused},
    git::Repo,
    journal::{CheckoutEvent, History},
    merge::{Conflict, has_markers},
};

const NO_VERSION: &[u8] =
    b"The task has no file here: it deleted this one, or moved it or its folder.\n";

impl Plan {
    /// The folder in the task's own that [`hand_back`](Self::hand_back) puts the task's versions of files in.
    pub const CONFLICTS: &str = ".moorline-conflicts";

    /// Has the checkout hold the merge, for a new task `resolver` to go on from, and returns the conflicts.
    ///
    /// A text with a conflict holds both sides between markers. Any other file is the destination's, and the task's
    /// version lies under the same path in [`CONFLICTS`](Self::CONFLICTS). Nothing lands while a marker or such a file
    /// is left. From then on, the earlier tasks [stand for](crate::Checkout::resolver_of) `resolver`.
    ///
    /// # Errors
    /// [`Refused`](crate::CheckoutError::Refused) if a later task has gone on in the same folder, and
    /// [`Checkpoint`](crate::CheckoutError::Checkpoint) if the destination cannot be snapshotted.
    pub fn hand_back(self, resolver: &str) -> Result<Vec<PathBuf>> {
        let (trees, repo) = (&self.trees, Repo::open(&self.trees, self.top()));
        let base = self.destination_tree(&[])?;
        let work = ChangeSet {
            base: self.base,
            changes: &trees.changes(self.base, self.tree)?,
            takes_folders: true,
        };
        let merged = work.merge_into(trees, base, repo.as_ref())?;

        let mut open = self.checkout.open()?;
        open.save_latest()?;
        if let Some(latest) = open.history.latest().filter(|latest| latest.task != self.task) {
            return refused(format_args!(
                "task {} has gone on in the same folder; land that one",
                latest.task
            ));
        }
        let (draft, mut edits) = (trees.draft()?, BTreeMap::new());
        for (path, conflict) in &merged.conflicts {
            let (path, entry) = match *conflict {
                Conflict::Marked(text) => (path.clone(), text),
                Conflict::Theirs(Some(version)) => (aside(&open.history, path), version),
                Conflict::Theirs(None) => {
                    (aside(&open.history, path), Entry::file(draft.put(NO_VERSION)?, 0o644))
                }
            };
            edits.insert(path, Some(entry));
        }
        let tree = draft.edit(merged.to, &edits)?;
        draft.save()?;
        let mut conflicts = unresolved(trees, &open.history, tree)?;
        conflicts.retain(|path| !merged.conflicts.contains_key(path));
        conflicts.extend(merged.conflicts.into_keys());
        let parent =
            self.branch.as_ref().and_then(|branch| branch.parent).map(|commit| commit.to_string());
        let (commit, shown) =
            (parent.or(open.history.commit.clone()), self.checkout.all_shown(&conflicts));
        open.record(CheckoutEvent::Rebased {
            resolver: resolver.into(),
            base,
            tree,
            commit,
            conflicts,
        })?;
        Ok(shown)
    }

    /// The destination's files with nothing skipped. A branch's have `changes`, which are in git's form.
    pub(super) fn destination_tree(
        &self,
        changes: &[moorline_checkpoint::trees::Change],
    ) -> Result<Id> {
        let now = SplitSnapshot::of(&self.trees, self.trees.snapshot(self.top())?)?.tree;
        let Some(branch) = &self.branch else { return Ok(now) };
        let (repo, draft) = (Repo::require(&self.trees, self.top())?, self.trees.draft()?);
        let mut files = repo.files_of(branch.parent)?;
        for change in changes {
            match change.new {
                Some(new) => files.insert(change.path.clone(), new),
                None => files.remove(&change.path),
            };
        }
        let tree = repo.working_tree(&self.trees, &draft, now, &files, &mut Vec::new())?;
        draft.save()?;
        Ok(tree)
    }
}

/// Where the task's version of a file is put.
fn aside(history: &History, path: &RelPath) -> RelPath {
    let prefix = &history.start.prefix;
    let below = path.as_path().strip_prefix(prefix).unwrap_or(path.as_path());
    prefix.as_path().join(Plan::CONFLICTS).join(below).as_path().into()
}

/// The conflicts that were handed back and that `tree` still has.
pub(super) fn unresolved(trees: &Trees, history: &History, tree: Id) -> Result<Vec<RelPath>> {
    let (draft, mut left) = (trees.draft()?, Vec::new());
    for path in &history.conflicts {
        let text = trees
            .lookup(tree, path)?
            .and_then(Entry::content)
            .map(|id| draft.read(id))
            .transpose()?;
        let is_aside =
            trees.lookup(tree, &aside(history, path))?.is_some_and(|found| !found.is_folder());
        if is_aside || text.flatten().is_some_and(|text| has_markers(&text)) {
            left.push(path.clone());
        }
    }
    Ok(left)
}
