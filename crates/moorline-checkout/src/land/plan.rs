//! Works out a landing without touching the destination.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use moorline_checkpoint::trees::{Change, Id, RelPath, Trees};

use super::{
    LandOptions, Landed,
    branch::MergedBranch,
    carry_out::LandingLock,
    files::{ChangeSet, MergedTree},
    of_files,
};
use crate::{
    Checkout, CheckoutError,
    error::{At, Result, list, refused},
    git::{self, Repo},
    journal::{BranchMove, Destination, FileWrites, History, Landing},
    merge::Contents,
};

/// A landing that has been worked out. Other landings at its destination wait until it is dropped.
#[must_use]
pub struct Plan {
    pub(super) checkout: Checkout,
    pub(super) trees: Trees,
    pub(super) landing_lock: LandingLock,
    pub(super) task: String,
    pub(super) destination: Destination,
    /// The tree that the changes are measured from, and the task's.
    pub(super) base: Id,
    pub(super) tree: Id,
    pub(super) base_after: Id,
    pub(super) options: LandOptions,
    /// Into the destination's files or those of its checked-out branch, with their top.
    pub(super) files: Option<(PathBuf, MergedTree)>,
    pub(super) branch: Option<MergedBranch>,
    pub(super) conflicts: Vec<RelPath>,
    /// The task's branches and stash that hold what its files do not.
    pub(super) side_work: Vec<String>,
    /// Whether a check has been given the merged files.
    pub(super) was_tried: AtomicBool,
    pub(super) report: Landed,
}

impl Checkout {
    /// The first half of [`land`](Self::land), for a caller that wants to [check](Plan::trial) the outcome first. It
    /// waits for other landings at the destination, and completes one that was interrupted.
    ///
    /// # Errors
    /// [`CheckoutError::Invalid`] for a bad path, folder or branch name in `options`. [`CheckoutError::Refused`] if the
    /// project is gone, `task` has not joined, or its changes cannot land there; the text says why. On a branch,
    /// [`CheckoutError::Uncommitted`] if the commit would hold the user's work, and [`CheckoutError::Conflicts`] if the
    /// changes meet that work in the checked-out files. Other conflicts are [in the plan](Plan::conflicts).
    pub fn plan(&self, task: &str, options: &LandOptions) -> Result<Plan> {
        let top = match &options.folder {
            Some(folder) => self.top_of(folder)?,
            None => match self.project().canonicalize().if_present(self.project())? {
                Some(top) => top,
                None => {
                    return refused(format_args!(
                        "{} is gone; if it has moved, name its new place with -C",
                        self.project().display()
                    ));
                }
            },
        };
        let landing_lock = self.lock_for_landing(&top, options.dry_run)?;
        let task = self.resolver_of(task)?;
        let mut open = self.open()?;
        if open.history.rewinding.is_some()
            || open.history.latest().is_some_and(|latest| latest.task == task)
        {
            open.save_latest()?;
        }
        let (at, (trees, history)) = (open.member(&task)?, open.close());
        history.require_up_to_date(at, "land")?;
        let (tree, report) =
            (history.members[at].tree(), landing_lock.completed.clone().unwrap_or_default());
        let mut plan = Plan {
            checkout: self.clone(),
            destination: Destination { top: top.as_path().into(), branch: options.branch.clone() },
            base: history.base,
            base_after: tree,
            options: options.clone(),
            files: None,
            branch: None,
            conflicts: Vec::new(),
            side_work: self.side_work(),
            was_tried: AtomicBool::new(false),
            report: Landed { branch: options.branch.clone(), ..report },
            trees,
            landing_lock,
            task,
            tree,
        };
        plan.find_base(&history, at)?;
        let changes = plan.selected_changes(&history, at)?;
        plan.warn_of_sides_left_out(&history, &changes)?;
        if !of_files(&changes).is_empty() {
            plan.warn_of_removed_work(&history, at, &changes)?;
            plan.merge(&history, &changes)?;
        }
        if !plan.side_work.is_empty() {
            plan.report.warnings.push(format!(
                "only the task's files land, and its repository holds more, in: {}. Continue the task, and have it merge what you want",
                list(&plan.side_work)
            ));
        }
        Ok(plan)
    }

    fn top_of(&self, folder: &Path) -> Result<PathBuf> {
        let folder = folder.canonicalize().at(folder)?;
        let top = folder
            .ancestors()
            .nth(self.prefix().iter().count())
            .filter(|_| folder.ends_with(self.prefix()));
        top.map(Path::to_owned).ok_or_else(|| {
            let (folder, prefix) = (folder.display(), self.prefix().display());
            CheckoutError::Invalid(format!(
                "the task worked in {prefix} of its repository, and {folder} is no such folder"
            ))
        })
    }
}

impl Plan {
    pub(super) fn top(&self) -> &Path {
        self.destination.top.as_path()
    }

    fn merge(&mut self, history: &History, changes: &[Change]) -> Result<()> {
        let (trees, work) =
            (&self.trees, ChangeSet { base: self.base, changes, takes_folders: false });
        let Some(branch) = &self.destination.branch else {
            let merged = work.merge_into_folder(trees, self.top())?;
            self.conflicts.extend(merged.conflicts.keys().cloned());
            self.files = Some((self.top().into(), merged));
            return Ok(());
        };
        let first_commit = git::parse(history.commit.as_ref())?;
        let merged = work.merge_into_branch(
            trees,
            &Repo::require(trees, self.top())?,
            branch,
            first_commit,
        )?;
        let users = self.holding_uncommitted(history, &merged, &self.named_paths()?)?;
        if !users.is_empty() {
            return Err(CheckoutError::Uncommitted(self.checkout.all_shown(&users)));
        }
        self.conflicts.extend(merged.conflicts.iter().cloned());
        if let Some(worktree) = merged.worktree.as_ref().filter(|_| self.conflicts.is_empty()) {
            let files = work.merge_into_folder(trees, &worktree.top)?;
            // These conflicts are with the user's uncommitted work, so they are not for the task's agent to resolve.
            let mut conflicts = Vec::from_iter(files.conflicts.keys().chain(&worktree.conflicts));
            conflicts.sort();
            conflicts.dedup();
            if !conflicts.is_empty() {
                return Err(CheckoutError::Conflicts(self.checkout.all_shown(conflicts)));
            }
            self.files = Some((worktree.top.clone(), files));
        }
        self.branch = Some(merged);
        Ok(())
    }

    /// The paths that keep it from landing, relative to the task's folder.
    pub fn conflicts(&self) -> Vec<PathBuf> {
        self.checkout.all_shown(BTreeSet::from_iter(&self.conflicts))
    }

    /// Whether there is nothing to land, and so nothing to check.
    pub fn is_empty(&self) -> bool {
        self.files.is_none() && self.branch.is_none()
    }

    fn changed_paths(&self) -> Result<Vec<Change>> {
        let written = self.files.as_ref().map(|(_, it)| self.trees.changes(it.from, it.to));
        let written = of_files(&written.transpose()?.unwrap_or_default());
        let committed = self.branch.iter().flat_map(|branch| branch.changes.clone());
        let all = written.into_iter().chain(committed).map(|it| (it.path.clone(), it));
        Ok(BTreeMap::from_iter(all).into_values().collect())
    }

    /// A warning if the destination's files changed while a check ran. A branch cannot move unnoticed, but a person
    /// goes on typing.
    fn changes_during_check(&self) -> Result<Option<String>> {
        let Some((top, files)) = &self.files else { return Ok(None) };
        if self.branch.is_some() || !self.was_tried.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let mut changes = self.trees.changes(files.from, self.trees.snapshot(top)?)?;
        changes.retain(|it| it.new.is_none_or(|new| new.skip_reason().is_none()));
        let paths = self.checkout.all_shown(of_files(&changes).iter().map(|it| &it.path));
        Ok((!paths.is_empty()).then(|| {
            format!("these changed while the check ran, and it did not see that: {}", list(&paths))
        }))
    }

    /// Lands it, unless it is a dry run.
    ///
    /// # Errors
    /// [`CheckoutError::Conflicts`] if it has any, and [`CheckoutError::Stale`] if the branch has moved or one of the
    /// files has changed since it was made.
    pub fn commit(mut self) -> Result<Landed> {
        if !self.conflicts.is_empty() {
            return Err(CheckoutError::Conflicts(self.conflicts()));
        }
        let (paths, mut report) = (self.changed_paths()?, std::mem::take(&mut self.report));
        report.paths.extend(self.checkout.landed_paths(&paths));
        if !self.is_empty() {
            report.commit = None;
        }
        report.warnings.extend(self.changes_during_check()?);
        if self.options.dry_run {
            return Ok(report);
        }
        if !self.is_empty() {
            let landing = Landing {
                task: self.task.clone(),
                destination: self.destination.clone(),
                session: self
                    .options
                    .session
                    .clone()
                    .unwrap_or_else(|| format!("landing {}", self.task)),
                is_undo: false,
                base_after: self.base_after,
                files: self.files.as_ref().map(|(top, it)| FileWrites {
                    top: top.as_path().into(),
                    from: it.from,
                    to: it.to,
                }),
                branch: self.branch.as_ref().map(|branch| self.write_commit(branch)).transpose()?,
                paths,
            };
            report.commit = landing.branch.as_ref().and_then(|moved| moved.new.clone());
            self.checkout.carry_out(&self.trees, &self.landing_lock, landing)?;
        }
        let Self { checkout, task, landing_lock, .. } = self;
        drop(landing_lock);
        report.notices.extend(checkout.put_away_if_landed(&task));
        Ok(report)
    }

    fn write_commit(&self, merged: &MergedBranch) -> Result<BranchMove> {
        let (repo, draft) = (Repo::require(&self.trees, self.top())?, self.trees.draft()?);
        let (contents, worktree) =
            (Contents { draft: &draft, repo: Some(&repo) }, merged.worktree.as_ref());
        repo.store(&contents, &merged.changes)?;
        repo.store(&contents, worktree.map_or(&[], |worktree| &worktree.index))?;
        let message =
            self.options.message.clone().unwrap_or_else(|| format!("Land task {}", self.task));
        let new = match merged.changes.is_empty() {
            true => merged.parent,
            false => Some(repo.commit(merged.parent, &merged.changes, &message)?),
        };
        Ok(BranchMove {
            old: merged.tip.map(|tip| tip.to_string()),
            new: new.map(|commit| commit.to_string()),
            index: worktree.map(|worktree| (worktree.top.as_path().into(), worktree.index.clone())),
        })
    }
}

impl Checkout {
    /// Puts the folder away if nothing in it is left to land. The changes have landed either way, so a failure is only
    /// a notice.
    fn put_away_if_landed(&self, task: &str) -> Option<String> {
        let put_away = || {
            let is_latest = self.tasks()?.last().is_some_and(|last| last == task);
            if is_latest && !self.has_unlanded_files(task)? { self.put_away() } else { Ok(None) }
        };
        match put_away() {
            Ok(deleted) => deleted.filter(|paths| !paths.is_empty()).map(|paths| {
                format!("these large ignored outputs went with the task's folder: {}", list(&paths))
            }),
            Err(error) => Some(format!("the task's folder could not be put away: {error}")),
        }
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("task", &self.task)
            .field("into", &self.top())
            .finish_non_exhaustive()
    }
}
