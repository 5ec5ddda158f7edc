//! Makes a commit, and moves a branch to it by compare-and-swap.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use git2::{
    ErrorCode, FileMode, ObjectType, Oid, Reference, Repository, RepositoryState, Signature,
    build::TreeUpdateBuilder,
};
use moorline_checkpoint::trees::{Change, Id};

use super::{LINK, PROGRAM, Repo, mode_of, oid_of};
use crate::{
    CheckoutError, disk,
    error::{InGit, Result, refused},
    merge::Contents,
};

const REFLOG: &str = "moorline: land";
/// Git holds the lock on a ref for far less.
const LOCK_IS_STALE_AFTER: Duration = Duration::from_secs(1);

fn full_name(branch: &str) -> String {
    format!("refs/heads/{branch}")
}

impl Repo {
    /// `None` if there is no such branch yet.
    pub(crate) fn tip(&self, branch: &str) -> Result<Option<Oid>> {
        let name = full_name(branch);
        if !Reference::is_valid_name(&name) || branch.starts_with('-') || branch == "HEAD" {
            return Err(CheckoutError::Invalid(format!(
                "`{branch}` cannot be the name of a branch"
            )));
        }
        let Some(found) = self.git.find_reference(&name).if_known()? else {
            if self.git.find_reference(&format!("refs/remotes/{branch}")).if_known()?.is_some() {
                return refused(format_args!("`{branch}` is a remote's branch; name a local one"));
            }
            let clashes = |other: &str| {
                Path::new(other).starts_with(&name) || Path::new(&name).starts_with(other)
            };
            let mut branches = self.git.references_glob("refs/heads/*").in_git()?;
            return match branches.names().flatten().find(|other| clashes(other)) {
                Some(other) => {
                    refused(format_args!("there can be no branch `{branch}` beside {other}"))
                }
                None => Ok(None),
            };
        };
        match found.target() {
            None => {
                refused(format_args!("`{branch}` only stands for another branch; name that one"))
            }
            tip => Ok(tip),
        }
    }

    /// Whether `commit` is `tip` or lies before it.
    pub(crate) fn leads_to(&self, commit: Oid, tip: Option<Oid>) -> Result<bool> {
        let Some(tip) = tip else { return Ok(false) };
        Ok(tip == commit || self.git.graph_descendant_of(tip, commit).if_known()? == Some(true))
    }

    /// The top of the working tree that has this branch checked out. One that is in the middle of something is refused.
    pub(crate) fn worktree_of(&self, branch: &str) -> Result<Option<PathBuf>> {
        let (name, common) = (full_name(branch), self.git.commondir());
        for folder in [common.to_owned()].into_iter().chain(disk::list(&common.join("worktrees"))?)
        {
            let says = |file: &str| disk::short_text(&folder.join(file)).trim().to_owned();
            let is_rebased =
                ["rebase-merge/head-name", "rebase-apply/head-name"].map(says).contains(&name);
            let is_busy = is_rebased || says("BISECT_START") == branch;
            if !is_busy && says("HEAD") != format!("ref: {name}") {
                continue;
            }
            let repo = Repository::open(&folder).in_git()?;
            // A bare repository has no files, and nor has a worktree that was deleted.
            let Some(top) = repo.workdir().and_then(|top| top.canonicalize().ok()) else {
                continue;
            };
            if is_busy || repo.state() != RepositoryState::Clean {
                return refused(format_args!(
                    "`{branch}` is in the middle of a merge, a rebase or the like in {}; finish that first",
                    top.display()
                ));
            }
            return Ok(Some(top));
        }
        Ok(None)
    }

    /// Durably gives git the new contents of these changes.
    pub(crate) fn store(&self, contents: &Contents<'_>, changes: &[Change]) -> Result<()> {
        let (odb, mut written) = (self.git.odb().in_git()?, BTreeSet::new());
        for id in changes
            .iter()
            .filter_map(|change| change.new)
            .map(|new| new.id)
            .collect::<BTreeSet<Id>>()
        {
            if !odb.exists(oid_of(id)?) {
                disk::fail_point(self.git.path())?;
                odb.write(ObjectType::Blob, &contents.read(id)?).in_git()?;
            }
            // A landing that was killed may have written it and not synced it.
            written.insert(oid_of(id)?);
        }
        self.sync_objects(written)
    }

    /// Durably makes a commit of `changes`, which must have been [stored](Self::store).
    pub(crate) fn commit(
        &self,
        parent: Option<Oid>,
        changes: &[Change],
        message: &str,
    ) -> Result<Oid> {
        let parent = parent.map(|parent| self.git.find_commit(parent)).transpose().in_git()?;
        let mut tree = match &parent {
            Some(parent) => parent.tree_id(),
            None => self.git.treebuilder(None).and_then(|empty| empty.write()).in_git()?,
        };
        // In two rounds, since libgit2 cannot turn a file into a folder in one.
        let (mut removals, mut additions) = (TreeUpdateBuilder::new(), TreeUpdateBuilder::new());
        for Change { path, new, .. } in changes {
            match *new {
                None => removals.remove(path.as_path()),
                Some(new) => {
                    let mode = match mode_of(new) {
                        LINK => FileMode::Link,
                        PROGRAM => FileMode::BlobExecutable,
                        _ => FileMode::Blob,
                    };
                    additions.upsert(path.as_path(), oid_of(new.id)?, mode)
                }
            };
        }
        for mut round in [removals, additions] {
            disk::fail_point(self.git.path())?;
            tree = round.create_updated(&self.git, &self.git.find_tree(tree).in_git()?).in_git()?;
        }
        let ((name, email), tree) = (self.settings.identity(), self.git.find_tree(tree).in_git()?);
        let (author, message) = (
            Signature::now(name, email).in_git()?,
            git2::message_prettify(message, None).in_git()?,
        );
        let commit = self
            .git
            .commit(None, &author, &author, &message, &tree, &Vec::from_iter(&parent))
            .in_git()?;
        let folders: BTreeSet<_> =
            changes.iter().flat_map(|change| change.path.ancestors()).collect();
        let folders =
            folders.iter().filter_map(|folder| Some(tree.get_path(folder.as_path()).ok()?.id()));
        self.sync_objects(folders.chain([tree.id(), commit]).collect())?;
        Ok(commit)
    }

    /// libgit2 syncs nothing unless the repository's configuration says so.
    fn sync_objects(&self, objects: BTreeSet<Oid>) -> Result<()> {
        let (top, mut folders) = (self.git.commondir().join("objects"), BTreeSet::new());
        for hex in objects.iter().map(Oid::to_string) {
            disk::sync(&top.join(&hex[..2]).join(&hex[2..]))?;
            folders.insert(top.join(&hex[..2]));
        }
        folders.iter().chain([&top]).try_for_each(|folder| disk::sync(folder))
    }

    /// False, with nothing changed, if the branch is no longer at `old`.
    pub(crate) fn swap(&self, branch: &str, old: Option<Oid>, new: Option<Oid>) -> Result<bool> {
        let name = full_name(branch);
        disk::fail_point(self.git.path())?;
        let swapped = match (new, self.git.find_reference(&name).if_known()?) {
            (_, found) if found.as_ref().and_then(Reference::target) != old => return Ok(false),
            (Some(new), _) => self
                .git
                .reference_matching(&name, new, true, old.unwrap_or(Oid::ZERO_SHA1), REFLOG)
                .map(drop),
            (None, found) => found.map_or(Ok(()), |mut found| found.delete()),
        };
        match swapped {
            Err(error) if error.code() == ErrorCode::Modified => Ok(false),
            Err(error) if error.code() == ErrorCode::Locked => {
                refused(format_args!("{} exists; is git running?", self.lock_of(branch).display()))
            }
            swapped => swapped.in_git().map(|()| true),
        }
    }

    pub(crate) fn sync_branch(&self, branch: &str) -> Result<()> {
        let (common, file) = (self.git.commondir(), self.git.commondir().join(full_name(branch)));
        disk::sync(&common.join("packed-refs"))?;
        file.ancestors().take_while(|path| path.starts_with(common)).try_for_each(disk::sync)
    }

    fn lock_of(&self, branch: &str) -> PathBuf {
        self.git.commondir().join(full_name(branch) + ".lock")
    }

    /// Removes the lock that a [swap](Self::swap) to `new` has left, if it was killed at that very moment.
    pub(crate) fn clear_own_lock(&self, branch: &str, new: Option<Oid>) -> Result<()> {
        let (lock, line) =
            (self.lock_of(branch), new.map(|new| format!("{new}\n")).unwrap_or_default());
        let ours = || {
            let text = fs::read_to_string(&lock).ok()?;
            line.starts_with(&text).then_some(lock.metadata().ok()?.modified().ok()?)
        };
        let Some(made) = ours() else { return Ok(()) };
        std::thread::sleep(LOCK_IS_STALE_AFTER.saturating_sub(made.elapsed().unwrap_or_default()));
        if ours() == Some(made) { disk::remove(&lock) } else { Ok(()) }
    }
}
