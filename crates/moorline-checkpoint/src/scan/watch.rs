//! Learns from the kernel which folders changed.
//!
//! The queue is read when a snapshot begins, not by a thread, so a write that has returned is never missed.

use std::collections::HashSet;

pub(super) use system::Watcher;

use crate::path::RelPath;

#[derive(Default)]
pub(super) struct Dirty {
    /// Folders to look at again, with their ancestors.
    pub(super) folders: HashSet<RelPath>,
    /// Folders that came or went, below which nothing is known.
    pub(super) replaced: HashSet<RelPath>,
}

impl Dirty {
    pub(super) fn add(&mut self, folder: &RelPath) {
        if self.folders.insert(folder.clone()) {
            self.folders.extend(folder.ancestors());
        }
    }
}

#[cfg(all(target_os = "linux", not(moorline_portable)))]
mod system {
    use std::{
        collections::HashMap,
        mem::MaybeUninit,
        os::fd::OwnedFd,
        path::Path,
        sync::atomic::{AtomicBool, Ordering},
    };

    use crate::error::Optional;
    use parking_lot::Mutex;
    use rustix::{
        fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
        io::Errno,
    };

    use super::{Dirty, RelPath};

    /// ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS and F2FS. Elsewhere another machine may write unheard.
    const LOCAL: [u32; 7] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x794c_7630, 0x2fc1_2fc1, 0xf2f5_2010];

    pub(crate) struct Watcher {
        queue: OwnedFd,
        folders: Mutex<HashMap<i32, RelPath>>,
        incomplete: AtomicBool,
    }

    impl Watcher {
        pub(crate) fn new() -> Option<Self> {
            let queue =
                inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).or_log("watch")?;
            Some(Self { queue, folders: Mutex::default(), incomplete: AtomicBool::new(false) })
        }

        /// Must come before the folder is read.
        pub(crate) fn add(&self, handle: &OwnedFd, full: &Path, path: &RelPath) {
            let events = WatchFlags::ALL_EVENTS
                - (WatchFlags::ACCESS | WatchFlags::OPEN | WatchFlags::CLOSE_NOWRITE);
            let local =
                rustix::fs::fstatfs(handle).is_ok_and(|fs| LOCAL.contains(&(fs.f_type as u32)));
            match inotify::add_watch(&self.queue, full, events | WatchFlags::DONT_FOLLOW)
                .or_log("watch a folder")
            {
                Some(watch) if local => drop(self.folders.lock().insert(watch, path.clone())),
                _ => self.incomplete.store(true, Ordering::Relaxed),
            }
        }

        pub(crate) fn is_complete(&self) -> bool {
            !self.incomplete.load(Ordering::Relaxed)
        }

        /// `None` if anything may have changed.
        pub(crate) fn drain(&self) -> Option<Dirty> {
            let mut buffer = [MaybeUninit::uninit(); 16 << 10];
            let mut reader = inotify::Reader::new(&self.queue, &mut buffer);
            let (mut dirty, mut lost) = (Dirty::default(), false);
            let mut folders = self.folders.lock();
            loop {
                let event = match reader.next() {
                    Ok(event) => event,
                    Err(Errno::AGAIN) => return (!lost).then_some(dirty),
                    Err(error) => return Err(error).or_log("read what has changed"),
                };
                lost |= event.events().intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::UNMOUNT);
                let Some(folder) = folders.get(&event.wd()) else { continue };
                dirty.add(folder);
                if let Some(name) = event.file_name()
                    && event.events().contains(ReadFlags::ISDIR)
                {
                    dirty.replaced.insert(folder.join(name.to_bytes()));
                }
                if event.events().contains(ReadFlags::IGNORED) {
                    lost |= folder.is_root();
                    folders.remove(&event.wd());
                }
            }
        }
    }
}

#[cfg(any(not(target_os = "linux"), moorline_portable))]
mod system {
    use std::{os::fd::OwnedFd, path::Path};

    use super::{Dirty, RelPath};

    /// Every snapshot walks.
    pub(crate) enum Watcher {}

    impl Watcher {
        pub(crate) fn new() -> Option<Self> {
            None
        }

        pub(crate) fn add(&self, _: &OwnedFd, _: &Path, _: &RelPath) {}

        pub(crate) fn is_complete(&self) -> bool {
            false
        }

        pub(crate) fn drain(&self) -> Option<Dirty> {
            None
        }
    }
}
