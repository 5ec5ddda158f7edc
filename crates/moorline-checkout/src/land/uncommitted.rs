//! Keeps the user's uncommitted work out of harm's way.
//!
//! A task's folder starts with that work, and to its git it is dirt: `git stash`, `git checkout .` and `git clean` all
//! remove it. Landing that as the task's change would destroy the only copy.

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

/// A file that was not as committed when the task began. `None` is no file.
struct Uncommitted {
    committed: Option<Entry>,
    users: Option<Entry>,
}

fn lines(text: &[u8]) -> HashSet<Vec<u8>> {
    let lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    lines.filter(|line| !line.is_empty()).map(Vec::from).collect()
}

fn lines_of(contents: &Contents<'_>, file: Option<Entry>) -> Result<HashSet<Vec<u8>>> {
    let bytes = file.map(|file| contents.read(file.id)).transpose()?.unwrap_or_default();
    Ok(if is_binary(&bytes) { HashSet::new() } else { lines(&bytes) })
}

impl Plan {
    /// `None` if the file at `path` in `base` is as in `commit`, or git alone could tell.
    fn uncommitted(
        &self,
        contents: &Contents<'_>,
        (base, commit): (Id, Oid),
        path: &RelPath,
    ) -> Result<Option<Uncommitted>> {
        let Some(repo) = contents.repo else { return Ok(None) };
        let Some(committed) = repo.plain_file_in(contents.draft, commit, path)? else {
            return Ok(None);
        };
        let users = self.trees.lookup(base, path)?.filter(|it| it.content().is_some());
        let is_same = match (committed, users) {
            (Some(committed), Some(users)) => contents.same(path, committed, users)?,
            (committed, users) => committed == users,
        };
        Ok((!is_same).then_some(Uncommitted { committed, users }))
    }

    /// Puts back into the task's tree the uncommitted work that it has dropped. Work counts as dropped, and not as edited
    /// or moved, if fewer than half of its lines are in any file that the task changed. `named` files land as they are.
    pub(super) fn keep_uncommitted(
        &mut self,
        history: &History,
        wanted: &[Change],
        named: &[RelPath],
    ) -> Result<()> {
        let repo = Repo::open(&self.trees, self.top());
        let Some(commit) = git::parse(history.start.commit_in_folder.as_ref())? else {
            return Ok(());
        };
        let draft = self.trees.draft()?;
        let contents = Contents { draft: &draft, repo: repo.as_ref() };
        let (changes, mut touched) = (of_files(&self.trees.changes(self.base, self.tree)?), vec![]);
        let wanted = of_files(wanted);
        for change in &wanted {
            let found = self.uncommitted(&contents, (history.base, commit), &change.path)?;
            touched.extend(found.filter(|_| !named.contains(&change.path)).map(|it| (change, it)));
        }
        let added = touched.iter().map(|(_, file)| {
            Ok(&lines_of(&contents, file.users)? - &lines_of(&contents, file.committed)?)
        });
        let added = added.collect::<Result<Vec<_>>>()?;
        let lost = lines_lost(&contents, added.iter().flatten().cloned().collect(), &changes)?;

        let mut edits = BTreeMap::new();
        for ((change, file), added) in touched.iter().zip(&added) {
            let is_moved = file.users.is_some_and(|users| {
                changes.iter().any(|it| it.new.is_some_and(|new| new.id == users.id))
            });
            let lives_on =
                !added.is_empty() && added.intersection(&lost).count() * 2 <= added.len();
            if !is_moved && !lives_on {
                let kept = file.put_back(&contents, change)?;
                edits.extend((kept != change.new).then(|| (change.path.clone(), kept)));
            }
        }
        if !edits.is_empty() {
            self.tree = draft.edit(self.tree, &edits)?;
            draft.save()?;
            self.report.warnings.push(format!(
                "the task dropped work that had not been committed, as `git stash` does. Unless you remove it yourself, it stays: {}",
                list(&self.checkout.all_shown(edits.keys()))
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
        let (repo, draft) = (Repo::require(&self.trees, self.top())?, self.trees.draft()?);
        let (contents, mut found) = (Contents { draft: &draft, repo: Some(&repo) }, Vec::new());
        let Some((commit, tip)) = git::parse(history.commit.as_ref())?.zip(tip) else {
            return Ok(found);
        };
        for path in conflicts {
            let Some(file) = self.uncommitted(&contents, (history.base, commit), path)? else {
                continue;
            };
            let on_branch = repo.plain_file_in(&draft, tip, path)?.flatten();
            let added = &lines_of(&contents, file.users)? - &lines_of(&contents, file.committed)?;
            let lacking = &added - &lines_of(&contents, on_branch)?;
            let tasks = self.trees.lookup(self.tree, path)?.filter(|it| it.content().is_some());
            if on_branch == file.committed || !lacking.is_disjoint(&lines_of(&contents, tasks)?) {
                found.push(path.clone());
            }
        }
        Ok(found)
    }
}

/// Those of `wanted` that no changed file has now.
fn lines_lost(
    contents: &Contents<'_>,
    mut wanted: HashSet<Vec<u8>>,
    changes: &[Change],
) -> Result<HashSet<Vec<u8>>> {
    for change in changes {
        if wanted.is_empty() {
            break;
        }
        lines_of(contents, change.new)?.iter().for_each(|line| _ = wanted.remove(line));
    }
    Ok(wanted)
}

impl Uncommitted {
    /// The task's version with this work in it again. Where both changed the same lines, the task's count.
    fn put_back(&self, contents: &Contents<'_>, change: &Change) -> Result<Option<Entry>> {
        Ok(match (self.committed, self.users, change.new) {
            (None, users, None) => users,
            (Some(committed), users, Some(tasks))
                if contents.same(&change.path, committed, tasks)? =>
            {
                users
            }
            (Some(committed), Some(users), Some(tasks)) => {
                Some(contents.merge_favouring_task(&change.path, committed, users, tasks)?)
            }
            (.., tasks) => tasks,
        })
    }
}
