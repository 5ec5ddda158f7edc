//! Reads single paths of the user's folder, through folder handles so that no link is followed.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::{
    fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, openat, readlinkat, statat},
    io::Errno,
};

use crate::{
    change::Change,
    entry::{Entry, Kind, SkipReason},
    error::{At, CheckpointError, Result},
    objects::{Batch, Id, Objects},
    path::{RelPath, is_git},
    tree,
};

pub(crate) fn open_folder(
    parent: impl AsFd,
    path: impl rustix::path::Arg,
) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(parent, path, flags, Mode::empty())
}

/// The names in a folder, sorted.
pub(crate) fn names(folder: &OwnedFd) -> rustix::io::Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(name.to_vec()),
        }
    }
    names.sort_unstable();
    Ok(names)
}

/// The entry for what `stat` describes, still without its id.
pub(crate) fn describe(stat: &Stat, max_file_size: u64) -> Entry {
    let mode = (stat.st_mode & 0o7777) as u16;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => Entry::folder(mode),
        FileType::Symlink => Entry::link(Id::default()),
        FileType::RegularFile if stat.st_size as u64 > max_file_size => {
            Entry::skipped(SkipReason::TooLarge)
        }
        FileType::RegularFile => Entry::file(Id::default(), mode),
        _ => Entry::skipped(SkipReason::Special),
    }
}

/// A file's bytes or a link's target. `size` is what it is expected to be.
pub(crate) fn content(folder: &OwnedFd, path: &[u8], kind: Kind, size: u64) -> io::Result<Vec<u8>> {
    /// Room for a file that grows as it is read.
    const SLACK: u64 = 1 << 20;
    if kind == Kind::Link {
        return Ok(readlinkat(folder, path, Vec::new())?.into_bytes());
    }
    // Without NONBLOCK, a pipe swapped in would wait for a writer.
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(openat(folder, path, flags, Mode::empty())?);
    let mut bytes = Vec::with_capacity(size as usize + 1);
    file.take(size + SLACK).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Whether an error is about this one path, rather than about the process or the disk.
pub(crate) fn is_about_the_path(error: &io::Error) -> bool {
    !matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}

/// An open folder that is being checkpointed or restored.
pub(crate) struct Worktree {
    pub(crate) path: PathBuf,
    pub(crate) root: Arc<OwnedFd>,
    max_file_size: u64,
}

impl Worktree {
    pub(crate) fn open(folder: &Path, max_file_size: u64) -> Result<Self> {
        let path = folder.canonicalize().at(folder)?;
        let root = Arc::new(open_folder(CWD, &path).at(&path)?);
        Ok(Self { path, root, max_file_size })
    }

    pub(crate) fn full(&self, path: &RelPath) -> PathBuf {
        self.path.join(path.as_path())
    }

    /// The folder that holds `path`; `None` if something on the way is missing or is no folder.
    pub(crate) fn parent(&self, path: &RelPath) -> Result<Option<Arc<OwnedFd>>> {
        if !path.is_safe() {
            return Err(CheckpointError::OutsideFolder(path.to_path_buf()));
        }
        let mut folder = Arc::clone(&self.root);
        for name in path.split().0.names().filter(|name| !name.is_empty()) {
            folder = match open_folder(&folder, name) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
                opened => Arc::new(opened.at(&self.full(path))?),
            };
        }
        Ok(Some(folder))
    }

    /// What is at `path` now, ignored or not.
    pub(crate) fn read(&self, path: &RelPath) -> Result<(Option<Entry>, Vec<u8>)> {
        let name = path.split().1;
        if is_git(name) {
            return Ok((Some(Entry::skipped(SkipReason::Repository)), Vec::new()));
        }
        let read = || {
            let Some(parent) = self.parent(path)? else { return Ok(None) };
            let stat = statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW);
            let Some(stat) = stat.if_present(&self.full(path))? else { return Ok(None) };
            let entry = describe(&stat, self.max_file_size);
            if entry.content().is_none() {
                return Ok(Some((entry, Vec::new())));
            }
            let bytes = content(&parent, name, entry.kind, stat.st_size as u64);
            let bytes = bytes.if_present(&self.full(path))?;
            Ok(bytes.map(|bytes| (Entry { id: Id::of(&bytes), ..entry }, bytes)))
        };
        match read() {
            Err(CheckpointError::Io { cause, .. }) if is_about_the_path(&cause) => {
                tracing::debug!(path = ?path.as_path(), %cause, "skipping what cannot be read");
                Ok((Some(Entry::skipped(SkipReason::Unreadable)), Vec::new()))
            }
            found => Ok(found?.map_or((None, Vec::new()), |(entry, bytes)| (Some(entry), bytes))),
        }
    }

    /// Reads `path` and saves its content, unless that is `stored` already.
    pub(crate) fn save(
        &self,
        batch: &Batch<'_>,
        path: &RelPath,
        stored: Option<Entry>,
    ) -> Result<Option<Entry>> {
        let (entry, bytes) = self.read(path)?;
        if let Some(id) = entry.and_then(Entry::content)
            && Some(id) != stored.and_then(Entry::content)
        {
            batch.put_as(id, &bytes)?;
        }
        Ok(entry)
    }

    /// What would turn the folder, whose snapshot is `now`, into `target`. What `target` skipped is left alone.
    pub(crate) fn differences(
        &self,
        objects: &Objects,
        now: Id,
        target: Id,
    ) -> Result<Vec<Change>> {
        let is_skipped = |side: Option<Entry>| side.and_then(Entry::skip_reason).is_some();
        let mut changes = Vec::new();
        for mut change in tree::diff(objects, now, target)? {
            if is_skipped(change.old) && change.new.is_some() && !is_skipped(change.new) {
                change.old = self.read(&change.path)?.0;
            }
            let stays = is_skipped(change.new) || (is_skipped(change.old) && change.new.is_none());
            if !stays && change.old != change.new {
                changes.push(change);
            }
        }
        Ok(changes)
    }

    pub(crate) fn children(&self, path: &RelPath) -> Result<Vec<RelPath>> {
        let Some(parent) = self.parent(path)? else { return Ok(Vec::new()) };
        let names = open_folder(&parent, path.split().1).and_then(|folder| names(&folder));
        Ok(names.at(&self.full(path))?.iter().map(|name| path.join(name)).collect())
    }
}
