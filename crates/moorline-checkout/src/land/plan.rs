//! Works out a landing without touching the destination.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Component, Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use moorline_checkpoint::trees::{Change, Id, RelPath, Trees};

use super::{
    LandOptions, Landed,
    branch::MergedBranch,
    carry_out::Turn,
    files::{MergedTree, Work},
    hand_back::unresolved,
    of_files,
};
use crate::{
    Checkout, CheckoutError,
    checkout::edits_of,
    error::{At, Result, list, refused},
    git::{self, Repo},
    journal::{BranchMove, Destination, History, Landing, Writing},
    merge::Contents,
};

/// A landing that has been worked out. Other landings at its destination wait until it is dropped.
#[must_use]
pub struct Plan {
    pub(super) checkout: Checkout,
    pub(super) trees: Trees,
    pub(super) turn: Turn,
    pub(super) task: String,
    pub(super) destination: Destination,
    /// The tree that the changes are measured from, and the task's.
    pub(super) base: Id,
    pub(super) tree: Id,
    base_after: Id,
    options: LandOptions,
    /// Into the destination's files or those of its checked-out branch, with their top.
    pub(super) files: Option<(PathBuf, MergedTree)>,
    pub(super) branch: Option<MergedBranch>,
    pub(super) conflicts: Vec<RelPath>,
    /// Whether a check has been given the merged files.
    pub(super) was_tried: AtomicBool,
    pub(super) report: Landed,
}

impl Checkout {
    /// The first half of [`land`](Self::land), for a caller that wants to [check](Plan::trial) the outcome first. It
    /// waits for other landings at the destination, and completes one that was interrupted.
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
        let turn = self.take_turn(&top, options.dry_run)?;
        let task = self.resolver_of(task)?;
        let mut open = self.open()?;
        if open.history.latest().is_some_and(|latest| latest.task == task) {
            open.save_latest()?;
        }
        let (at, (trees, history)) = (open.member(&task)?, open.close());
        let (tree, report) =
            (history.members[at].tree(), turn.completed.clone().unwrap_or_default());
        let mut plan = Plan {
            checkout: self.clone(),
            destination: Destination { top: top.as_path().into(), branch: options.branch.clone() },
            base: history.base,
            base_after: tree,
            options: options.clone(),
            files: None,
            branch: None,
            conflicts: Vec::new(),
            was_tried: AtomicBool::new(false),
            report: Landed { branch: options.branch.clone(), ..report },
            trees,
            turn,
            task,
            tree,
        };
        plan.find_base(&history, at)?;
        let changes = plan.selected_changes(&history, at)?;
        if !of_files(&changes).is_empty() {
            plan.merge(&history, &changes)?;
        }
        let side_work = self.side_work();
        if !side_work.is_empty() {
            plan.report.warnings.push(format!(
                "only the task's files land, and its repository holds more, in: {}. Continue the task, and have it merge what you want",
                list(&side_work)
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

    /// `path` starts at the task's folder.
    fn selected(&self, path: &Path) -> Result<RelPath> {
        let mut inside = self.prefix().to_owned();
        for component in path.components() {
            match component {
                Component::Normal(name) => inside.push(name),
                Component::CurDir => {}
                Component::ParentDir if inside.pop() => {}
                _ => {
                    return Err(CheckoutError::Invalid(format!(
                        "{} is not in the task's folder",
                        path.display()
                    )));
                }
            }
        }
        Ok(inside.as_path().into())
    }
}

/// No paths stand for all.
fn is_within(wanted: &[RelPath], path: &RelPath) -> bool {
    wanted.is_empty() || wanted.iter().any(|it| path.is_within(it))
}

impl Plan {
    pub(super) fn top(&self) -> &Path {
        self.destination.top.as_path()
    }

    /// Changes are measured from the last landing here, so that none lands twice.
    fn find_base(&mut self, history: &History, position: usize) -> Result<()> {
        let branch = self.destination.branch.as_ref();
        let repo = branch.map(|_| Repo::require(&self.trees, self.top())).transpose()?;
        let tip =
            repo.as_ref().zip(branch).map(|(repo, branch)| repo.tip(branch)).transpose()?.flatten();
        for landing in
            history.done.iter().rev().filter(|done| done.moves_base).map(|done| &done.landing)
        {
            let commit = landing.branch.as_ref().and_then(|moved| moved.new.as_ref());
            let counts = match (&repo, git::parse(commit)?) {
                (None, _) => {
                    landing.files.as_ref().is_some_and(|files| files.top == self.destination.top)
                }
                // Not once the user has dropped or rewritten the commit.
                (Some(repo), Some(commit)) => {
                    landing.destination == self.destination && repo.leads_to(commit, tip)?
                }
                (Some(_), None) => false,
            };
            if !counts {
                continue;
            }
            self.base = landing.base_after;
            self.report.commit = commit.filter(|_| repo.is_some()).cloned();
            if let Some(later) = history.position(&landing.task).filter(|&at| at > position) {
                if !history.members[later].trees.contains(&self.base) {
                    return refused(format_args!(
                        "some changes of task {}, which continues this one, have landed; land that task",
                        landing.task
                    ));
                }
                self.tree = self.base;
            }
            break;
        }
        Ok(())
    }

    fn selected_changes(&mut self, history: &History, position: usize) -> Result<Vec<Change>> {
        let (checkout, trees) = (&self.checkout, &self.trees);
        let wanted = self
            .options
            .paths
            .iter()
            .map(|path| checkout.selected(path))
            .collect::<Result<Vec<_>>>()?;
        let unsaved = &history.members[position].unsaved;
        for path in wanted.iter().filter(|path| !unsaved.contains(path)) {
            if trees.lookup(history.base, path)?.or(trees.lookup(self.tree, path)?).is_none() {
                let path = checkout.shown(path);
                return Err(CheckoutError::Invalid(format!(
                    "the task has no {} that could land",
                    path.display()
                )));
            }
        }
        let unsaved = checkout.all_shown(unsaved.iter().filter(|path| is_within(&wanted, path)));
        if !unsaved.is_empty() {
            return refused(format_args!(
                "the task changed files that are too large for a checkpoint, or unreadable, and cannot land: {}. Copy them from {}, and name the other paths",
                list(&unsaved),
                checkout.folder().display()
            ));
        }
        self.conflicts = unresolved(trees, history, self.tree)?;
        self.conflicts.retain(|path| is_within(&wanted, path));

        let own = self.changes_within(&wanted)?;
        if !wanted.is_empty() {
            let draft = trees.draft()?;
            self.base_after = draft.edit(self.base, &edits_of(own.clone()))?;
            draft.save()?;
        }
        self.keep_uncommitted(history, &own, &wanted)?;
        if of_files(&own).is_empty() && self.turn.completed.is_none() {
            let why = if self.base == history.base {
                "the task changed nothing"
            } else {
                "it has landed already"
            };
            self.report.notices.push(format!("nothing to land: {why}"));
        }
        self.changes_within(&wanted)
    }

    /// The task's versions of conflicting files are only there for its agent to read.
    fn changes_within(&self, wanted: &[RelPath]) -> Result<Vec<Change>> {
        let aside = RelPath::from(self.checkout.prefix().join(Self::CONFLICTS).as_path());
        let mut changes = self.trees.changes(self.base, self.tree)?;
        changes.retain(|it| is_within(wanted, &it.path) && !it.path.is_within(&aside));
        Ok(changes)
    }

    fn merge(&mut self, history: &History, changes: &[Change]) -> Result<()> {
        let (trees, work) = (&self.trees, Work { base: self.base, changes, takes_folders: false });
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
        let users = self.holding_uncommitted(history, merged.parent, &merged.conflicts)?;
        if !users.is_empty() {
            return Err(CheckoutError::Conflicts(self.checkout.all_shown(&users)));
        }
        self.conflicts.extend(merged.conflicts.iter().cloned());
        if let Some(worktree) = merged.worktree.as_ref().filter(|_| self.conflicts.is_empty()) {
            let files = work.merge_into_folder(trees, &worktree.top)?;
            // With the user's uncommitted work, which is not for the task's agent to resolve.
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

    /// A person goes on typing while a check runs. Unlike a branch, their files cannot be held to what was checked.
    fn changes_during_check(&self) -> Result<Option<String>> {
        let (None, Some((top, files)), true) =
            (&self.branch, &self.files, self.was_tried.load(Ordering::Relaxed))
        else {
            return Ok(None);
        };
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
                files: self.files.as_ref().map(|(top, it)| Writing {
                    top: top.as_path().into(),
                    from: it.from,
                    to: it.to,
                }),
                branch: self.branch.as_ref().map(|branch| self.write_commit(branch)).transpose()?,
                paths,
            };
            report.commit = landing.branch.as_ref().and_then(|moved| moved.new.clone());
            self.checkout.carry_out(&self.trees, &self.turn, landing)?;
        }
        let Self { checkout, task, turn, .. } = self;
        drop(turn);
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
    /// The changes have landed either way, so trouble is only a notice.
    fn put_away_if_landed(&self, task: &str) -> Option<String> {
        let put_away = || match self.tasks()?.last().is_some_and(|last| last == task)
            && !self.has_unlanded_files(task)?
        {
            true => self.put_away(),
            false => Ok(None),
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
