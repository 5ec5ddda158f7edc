//! The watcher on Linux.

use std::{
    collections::HashMap,
    ffi::OsStr,
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use parking_lot::Mutex;
use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};

use super::Event;

/// Ends a drain even while something writes without pause.
const MAX_EVENTS: usize = 65_536;
/// ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS and F2FS.
const LOCAL_FILE_SYSTEMS: [u32; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x794c_7630, 0x2fc1_2fc1, 0xf2f5_2010];

/// Watches folders that are added one by one, from any thread.
#[derive(Debug)]
pub struct Watcher<K> {
    queue: OwnedFd,
    /// By the kernel's number for each watch.
    folders: Mutex<HashMap<i32, K>>,
}

// The lock takes this away, and released types that hold a watcher have it. A panic leaves the map whole.
impl<K: std::panic::RefUnwindSafe> std::panic::RefUnwindSafe for Watcher<K> {}

impl<K> Watcher<K> {
    /// One that watches nothing yet.
    ///
    /// # Errors
    /// If the user has as many watchers as the system allows. [`Unsupported`](io::ErrorKind::Unsupported) on any other
    /// system than Linux.
    pub fn new() -> io::Result<Self> {
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self { queue, folders: Mutex::default() })
    }

    /// Watches `folder`, whose events will carry `key`. Add a folder before you list it, so that no change falls in between.
    ///
    /// # Errors
    /// If it is missing, is a link or a file, or the user has as many watches as the system allows.
    pub fn add(&self, folder: &Path, key: K) -> io::Result<()> {
        let reads = WatchFlags::ACCESS | WatchFlags::OPEN | WatchFlags::CLOSE_NOWRITE;
        let flags =
            (WatchFlags::ALL_EVENTS - reads) | WatchFlags::DONT_FOLLOW | WatchFlags::ONLYDIR;
        let watch = inotify::add_watch(&self.queue, folder, flags)?;
        self.folders.lock().insert(watch, key);
        Ok(())
    }

    /// How many folders are watched.
    pub fn folder_count(&self) -> usize {
        self.folders.lock().len()
    }

    /// Gives `on_event` all that has happened since the last call, oldest first. It must not use this watcher.
    pub fn drain(&self, mut on_event: impl FnMut(Event<'_, K>)) {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&self.queue, &mut buffer);
        let mut folders = self.folders.lock();
        for _ in 0..MAX_EVENTS {
            let event = match reader.next() {
                Ok(event) => event,
                Err(Errno::AGAIN) => return,
                Err(error) => {
                    tracing::debug!(%error, "cannot read what has changed");
                    break;
                }
            };
            let flags = event.events();
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            on_event(match (folders.get(&event.wd()), name) {
                // The kernel reports a full queue with no watch's number.
                (None, _) => Event::Lost,
                _ if flags.contains(ReadFlags::UNMOUNT) => Event::Lost,
                (Some(key), _) if flags.contains(ReadFlags::IGNORED) => Event::Unwatched(key),
                (Some(key), None) => Event::Folder(key),
                (Some(key), Some(name)) if flags.contains(ReadFlags::ISDIR) => {
                    Event::Subfolder(key, name)
                }
                (Some(key), Some(name)) => Event::File(key, name),
            });
            if flags.contains(ReadFlags::IGNORED) {
                folders.remove(&event.wd());
            }
        }
        on_event(Event::Lost);
    }
}

/// Whether only this machine writes to the file system of an open folder. Another machine's writes give no events.
pub fn is_on_local_disk(folder: impl AsFd) -> bool {
    rustix::fs::fstatfs(folder)
        .is_ok_and(|found| LOCAL_FILE_SYSTEMS.contains(&(found.f_type as u32)))
}
