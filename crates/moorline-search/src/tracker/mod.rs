//! Says which files have changed since it was last asked.
//!
//! The kernel's events are collected at that moment and not by a thread, so an edit that has
//! returned is never missed. Where there are no events, every file's metadata is compared.

mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use self::watch::{Event, Watch};
use crate::{
    Cancel, Scope, SearchError,
    scope::{self, Visibility},
};

const MAX_FILES: usize = 200_000;
const MAX_VISITED: usize = 2_000_000;

/// With the numbers that the Language Server Protocol gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Created = 1,
    Modified = 2,
    Deleted = 3,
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
    watch: Option<Watch>,
    /// Named by an event, and not yet reported.
    touched: BTreeSet<PathBuf>,
    head: Option<[Option<Stamp>; 2]>,
    truncated: bool,
}

impl Tracker {
    pub(crate) fn new(scope: Scope, extensions: Vec<String>) -> Self {
        let (files, touched) = Default::default();
        Self { scope, extensions, files, watch: None, touched, head: None, truncated: false }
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

    /// Returns whether the events tell the whole story.
    fn absorb_events(&mut self) -> bool {
        let Some(watch) = &mut self.watch else { return false };
        let mut is_whole = true;
        for event in watch.drain() {
            match event {
                Event::File(path) if self.files.contains_key(&path) => {
                    self.touched.insert(path);
                }
                // Only a walk knows whether a new file is ignored.
                Event::File(path) => {
                    let is_rules = path.ends_with(".gitignore") || path.ends_with(".ignore");
                    is_whole &= !is_rules && !has_extension(&path, &self.extensions);
                }
                Event::Unknown => is_whole = false,
            }
        }
        is_whole
    }

    /// Lists the tree afresh, and returns the listing that it replaces.
    fn list(&mut self, cancel: &Cancel) -> Result<BTreeMap<PathBuf, Stamp>, SearchError> {
        // Taken, so that a cancelled listing is begun again.
        let mut watch = self.watch.take().or_else(Watch::new);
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
                watch.take_if(|watch| !watch.add(entry.path()));
            } else if has_extension(entry.path(), &self.extensions)
                && let Some(stamp) = Stamp::of(entry.path())
            {
                files.insert(entry.into_path(), stamp);
            }
        }
        self.watch = watch;
        Ok(std::mem::replace(&mut self.files, files))
    }

    /// A checkout rewrites `HEAD`; a commit or a reset adds to its log.
    fn head_now(&self) -> [Option<Stamp>; 2] {
        let git = self.scope.dot_git().map(|git| linked_git_folder(&git).unwrap_or(git));
        ["HEAD", "logs/HEAD"].map(|name| Stamp::of(&git.as_ref()?.join(name)))
    }
}

fn linked_git_folder(dot_git: &Path) -> Option<PathBuf> {
    let text = crate::location::source_if_readable(dot_git)?;
    Some(dot_git.parent()?.join(text.strip_prefix("gitdir:")?.trim()))
}

fn has_extension(path: &Path, extensions: &[String]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|wanted| found == wanted.as_str()))
}
