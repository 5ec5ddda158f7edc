//! Keeps the user's uncommitted work out of harm's way.
//!
//! A task's folder starts with that work, and to its git it is dirt: `git stash`, `git checkout .` and `git clean` all
//! remove it. Landing that as the task's change would destroy the only copy. So where the task has gone back to a file
//! as it was committed, its changes are measured from there, and the work meets them in the merge as anyone else's would.

use std::collections::{BTreeMap, HashSet};

use git2::Oid;
use moorline_checkpoint::trees::{Change, Entry, Id, RelPath};

use super::{Plan, of_files};
use crate::{
    error::{Result, list},
    git::{self, Repo},
    journal::History,
    merge::{Contents, is_binary},
};

/// An edit may replace a line or two. If this many are all gone from a tracked file, the task has thrown them away.
const LINES_OF_A_PASSAGE: usize = 3;

type Lines = HashSet<Vec<u8>>;

/// Without blank lines and lone brackets, which any text has.
fn lines_of(contents: &Contents<'_>, file: Option<Entry>) -> Result<Lines> {
    let bytes = file.map(|file| contents.read(file.id)).transpose()?.unwrap_or_default();
    let lines = bytes.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    let is_telling =
        |line: &&[u8]| line.iter().any(|it| !it.is_ascii() || it.is_ascii_alphanumeric());
    Ok(if is_binary(&bytes) {
        Lines::new()
    } else {
        lines.filter(is_telling).map(Vec::from).collect()
    })
}

fn same(contents: &Contents<'_>, path: &RelPath, sides: [Option<Entry>; 2]) -> Result<bool> {
    match sides {
        [Some(one), Some(other)] => contents.same(path, one, other),
        [one, other] => Ok(one == other),
    }
}

/// A file that the task has changed, and that was not as committed. `None` is no file.
struct Dirty {
    path: RelPath,
    committed: Option<Entry>,
    users: Option<Entry>,
    tasks: Option<Entry>,
    /// The uncommitted lines that the task's changes start from, and the committed ones that were gone by then.
    added: Lines,
    removed: Lines,
}

/// What has become of the uncommitted work in the files that a task changed.
#[derive(Default)]
struct Fate {
    dirty: Vec<Dirty>,
    /// The added lines that the task has written nowhere.
    lost: Lines,
    /// The contents that it has written, other than a file's committed one.
    written: HashSet<Id>,
}

enum Verdict {
    /// The work is still there, edited or moved.
    LivesOn,
    /// The task went on from the committed file.
    Dropped,
    /// It looks rewritten on purpose.
    Replaced,
}

impl Fate {
    /// If the task `has_cleaned`, work that is gone is taken to have gone that way.
    fn verdict(&self, contents: &Contents<'_>, file: &Dirty, has_cleaned: bool) -> Result<Verdict> {
        let Dirty { path, committed, users, tasks, added, removed } = file;
        let lost = added.intersection(&self.lost).count();
        if users.is_some_and(|users| self.written.contains(&users.id))
            || (!added.is_empty() && lost * 2 <= added.len())
        {
            return Ok(Verdict::LivesOn);
        }
        let is_back =
            removed.intersection(&lines_of(contents, *tasks)?).count() * 2 > removed.len();
        if is_back || same(contents, path, [*committed, *tasks])? {
            return Ok(Verdict::Dropped);
        }
        // No line can show that a binary file lives on.
        let is_opaque =
            users.map(|it| contents.read(it.id)).transpose()?.is_some_and(|it| is_binary(&it));
        let by_the_lines = match (added.is_empty() && !is_opaque, has_cleaned) {
            (true, _) => Verdict::LivesOn,
            (false, true) => Verdict::Dropped,
            (false, false) => Verdict::Replaced,
        };
        let (Some(committed), Some(users), Some(tasks)) = (*committed, *users, *tasks) else {
            return Ok(by_the_lines);
        };
        let is_passage = lost == added.len() && lost >= LINES_OF_A_PASSAGE;
        let merged = contents.merge_cleanly(path, committed, users, tasks)?;
        Ok(match merged {
            Some(merged) if !contents.same(path, merged, tasks)? => Verdict::Dropped,
            _ if is_passage => Verdict::Dropped,
            _ => by_the_lines,
        })
    }
}

impl Plan {
    /// `users` is the tree that holds the work which `commit` lacks.
    fn fate(&self, contents: &Contents<'_>, users: Id, commit: Option<&String>) -> Result<Fate> {
        let (mut fate, mut versions) = (Fate::default(), Vec::new());
        let Some((repo, commit)) = contents.repo.zip(git::parse(commit)?) else { return Ok(fate) };
        for Change { path, old, new, .. } in of_files(&self.trees.changes(self.base, self.tree)?) {
            let Some(committed) = repo.plain_file_in(contents.draft, commit, &path)? else {
                continue;
            };
            let users = self.trees.lookup(users, &path)?.filter(|it| it.content().is_some());
            versions.push((committed, new));
            fate.written.extend(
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
            fate.lost.extend(added.iter().cloned());
            fate.dirty.push(Dirty { path, committed, users, tasks: new, added, removed });
        }
        for (committed, new) in versions {
            if fate.lost.is_empty() {
                break;
            }
            let written = &lines_of(contents, new)? - &lines_of(contents, committed)?;
            fate.lost.retain(|line| !written.contains(line));
        }
        Ok(fate)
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
        let fate = self.fate(&contents, users, history.start.commit_in_folder.as_ref())?;
        let wanted: HashSet<_> = wanted.iter().map(|change| change.path.as_bytes()).collect();
        let (mut kept, mut replaced) = (BTreeMap::new(), Vec::new());
        for file in fate.dirty.iter().filter(|file| wanted.contains(file.path.as_bytes())) {
            match fate.verdict(&contents, file, has_stash || self.options.after_cleaning)? {
                Verdict::LivesOn => {}
                Verdict::Dropped if !named.contains(&file.path) => {
                    kept.insert(file.path.clone(), file.committed);
                }
                _ => replaced.push(&file.path),
            }
        }
        if !kept.is_empty() {
            self.base = draft.edit(self.base, &kept)?;
            draft.save()?;
            self.report.warnings.push(format!(
                "the task dropped work that had not been committed, as `git stash` does. Unless you remove it yourself, it stays: {}",
                list(&self.checkout.all_shown(kept.keys()))
            ));
        }
        // A resolver is meant to replace lines, and a branch never had these.
        if !replaced.is_empty() && history.resolver.is_none() && self.destination.branch.is_none() {
            self.report.warnings.push(format!(
                "the task has replaced or deleted most of what had not been committed in: {}",
                list(&self.checkout.all_shown(replaced))
            ));
        }
        Ok(())
    }

    /// Those of the conflicts with a branch where the task's side holds uncommitted work that the branch lacks. An agent
    /// that resolved one would carry that work into the commit.
    pub(super) fn holding_uncommitted(
        &self,
        history: &History,
        tip: Option<Oid>,
        conflicts: &[RelPath],
    ) -> Result<Vec<RelPath>> {
        let Some(tip) = tip.filter(|_| !conflicts.is_empty()) else { return Ok(Vec::new()) };
        let (repo, draft) = (Repo::require(&self.trees, self.top())?, self.trees.draft()?);
        let contents = Contents { draft: &draft, repo: Some(&repo) };
        let (mut lacking, mut files, mut found) = (Lines::new(), Vec::new(), Vec::new());
        for file in self.fate(&contents, history.base, history.commit.as_ref())?.dirty {
            let on_branch = repo.plain_file_in(&draft, tip, &file.path)?.flatten();
            lacking.extend(&file.added - &lines_of(&contents, on_branch)?);
            if on_branch == file.committed {
                files.push(file);
            }
        }
        for path in conflicts {
            let tasks = self.trees.lookup(self.tree, path)?.filter(|it| it.content().is_some());
            let is_this =
                |file: &Dirty| file.path == *path || (tasks.is_some() && file.users == tasks);
            if files.iter().any(is_this) || !lacking.is_disjoint(&lines_of(&contents, tasks)?) {
                found.push(path.clone());
            }
        }
        Ok(found)
    }
}
