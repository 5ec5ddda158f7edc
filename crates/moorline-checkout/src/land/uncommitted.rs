//! Keeps a landing from destroying the user's uncommitted work, or from committing it.
//!
//! A task's folder starts with that work, and `git stash`, `git checkout .` and `git clean` all remove it there.
//! Landing that as the task's change would destroy the only copy. So where the task has gone back to a file as it was
//! committed, its changes are measured from there, and the user's work meets them in the merge as anyone else's would.

use std::collections::{BTreeMap, HashMap, HashSet};

use git2::Oid;
use moorline_checkpoint::trees::{Change, Id, RelPath};

use super::{
    Plan,
    branch::MergedBranch,
    fate::{
        DirtyFile, Fate, LINES_OF_A_PASSAGE, Lines, UncommittedWork, count_succeeded, lines_of,
        same,
    },
    files::files_in,
    of_files,
};
use crate::{
    CheckoutError,
    error::{Result, list},
    git::{self, Repo},
    journal::History,
    merge::Contents,
};

impl Plan {
    /// Finds what became of the uncommitted work, going by the changes since `base`.
    /// `users` is the tree that holds the work which `commit` lacks. A file whose committed
    /// version cannot be had, as with no commit or in a submodule, counts as all uncommitted if the task `has_cleaned`.
    fn uncommitted_work(
        &self,
        contents: &Contents<'_>,
        [base, users]: [Id; 2],
        commit: Option<&String>,
        has_cleaned: bool,
    ) -> Result<UncommittedWork> {
        let (mut work, mut versions) = (UncommittedWork::default(), Vec::new());
        let source = contents.repo.zip(git::parse(commit)?);
        for Change { path, old, new, .. } in of_files(&self.trees.changes(base, self.tree)?) {
            let users = self.file_in(users, &path)?;
            let known = source.map(|(repo, at)| repo.file_in(contents.draft, at, &path, users));
            let Some(committed) = known.transpose()?.flatten().or(has_cleaned.then_some(None))
            else {
                continue;
            };
            versions.push((committed, new));
            work.written.extend(
                new.filter(|new| committed.is_none_or(|it| it.id != new.id)).map(|it| it.id),
            );
            if same(contents, &path, [committed, users])?
                || same(contents, &path, [committed, old])?
            {
                continue;
            }
            let [was, mine, start] = [committed, users, old].map(|file| lines_of(contents, file));
            let (was, mine, start) = (was?, mine?, start?);
            let (added, removed) = (&(&mine - &was) & &start, &(&was - &mine) - &start);
            work.lost.extend(added.iter().cloned());
            work.dirty.push(DirtyFile { path, committed, users, tasks: new, added, removed });
        }
        for (committed, new) in versions {
            if work.lost.is_empty() {
                break;
            }
            let written = &lines_of(contents, new)? - &lines_of(contents, committed)?;
            work.lost.retain(|line| !written.contains(line));
        }
        Ok(work)
    }

    /// Moves the base back for the files among `wanted` whose uncommitted work the task has dropped. Those that are
    /// `named` land as they are.
    pub(super) fn keep_uncommitted(
        &mut self,
        history: &History,
        wanted: &[Change],
        named: &[RelPath],
    ) -> Result<()> {
        let (repo, draft) = (Repo::open(&self.trees, self.top()), self.trees.draft()?);
        let contents = Contents { draft: &draft, repo: repo.as_ref() };
        // A stash also takes what the task itself has landed earlier.
        let has_stash = self.side_work.iter().any(|name| name == git::STASH);
        let users = if has_stash { self.base } else { history.base };
        // Nobody knows any more what a deleted task has run.
        let since_merge = &history.members[history.resolver.unwrap_or(0)..];
        let has_cleaned = has_stash
            || self.options.after_cleaning
            || since_merge.iter().any(|member| member.has_left);
        let commit = history.start.commit_in_folder.as_ref();
        let work = self.uncommitted_work(&contents, [self.base, users], commit, has_cleaned)?;
        let wanted: HashSet<_> = wanted.iter().map(|change| change.path.as_bytes()).collect();
        let (mut kept, mut tangled, mut replaced) = (BTreeMap::new(), Vec::new(), Vec::new());
        for file in work.dirty.iter().filter(|file| wanted.contains(file.path.as_bytes())) {
            // A resolver is meant to write something else in the place of a conflict. What a commit holds is not lost by that.
            let is_suspect = has_cleaned
                && !(history.conflicts.contains(&file.path) && is_in_head(&contents, file)?);
            let start = match work.fate_of(&contents, file, is_suspect)? {
                Fate::LivesOn => continue,
                Fate::Dropped(start) if !named.contains(&file.path) => start,
                Fate::Tangled if !named.contains(&file.path) => {
                    tangled.push(&file.path);
                    file.committed
                }
                _ => {
                    // What a resolver does with a conflict has a warning of its own.
                    let is_tasks_doing = history.resolver.is_none()
                        || !(history.conflicts.contains(&file.path)
                            || is_in_head(&contents, file)?);
                    replaced.extend(is_tasks_doing.then_some(&file.path));
                    continue;
                }
            };
            kept.insert(file.path.clone(), start);
        }
        if !tangled.is_empty() && self.destination.branch.is_some() {
            return Err(CheckoutError::Uncommitted(self.checkout.all_shown(tangled)));
        }
        if !kept.is_empty() {
            self.base = draft.edit(self.base, &kept)?;
            draft.save()?;
            self.report.warnings.push(format!(
                "the task dropped work that had not been committed, as `git stash` does. Unless you remove it, or name it when you land, it stays: {}",
                list(&self.checkout.all_shown(kept.keys()))
            ));
        }
        // A branch never had these.
        if !replaced.is_empty() && self.destination.branch.is_none() {
            self.report.warnings.push(format!(
                "the task has replaced or deleted what had not been committed in: {}",
                list(&self.checkout.all_shown(replaced))
            ));
        }
        Ok(())
    }

    /// An earlier landing may have held back the task's dropping of a file's uncommitted work. Naming the file lands that.
    pub(super) fn release_held_back(&mut self, history: &History, named: &[RelPath]) -> Result<()> {
        let (repo, draft) = (Repo::open(&self.trees, self.top()), self.trees.draft()?);
        let contents = Contents { draft: &draft, repo: repo.as_ref() };
        let source = repo.as_ref().zip(git::parse(history.start.commit_in_folder.as_ref())?);
        let mut released = BTreeMap::new();
        for path in named.iter().filter(|_| self.destination.branch.is_none()) {
            let [users, landed, tasks] =
                [history.base, self.base, self.tree].map(|tree| self.trees.lookup(tree, path));
            let (users, tasks) = (users?.filter(|it| it.content().is_some()), tasks?);
            let committed = source.map(|(repo, at)| repo.plain_file_in(&draft, at, path));
            let committed = committed.transpose()?.flatten().flatten();
            if landed? == tasks && users.is_some() && same(&contents, path, [committed, tasks])? {
                released.insert(path.clone(), users);
            }
        }
        if !released.is_empty() {
            self.base = draft.edit(self.base, &released)?;
            draft.save()?;
        }
        Ok(())
    }

    /// The files by which uncommitted work would get into the commit: those that the task has moved or copied it to, unless
    /// they are `named`, and the conflicts that hold it, which an agent would resolve with the work left in.
    pub(super) fn holding_uncommitted(
        &self,
        history: &History,
        merged: &MergedBranch,
        named: &[RelPath],
    ) -> Result<Vec<RelPath>> {
        let Some(tip) = merged.parent else { return Ok(Vec::new()) };
        let (repo, draft) = (Repo::require(&self.trees, self.top())?, self.trees.draft()?);
        let contents = Contents { draft: &draft, repo: Some(&repo) };
        let (mut lacking, mut files, mut found) = (Lines::new(), Vec::new(), Vec::new());
        let mut passages = Vec::new();
        let has_cleaned = false;
        let work = self.uncommitted_work(
            &contents,
            [history.base; 2],
            history.commit.as_ref(),
            has_cleaned,
        )?;
        for file in work.dirty {
            let on_branch = repo.plain_file_in(&draft, tip, &file.path)?.flatten();
            let added = &file.added - &lines_of(&contents, on_branch)?;
            let taken_out = &added - &lines_of(&contents, file.tasks)?;
            passages.push((added.clone(), taken_out));
            lacking.extend(added);
            if on_branch == file.committed {
                files.push(file);
            }
        }
        for path in &merged.conflicts {
            let tasks = self.file_in(self.tree, path)?;
            let is_this =
                |file: &DirtyFile| file.path == *path || (tasks.is_some() && file.users == tasks);
            if files.iter().any(is_this) || !lacking.is_disjoint(&lines_of(&contents, tasks)?) {
                found.push(path.clone());
            }
        }
        let unnamed = Vec::from_iter(merged.changes.iter().filter(|it| !named.contains(&it.path)));
        passages.retain(|(added, _)| added.len() >= LINES_OF_A_PASSAGE);
        for change in unnamed.iter().filter(|_| !passages.is_empty()) {
            let new = &lines_of(&contents, change.new)? - &lines_of(&contents, change.old)?;
            let is_most = |some: usize, all: usize| all >= LINES_OF_A_PASSAGE && some * 2 > all;
            // Lines that were taken out of their file may have been edited as they were moved, so similar ones count. For
            // lines that are still in their file, only exact copies do.
            let holds = |(added, taken_out): &(Lines, Lines)| {
                is_most(added.intersection(&new).count(), added.len())
                    || is_most(count_succeeded(taken_out, &new, &Lines::new()), taken_out.len())
            };
            found.extend(passages.iter().any(holds).then(|| change.path.clone()));
        }
        found.extend(self.copies_of_uncommitted(history, &contents, tip, &unnamed)?);
        found.sort();
        found.dedup();
        Ok(found)
    }

    /// The new files among `changes` whose content was there at the start, but only in files that `tip` lacks or has otherwise.
    fn copies_of_uncommitted(
        &self,
        history: &History,
        contents: &Contents<'_>,
        tip: Oid,
        changes: &[&Change],
    ) -> Result<Vec<RelPath>> {
        let created = changes.iter().filter(|change| change.old.is_none());
        let created: HashMap<_, _> =
            created.filter_map(|it| Some((it.new?.id, &it.path))).collect();
        let Some(repo) = contents.repo.filter(|_| !created.is_empty()) else {
            return Ok(Vec::new());
        };
        let (first, mut copies) = (git::parse(history.commit.as_ref())?, HashMap::new());
        for (path, original) in files_in(&self.trees, history.base)? {
            let Some(&copy) = created.get(&original.id) else { continue };
            // An empty file holds no work.
            let mut is_committed = original.id == Id::of(b"");
            for commit in first.into_iter().chain([tip]) {
                let version = repo.plain_file_in(contents.draft, commit, &path)?;
                is_committed |= same(contents, &path, [version.flatten(), Some(original)])?;
            }
            *copies.entry(copy).or_insert(true) &= !is_committed;
        }
        Ok(copies.into_iter().filter(|(_, is_users)| *is_users).map(|(it, _)| it.clone()).collect())
    }
}

/// Whether the user has committed their version of the file by now.
fn is_in_head(contents: &Contents<'_>, DirtyFile { path, users, .. }: &DirtyFile) -> Result<bool> {
    match contents.version_in_head(path, *users)? {
        Some(committed) => same(contents, path, [committed, *users]),
        None => Ok(false),
    }
}
