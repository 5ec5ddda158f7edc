//! Moves HEAD, branches and the index.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::Path,
};

use git2::{Buf, Oid};

use super::{GitChange, GitChanges, HEAD, INDEX, Repo, SYMBOLIC, Value, same};
use crate::{
    CheckpointError, Conflict, disk,
    error::{At, Result, git_error},
    objects::{Batch, Id, Objects},
    path::RelPath,
};

const REFLOG: &str = "moorline rewind";
/// More than this is a fetched history rather than an agent's work, and is left to the reflog.
const MAX_SAVED_OBJECTS: usize = 20_000;

#[derive(Default)]
pub(crate) struct GitPlan {
    pub(crate) changes: GitChanges,
    pub(crate) conflicts: Vec<Conflict>,
    pub(crate) note: Option<String>,
}

fn open(folder: &Path, expected: &RelPath) -> Option<Repo> {
    Repo::around(folder).filter(|repo| RelPath::from(repo.git.path()) == *expected)
}

/// Plans to reverse `history`, which is oldest first.
pub(crate) fn plan(
    folder: &Path,
    objects: &Objects,
    batch: &Batch<'_>,
    history: &[&GitChanges],
) -> Result<GitPlan> {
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
    for change in history.iter().filter(|c| c.repository == last.repository).flat_map(|c| &c.items)
    {
        match net.iter_mut().find(|(known, _)| known.item == change.item) {
            Some((known, broken)) => {
                *broken |= !same(known.new.as_ref(), change.old.as_ref());
                known.new.clone_from(&change.new);
            }
            None => net.push((change.clone(), false)),
        }
    }
    let (now, _) = repo.capture(batch, &repo.staged(), None)?;
    for (GitChange { item, old: target, new: expected }, broken) in net {
        let current = now.get(&item);
        if same(current.as_ref(), target.as_ref()) {
            continue;
        }
        let available = match &target {
            Some(Value { object: Some(index), .. }) => objects.try_read(*index)?.is_some(),
            Some(value) => last.commits.is_some() || repo.has(value),
            None => true,
        };
        if !available {
            return leave(&format!("what {item} held is no longer in the repository"));
        }
        if broken || !same(current.as_ref(), expected.as_ref()) {
            plan.conflicts.push(Conflict::Git(item.clone()));
        }
        plan.changes.items.push(GitChange { item, old: current, new: target });
    }
    // Branches first, so that HEAD has something to point at.
    plan.changes.items.sort_by_key(|change| !change.item.starts_with("refs/"));
    plan.changes.repository = last.repository.clone();
    plan.changes.commits = match last.commits {
        None => {
            repo.pack_left_behind(&plan.changes.items).map(|pack| batch.put(&pack)).transpose()?
        }
        saved => saved,
    };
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
    let (now, _) = repo.capture(&objects.batch()?, &repo.staged(), None)?;
    if let Some(commits) = changes.commits {
        if changes.items.iter().flat_map(|change| &change.new).any(|value| !repo.has(value)) {
            repo.unpack(&objects.read(commits)?)?;
        }
        repo.sync_packs()?;
    }
    let mut left = Vec::new();
    for GitChange { item, old, new } in &changes.items {
        let current = now.get(item);
        if item == INDEX {
            repo.clear_own_lock()?;
        }
        if same(current.as_ref(), new.as_ref()) {
            continue;
        }
        disk::fail_point().at(repo.git.path())?;
        if !same(current.as_ref(), old.as_ref()) {
            left.push(item.clone());
        } else if item == INDEX {
            repo.set_index(objects, new.as_ref().and_then(|value| value.object))?;
        } else {
            repo.set_reference(item, old.as_ref(), new.as_ref()).map_err(git_error)?;
        }
    }
    repo.sync(&changes.items).map(|()| left)
}

fn commit(value: &Value) -> Option<Oid> {
    Oid::from_str(&value.text).ok().filter(|_| value.object.is_none())
}

impl Repo {
    fn has(&self, value: &Value) -> bool {
        commit(value).is_none_or(|commit| self.git.find_commit(commit).is_ok())
    }

    fn pack_left_behind(&self, items: &[GitChange]) -> Option<Buf> {
        let mut walk = self.git.revwalk().ok()?;
        for GitChange { old, new, .. } in items {
            old.as_ref().and_then(commit).map(|old| walk.push(old));
            new.as_ref().and_then(commit).map(|new| walk.hide(new));
        }
        for other in self.git.references().ok()?.flatten() {
            if !items.iter().any(|change| change.item.as_bytes() == other.name_bytes()) {
                other.target().map(|kept| walk.hide(kept));
            }
        }
        let (mut builder, mut pack) = (self.git.packbuilder().ok()?, Buf::new());
        builder.insert_walk(&mut walk).ok()?;
        (1..=MAX_SAVED_OBJECTS).contains(&builder.object_count()).then_some(())?;
        builder.write_buf(&mut pack).ok().map(|()| pack)
    }

    fn unpack(&self, pack: &[u8]) -> Result<()> {
        let odb = self.git.odb().map_err(git_error)?;
        let mut writer = odb.packwriter().map_err(git_error)?;
        writer.write_all(pack).at(self.git.path())?;
        writer.commit().map(drop).map_err(git_error)
    }

    /// No branch may point at commits that a power loss could take, even if an interrupted call unpacked them.
    fn sync_packs(&self) -> Result<()> {
        let folder = self.git.commondir().join("objects/pack");
        let files = disk::list(&folder)?.into_iter().filter(|path| path.is_file());
        files.chain([folder]).try_for_each(|path| disk::sync_path(&path))
    }

    /// libgit2 syncs nothing unless the repository's configuration says so.
    fn sync(&self, items: &[GitChange]) -> Result<()> {
        let mut paths = BTreeSet::new();
        for GitChange { item, new, .. } in items {
            let is_branch = item.starts_with("refs/");
            let top = if is_branch { self.git.commondir() } else { self.git.path() };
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
        match old.and_then(commit) {
            _ if name == HEAD => self.git.set_head_detached(target),
            Some(old) => self.git.reference_matching(name, target, true, old, REFLOG).map(drop),
            None => self.git.reference(name, target, false, REFLOG).map(drop),
        }
    }

    /// The lock is taken as a link to a finished file of ours, so one left by a crash is known to be ours.
    fn set_index(&self, objects: &Objects, content: Option<Id>) -> Result<()> {
        let index = self.index_file();
        let Some(content) = content else { return fs::remove_file(&index).at(&index) };
        let (ours, lock) = (index.with_extension("moorline"), index.with_extension("lock"));
        let mut file = fs::File::create(&ours).at(&ours)?;
        file.write_all(&objects.read(content)?).and_then(|()| disk::sync(&file)).at(&ours)?;
        let swapped = match fs::hard_link(&ours, &lock) {
            Ok(()) => disk::fail_point().and_then(|()| fs::rename(&lock, &index)).at(&index),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Err(CheckpointError::Git(format!("{} exists; is git running?", lock.display())))
            }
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
