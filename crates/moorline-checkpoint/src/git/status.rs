//! Describes a repository, for telling an agent.
//!
//! Nothing here runs a program or reads the working tree's attributes, since the repository may be a stranger's.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, Metadata},
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use git2::{Index, IndexEntry, IndexEntryExtendedFlag, Oid, RepositoryState};
use rustix::fs::CWD;

use super::{HEAD, Repo};
use crate::{
    entry::Kind,
    error::{At, Optional},
    objects::Id,
    path::RelPath,
    worktree,
};

/// About 20,000 files. A larger tree would hold up the start of a conversation.
const MAX_INDEX_BYTES: u64 = 2 << 20;
const MAX_HASHED_BYTES: u64 = 32 << 20;
const SUBMODULE_MODE: u32 = 0o160_000;

/// The state of the git repository that a folder is part of.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GitStatus {
    /// The top of the working tree.
    pub top: PathBuf,
    /// `None` if HEAD is detached.
    pub branch: Option<String>,
    /// HEAD's commit in hex; `None` before the first one.
    pub commit: Option<String>,
    /// What has been begun and not finished, such as `merge` or `rebase`.
    pub unfinished: Option<&'static str>,
    /// The tracked files with changes that are not committed, from the top. `None` if there are too
    /// many files to look at quickly, or the index cannot be read.
    pub changed: Option<Vec<PathBuf>>,
}

impl GitStatus {
    /// Looks at the repository around `folder`, a path with no links. `None` if there is none that
    /// can be read. Blocks.
    pub fn of(folder: &Path) -> Option<Self> {
        let repo = Repo::around(folder)?;
        let head = repo.git.find_reference(HEAD).or_log("read HEAD")?;
        let branch = head.symbolic_target().or_log("name the branch").flatten();
        let commit = head.resolve().or_log("find HEAD's commit").and_then(|head| head.target());
        Some(Self {
            top: repo.top.clone(),
            branch: branch.map(|name| name.trim_start_matches("refs/heads/").into()),
            commit: commit.map(|commit| commit.to_string()),
            unfinished: match repo.git.state() {
                RepositoryState::Clean => None,
                RepositoryState::Merge => Some("merge"),
                RepositoryState::Bisect => Some("bisect"),
                RepositoryState::Revert | RepositoryState::RevertSequence => Some("revert"),
                RepositoryState::CherryPick | RepositoryState::CherryPickSequence => {
                    Some("cherry-pick")
                }
                _ => Some("rebase"),
            },
            changed: changed(&repo, commit),
        })
    }

    /// Whether the repository around `path`, which has no links, tracks it or a file under it. Blocks.
    pub fn tracks(path: &Path) -> bool {
        let Some(repo) = path.parent().and_then(Repo::around) else { return false };
        let index = Index::open(&repo.index_file()).or_log("read git's index");
        let is_under =
            |entry: IndexEntry| repo.top.join(RelPath(entry.path).as_path()).starts_with(path);
        index.is_some_and(|index| index.iter().any(is_under))
    }
}

fn changed(repo: &Repo, commit: Option<Oid>) -> Option<Vec<PathBuf>> {
    const COMPARE: &str = "compare git's index";
    let file = repo.index_file();
    if fs::metadata(&file).is_ok_and(|index| index.len() > MAX_INDEX_BYTES) {
        return None;
    }
    let index = Index::open(&file).or_log(COMPARE)?;
    let tree = commit.map(|commit| repo.git.find_commit(commit)?.tree());
    let tree = tree.transpose().or_log(COMPARE)?;
    let staged = repo.git.diff_tree_to_index(tree.as_ref(), Some(&index), None).or_log(COMPARE)?;
    let mut paths: BTreeSet<_> =
        staged.deltas().filter_map(|delta| Some(delta.new_file().path()?.to_owned())).collect();
    let mut files = FileComparer::open(&repo.top)?;
    for entry in index.iter().filter(is_checked_out) {
        if !files.matches(&entry)? {
            paths.insert(RelPath(entry.path).to_path_buf());
        }
    }
    Some(paths.into_iter().collect())
}

fn is_checked_out(entry: &IndexEntry) -> bool {
    let flags = IndexEntryExtendedFlag::from_bits_truncate(entry.flags_extended);
    entry.mode != SUBMODULE_MODE && !flags.is_skip_worktree()
}

/// Compares a working tree's files with the index, and reads no more than a fixed number of bytes to do so.
struct FileComparer<'a> {
    top: &'a Path,
    handle: OwnedFd,
    bytes_left: u64,
}

impl<'a> FileComparer<'a> {
    fn open(top: &'a Path) -> Option<Self> {
        let handle = worktree::open_folder(CWD, top).or_log("open the working tree")?;
        Some(Self { top, handle, bytes_left: MAX_HASHED_BYTES })
    }

    fn metadata(&self, path: &[u8]) -> Option<Metadata> {
        let path = self.top.join(RelPath(path.into()).as_path());
        path.symlink_metadata().if_present(&path).or_log("look at a tracked file")?
    }

    /// Whether the file holds what the index says; `None` if that would take too much reading.
    fn matches(&mut self, entry: &IndexEntry) -> Option<bool> {
        let Some(found) = self.metadata(&entry.path) else { return Some(false) };
        let staged_at = (entry.mtime.seconds().into(), entry.mtime.nanoseconds().into());
        if found.len() as u32 == entry.file_size && (found.mtime(), found.mtime_nsec()) == staged_at
        {
            return Some(true);
        }
        // Git gives the size as 0 where it has not looked at the file.
        if !(found.is_file() || found.is_symlink())
            || ![0, found.len() as u32].contains(&entry.file_size)
        {
            return Some(false);
        }
        self.bytes_left = self.bytes_left.checked_sub(found.len())?;
        let kind = if found.is_symlink() { Kind::Link } else { Kind::File };
        let bytes = worktree::content(&self.handle, &entry.path, kind, found.len());
        let bytes = bytes.or_log("read a tracked file");
        Some(bytes.is_some_and(|bytes| Id::of(&bytes).0 == entry.id.as_bytes()))
    }
}

/// Watches the part of git's index that lies outside a folder.
///
/// A program that may write only in that folder and in git's own can switch branches by half: git
/// moves HEAD and the index, fails on the other files, and exits with 0.
#[derive(Debug)]
pub struct IndexWatch {
    top: PathBuf,
    /// The folder's path from the top, with a slash at its end.
    inside: Vec<u8>,
    file: PathBuf,
    stamp: Option<[i64; 3]>,
    outside: BTreeMap<Vec<u8>, Oid>,
}

impl IndexWatch {
    /// Starts from the index as it is now. `None` unless `folder`, a path with no links, lies below
    /// the top of a repository. Blocks.
    pub fn outside(folder: &Path) -> Option<Self> {
        if folder.join(".git").exists() {
            return None;
        }
        let repo = Repo::around(folder)?;
        let (inside, file) = (repo.prefix.join(b"").0, repo.index_file());
        let mut watch = Self { top: repo.top, inside, file, stamp: None, outside: BTreeMap::new() };
        let entries = watch.entries_if_changed().unwrap_or_default();
        watch.outside = entries.into_iter().map(|entry| (entry.path, entry.id)).collect();
        Some(watch)
    }

    /// The files outside the folder that have changed in the index since the last call and have not
    /// followed on disk, from the top of the repository. One `stat` if the index is as it was. Blocks.
    pub fn left_behind(&mut self) -> Vec<PathBuf> {
        let Some(entries) = self.entries_if_changed() else { return Vec::new() };
        let now = entries.iter().map(|entry| (entry.path.clone(), entry.id)).collect();
        let before = std::mem::replace(&mut self.outside, now);
        let Some(mut files) = FileComparer::open(&self.top) else { return Vec::new() };
        let mut paths = BTreeSet::new();
        for entry in &entries {
            let has_changed = before.get(&entry.path) != self.outside.get(&entry.path);
            if has_changed && files.matches(entry) != Some(true) {
                paths.insert(&entry.path);
            }
        }
        let removed = before.keys().filter(|path| !self.outside.contains_key(*path));
        paths.extend(removed.filter(|path| files.metadata(path).is_some()));
        paths.into_iter().map(|path| RelPath(path.clone()).to_path_buf()).collect()
    }

    fn entries_if_changed(&mut self) -> Option<Vec<IndexEntry>> {
        let found =
            fs::metadata(&self.file).or_log("find git's index").filter(Metadata::is_file)?;
        let stamp = [found.ino() as i64, found.ctime(), found.ctime_nsec()];
        if self.stamp.replace(stamp) == Some(stamp) {
            return None;
        }
        let index = Index::open(&self.file).or_log("read git's index")?;
        let is_outside = |entry: &IndexEntry| !entry.path.starts_with(&self.inside);
        Some(index.iter().filter(is_checked_out).filter(is_outside).collect())
    }
}
