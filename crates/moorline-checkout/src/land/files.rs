//! Merges changes into a folder's tree.

use std::{collections::BTreeMap, path::Path};

use moorline_checkpoint::trees::{Change, Entry, Id, RelPath, Trees};

use super::of_files;
use crate::{
    error::Result,
    git::Repo,
    merge::{Conflict, Contents, Files, below, merge},
};

/// Changes, and the tree that they were made to.
pub(super) struct ChangeSet<'a> {
    pub(super) base: Id,
    pub(super) changes: &'a [Change],
    /// An undo brings back empty folders and folders' modes. Otherwise, as in git, a folder comes only with its files.
    pub(super) takes_folders: bool,
}

pub(super) struct MergedTree {
    pub(super) from: Id,
    /// Without the conflicts.
    pub(super) to: Id,
    pub(super) conflicts: BTreeMap<RelPath, Conflict>,
}

/// The files and links of a tree.
pub(super) fn files_in(trees: &Trees, tree: Id) -> Result<Files> {
    Ok(trees.entries(tree)?.into_iter().filter(|(_, entry)| entry.content().is_some()).collect())
}

/// A snapshot of `top`, which also has the paths of `changes` that are ignored there.
fn snapshot_for(trees: &Trees, top: &Path, changes: &[Change]) -> Result<Id> {
    let (snapshot, draft) = (trees.snapshot(top)?, trees.draft()?);
    let skipped = trees.entries(snapshot)?.into_iter().filter(|(_, it)| it.skip_reason().is_some());
    let (skipped, mut edits) = (BTreeMap::from_iter(skipped), BTreeMap::new());
    for Change { path, .. } in of_files(changes) {
        let hidden =
            path.ancestors().chain([path.clone()]).skip_while(|it| !skipped.contains_key(it));
        for part in hidden {
            match draft.put_path(top, &part)? {
                // What it holds is not known, so it stays in the way.
                Some(found) if found.is_folder() && part == path => break,
                Some(found) if found.is_folder() => drop(edits.insert(part, Some(found))),
                found => {
                    edits.insert(part, found);
                    break;
                }
            }
        }
    }
    let tree = draft.edit(snapshot, &edits)?;
    draft.save()?;
    Ok(tree)
}

impl ChangeSet<'_> {
    pub(super) fn merge_into_folder(&self, trees: &Trees, top: &Path) -> Result<MergedTree> {
        let _lock = trees.lock_folder(top);
        let now = snapshot_for(trees, top, self.changes)?;
        self.merge_into(trees, now, Repo::open(trees, top).as_ref())
    }

    pub(super) fn merge_into(
        &self,
        trees: &Trees,
        from: Id,
        repo: Option<&Repo>,
    ) -> Result<MergedTree> {
        let draft = trees.draft()?;
        // What was skipped counts as a file, so that nothing is put in its place.
        let (folders, ours): (Files, Files) =
            trees.entries(from)?.into_iter().partition(|(_, it)| it.is_folder());
        let contents = Contents { draft: &draft, repo };
        let mut merged =
            merge(&contents, files_in(trees, self.base)?, &ours, &of_files(self.changes))?;
        for Change { path, old, new, .. } in self.changes {
            let [old, new] = [old, new].map(|side| side.filter(|entry: &Entry| entry.is_folder()));
            let edits = &merged.edits;
            let is_free =
                |path: &RelPath| !ours.contains_key(path) || edits.get(path) == Some(&None);
            let applies = match (folders.get(path), new) {
                (Some(_), None) => old.is_some() && !edits.contains_key(path),
                (Some(&found), Some(_)) => self.takes_folders && Some(found) == old,
                (None, Some(_)) if old.is_none() => {
                    (self.takes_folders || below(edits, path).any(|(_, new)| new.is_some()))
                        && is_free(path)
                        && path.ancestors().all(|above| is_free(&above))
                }
                (None, _) => false,
            };
            if applies {
                merged.edits.insert(path.clone(), new);
            }
        }
        let to = draft.edit(from, &merged.edits)?;
        draft.save()?;
        Ok(MergedTree { from, to, conflicts: merged.conflicts })
    }
}
