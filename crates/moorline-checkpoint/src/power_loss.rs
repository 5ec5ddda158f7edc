//! Notes that tell the crash sweep what a power loss would take. Only a `failpoints` build writes them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::error::Optional;

const NOTE: &str = "keep a note for the crash sweep";
const IS_ON: bool = cfg!(feature = "failpoints");

/// The log keeps at least its present length.
pub(crate) fn spares(log: &Path) {
    if IS_ON && let Ok(found) = fs::metadata(log) {
        let draft = log.with_added_extension("syncing");
        fs::write(&draft, found.len().to_string())
            .and_then(|()| fs::rename(draft, log.with_added_extension("synced")))
            .or_log(NOTE);
    }
}

/// The name may be lost until its folder is synced.
pub(crate) fn threatens(name: &Path) {
    if IS_ON {
        fs::File::create(name.with_added_extension("unsynced")).or_log(NOTE);
    }
}

/// The names in this folder are safe.
pub(crate) fn spares_names_in(folder: &Path) {
    if IS_ON && let Ok(entries) = fs::read_dir(folder) {
        for entry in entries.flatten() {
            if entry.file_name().as_encoded_bytes().ends_with(b".unsynced") {
                fs::remove_file(entry.path()).or_log(NOTE);
            }
        }
    }
}

/// A note that stays until the code that syncs the user's folder lifts it.
#[must_use]
pub(crate) struct Threat(PathBuf);

impl Threat {
    /// Kept in the store, since the user's folder is no place for notes.
    pub(crate) fn to_the_users_folder(store: &Path) -> Self {
        let note = store.join("folder.threatened");
        if IS_ON {
            fs::File::create(&note).or_log(NOTE);
        }
        Self(note)
    }

    pub(crate) fn lift(self) {
        if IS_ON {
            fs::remove_file(self.0).or_log(NOTE);
        }
    }
}
