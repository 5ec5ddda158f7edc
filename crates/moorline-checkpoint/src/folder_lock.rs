//! Lets one process at a time read, change and write back files in a folder.
//!
//! The locks are on the folders themselves, so they hold between programs that share no store. An edit locks its own
//! folder outright and shares those above, so it also excludes the edits of a task that works higher up or further down.

use std::{
    fs::{File, TryLockError},
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use crate::error::Optional;

const MAX_WAIT: Duration = Duration::from_secs(10);
/// The wait after one that timed out. The holder is then some other program, as with `flock . make`, and every edit
/// would wait in vain.
const WAIT_AFTER_TIMEOUT: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_micros(500);

/// Keeps other sessions from editing by name in a folder, in any process, until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct FolderLock {
    _folders: Vec<File>,
}

impl FolderLock {
    /// Goes on without a lock that cannot be had. `timed_out` remembers that from one call to the next.
    pub(crate) fn acquire(folder: &Path, timed_out: &AtomicBool) -> Self {
        let folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
        let max_wait =
            if timed_out.load(Ordering::Relaxed) { WAIT_AFTER_TIMEOUT } else { MAX_WAIT };
        let deadline = Instant::now() + max_wait;
        let (mut folders, mut all_free) = (Vec::new(), true);
        // From the top down, so that no two holders wait for each other.
        for path in folder.ancestors().collect::<Vec<_>>().into_iter().rev() {
            let Some(file) = File::open(path).or_log("open a folder to lock it") else { continue };
            let lock = if path == folder { File::try_lock } else { File::try_lock_shared };
            all_free &= lock_by(&file, lock, deadline);
            folders.push(file);
        }
        if !all_free {
            tracing::warn!(?folder, "something else keeps the folder locked; going on without");
        }
        timed_out.store(!all_free, Ordering::Relaxed);
        Self { _folders: folders }
    }
}

/// False if someone else still holds the lock at `deadline`. A file system with no locks counts as free.
pub(crate) fn lock_by(
    file: &File,
    lock: fn(&File) -> Result<(), TryLockError>,
    deadline: Instant,
) -> bool {
    loop {
        match lock(file) {
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return false,
            Err(TryLockError::WouldBlock) => thread::sleep(RETRY),
            locked => {
                locked.or_log("lock a file");
                return true;
            }
        }
    }
}
