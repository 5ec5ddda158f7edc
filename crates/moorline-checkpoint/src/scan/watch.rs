//! Learns from the kernel which folders changed, so that a snapshot can pass over the others.

use std::{
    collections::HashSet,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

use moorline_disk::watch::{Event, Watcher, is_on_local_disk};

use crate::{error::Optional, path::RelPath};

/// What the next snapshot has to look at again.
#[derive(Default)]
pub(super) struct ChangedFolders {
    /// The folders in which something changed, with their ancestors.
    pub(super) folders: HashSet<RelPath>,
    /// Folders that came or went, below which nothing is known.
    pub(super) replaced: HashSet<RelPath>,
}

impl ChangedFolders {
    pub(super) fn add(&mut self, folder: &RelPath) {
        if self.folders.insert(folder.clone()) {
            self.folders.extend(folder.ancestors());
        }
    }
}

/// Watches each folder that a snapshot visits.
pub(super) struct TreeWatcher {
    watcher: Watcher<RelPath>,
    /// Some folder could change with no event.
    incomplete: AtomicBool,
}

impl TreeWatcher {
    /// `None` if the system has no watcher to give. Every snapshot then walks the whole tree.
    pub(super) fn new() -> Option<Self> {
        let watcher = Watcher::new().or_log("watch")?;
        Some(Self { watcher, incomplete: AtomicBool::new(false) })
    }

    /// Must come before the folder is read.
    pub(super) fn add(&self, handle: &OwnedFd, full: &Path, path: &RelPath) {
        let is_watched = is_on_local_disk(handle)
            && self.watcher.add(full, path.clone()).or_log("watch a folder").is_some();
        if !is_watched {
            self.incomplete.store(true, Ordering::Relaxed);
        }
    }

    pub(super) fn is_complete(&self) -> bool {
        !self.incomplete.load(Ordering::Relaxed)
    }

    /// What has changed since the last call. `None` if anything may have.
    pub(super) fn drain(&self) -> Option<ChangedFolders> {
        let (mut changed, mut is_lost) = (ChangedFolders::default(), false);
        self.watcher.drain(|event| match event {
            Event::File(folder, _) | Event::Folder(folder) => changed.add(folder),
            Event::Subfolder(folder, name) => {
                changed.add(folder);
                changed.replaced.insert(folder.join(name.as_bytes()));
            }
            Event::Unwatched(folder) => {
                changed.add(folder);
                is_lost |= folder.is_root();
            }
            Event::Lost => is_lost = true,
        });
        (!is_lost).then_some(changed)
    }
}
