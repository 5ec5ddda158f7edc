//! Stands in for the watcher on systems that have none.

use std::{convert::Infallible, io, marker::PhantomData, os::fd::AsFd, path::Path};

use super::Event;

/// Watches folders on Linux. On this system none can be made.
#[derive(Debug)]
pub struct Watcher<K> {
    never: Infallible,
    key: PhantomData<K>,
}

impl<K> Watcher<K> {
    /// Would make a watcher.
    ///
    /// # Errors
    /// Always [`Unsupported`](io::ErrorKind::Unsupported).
    pub fn new() -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Would watch a folder.
    ///
    /// # Errors
    /// None, since there is no watcher to call it on.
    pub fn add(&self, _folder: &Path, _key: K) -> io::Result<()> {
        match self.never {}
    }

    /// Would count the watched folders.
    pub fn folder_count(&self) -> usize {
        match self.never {}
    }

    /// Would report what has happened.
    pub fn drain(&self, _on_event: impl FnMut(Event<'_, K>)) {
        match self.never {}
    }
}

/// Always false, since this system is not asked.
pub fn is_on_local_disk(_folder: impl AsFd) -> bool {
    false
}
