//! Asks the kernel what has changed in some folders.
//!
//! No thread listens. Events wait in the kernel until [`Watcher::drain`] reads them, so a write that returned before
//! that call is never missed. Only Linux has a watcher; elsewhere the caller has to look at every file.

#[cfg(all(target_os = "linux", not(moorline_portable)))]
mod inotify;
#[cfg(any(not(target_os = "linux"), moorline_portable))]
mod unsupported;

use std::ffi::OsStr;

#[cfg(all(target_os = "linux", not(moorline_portable)))]
pub use inotify::{Watcher, is_on_local_disk};
#[cfg(any(not(target_os = "linux"), moorline_portable))]
pub use unsupported::{Watcher, is_on_local_disk};

/// Something that happened in a watched folder. `K` is what the caller [named](Watcher::add) that folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a, K> {
    /// The file or link of this name was made, changed, moved or removed.
    File(&'a K, &'a OsStr),
    /// The same for a subfolder. What lies in it is watched only if it has been added too.
    Subfolder(&'a K, &'a OsStr),
    /// The folder itself was moved or removed, or its attributes changed.
    Folder(&'a K),
    /// The folder is gone, and its watch with it.
    Unwatched(&'a K),
    /// Events were lost, so anything may have changed.
    Lost,
}
