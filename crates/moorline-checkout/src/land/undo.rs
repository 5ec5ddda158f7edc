//! Takes a landing back, as a landing of the opposite changes.

use moorline_checkpoint::trees::{Change, Trees};

use super::{Landed, files::ChangeSet, of_files, retrying};
use crate::{
    Checkout, CheckoutError,
    error::{Result, refused},
    git::{self, Repo},
    journal::{BranchMove, FileWrites, Landing},
};

fn reversed(changes: &[Change]) -> Vec<Change> {
    changes.iter().map(|change| Change::new(change.path.clone(), change.new, change.old)).collect()
}

impl Checkout {
    /// Reverses the latest landing that has not been undone, after which its changes can land again. What has been
    /// changed in other lines since then stays. A branch goes back only if nothing has been committed on top.
    ///
    /// # Errors
    /// [`CheckoutError::Conflicts`] if what landed has been changed since. [`CheckoutError::Refused`] if there is no landing
    /// to undo, a later task has landed, or the branch has moved.
    pub fn undo(&self, task: &str, dry_run: bool) -> Result<Landed> {
        retrying(|| self.undo_once(task, dry_run))
    }

    fn undo_once(&self, task: &str, dry_run: bool) -> Result<Landed> {
        let task = self.resolver_of(task)?;
        let latest = || {
            let history = self.open()?.history;
            // The landing of a deleted task can be undone through any other.
            let is_later_and_present = |other: &str| {
                let at = history.position(other);
                at > history.position(&task) && at.is_some_and(|at| !history.members[at].has_left)
            };
            let done = history.done.last().filter(|done| !done.is_inherited);
            match history.pending.as_ref().or(done.map(|done| &done.landing)) {
                Some(landing) if is_later_and_present(&landing.task) => {
                    refused(format_args!("task {} has landed since; undo that first", landing.task))
                }
                Some(landing) => Ok(landing.clone()),
                None => refused("there is no landing to undo"),
            }
        };
        let top = latest()?.destination.top;
        let mut landing_lock = self.lock_for_landing(top.as_path(), dry_run)?;
        if let Some(report) =
            landing_lock.completed.take().filter(|_| landing_lock.completed_an_undo)
        {
            return Ok(report);
        }
        let (mut undo, trees) = (latest()?, self.checkouts.checkpoints.trees()?);
        if undo.destination.top != top {
            return Err(CheckoutError::Stale);
        }
        (undo.is_undo, undo.paths) = (true, reversed(&undo.paths));
        self.reverse_branch(&trees, &mut undo)?;
        self.reverse_files(&trees, &mut undo)?;
        let report = self.report_of(&undo);
        if !dry_run {
            self.carry_out(&trees, &landing_lock, undo)?;
        }
        Ok(report)
    }

    fn reverse_branch(&self, trees: &Trees, undo: &mut Landing) -> Result<()> {
        let (Some(branch), Some(moved)) = (&undo.destination.branch, undo.branch.take()) else {
            return Ok(());
        };
        let repo = Repo::require(trees, undo.destination.top.as_path())?;
        if repo.tip(branch)? != git::parse(moved.new.as_ref())? {
            return refused(format_args!(
                "`{branch}` has moved since the landing, so nothing was touched; `git revert {}` takes it back",
                moved.new.unwrap_or_default()
            ));
        }
        let index = match (repo.worktree_of(branch)?, moved.index) {
            (None, _) => None,
            (Some(now), Some((top, changes))) if now == top.as_path() => {
                let staged = Repo::require(trees, &now)?.staged_files()?;
                let is_restaged =
                    |it: &&Change| ![it.old, it.new].contains(&staged.get(&it.path).copied());
                let restaged =
                    self.all_shown(changes.iter().filter(is_restaged).map(|change| &change.path));
                if !restaged.is_empty() {
                    return Err(CheckoutError::Conflicts(restaged));
                }
                Some((top, reversed(&changes)))
            }
            (Some(now), _) => {
                return refused(format_args!(
                    "`{branch}` has been checked out in {} since the landing; switch to another branch there first",
                    now.display()
                ));
            }
        };
        undo.files = undo.files.take().filter(|_| index.is_some());
        undo.branch = Some(BranchMove { old: moved.new, new: moved.old, index });
        Ok(())
    }

    fn reverse_files(&self, trees: &Trees, undo: &mut Landing) -> Result<()> {
        let Some(FileWrites { top, from, to }) = undo.files.take() else { return Ok(()) };
        let work = ChangeSet { base: to, changes: &trees.changes(to, from)?, takes_folders: true };
        let merged = work.merge_into_folder(trees, top.as_path())?;
        if !merged.conflicts.is_empty() {
            return Err(CheckoutError::Conflicts(self.all_shown(merged.conflicts.keys())));
        }
        if undo.branch.is_none() {
            undo.paths = of_files(&trees.changes(merged.from, merged.to)?);
        }
        undo.files = Some(FileWrites { top, from: merged.from, to: merged.to });
        Ok(())
    }
}
