//! Plans and carries out a rewind of git's state: HEAD, branches, the index and the operation in progress.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::Path,
};

use git2::Oid;

use super::{
    GitChange, GitChanges, HEAD, INDEX, OPERATION, Operation, Repo, SYMBOLIC, Value, same, unstage,
};
use crate::{
    conflict::Conflict,
    disk,
    error::{At, CheckpointError, Result, git_error},
    objects::{Batch, Id, Objects},
    path::RelPath,
};

const REFLOG: &str = "moorline rewind";

#[derive(Default)]
pub(crate) struct GitPlan {
    pub(crate) changes: GitChanges,
    pub(crate) conflicts: Vec<Conflict>,
    pub(crate) note: Option<String>,
    /// The repository is here, and keeps the agent's work.
    pub(crate) incomplete: bool,
}

fn open(folder: &Path, expected: &RelPath) -> Option<Repo> {
    Repo::around(folder).filter(|repo| RelPath::from(repo.git.path()) == *expected)
}

/// Plans to reverse `history`, which is oldest first.
pub(crate) fn plan(folder: &Path, batch: &Batch<'_>, history: &[&GitChanges]) -> Result<GitPlan> {
    let mut plan = GitPlan::default();
    let Some(last) = history.iter().rfind(|changes| !changes.items.is_empty()) else {
        return Ok(plan);
    };
    let leave = |why: &str| {
        let note = Some(format!("HEAD, the branch and the index were left alone: {why}"));
        Ok(GitPlan { note, ..GitPlan::default() })
    };
    let Some(repo) = open(folder, &last.repository) else {
        return leave("the repository that the turns changed is not here");
    };
    // For each item, its first old value and last new one, and whether someone moved it in between.
    let mut net: Vec<(GitChange, bool)> = Vec::new();
    let changes = history.iter().filter(|c| c.repository == last.repository).flat_map(|c| &c.items);
    for change in changes.clone() {
        match net.iter_mut().find(|(known, _)| known.item == change.item) {
            Some((known, broken)) => {
                *broken |= !same(known.new.as_ref(), change.old.as_ref());
                known.new.clone_from(&change.new);
                known.unsure |= change.unsure;
            }
            None => net.push((change.clone(), false)),
        }
    }
    let staged = repo.staged();
    let (now, _) = repo.capture(batch, &staged, None)?;
    let own_operation = net.iter().find(|(change, _)| change.item == OPERATION);
    let own_operation = own_operation.and_then(|(change, _)| change.new.clone());
    for (GitChange { item, old: mut target, new: expected, unsure }, broken) in net {
        let current = now.get(&item);
        let mut is_contested = broken || !same(current.as_ref(), expected.as_ref());
        // The index of someone else's merge is not to be picked apart.
        let is_separable =
            now.operation.is_none() || same(now.operation.as_ref(), own_operation.as_ref());
        if item == INDEX
            && is_contested
            && is_separable
            && let Some((_, state)) = staged.read()
        {
            let own: Vec<_> = changes.clone().filter(|change| change.item == INDEX).collect();
            if let Some(without_own) = unstage::reverse(batch, &own, state.clone())? {
                (target, is_contested) = (Some(without_own), false);
            }
        }
        if same(current.as_ref(), target.as_ref()) {
            continue;
        }
        if let Some(id) = target.as_ref().and_then(|value| value.object)
            && batch.try_read(id)?.is_none()
        {
            return leave(&format!("what {item} held is no longer in the repository"));
        }
        if is_contested {
            plan.conflicts.push(Conflict::Git(item.clone()));
        } else if unsure {
            plan.conflicts.push(Conflict::UnsureGit(item.clone()));
        }
        plan.changes.items.push(GitChange { item, old: current, new: target, unsure: false });
    }
    // Branches first, so that HEAD has something to point at.
    plan.changes.items.sort_by_key(|change| !change.item.starts_with("refs/"));
    plan.changes.repository = last.repository.clone();
    plan.changes.needs = last.commits;
    let items = &plan.changes.items;
    for change in items.iter().filter(|_| last.commits.is_none()) {
        if repo.has_lost(batch, change)? {
            let why = format!("git has pruned what {} held", change.item);
            return leave(&why).map(|plan| GitPlan { incomplete: true, ..plan });
        }
    }
    repo.require_unlocked(items)?;
    plan.changes.commits =
        repo.pack_left_behind(batch, items).map(|pack| batch.put(&pack)).transpose()?;
    Ok(plan)
}

/// Safe to repeat. Returns the items that it left because they hold neither the old value nor the new.
pub(crate) fn apply(folder: &Path, objects: &Objects, changes: &GitChanges) -> Result<Vec<String>> {
    if changes.items.is_empty() {
        return Ok(Vec::new());
    }
    let Some(repo) = open(folder, &changes.repository) else {
        return Ok(changes.items.iter().map(|change| change.item.clone()).collect());
    };
    let batch = objects.batch()?;
    let (now, _) = repo.capture(&batch, &repo.staged(), None)?;
    repo.bring_back(&batch, changes)?;
    let mut left = Vec::new();
    for GitChange { item, old, new, .. } in &changes.items {
        let current = now.get(item);
        if item == INDEX {
            repo.clear_own_lock()?;
        }
        if same(current.as_ref(), new.as_ref()) {
            continue;
        }
        disk::fail_point().at(repo.git.path())?;
        if item == OPERATION {
            if !repo.set_operation(objects, old.as_ref(), new.as_ref())? {
                left.push(item.clone());
            }
        } else if !same(current.as_ref(), old.as_ref()) {
            left.push(item.clone());
        } else if item == INDEX {
            repo.set_index(objects, new.as_ref().and_then(|value| value.object))?;
        } else {
            repo.set_reference(item, old.as_ref(), new.as_ref()).map_err(git_error)?;
        }
    }
    repo.sync(&changes.items).map(|()| left)
}

impl Repo {
    /// Fails if git has locked one of the items. That would stop the rewind halfway, with the files restored and git's
    /// state not.
    fn require_unlocked(&self, items: &[GitChange]) -> Result<()> {
        let mut locks = items
            .iter()
            .map(|change| self.folder_of(&change.item).join(format!("{}.lock", change.item)));
        match locks.find(|lock| lock.exists()) {
            Some(lock) => Err(CheckpointError::Git(format!(
                "{} exists, so nothing was touched; is git running?",
                lock.display()
            ))),
            None => Ok(()),
        }
    }

    /// The git folder that holds an item. Branches are shared by all of a repository's worktrees.
    fn folder_of(&self, item: &str) -> &Path {
        if item.starts_with("refs/") { self.git.commondir() } else { self.git.path() }
    }

    /// libgit2 syncs nothing unless the repository's configuration says so.
    fn sync(&self, items: &[GitChange]) -> Result<()> {
        let mut paths = BTreeSet::new();
        for GitChange { item, new, .. } in items.iter().filter(|change| change.item != OPERATION) {
            let (is_branch, top) = (item.starts_with("refs/"), self.folder_of(item));
            let file = top.join(item);
            let folders = file.ancestors().skip(1).take_while(|folder| folder.starts_with(top));
            paths.extend(folders.map(Path::to_owned));
            if is_branch && new.is_none() {
                paths.insert(top.join("packed-refs"));
            } else if item != INDEX {
                paths.insert(file);
            }
        }
        paths.iter().rev().try_for_each(|path| disk::sync_path(path))
    }

    fn set_reference(
        &self,
        name: &str,
        old: Option<&Value>,
        new: Option<&Value>,
    ) -> Result<(), git2::Error> {
        let Some(new) = new else { return self.git.find_reference(name)?.delete() };
        if let Some(branch) = new.text.strip_prefix(SYMBOLIC) {
            return self.git.reference_symbolic(name, branch, true, REFLOG).map(drop);
        }
        let target = Oid::from_str(&new.text)?;
        match old.and_then(Value::commit) {
            _ if name == HEAD => self.git.set_head_detached(target),
            Some(old) => self.git.reference_matching(name, target, true, old, REFLOG).map(drop),
            None => self.git.reference(name, target, false, REFLOG).map(drop),
        }
    }

    /// Replaces the operation in progress. False, with nothing changed, if someone has begun another.
    fn set_operation(
        &self,
        objects: &Objects,
        old: Option<&Value>,
        new: Option<&Value>,
    ) -> Result<bool> {
        let load = |value: Option<&Value>| {
            let bytes =
                value.and_then(|value| value.object).map(|id| objects.read(id)).transpose()?;
            Ok::<_, CheckpointError>(Operation::decode(&bytes.unwrap_or_default()))
        };
        let new = load(new)?;
        let is_ours = Operation::read(self.git.path())?.lies_between(&load(old)?, &new);
        if is_ours {
            new.write(self.git.path())?;
        }
        Ok(is_ours)
    }

    /// Replaces the index under git's own lock. The lock is a hard link to a finished file of ours, so one that a crash
    /// leaves is known to be ours.
    fn set_index(&self, objects: &Objects, content: Option<Id>) -> Result<()> {
        let index = self.index_file();
        let Some(content) = content else { return fs::remove_file(&index).at(&index) };
        let (ours, lock) = (index.with_extension("moorline"), index.with_extension("lock"));
        let mut file = fs::File::create(&ours).at(&ours)?;
        file.write_all(&objects.read(content)?).and_then(|()| disk::sync(&file)).at(&ours)?;
        let swapped = match fs::hard_link(&ours, &lock) {
            Ok(()) => disk::fail_point().and_then(|()| fs::rename(&lock, &index)).at(&index),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(
                CheckpointError::Git(format!("{} exists, so git may be running", lock.display())),
            ),
            // A file system with no hard links.
            Err(_) => fs::rename(&ours, &index).at(&index),
        };
        self.clear_own_lock().and(swapped)
    }

    fn clear_own_lock(&self) -> Result<()> {
        let index = self.index_file();
        let (ours, lock) = (index.with_extension("moorline"), index.with_extension("lock"));
        let Some(found) = fs::metadata(&ours).if_present(&ours)? else { return Ok(()) };
        if fs::metadata(&lock).is_ok_and(|lock| lock.ino() == found.ino()) {
            fs::remove_file(&lock).at(&lock)?;
        }
        fs::remove_file(&ours).at(&ours)
    }
}
