//! Writes a list of changes to a folder. Each file changes in one rename, and the whole is safe to repeat after a
//! crash.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    os::fd::OwnedFd,
    sync::Arc,
};

use moorline_disk::crash_sweep::UnsyncedWrites;
use rustix::{
    fs::{
        AtFlags, FileType, Mode, OFlags, RawMode, chmodat, fchmod, fstat, fsync, mkdirat, openat,
        renameat, statat, symlinkat, unlinkat,
    },
    io::Errno,
};

use crate::{
    change::Change,
    disk,
    entry::{Entry, Kind},
    error::{At, CheckpointError, Optional, Result},
    objects::Id,
    path::RelPath,
    pool,
    store::Store,
    worktree::Worktree,
};

/// With more files than this, one sync of the file system is quicker than one for each.
const SYNC_EACH_UP_TO: usize =
    if cfg!(all(target_os = "linux", not(moorline_portable))) { 64 } else { usize::MAX };

/// Carries out a plan, which is sorted by path, durably. Returns the folders that were to go but hold other things.
pub(crate) fn apply(worktree: &Worktree, store: &Store, plan: &[Change]) -> Result<Vec<RelPath>> {
    finish(worktree, store, plan, plan)
}

/// As [`apply`], when only `changes` are left to do.
pub(crate) fn finish(
    worktree: &Worktree,
    store: &Store,
    plan: &[Change],
    changes: &[Change],
) -> Result<Vec<RelPath>> {
    let is_folder = |entry: Option<Entry>| entry.is_some_and(Entry::is_folder);
    let at = |change: &Change, work: &dyn Fn(&OwnedFd, &[u8]) -> io::Result<()>| {
        work(&*parent_of(worktree, change)?, change.path.split().1).at(&worktree.full(&change.path))
    };
    let writes = UnsyncedWrites::begin(&store.root);
    let mut kept = Vec::new();
    // Open the read-only folders, so that what lies in them can be changed.
    for change in changes {
        if let Some(folder) = change.old.filter(|old| old.is_folder() && old.mode & 0o700 != 0o700)
        {
            at(change, &|parent, name| set_folder_mode(parent, name, folder.mode | 0o700))?;
        }
    }
    // Remove what goes or changes its kind, the deepest first.
    for change in changes.iter().rev() {
        let was_folder = is_folder(change.old);
        if change.old.is_none() || (change.new.is_some() && was_folder == is_folder(change.new)) {
            continue;
        }
        let flags = if was_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        match at(change, &|parent, name| Ok(unlinkat(parent, name, flags)?)) {
            Err(CheckpointError::Io { cause, .. })
                if cause.kind() == io::ErrorKind::DirectoryNotEmpty =>
            {
                kept.push(change.path.clone());
            }
            removed => removed?,
        }
    }
    // Make the new folders, and then write the files and links.
    let sync_each = plan.len() <= SYNC_EACH_UP_TO;
    let mut files = Vec::new();
    for change in changes.iter().filter(|change| !kept.contains(&change.path)) {
        match change.new {
            Some(new) if new.is_folder() && !is_folder(change.old) => {
                at(change, &|parent, name| Ok(mkdirat(parent, name, Mode::RWXU)?))?;
            }
            Some(new) if new.content().is_some() => files.push((change, new)),
            _ => {}
        }
    }
    let write = |(change, new): (&Change, Entry)| {
        let (parent, name) = (parent_of(worktree, change)?, change.path.split().1);
        let bytes = store.objects.read(new.id)?;
        Scratch::write(parent, name, new, &bytes, sync_each).at(&worktree.full(&change.path))
    };
    let place = |change: &Change, scratch: Scratch| {
        scratch.rename_to(change.path.split().1).at(&worktree.full(&change.path))
    };
    if sync_each {
        // All are written before any is synced, so that the disk works on them together.
        let written = files.iter().map(|&file| write(file)).collect::<Result<Vec<_>>>()?;
        files.iter().zip(written).try_for_each(|((change, _), scratch)| place(change, scratch))?;
    } else {
        let is_large = files.len() > SYNC_EACH_UP_TO;
        pool::run(files, || is_large, |file, _| place(file.0, write(file)?))?;
    }
    // Give the folders their modes last, since those may forbid writing.
    for change in changes.iter().rev() {
        let state = if kept.contains(&change.path) { change.old } else { change.new };
        if let Some(folder) = state.filter(|state| state.is_folder()) {
            at(change, &|parent, name| set_folder_mode(parent, name, folder.mode))?;
        }
    }
    // Else a power loss could keep the caller's record that this is done, and lose part of it.
    sync(worktree, plan, writes).map(|()| kept)
}

fn parent_of(worktree: &Worktree, change: &Change) -> Result<Arc<OwnedFd>> {
    let parent = worktree.parent(&change.path)?.ok_or(io::ErrorKind::NotFound.into());
    disk::fail_point().and(parent).at(&worktree.full(&change.path))
}

/// Makes all of a plan durable, whichever process carried out its parts.
fn sync(worktree: &Worktree, plan: &[Change], writes: UnsyncedWrites<'_>) -> Result<()> {
    #[cfg(all(target_os = "linux", not(moorline_portable)))]
    if plan.len() > SYNC_EACH_UP_TO {
        disk::fail_point()
            .and_then(|()| Ok(rustix::fs::syncfs(&worktree.root)?))
            .at(&worktree.path)?;
        writes.synced();
        return Ok(());
    }
    let by_folder: BTreeMap<_, _> =
        plan.iter().map(|change| (change.path.split().0, &change.path)).collect();
    for path in by_folder.into_values() {
        // A folder that is gone is a change of the one above it. One that cannot be opened cannot be synced.
        if let Some(Some(folder)) = worktree.parent(path).or_log("open a folder") {
            disk::fail_point().and_then(|()| Ok(fsync(&folder)?)).at(&worktree.full(path))?;
        }
    }
    writes.synced();
    Ok(())
}

/// What is left of a plan that was interrupted, and the paths that someone has changed since.
pub(crate) fn remainder(
    worktree: &Worktree,
    changes: Vec<Change>,
) -> Result<(Vec<Change>, Vec<RelPath>)> {
    let (mut left, mut changed) = (Vec::new(), Vec::<RelPath>::new());
    for change in changes {
        remove_scratch(worktree, &change.path);
        let (now, _) = worktree.read(&change.path)?;
        let is_folder = |entry: Option<Entry>| entry.is_some_and(Entry::is_folder);
        let halfway = match now {
            None => is_folder(change.old) != is_folder(change.new),
            now => is_folder(now) && (is_folder(change.old) || is_folder(change.new)),
        };
        let reachable = || -> Result<bool> {
            let parent = change.path.split().0;
            Ok(worktree.parent(&change.path)?.is_some()
                || left.binary_search_by(|made: &Change| made.path.cmp(&parent)).is_ok())
        };
        if now == change.new && !is_folder(now) {
            continue;
        } else if (halfway || now == change.old) && reachable()? {
            left.push(Change { old: now, ..change });
        } else {
            changed.push(change.path);
        }
    }
    Ok((left, changed))
}

/// The name under which a file is written before its rename. It is the same on every attempt, so that the next one can
/// remove what a crash left.
fn scratch_name(name: &[u8]) -> String {
    format!(".moorline-{:016x}.restoring", Id::of(name).short())
}

/// Whether it is what a rewind or the `files` tool writes before it renames.
pub(crate) fn is_scratch(path: &RelPath) -> bool {
    let name = path.split().1;
    name.starts_with(b".moorline-") && (name.ends_with(b".restoring") || name.ends_with(b".tmp"))
}

fn remove_scratch(worktree: &Worktree, path: &RelPath) {
    const REMOVE: &str = "remove a scratch file";
    if let Some(Some(parent)) = worktree.parent(path).or_log(REMOVE) {
        let removed = unlinkat(parent, scratch_name(path.split().1), AtFlags::empty());
        removed.if_present(path.as_path()).or_log(REMOVE);
    }
}

fn mode(bits: u16) -> Mode {
    Mode::from_raw_mode(RawMode::from(bits))
}

fn set_folder_mode(parent: &OwnedFd, name: &[u8], bits: u16) -> io::Result<()> {
    let found = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
    if !FileType::from_raw_mode(found).is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    if Mode::from_raw_mode(found) != mode(bits) {
        chmodat(parent, name, mode(bits), AtFlags::empty())?;
    }
    Ok(())
}

/// A file's new content under a scratch name beside it, which is removed unless it is renamed.
struct Scratch {
    parent: Arc<OwnedFd>,
    name: Option<String>,
    /// Still open, if it is to be synced before its rename.
    file: Option<File>,
}

impl Scratch {
    fn write(
        parent: Arc<OwnedFd>,
        name: &[u8],
        entry: Entry,
        bytes: &[u8],
        sync: bool,
    ) -> io::Result<Self> {
        let scratch_name = scratch_name(name);
        let mut scratch =
            Self { parent: Arc::clone(&parent), name: Some(scratch_name.clone()), file: None };
        let create = || {
            if entry.kind == Kind::Link {
                return Ok(symlinkat(bytes, &parent, &scratch_name).map(|()| None)?);
            }
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file =
                File::from(openat(&parent, &scratch_name, flags, Mode::RUSR | Mode::WUSR)?);
            file.write_all(bytes)?;
            // Run as root, a rewind must not take the user's files away from them.
            let owner =
                statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW).or_else(|_| fstat(&parent))?;
            std::os::unix::fs::fchown(&file, Some(owner.st_uid), Some(owner.st_gid))
                .or_log("keep a file's owner");
            fchmod(&file, mode(entry.mode))?;
            io::Result::Ok(Some(file))
        };
        let file = create().or_else(|error| match Errno::from_io_error(&error) {
            Some(Errno::EXIST) => {
                unlinkat(&parent, &scratch_name, AtFlags::empty())?;
                create()
            }
            _ => Err(error),
        });
        scratch.file = file?.filter(|_| sync);
        scratch.file.iter().for_each(disk::start_writing);
        Ok(scratch)
    }

    fn rename_to(mut self, name: &[u8]) -> io::Result<()> {
        if let Some(file) = &self.file {
            disk::sync(file)?;
        }
        disk::fail_point()?;
        if let Some(scratch) = &self.name {
            renameat(&self.parent, scratch, &self.parent, name)?;
        }
        self.name = None;
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            unlinkat(&self.parent, name, AtFlags::empty()).or_log("remove a scratch file");
        }
    }
}
