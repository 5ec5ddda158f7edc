//! File operations that name their path when they fail. Every durable write of the file store goes through here.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
};

use fs2::FileExt;
use moorline_disk::Locked;
use moorline_disk::crash_sweep::{self, fail_point};
use tokio::task::{JoinError, JoinHandle};

use crate::{MAX_RECORD_BYTES, StoreError, id};

pub(super) trait Context<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, StoreError>;

    /// As `at`, with a missing file as `None`.
    fn if_present(self, action: &'static str, path: &Path) -> Result<Option<T>, StoreError>;
}

impl<T> Context<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, StoreError> {
        self.map_err(|cause| StoreError::Io { action, path: path.to_owned(), cause })
    }

    fn if_present(self, action: &'static str, path: &Path) -> Result<Option<T>, StoreError> {
        match self {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some).at(action, path),
        }
    }
}

/// Runs work that waits for the disk away from the async threads.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, StoreError> {
    joined(start(work).await)
}

/// As `blocking`, for work that is waited for later.
pub(super) fn start<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work))
}

pub(super) fn joined<T>(
    outcome: Result<Result<T, StoreError>, JoinError>,
) -> Result<T, StoreError> {
    outcome.map_err(|error| StoreError::Unavailable(error.to_string()))?
}

pub(super) fn write(mut file: &File, path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    fail_point().and_then(|()| file.write_all(bytes)).at("write", path)
}

pub(super) fn sync(file: &File, path: &Path) -> Result<(), StoreError> {
    fail_point().and_then(|()| file.sync_data()).at("sync", path)?;
    if path.extension().is_some_and(|extension| extension == "jsonl") {
        crash_sweep::log_synced(path);
    }
    Ok(())
}

pub(super) fn sync_folder(path: &Path) -> Result<(), StoreError> {
    sync_open_folder(&open_folder(path)?, path)
}

/// Opens a folder to sync it later. Doing so before a write that cannot be taken back means that running out of
/// descriptors fails in time.
pub(super) fn open_folder(path: &Path) -> Result<File, StoreError> {
    File::open(path).at("open", path)
}

pub(super) fn sync_open_folder(folder: &File, path: &Path) -> Result<(), StoreError> {
    fail_point().and_then(|()| folder.sync_all()).at("sync", path)?;
    crash_sweep::folder_synced(path);
    Ok(())
}

pub(super) fn rename(from: &Path, to: &Path) -> Result<(), StoreError> {
    fail_point().and_then(|()| fs::rename(from, to)).at("write", to)?;
    crash_sweep::name_unsynced(to);
    Ok(())
}

pub(super) fn read(path: &Path) -> Result<Option<Vec<u8>>, StoreError> {
    fs::read(path).if_present("read", path)
}

/// As `read`, for a file that another tool may have written: a pipe would block, and a device never end.
pub(super) fn read_record(path: &Path) -> Result<Option<Vec<u8>>, StoreError> {
    moorline_disk::read_small(path, MAX_RECORD_BYTES as u64 >> 20).if_present("read", path)
}

pub(super) fn open_appending(path: &Path) -> Result<File, StoreError> {
    OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path).at("open", path)
}

/// The names in a folder; none if it is missing.
pub(super) fn names(folder: &Path) -> Result<Vec<String>, StoreError> {
    let entries = fs::read_dir(folder).if_present("list", folder)?.into_iter().flatten();
    entries
        .map(|entry| Ok(entry.at("list", folder)?.file_name().to_string_lossy().into_owned()))
        .collect()
}

pub(super) fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

/// Makes a private folder and its missing parents, durably.
pub(super) fn ensure_folder(path: &Path) -> Result<(), StoreError> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    let parent = if parent.as_os_str().is_empty() { Path::new(".") } else { parent };
    ensure_folder(parent)?;
    make_durably(parent, path)
}

/// Makes a private folder in one that must exist, durably.
pub(super) fn ensure_subfolder(parent: &Path, path: &Path) -> Result<(), StoreError> {
    if path.is_dir() { Ok(()) } else { make_durably(parent, path) }
}

fn make_durably(parent: &Path, path: &Path) -> Result<(), StoreError> {
    match make_folder(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error).at("create", path),
        _ => sync_folder(parent),
    }
}

pub(super) fn write_new(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    let file = open_appending(path)?;
    write(&file, path, bytes)?;
    sync(&file, path)
}

/// Atomically and durably sets a file's content.
pub(super) fn replace(folder: &Path, name: &str, bytes: &[u8]) -> Result<(), StoreError> {
    let draft = folder.join(format!(".{:032x}.tmp", id::random()?));
    let written = write_new(&draft, bytes).and_then(|()| rename(&draft, &folder.join(name)));
    if written.is_err()
        && let Err(error) = fs::remove_file(&draft).if_present("remove", &draft)
    {
        tracing::warn!(%error, "a draft was left behind");
    }
    written.and_then(|()| sync_folder(folder))
}

pub(super) fn wait_for_lock(path: &Path) -> Result<Locked, StoreError> {
    let file = open_appending(path)?;
    FileExt::lock_exclusive(&file).at("lock", path)?;
    Ok(Locked(file))
}
