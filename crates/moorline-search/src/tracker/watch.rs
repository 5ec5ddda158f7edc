//! The kernel's file events, for folders that are added one by one.

use std::path::{Path, PathBuf};

#[cfg_attr(any(not(target_os = "linux"), moorline_portable), allow(dead_code))]
pub(super) enum Event {
    File(PathBuf),
    /// A folder came or went, or events were lost.
    Unknown,
}

#[cfg(all(target_os = "linux", not(moorline_portable)))]
pub(super) struct Watch {
    queue: std::os::fd::OwnedFd,
    folders: std::collections::HashMap<i32, PathBuf>,
}

#[cfg(all(target_os = "linux", not(moorline_portable)))]
impl Watch {
    /// The user's other programs draw on the same allowance.
    const MAX_FOLDERS: usize = 20_000;

    pub(super) fn new() -> Option<Self> {
        use rustix::fs::inotify::{CreateFlags, init};
        let queue = init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .inspect_err(|error| tracing::debug!(%error, "cannot watch, so the tree is walked"))
            .ok()?;
        Some(Self { queue, folders: Default::default() })
    }

    /// Returns whether the folder is now watched.
    pub(super) fn add(&mut self, folder: &Path) -> bool {
        use rustix::fs::inotify::{WatchFlags as On, add_watch};
        let changes = On::CREATE | On::DELETE | On::MODIFY | On::CLOSE_WRITE | On::ATTRIB;
        let flags = changes | On::MOVE | On::MOVE_SELF | On::DONT_FOLLOW | On::ONLYDIR;
        let added = add_watch(&self.queue, folder, flags)
            .inspect_err(|error| tracing::debug!(?folder, %error, "cannot watch"));
        let Ok(id) = added else { return false };
        self.folders.insert(id, folder.into());
        self.folders.len() <= Self::MAX_FOLDERS
    }

    pub(super) fn drain(&mut self) -> Vec<Event> {
        use std::{ffi::OsStr, mem::MaybeUninit, os::unix::ffi::OsStrExt};

        use rustix::fs::inotify::{ReadFlags, Reader};

        /// Ends the reading even while something writes without pause.
        const MAX_EVENTS: usize = 65_536;

        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let (mut reader, mut events) = (Reader::new(&self.queue, &mut buffer), Vec::new());
        while events.len() < MAX_EVENTS {
            let event = match reader.next() {
                Ok(event) => event,
                Err(rustix::io::Errno::AGAIN) => return events,
                Err(error) => {
                    tracing::debug!(%error, "cannot read the changes, so the tree is walked");
                    break;
                }
            };
            if event.events().contains(ReadFlags::IGNORED) {
                self.folders.remove(&event.wd());
            }
            events.push(match self.folders.get(&event.wd()).zip(event.file_name()) {
                Some((folder, name)) if !event.events().contains(ReadFlags::ISDIR) => {
                    Event::File(folder.join(OsStr::from_bytes(name.to_bytes())))
                }
                _ => Event::Unknown,
            });
        }
        events.push(Event::Unknown);
        events
    }
}

#[cfg(any(not(target_os = "linux"), moorline_portable))]
pub(super) enum Watch {}

#[cfg(any(not(target_os = "linux"), moorline_portable))]
impl Watch {
    pub(super) fn new() -> Option<Self> {
        None
    }

    pub(super) fn add(&mut self, _: &Path) -> bool {
        match *self {}
    }

    pub(super) fn drain(&mut self) -> Vec<Event> {
        match *self {}
    }
}
