//! Fills a new folder quickly: copies the files of a similar one, and then corrects what differs.

use std::{fs::File, io, os::fd::OwnedFd, path::Path, thread};

use moorline_disk::crash_sweep::UnsyncedWrites;
use rustix::fs::{Mode, OFlags, RawMode, fchmod, fstat, mkdirat, openat};

use super::Trees;
use crate::{
    disk,
    entry::{Entry, Kind},
    error::{At, Optional, Result},
    objects::Id,
    path::RelPath,
    pool,
    worktree::{self, Worktree},
};

const FILES_A_JOB: usize = 128;

impl Trees {
    /// Durably fills a new folder with `tree`. It is quick as far as `model` holds the same files, whose blocks it
    /// shares where the file system can. `meanwhile` runs once the files are there, while they go to the disk.
    ///
    /// # Errors
    /// [`Io`](crate::CheckpointError::Io) if `folder` is missing, is not empty or cannot be written, and
    /// [`Corrupt`](crate::CheckpointError::Corrupt) if the store lacks part of `tree`.
    pub fn fill<T>(
        &self,
        folder: &Path,
        tree: Id,
        model: &Path,
        meanwhile: impl FnOnce() -> T,
    ) -> Result<T> {
        let writes = UnsyncedWrites::begin(&self.store.root);
        let (target, scanner) = (self.store.worktree(folder)?, self.store.scanner(folder)?);
        if let Some(model) = self.store.worktree(model).or_log("copy from a folder") {
            copy(&model, &target, self.entries(tree)?)?;
        }
        scanner.carry(tree)?;
        scanner.expect(&self.store.objects, tree)?;
        let (outcome, synced) = thread::scope(|scope| {
            let sync = || sync_all(&target);
            let helper = thread::Builder::new().spawn_scoped(scope, sync).or_log("start a thread");
            // Links, the modes of folders, and whatever the model did not have.
            let rest = self.snapshot(folder).and_then(|now| self.restore(folder, now, tree));
            (
                rest.map(|()| meanwhile()),
                helper.and_then(|helper| helper.join().ok()).unwrap_or_else(sync),
            )
        });
        synced?;
        writes.synced();
        outcome
    }
}

fn copy(model: &Worktree, target: &Worktree, mut entries: Vec<(RelPath, Entry)>) -> Result<()> {
    disk::fail_point().at(&target.path)?;
    entries.retain(|(path, _)| path.is_safe());
    for (path, folder) in entries.iter().filter(|(_, entry)| entry.is_folder()) {
        let mode = Mode::from_raw_mode(RawMode::from(folder.mode)) | Mode::RWXU;
        mkdirat(&target.root, path.as_bytes(), mode).at(&target.full(path))?;
    }
    entries.retain(|(_, entry)| entry.kind == Kind::File);
    let jobs = entries.chunks(FILES_A_JOB).collect();
    let copy_some = |files: &[(RelPath, Entry)], _: &mut Vec<_>| {
        let mut easy_mode = None;
        for (path, entry) in files {
            match open_regular(&model.root, path) {
                Ok(source) => copy_file(source, &target.root, path, *entry, &mut easy_mode)
                    .at(&target.full(path))?,
                Err(error) if worktree::is_about_the_path(&error) => {}
                Err(error) => return Err(error).at(&model.full(path)),
            }
        }
        Ok(())
    };
    pool::run(jobs, || entries.len() > 2 * FILES_A_JOB, copy_some).map(drop)
}

fn open_regular(folder: &OwnedFd, path: &RelPath) -> io::Result<(File, std::fs::Metadata)> {
    // Without NONBLOCK, a pipe swapped in would wait for a writer.
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(openat(folder, path.as_bytes(), flags, Mode::empty())?);
    let found = file.metadata()?;
    if found.is_file() { Ok((file, found)) } else { Err(io::ErrorKind::InvalidInput.into()) }
}

/// `easy_mode` is one that the umask has been seen to leave alone, which saves a call for most files.
fn copy_file(
    (source, found): (File, std::fs::Metadata),
    folder: &OwnedFd,
    path: &RelPath,
    entry: Entry,
    easy_mode: &mut Option<Mode>,
) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mode = Mode::from_raw_mode(RawMode::from(entry.mode));
    let mut copy = File::from(openat(folder, path.as_bytes(), flags, mode)?);
    // Between files this is `copy_file_range`, which makes a reflink where it can.
    io::copy(&mut io::Read::take(source, found.len()), &mut copy)?;
    if *easy_mode != Some(mode) {
        match Mode::from_raw_mode(fstat(&copy)?.st_mode) == mode {
            true => *easy_mode = Some(mode),
            false => fchmod(&copy, mode)?,
        }
    }
    // The mtime is kept, since build tools go by it and their outputs may be copied too.
    copy.set_modified(found.modified()?)
}

#[cfg(all(target_os = "linux", not(moorline_portable)))]
fn sync_all(folder: &Worktree) -> Result<()> {
    disk::fail_point().and_then(|()| Ok(rustix::fs::syncfs(&folder.root)?)).at(&folder.path)
}

#[cfg(any(not(target_os = "linux"), moorline_portable))]
fn sync_all(_folder: &Worktree) -> Result<()> {
    rustix::fs::sync();
    Ok(())
}
