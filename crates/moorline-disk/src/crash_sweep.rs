//! What the code that writes files tells the crash sweep. Without the feature `failpoints` none of it does anything.
//!
//! The sweep is a test that runs a task once for each [`fail_point`], and kills it or fills its disk there. To simulate a
//! power loss it also takes away what had not been synced, which it learns from marker files:
//!
//! | File | Says |
//! |---|---|
//! | `LOG.synced` | how long `LOG` was at its last sync |
//! | `NAME.unsynced` | that the folder of `NAME` has not been synced since that name appeared |

use std::{fs, io, path::Path};

const IS_ON: bool = cfg!(feature = "failpoints");

/// A place where the sweep may kill the process.
///
/// # Errors
/// [`StorageFull`](io::ErrorKind::StorageFull) when the sweep fills the disk here.
#[inline]
pub fn fail_point() -> io::Result<()> {
    #[cfg(feature = "failpoints")]
    {
        fail::fail_point!("crash");
        fail::fail_point!("disk_full", |_| Err(io::ErrorKind::StorageFull.into()));
    }
    Ok(())
}

/// Says that a power loss would leave `log` at least as long as it is now.
#[inline]
pub fn log_synced(log: &Path) {
    if IS_ON && let Ok(found) = fs::metadata(log) {
        let draft = log.with_added_extension("syncing");
        let written = fs::write(&draft, found.len().to_string());
        report(written.and_then(|()| fs::rename(draft, log.with_added_extension("synced"))));
    }
}

/// Says that a power loss would take `name` away, until its [folder is synced](folder_synced).
#[inline]
pub fn name_unsynced(name: &Path) {
    if IS_ON {
        report(fs::File::create(name.with_added_extension("unsynced")).map(drop));
    }
}

/// Says that a power loss would leave the names in `folder`.
#[inline]
pub fn folder_synced(folder: &Path) {
    if IS_ON && let Ok(entries) = fs::read_dir(folder) {
        for entry in entries.flatten() {
            if entry.file_name().as_encoded_bytes().ends_with(b".unsynced") {
                report(fs::remove_file(entry.path()));
            }
        }
    }
}

/// Says that a power loss would take back the latest writes to the user's folder. Its marker is kept in the checkpoint
/// store, since a marker in that folder would count as one of the user's files.
#[derive(Debug)]
#[must_use]
pub struct UnsyncedWrites<'a> {
    store: &'a Path,
}

impl<'a> UnsyncedWrites<'a> {
    const MARKER: &'static str = "folder.threatened";

    /// Call this before the first write.
    pub fn begin(store: &'a Path) -> Self {
        if IS_ON {
            report(fs::File::create(store.join(Self::MARKER)).map(drop));
        }
        Self { store }
    }

    /// Call this once the writes are durable.
    pub fn synced(self) {
        if IS_ON {
            report(fs::remove_file(self.store.join(Self::MARKER)));
        }
    }
}

fn report(marked: io::Result<()>) {
    if let Err(error) = marked {
        tracing::debug!(%error, "cannot keep a marker for the crash sweep");
    }
}
