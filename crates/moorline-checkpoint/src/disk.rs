//! Durable writes, and a reader for the binary formats.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use moorline_disk::crash_sweep;
pub(crate) use moorline_disk::crash_sweep::fail_point;
use tempfile::NamedTempFile;

use crate::error::{At, Optional, Result};

pub(crate) fn sync(file: &File) -> io::Result<()> {
    fail_point()?;
    file.sync_data()
}

/// Asks the kernel to start writing a file to the disk, so that a later [`sync`] waits less.
pub(crate) fn start_writing(file: &File) {
    // This advice first writes out what is new, and does not wait for that.
    #[cfg(all(target_os = "linux", not(moorline_portable)))]
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).or_log("start writing a file");
    #[cfg(any(not(target_os = "linux"), moorline_portable))]
    let _ = file;
}

pub(crate) fn sync_folder(path: &Path) -> Result<()> {
    fail_point().and_then(|()| File::open(path)?.sync_all()).at(path)?;
    crash_sweep::folder_synced(path);
    Ok(())
}

/// Syncs a file or folder that someone else wrote, if it is there.
pub(crate) fn sync_path(path: &Path) -> Result<()> {
    fail_point().and_then(|()| File::open(path)?.sync_all()).if_present(path).map(drop)
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Makes a folder and its parents that only the user can read, since checkpoints hold the user's files.
pub(crate) fn create_folder(path: &Path) -> Result<()> {
    fail_point().and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(path)).at(path)
}

pub(crate) fn scratch_file(folder: &Path) -> Result<NamedTempFile> {
    fail_point().and_then(|()| NamedTempFile::new_in(folder)).at(folder)
}

/// Syncs a scratch file and gives it its name.
pub(crate) fn publish(file: NamedTempFile, path: &Path) -> Result<()> {
    sync(file.as_file()).and_then(|()| fail_point()).at(path)?;
    file.persist(path).at(path)?;
    crash_sweep::name_unsynced(path);
    sync_folder(parent(path))
}

/// Atomic but not durable, which is enough for a cache.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = scratch_file(parent(path))?;
    file.write_all(bytes).at(path)?;
    file.persist(path).map(drop).at(path)
}

/// `None` for a file that is missing or unreadable, which is all the same for a cache.
pub(crate) fn read_cache(path: &Path) -> Option<Vec<u8>> {
    fs::read(path).if_present(path).or_log("read a cache")?
}

/// The paths in a folder; none if it is missing.
pub(crate) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).if_present(folder)?.into_iter().flatten();
    entries.map(|entry| Ok(entry.at(folder)?.path())).collect()
}

pub(crate) fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

/// Little-endian fields off the front of a slice.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    pub(crate) fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// What [`put_field`] wrote.
    pub(crate) fn field(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()? as usize;
        self.0.split_off(..length)
    }
}

/// Appends `bytes` after their length.
pub(crate) fn put_field(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u32).to_le_bytes());
    out.extend_from_slice(bytes);
}
