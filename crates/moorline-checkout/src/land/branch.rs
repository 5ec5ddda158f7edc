//! Merges changes into a branch, and into its index if it is checked out.

use std::path::PathBuf;

use git2::Oid;
use moorline_checkpoint::trees::{Change, RelPath, Trees};

use super::{
    files::{ChangeSet, files_in},
    of_files,
};
use crate::{
    error::{Result, refused},
    git::{Repo, is_submodule},
    merge::{Contents, Files, Merged, merge},
};

pub(super) struct MergedBranch {
    /// `None` if the branch is new.
    pub(super) tip: Option<Oid>,
    pub(super) parent: Option<Oid>,
    /// What the commit is to change, in git's form.
    pub(super) changes: Vec<Change>,
    pub(super) conflicts: Vec<RelPath>,
    pub(super) worktree: Option<CheckedOut>,
}

pub(super) struct CheckedOut {
    pub(super) top: PathBuf,
    pub(super) index: Vec<Change>,
    /// Where the user has staged something else.
    pub(super) conflicts: Vec<RelPath>,
}

fn outcome(ours: &Files, merged: Merged) -> (Vec<Change>, Vec<RelPath>) {
    let change = |(path, new)| {
        let old = ours.get(&path).copied();
        Change::new(path, old, new)
    };
    (merged.edits.into_iter().map(change).collect(), merged.conflicts.into_keys().collect())
}

impl ChangeSet<'_> {
    /// What the user had not committed is in the base, and so is no part of the changes.
    pub(super) fn merge_into_branch(
        &self,
        trees: &Trees,
        repo: &Repo,
        branch: &str,
        first_commit: Option<Oid>,
    ) -> Result<MergedBranch> {
        let (tip, draft) = (repo.tip(branch)?, trees.draft()?);
        let (parent, contents) =
            (tip.or(first_commit), Contents { draft: &draft, repo: Some(repo) });
        let (ours, mut changes) = (repo.files_of(parent)?, Vec::new());
        for Change { path, old, new, .. } in of_files(self.changes) {
            if let Some(module) =
                path.ancestors().find(|it| ours.get(it).is_some_and(|it| is_submodule(*it)))
            {
                return refused(format_args!(
                    "{} is in the submodule {}, which has branches of its own; land without --branch, or name only other paths",
                    path.as_path().display(),
                    module.as_path().display()
                ));
            }
            let stored =
                |file| repo.to_stored_form(&contents, &path, file, ours.get(&path).copied());
            let (old, new) = (old.map(stored).transpose()?, new.map(stored).transpose()?);
            if old != new {
                changes.push(Change::new(path, old, new));
            }
        }
        let merged = merge(&contents, files_in(trees, self.base)?, &ours, &changes)?;
        let (changes, conflicts) = outcome(&ours, merged);

        let mut worktree = None;
        if let Some(top) = repo.worktree_of(branch)? {
            let staged = Repo::require(trees, &top)?.staged_files()?;
            // A branch with no commit yet has nothing staged of the one that it starts at.
            if tip != parent {
                return refused(format_args!(
                    "`{branch}` is checked out and has no commit yet; land on another"
                ));
            }
            let (index, conflicts) = outcome(&staged, merge(&contents, ours, &staged, &changes)?);
            worktree = Some(CheckedOut { top, index, conflicts });
        }
        draft.save()?;
        Ok(MergedBranch { tip, parent, changes, conflicts, worktree })
    }
}
