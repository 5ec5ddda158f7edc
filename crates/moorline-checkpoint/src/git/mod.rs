//! The git domain: HEAD, the branch and the index. Only a rewind ever writes to the repository.

mod hazards;
mod lender;
mod restore;
mod staged;

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

use git2::{Repository, RepositoryOpenFlags};
pub(crate) use lender::Lender;
pub(crate) use restore::{apply, plan};
use serde::{Deserialize, Serialize};
pub(crate) use staged::Staged;

use crate::{
    disk,
    error::{At, Result, git_error},
    objects::{Batch, Id},
    path::RelPath,
    scan::{Clock, UNSURE},
};

const HEAD: &str = "HEAD";
const INDEX: &str = "index";
const SYMBOLIC: &str = "ref: ";

/// What HEAD, a branch or the index holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Value {
    /// A commit, `ref: NAME`, or a digest of what is staged. Equal texts mean equal states.
    pub(crate) text: String,
    /// The index file's bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) object: Option<Id>,
}

impl Value {
    fn plain(text: impl ToString) -> Self {
        Self { text: text.to_string(), object: None }
    }
}

fn same(a: Option<&Value>, b: Option<&Value>) -> bool {
    a.map(|value| &value.text) == b.map(|value| &value.text)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GitState {
    /// The git folder, as an absolute path.
    repository: RelPath,
    head: String,
    branches: BTreeMap<String, String>,
    pub(crate) index: Option<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GitChange {
    /// `HEAD`, `index` or a branch's full name.
    pub(crate) item: String,
    pub(crate) old: Option<Value>,
    pub(crate) new: Option<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct GitChanges {
    pub(crate) repository: RelPath,
    pub(crate) items: Vec<GitChange>,
    /// A git pack of the commits that a rewind left behind, in case git prunes them.
    pub(crate) commits: Option<Id>,
}

impl GitChanges {
    /// Other branches are left out, since other worktrees may be moving them.
    pub(crate) fn between(old: &GitState, new: &GitState) -> Option<Self> {
        let mut names: Vec<_> =
            [old, new].iter().filter_map(|s| s.head.strip_prefix(SYMBOLIC)).collect();
        names.dedup();
        let change =
            |item: &str| GitChange { item: item.into(), old: old.get(item), new: new.get(item) };
        let items = names.into_iter().chain([HEAD, INDEX]).map(change);
        let items =
            items.filter(|change| !same(change.old.as_ref(), change.new.as_ref())).collect();
        (old.repository == new.repository).then(|| Self {
            repository: old.repository.clone(),
            items,
            commits: None,
        })
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = Id> {
        let values = self.items.iter().flat_map(|item| [&item.old, &item.new]).flatten();
        values.filter_map(|value| value.object).chain(self.commits)
    }
}

impl GitState {
    fn get(&self, item: &str) -> Option<Value> {
        match item {
            HEAD => Some(Value::plain(&self.head)),
            INDEX => self.index.clone(),
            branch => self.branches.get(branch).map(Value::plain),
        }
    }
}

/// Spares reading an index that has not changed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndexMemo {
    stamp: u64,
    pub(crate) value: Value,
}

impl IndexMemo {
    pub(crate) fn load(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    pub(crate) fn save(&self, path: &Path) {
        let _ = serde_json::to_vec(self).map(|bytes| disk::replace(path, &bytes));
    }
}

pub(crate) struct Repo {
    git: Repository,
    /// The top of the working tree, and the way from there to the folder.
    pub(crate) top: PathBuf,
    pub(crate) prefix: RelPath,
}

impl Repo {
    /// `None` also for a repository in a format that libgit2 cannot read.
    pub(crate) fn around(folder: &Path) -> Option<Self> {
        let top = Self::top_above(folder)?;
        hazards::is_safe_to_open(top).then_some(())?;
        let git =
            Repository::open_ext(top, RepositoryOpenFlags::NO_SEARCH, [] as [&OsStr; 0]).ok()?;
        Some(Self { git, top: top.into(), prefix: folder.strip_prefix(top).ok()?.into() })
    }

    pub(crate) fn is_unreadable_around(folder: &Path) -> bool {
        Self::top_above(folder).is_some() && Self::around(folder).is_none()
    }

    fn top_above(folder: &Path) -> Option<&Path> {
        folder.ancestors().find(|folder| folder.join(".git").exists())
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
        let branches = self.git.references_glob("refs/heads/*").map_err(git_error)?.flatten();
        let branches = branches
            .filter_map(|branch| Some((branch.name().ok()?.into(), branch.target()?.to_string())))
            .collect();
        let memo = self.save_index(batch, staged, known)?;
        let index = memo.as_ref().map(|memo| memo.value.clone());
        Ok((GitState { repository: self.git.path().into(), head, branches, index }, memo))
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
        let object = batch.put(&fs::read(&path).at(&path)?)?;
        let value = match known {
            Some(known) if known.value.object == Some(object) => known.value.clone(),
            _ => {
                Value { text: staged.digest().unwrap_or(object).to_string(), object: Some(object) }
            }
        };
        Ok(Some(IndexMemo { stamp, value }))
    }
}
