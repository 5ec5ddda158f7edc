//! Locks, durable writes, and copying, moving and removing whole folders without following a link.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::Write,
    os::unix::fs::{DirBuilderExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use moorline_checkpoint::trees::Id;
use moorline_disk::Locked;

use crate::error::{At, Result};

/// Where the crash sweep kills the process or fills the disk.
pub(crate) fn fail_point(path: &Path) -> Result<()> {
    moorline_disk::crash_sweep::fail_point().at(path)
}

/// A file name for any text.
pub(crate) fn hashed(text: impl AsRef<[u8]>) -> String {
    Id::of(text.as_ref()).to_string()[..16].to_owned()
}

pub(crate) fn hashed_path(path: &Path) -> String {
    hashed(path.as_os_str().as_encoded_bytes())
}

/// Makes a folder and its parents that only the user can read, since these hold the user's files.
pub(crate) fn create_folder(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).at(path)
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), create_folder)
}

/// One of git's notes of a few lines, or nothing if it cannot be read.
pub(crate) fn short_text(path: &Path) -> String {
    let max_mib = 1;
    String::from_utf8_lossy(&moorline_disk::read_small(path, max_mib).unwrap_or_default()).into()
}

pub(crate) fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Sorted, and empty if the folder is missing.
pub(crate) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).if_present(folder)?.into_iter().flatten();
    let mut paths =
        entries.map(|entry| Ok(entry.at(folder)?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

pub(crate) fn lock_file(path: &Path) -> Result<File> {
    create_parent(path)?;
    File::options().read(true).write(true).create(true).truncate(false).open(path).at(path)
}

/// Waits for the lock.
pub(crate) fn lock(path: &Path) -> Result<Locked> {
    let file = lock_file(path)?;
    file.lock().map(|()| Locked(file)).at(path)
}

pub(crate) fn lock_shared(path: &Path) -> Result<Locked> {
    let file = lock_file(path)?;
    file.lock_shared().map(|()| Locked(file)).at(path)
}

/// `None` if someone else holds it.
pub(crate) fn try_lock(path: &Path) -> Result<Option<Locked>> {
    let file = lock_file(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(Locked(file))),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).at(path),
    }
}

/// Syncs a file or folder, if it is there.
pub(crate) fn sync(path: &Path) -> Result<()> {
    fail_point(path)?;
    File::open(path).and_then(|file| file.sync_all()).if_present(path).map(drop)
}

/// Writes a new file in place of whatever is there. Its content is durable, and its name once the folder is synced.
pub(crate) fn write_new(path: &Path, bytes: &[u8]) -> Result<()> {
    fail_point(path)?;
    remove(path)?;
    let mut file = File::create_new(path).at(path)?;
    file.write_all(bytes).and_then(|()| file.sync_data()).at(path)
}

pub(crate) fn rename(from: &Path, to: &Path) -> Result<()> {
    fail_point(to)?;
    fs::rename(from, to).at(from)
}

/// Removes whatever is there, even folders that are read-only, as Go leaves its modules.
pub(crate) fn remove(path: &Path) -> Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    if !found.is_dir() {
        return fs::remove_file(path).if_present(path).map(drop);
    }
    if fs::remove_dir_all(path).is_err() {
        fs::set_permissions(path, Permissions::from_mode(0o700)).at(path)?;
        list(path)?.iter().try_for_each(|path| remove(path))?;
        fs::remove_dir(path).at(path)?;
    }
    Ok(())
}

/// Copies files, links and folders, with their modes and times, and with reflinks where the file system has them.
pub(crate) fn copy(from: &Path, to: &Path) -> Result<()> {
    let Some(found) = from.symlink_metadata().if_present(from)? else { return Ok(()) };

    if found.is_symlink() {
        symlink(fs::read_link(from).at(from)?, to).at(to)
    } else if found.is_dir() {
        DirBuilder::new()
            .recursive(true)
            .mode(found.permissions().mode() | 0o700)
            .create(to)
            .at(to)?;
        for child in list(from)? {
            copy(&child, &to.join(child.file_name().unwrap_or_default()))?;
        }
        Ok(())
    } else if found.is_file() {
        fs::copy(from, to).at(from)?;
        File::open(to).and_then(|copy| copy.set_modified(found.modified()?)).at(to)
    } else {
        Ok(())
    }
}

/// Whether all that lies at `path` takes no more than `budget`, which it uses up.
pub(crate) fn fits(path: &Path, budget: &mut u64) -> bool {
    /// What an entry takes at least, so that the budget also bounds their number.
    const BLOCK: u64 = 4096;
    let Ok(found) = path.symlink_metadata() else { return true };
    let Some(left) = budget.checked_sub(found.len().max(BLOCK)) else { return false };
    *budget = left;
    !found.is_dir() || list(path).is_ok_and(|paths| paths.iter().all(|path| fits(path, budget)))
}

/// Moves what `from` holds into `to`, joining folders. What is there already stays.
pub(crate) fn move_into(from: &Path, to: &Path) -> Result<()> {
    let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
    for source in list(from)? {
        let target = to.join(source.file_name().unwrap_or_default());
        if !exists(&target) {
            rename(&source, &target)?;
        } else if is_folder(&source) && is_folder(&target) {
            move_into(&source, &target)?;
        }
    }
    Ok(())
}
