//! Picks the changes that a landing takes: those that have not landed there yet, among the paths asked for.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path},
};

use moorline_checkpoint::trees::{Change, Entry, Id, RelPath};

use super::{Plan, differ, hand_back::unresolved, of_files};
use crate::{
    Checkout, CheckoutError,
    checkout::edits_of,
    error::{Result, list, refused},
    git::{self, Repo},
    journal::{History, Landing, PastLanding},
};

impl Checkout {
    /// Turns a path from the task's folder into one from the top.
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

/// Whether `path` is among those `wanted`. An empty list wants all.
pub(super) fn is_within(wanted: &[RelPath], path: &RelPath) -> bool {
    wanted.is_empty() || wanted.iter().any(|it| path.is_within(it))
}

impl Plan {
    /// Changes are measured from the last landing here, so that none lands twice.
    pub(super) fn find_base(&mut self, history: &History, position: usize) -> Result<()> {
        let tree = self.tree;
        self.measure_from_last(&history.done, history, position)?;
        let has_landed_in_files = self.destination.branch.is_none()
            && self.base != history.base
            && self.landing_lock.completed.is_none();
        let named = self.named_paths()?;
        if !has_landed_in_files {
            return Ok(());
        }
        let is_new = differ(&self.trees, self.base, self.tree)?;
        if is_new && named.is_empty() {
            return Ok(());
        }
        let now = self.trees.snapshot(self.top())?;
        if let Some(first) = self.first_landing_taken_out(&history.done, now)?.filter(|_| !is_new) {
            (self.base, self.tree) = (history.base, tree);
            self.measure_from_last(&history.done[..first], history, position)?;
        }
        self.offer_taken_out(history.base, tree, now, &named)
    }

    /// The earliest landing since which the user has put every landed file back, as with `git restore`. The destination
    /// holds the tree `now`.
    fn first_landing_taken_out(&self, done: &[PastLanding], now: Id) -> Result<Option<usize>> {
        let (mut is_back, mut first) = (BTreeMap::new(), None);
        for (at, done) in done.iter().enumerate().rev() {
            if !done.moves_base || !self.wrote_here(&done.landing) {
                continue;
            }
            for change in &done.landing.paths {
                is_back.insert(&change.path, self.file_in(now, &change.path)? == change.old);
            }
            if !is_back.is_empty() && is_back.values().all(|&is_back| is_back) {
                first = Some(at);
            }
        }
        Ok(first)
    }

    /// Finds the task's changes, from `start` to `tree`, that count as landed but that the destination may `now` have lost.
    /// Those that are `named` are merged again. With none named, it warns.
    fn offer_taken_out(&mut self, start: Id, tree: Id, now: Id, named: &[RelPath]) -> Result<()> {
        // A file that was edited since usually still has the change, so it must not hold up a landing of something new.
        let has_nothing_new = of_files(&self.changes_within(named)?).is_empty();
        let (mut taken_out, mut edited) = (BTreeMap::new(), BTreeMap::new());
        for Change { path, old, new, .. } in of_files(&self.trees.changes(start, tree)?) {
            if !is_within(named, &path) || self.file_in(self.base, &path)? != new {
                continue;
            }
            let there = self.file_in(now, &path)?;
            if there == old {
                taken_out.insert(path, old);
            } else if there != new && (has_nothing_new || named.contains(&path)) {
                edited.insert(path, old);
            }
        }
        if named.is_empty() {
            for (files, state) in
                [(taken_out, "are now as they were before"), (edited, "have been changed since")]
            {
                let files = list(&self.checkout.all_shown(files.keys()));
                self.report.warnings.extend((!files.is_empty()).then(|| format!(
                    "these have landed, but {state}: {files}. To have the task's changes again, name them: `moorline land TASK -- PATH`"
                )));
            }
            return Ok(());
        }
        taken_out.append(&mut edited);
        let draft = self.trees.draft()?;
        self.base = draft.edit(self.base, &taken_out)?;
        Ok(draft.save()?)
    }

    pub(super) fn file_in(&self, tree: Id, path: &RelPath) -> Result<Option<Entry>> {
        Ok(self.trees.lookup(tree, path)?.filter(|entry| entry.content().is_some()))
    }

    fn wrote_here(&self, landing: &Landing) -> bool {
        landing.files.as_ref().is_some_and(|files| files.top == self.destination.top)
    }

    /// Sets the base from the last of `done` that still counts at the destination.
    fn measure_from_last(
        &mut self,
        done: &[PastLanding],
        history: &History,
        position: usize,
    ) -> Result<()> {
        let branch = self.destination.branch.as_ref();
        let repo = branch.map(|_| Repo::require(&self.trees, self.top())).transpose()?;
        let tip =
            repo.as_ref().zip(branch).map(|(repo, branch)| repo.tip(branch)).transpose()?.flatten();
        for landing in done.iter().rev().filter(|done| done.moves_base).map(|done| &done.landing) {
            let commit = landing.branch.as_ref().and_then(|moved| moved.new.as_ref());
            let counts = match (&repo, git::parse(commit)?) {
                (None, _) => self.wrote_here(landing),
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
            // The latest task has taken over what deleted ones after it have left in the folder.
            let latest = history.latest().filter(|latest| latest.task != self.task);
            let later = history.position(&landing.task).filter(|&at| at > position);
            if let (Some(latest), Some(later)) = (latest, later.map(|at| &history.members[at])) {
                if !later.trees.contains(&self.base) {
                    let to_land = if later.has_left { &latest.task } else { &later.task };
                    return refused(format_args!(
                        "some changes of task {}, which continues this one, have landed; land task {to_land}",
                        later.task
                    ));
                }
                self.tree = self.base;
            }
            break;
        }
        Ok(())
    }

    pub(super) fn named_paths(&self) -> Result<Vec<RelPath>> {
        self.options.paths.iter().map(|path| self.checkout.selected(path)).collect()
    }

    pub(super) fn selected_changes(
        &mut self,
        history: &History,
        position: usize,
    ) -> Result<Vec<Change>> {
        let wanted = self.named_paths()?;
        self.release_held_back(history, &wanted)?;
        let (checkout, trees) = (&self.checkout, &self.trees);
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
        if of_files(&own).is_empty() && self.landing_lock.completed.is_none() {
            let why = if self.base == history.base {
                "the task changed nothing"
            } else if !wanted.is_empty()
                && !of_files(&self.trees.changes(history.base, self.tree)?)
                    .iter()
                    .any(|it| is_within(&wanted, &it.path))
            {
                "the task changed nothing there"
            } else {
                "it has landed already"
            };
            self.report.notices.push(format!("nothing to land: {why}"));
        }
        self.changes_within(&wanted)
    }

    /// Names the changes that later tasks made and, being deleted, have left to the one at this position.
    pub(super) fn warn_of_removed_work(
        &mut self,
        history: &History,
        position: usize,
        changes: &[Change],
    ) -> Result<()> {
        // A resolver only finishes the task's own work.
        let later = history.members.iter().skip(position.max(history.resolver.unwrap_or(0)) + 1);
        let (mut theirs, files) = (BTreeSet::new(), of_files(changes));
        for removed in later.filter(|member| member.has_left) {
            let began = removed.first_tree();
            for Change { path, new, .. } in &files {
                if self.file_in(removed.tree(), path)? == *new && self.file_in(began, path)? != *new
                {
                    theirs.insert(path);
                }
            }
        }
        if !theirs.is_empty() {
            self.report.warnings.push(format!(
                "these changes are not this task's, but were left in its folder by one that has been removed: {}. To do without them, undo the landing and name the other paths",
                list(&self.checkout.all_shown(theirs))
            ));
        }
        Ok(())
    }

    pub(super) fn conflicts_folder(&self) -> RelPath {
        self.checkout.prefix().join(Self::CONFLICTS).as_path().into()
    }

    /// The changes to the `wanted` paths, less the folder of conflicts, which is only there for the agent to read.
    fn changes_within(&self, wanted: &[RelPath]) -> Result<Vec<Change>> {
        let aside = self.conflicts_folder();
        let mut changes = self.trees.changes(self.base, self.tree)?;
        changes.retain(|it| is_within(wanted, &it.path) && !it.path.is_within(&aside));
        Ok(changes)
    }
}
