//! Says which files have changed since it was last asked.
//!
//! The kernel's events are collected at that moment and not by a thread, so an edit that has
//! returned is never missed. Where there are no events, every file's metadata is compared.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use moorline_disk::watch::{Event, Watcher};

use crate::{
    Cancel, Scope, SearchError,
    scope::{self, Visibility},
};

const MAX_FILES: usize = 200_000;
const MAX_VISITED: usize = 2_000_000;
/// The system limits a user's watches, and their other programs need some too.
const MAX_WATCHED_FOLDERS: usize = 20_000;

/// What happened to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Created,
    Modified,
    Deleted,
}

#[derive(Default)]
pub(crate) struct Changes {
    /// By real path.
    pub(crate) files: BTreeMap<PathBuf, Change>,
    pub(crate) head_moved: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    size: u64,
    /// Unlike the time of modification, this cannot be set back.
    changed: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let file = fs::symlink_metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some(Self {
            inode: file.ino(),
            size: file.len(),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }
}

pub(crate) struct Tracker {
    scope: Scope,
    extensions: Vec<String>,
    files: BTreeMap<PathBuf, Stamp>,
    /// None before the first listing, and when the system has no watches to give.
    watcher: Option<Watcher<PathBuf>>,
    /// Named by an event, and not yet reported.
    touched: BTreeSet<PathBuf>,
    head: Option<[Option<Stamp>; 2]>,
    truncated: bool,
}

impl Tracker {
    pub(crate) fn new(scope: Scope, extensions: Vec<String>) -> Self {
        let (files, touched) = Default::default();
        Self { scope, extensions, files, watcher: None, touched, head: None, truncated: false }
    }

    /// Whether the tree has more files than are followed.
    pub(crate) fn is_truncated(&self) -> bool {
        self.truncated
    }

    /// The first time, every file is new. A cancelled call loses nothing.
    pub(crate) fn changes(&mut self, cancel: &Cancel) -> Result<Changes, SearchError> {
        let head = self.head_now();
        let head_moved = self.head.is_some_and(|before| before != head);
        let mut changes = Changes { head_moved, ..Changes::default() };
        if !self.absorb_events() || head_moved {
            let before = self.list(cancel)?;
            for (path, stamp) in &self.files {
                match before.get(path) {
                    Some(old) if old == stamp && !self.touched.contains(path) => continue,
                    Some(_) => changes.files.insert(path.clone(), Change::Modified),
                    None => changes.files.insert(path.clone(), Change::Created),
                };
            }
            let gone = before.into_keys().filter(|path| !self.files.contains_key(path));
            changes.files.extend(gone.map(|path| (path, Change::Deleted)));
            self.touched.clear();
        }
        for path in std::mem::take(&mut self.touched) {
            if let Some(stamp) = Stamp::of(&path) {
                self.files.insert(path.clone(), stamp);
                changes.files.insert(path, Change::Modified);
            } else {
                self.files.remove(&path);
                changes.files.insert(path, Change::Deleted);
            }
        }
        self.head = Some(head);
        Ok(changes)
    }

    /// Notes the known files that events name. False if the events are not enough, and the tree must be listed again.
    fn absorb_events(&mut self) -> bool {
        let Some(watcher) = &self.watcher else { return false };
        let mut is_whole = true;
        watcher.drain(|event| {
            let Event::File(folder, name) = event else {
                is_whole = false;
                return;
            };
            let path = folder.join(name);
            if self.files.contains_key(&path) {
                self.touched.insert(path);
            } else if name == ".gitignore"
                || name == ".ignore"
                || has_extension(&path, &self.extensions)
            {
                // Only a walk knows which files are ignored now.
                is_whole = false;
            }
        });
        is_whole
    }

    /// Lists the tree afresh, and returns the listing that it replaces.
    fn list(&mut self, cancel: &Cancel) -> Result<BTreeMap<PathBuf, Stamp>, SearchError> {
        // Taken, so that a cancelled listing is begun again.
        let mut watcher = self.watcher.take().or_else(new_watcher);
        let mut files = BTreeMap::new();
        self.truncated = false;
        let walk = self.scope.walk(Visibility::default(), |_| true).build();
        let entries = walk.filter_map(|entry| {
            entry.inspect_err(|error| tracing::debug!(%error, "a path is left out")).ok()
        });
        for (visited, entry) in entries.enumerate() {
            cancel.check()?;
            if files.len() >= MAX_FILES || visited >= MAX_VISITED {
                self.truncated = true;
                break;
            } else if scope::is_folder(&entry) {
                watcher = watcher.filter(|watcher| add_folder(watcher, entry.path()));
            } else if has_extension(entry.path(), &self.extensions)
                && let Some(stamp) = Stamp::of(entry.path())
            {
                files.insert(entry.into_path(), stamp);
            }
        }
        self.watcher = watcher;
        Ok(std::mem::replace(&mut self.files, files))
    }

    /// The stamps of git's `HEAD` and its log. A checkout rewrites the first, and a commit or a reset adds to the
    /// second.
    fn head_now(&self) -> [Option<Stamp>; 2] {
        let git = self.scope.dot_git().map(|git| linked_git_folder(&git).unwrap_or(git));
        ["HEAD", "logs/HEAD"].map(|name| Stamp::of(&git.as_ref()?.join(name)))
    }
}

fn new_watcher() -> Option<Watcher<PathBuf>> {
    Watcher::new()
        .inspect_err(|error| tracing::debug!(%error, "cannot watch, so the tree is walked"))
        .ok()
}

/// False if the watcher cannot take the folder, and so is of no more use.
fn add_folder(watcher: &Watcher<PathBuf>, folder: &Path) -> bool {
    let added = watcher.add(folder, folder.to_owned());
    added.inspect_err(|error| tracing::debug!(?folder, %error, "cannot watch")).is_ok()
        && watcher.folder_count() <= MAX_WATCHED_FOLDERS
}

fn linked_git_folder(dot_git: &Path) -> Option<PathBuf> {
    let text = crate::location::source_if_readable(dot_git)?;
    Some(dot_git.parent()?.join(text.strip_prefix("gitdir:")?.trim()))
}

fn has_extension(path: &Path, extensions: &[String]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|wanted| found == wanted.as_str()))
}
