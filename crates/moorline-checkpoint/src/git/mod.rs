//! Reads and restores git's state: HEAD, the branch, the index and the operation in progress. Only a rewind ever writes
//! to the repository.

mod hazards;
mod left_behind;
mod lender;
mod operation;
mod pack_sizes;
mod patterns;
mod restore;
mod staged;
mod status;
mod traces;
mod unstage;
mod user_config;

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use git2::{ErrorCode, Oid, Repository, RepositoryOpenFlags};
pub(crate) use lender::{BorrowedPacks, FileStat, Packed};
pub(crate) use patterns::Patterns;
pub(crate) use restore::{apply, plan};
use serde::{Deserialize, Serialize};
pub(crate) use staged::Staged;
pub use status::{GitStatus, IndexWatch};
pub(crate) use unstage::restaged;
pub(crate) use user_config::{IgnoreSettings, UserConfig, read_ignore_file};

use self::operation::Operation;
use crate::{
    disk,
    error::{At, CheckpointError, Optional, Result, git_error},
    objects::{Batch, Id, Objects},
    path::RelPath,
    stamp::{Clock, UNSURE},
};

const HEAD: &str = "HEAD";
pub(crate) const INDEX: &str = "index";
const OPERATION: &str = "operation in progress";
const SYMBOLIC: &str = "ref: ";

/// What HEAD, a branch, the index or the operation in progress holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Value {
    /// A commit, `ref: NAME`, or a digest of what is staged. Equal texts mean equal states.
    pub(crate) text: String,
    /// The index file's bytes, or the operation's files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) object: Option<Id>,
}

impl Value {
    fn plain(text: impl ToString) -> Self {
        Self { text: text.to_string(), object: None }
    }

    fn commit(&self) -> Option<Oid> {
        Oid::from_str(&self.text).ok().filter(|_| self.object.is_none())
    }
}

fn same(a: Option<&Value>, b: Option<&Value>) -> bool {
    a.map(|value| &value.text) == b.map(|value| &value.text)
}

/// A repository's state at one snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GitState {
    /// The git folder, as an absolute path.
    repository: RelPath,
    head: String,
    branches: BTreeMap<String, String>,
    index: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    operation: Option<Value>,
}

/// How one item of git's state changed. Its `Debug` form is hashed into the names of checkpoints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GitChange {
    /// `HEAD`, `index`, `operation in progress` or a branch's full name.
    pub(crate) item: String,
    pub(crate) old: Option<Value>,
    pub(crate) new: Option<Value>,
    /// Someone else may have made it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) unsure: bool,
}

impl GitChange {
    /// Whether it is of HEAD or a branch.
    pub(crate) fn is_reference(&self) -> bool {
        ![INDEX, OPERATION].contains(&&*self.item)
    }

    /// Whether it creates a branch, or moves one or a detached HEAD.
    pub(crate) fn is_between_commits(&self) -> bool {
        self.new.is_some() && self.old.iter().chain(&self.new).all(|value| value.commit().is_some())
    }
}

/// What a stretch or a rewind changed in one repository.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct GitChanges {
    pub(crate) repository: RelPath,
    pub(crate) items: Vec<GitChange>,
    /// A git pack of the commits and staged blobs that a rewind left behind, in case git prunes them.
    pub(crate) commits: Option<Id>,
    /// That pack of the rewind which this one reverses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) needs: Option<Id>,
}

impl GitChanges {
    /// What differs between two states, or `None` if they are of different repositories. Only the branches that HEAD
    /// pointed to count, since other worktrees may be moving the rest.
    pub(crate) fn between(old: &GitState, new: &GitState) -> Option<Self> {
        let mut names: Vec<_> =
            [old, new].iter().filter_map(|s| s.head.strip_prefix(SYMBOLIC)).collect();
        names.dedup();
        let change = |item: &str| GitChange {
            item: item.into(),
            old: old.get(item),
            new: new.get(item),
            unsure: false,
        };
        let items = names.into_iter().chain([HEAD, INDEX, OPERATION]).map(change);
        let items =
            items.filter(|change| !same(change.old.as_ref(), change.new.as_ref())).collect();
        (old.repository == new.repository).then(|| Self {
            repository: old.repository.clone(),
            items,
            ..Self::default()
        })
    }

    /// Whether a merge or the like is in progress afterwards, if they change that.
    pub(crate) fn leaves_operation(&self) -> Option<bool> {
        self.items.iter().find(|change| change.item == OPERATION).map(|change| change.new.is_some())
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = Id> {
        let values = self.items.iter().flat_map(|item| [&item.old, &item.new]).flatten();
        values.filter_map(|value| value.object).chain(self.commits).chain(self.needs)
    }
}

impl GitState {
    pub(crate) fn store(&self, batch: &Batch<'_>) -> Result<Id> {
        batch.put(&serde_json::to_vec(self).map_err(CheckpointError::corrupt)?)
    }

    /// `None` on a machine that the session has travelled to.
    pub(crate) fn load(objects: &Objects, id: Id) -> Result<Option<Self>> {
        let bytes = objects.try_read(id)?;
        bytes
            .map(|bytes| serde_json::from_slice(&bytes).map_err(CheckpointError::corrupt))
            .transpose()
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = Id> {
        [&self.index, &self.operation].into_iter().flatten().filter_map(|value| value.object)
    }

    fn get(&self, item: &str) -> Option<Value> {
        match item {
            HEAD => Some(Value::plain(&self.head)),
            INDEX => self.index.clone(),
            OPERATION => self.operation.clone(),
            branch => self.branches.get(branch).map(Value::plain),
        }
    }
}

/// What the index held when it had this stamp, so that an unchanged one is not read again.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndexMemo {
    stamp: u64,
    pub(crate) value: Value,
}

impl IndexMemo {
    pub(crate) fn load(path: &Path) -> Option<Self> {
        serde_json::from_slice(&disk::read_cache(path)?).or_log("use the note on git's index")
    }

    pub(crate) fn save(&self, path: &Path) {
        let bytes = serde_json::to_vec(self).at(path);
        bytes.and_then(|bytes| disk::replace(path, &bytes)).or_log("save a note on git's index");
    }
}

pub(crate) struct Repo {
    git: Repository,
    /// The top of the working tree, and the way from there to the folder.
    pub(crate) top: PathBuf,
    pub(crate) prefix: RelPath,
}

fn open(top: &Path) -> Result<Repository, git2::Error> {
    Repository::open_ext(top, RepositoryOpenFlags::NO_SEARCH, [] as [&OsStr; 0])
}

impl Repo {
    /// `None` also for a repository in a format that libgit2 cannot read.
    pub(crate) fn around(folder: &Path) -> Option<Self> {
        let top = Self::top_above(folder)?;
        if !hazards::is_safe_to_open(top) {
            return None;
        }
        let git = open(top).or_log("open the repository")?;
        Some(Self { git, top: top.into(), prefix: folder.strip_prefix(top).ok()?.into() })
    }

    /// For the user, if there is a repository around `folder` and checkpoints cannot hold its state.
    pub(crate) fn why_unreadable(folder: &Path) -> Option<String> {
        let top = Self::top_above(folder)?;
        let why = match hazards::is_safe_to_open(top).then(|| open(top)) {
            // It ignores the folder.
            Some(Ok(_)) if top != folder => return None,
            Some(Err(error)) if error.code() == ErrorCode::Owner => format!(
                "the git repository belongs to another user, and git's `safe.directory` does not list {}",
                top.display()
            ),
            _ => "the git repository or its configuration cannot be read".into(),
        };
        Some(format!("{why}; only the files can be put back"))
    }

    pub(crate) fn top_above(folder: &Path) -> Option<&Path> {
        // Git looks past an empty `.git`, such as Codex's sandbox makes.
        let is_empty = |path: &Path| path.read_dir().is_ok_and(|mut names| names.next().is_none());
        folder.ancestors().find(|folder| {
            let git = folder.join(".git");
            git.exists() && !is_empty(&git)
        })
    }

    pub(crate) fn exclude_file(&self) -> PathBuf {
        self.git.commondir().join("info/exclude")
    }

    fn index_file(&self) -> PathBuf {
        self.git.path().join(INDEX)
    }

    pub(crate) fn staged(&self) -> Staged {
        Staged::new(self.index_file(), self.prefix.clone())
    }

    /// Reads the repository's state, and puts the index and any operation in progress into `batch`.
    pub(crate) fn capture(
        &self,
        batch: &Batch<'_>,
        staged: &Staged,
        known: Option<&IndexMemo>,
    ) -> Result<(GitState, Option<IndexMemo>)> {
        let head = self.git.find_reference(HEAD).map_err(git_error)?;
        let head = match (head.target(), head.symbolic_target().map_err(git_error)?) {
            (Some(commit), _) => commit.to_string(),
            (None, branch) => format!("{SYMBOLIC}{}", branch.unwrap_or_default()),
        };
        let branches = self.git.references_glob("refs/heads/*").map_err(git_error)?;
        let branches = branches
            .filter_map(|branch| branch.or_log("read a branch"))
            .filter_map(|branch| {
                Some((branch.name().or_log("name a branch")?.into(), branch.target()?.to_string()))
            })
            .collect();
        let memo = self.save_index(batch, staged, known)?;
        let index = memo.as_ref().map(|memo| memo.value.clone());
        let operation = Some(Operation::read(self.git.path())?).filter(|files| !files.is_empty());
        let operation = operation.map(|files| batch.put(&files.encode())).transpose()?;
        let operation = operation.map(|id| Value { text: id.to_string(), object: Some(id) });
        Ok((
            GitState { repository: self.git.path().into(), head, branches, index, operation },
            memo,
        ))
    }

    fn save_index(
        &self,
        batch: &Batch<'_>,
        staged: &Staged,
        known: Option<&IndexMemo>,
    ) -> Result<Option<IndexMemo>> {
        let (path, clock) = (self.index_file(), Clock::now());
        let Some(stat) = rustix::fs::stat(&path).if_present(&path)? else { return Ok(None) };
        let stamp = clock.stamp(&stat);
        if stamp != UNSURE && known.is_some_and(|known| known.stamp == stamp) {
            return Ok(known.cloned());
        }
        let (object, digest) = staged.save(batch)?;
        let value = Value { text: digest.unwrap_or(object).to_string(), object: Some(object) };
        Ok(Some(IndexMemo { stamp, value }))
    }
}
