//! Reads and writes git's index, with gitoxide, since libgit2 knows neither split nor sparse ones.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
};

use gix_index::{
    File, State,
    entry::{Flags, Mode, Stage, Stat},
    fs::Metadata,
    hash::{Kind, ObjectId},
    write::{Extensions, Options},
};
use moorline_checkpoint::trees::{Change, Entry, Id, RelPath};

use super::{Repo, entry_of, mode_of};
use crate::{
    CheckoutError, disk,
    error::{At, Result, refused},
    merge::Files,
};

/// Below this many files, a second thread costs more than it saves.
const PARALLEL_FROM: usize = 2000;

fn unusable(error: impl ToString) -> CheckoutError {
    CheckoutError::Git(format!("the index: {}", error.to_string()).into())
}

/// The index, which is empty if there is none or a task has put something else in its place.
fn read(file: &Path) -> Result<State> {
    if !file.symlink_metadata().is_ok_and(|found| found.is_file()) {
        return Ok(State::new(Kind::Sha1));
    }
    let skips_checksum = true;
    Ok(File::at(file, Kind::Sha1, skips_checksum, Default::default()).map_err(unusable)?.into())
}

/// An index file with none of git's optional caches, which git makes again.
fn encode(state: State) -> Result<Vec<u8>> {
    let (mut bytes, options) =
        (Vec::new(), Options { extensions: Extensions::None, skip_hash: false });
    File::from_state(state, "index").write_to(&mut bytes, options).map_err(unusable)?;
    Ok(bytes)
}

/// Stages a path with no stat data, so that git compares the file's content.
fn push(state: &mut State, path: &RelPath, entry: Entry) {
    let (id, mode) = (ObjectId::from_bytes_or_panic(entry.id.as_bytes()), mode_of(entry));
    state.dangerously_push_entry(
        Stat::default(),
        id,
        Flags::empty(),
        Mode::from_bits_truncate(mode),
        path.as_bytes().into(),
    );
}

fn as_entry(staged: &gix_index::Entry) -> Entry {
    entry_of(staged.mode.bits(), Id::from_bytes(staged.id.as_bytes()).unwrap_or_default())
}

/// Empty if the file cannot be looked at. Git then compares its content.
fn stat_of(file: &Path) -> Stat {
    let found = Metadata::from_path_no_follow(file).ok();
    found.and_then(|found| Stat::from_fs(&found).ok()).unwrap_or_default()
}

pub(super) fn create(file: &Path, files: &Files) -> Result<()> {
    let mut state = State::new(Kind::Sha1);
    for (path, entry) in files {
        push(&mut state, path, *entry);
    }
    disk::write_new(file, &encode(state)?)
}

/// Tells a private repository which of the `files` in its folder are as staged, so that git need not read them all.
pub(crate) fn refresh_index(top: &Path, files: &[(RelPath, Entry)]) -> Result<()> {
    let file = top.join(".git/index");
    let mut state = match read(&file) {
        Ok(state) if !state.entries().is_empty() => state,
        unread => {
            tracing::debug!(error = ?unread.err(), "the index stays as it is");
            return Ok(());
        }
    };
    let held: HashMap<_, _> =
        files.iter().map(|(path, entry)| (path.as_bytes(), entry.id)).collect();
    let (entries, paths) = state.entries_mut_and_pathbacking();
    let refresh = |entries: &mut [gix_index::Entry]| {
        for entry in entries {
            let path = RelPath::new(entry.path_in(paths).to_vec());
            let is_as_staged = held.get(path.as_bytes()) == Some(&as_entry(entry).id);
            entry.stat = if is_as_staged { stat_of(&top.join(path)) } else { Stat::default() };
        }
    };
    let (first, second) =
        entries.split_at_mut(if entries.len() < PARALLEL_FROM { 0 } else { entries.len() / 2 });
    thread::scope(|scope| {
        // Without a second thread, git reads that half once.
        if !first.is_empty()
            && let Err(error) = thread::Builder::new().spawn_scoped(scope, || refresh(first))
        {
            tracing::debug!(%error, "half of the index stays as it is");
        }
        refresh(second);
    });
    let draft = file.with_extension("moorline");
    disk::write_new(&draft, &encode(state)?)?;
    disk::rename(&draft, &file)
}

impl Repo {
    fn index_file(&self) -> PathBuf {
        self.git.path().join("index")
    }

    /// What is staged, apart from conflicts.
    pub(crate) fn staged_files(&self) -> Result<Files> {
        let state = read(&self.index_file())?;
        let entries = state.entries().iter().filter(|entry| entry.stage() == Stage::Unconflicted);
        Ok(entries
            .map(|entry| (RelPath::new(entry.path(&state).to_vec()), as_entry(entry)))
            .collect())
    }

    /// Takes git's lock on the index, with `changes` ready in it. Also gives the paths that hold neither state.
    pub(crate) fn prepare_index(&self, changes: &[Change]) -> Result<(IndexSwap, Vec<RelPath>)> {
        let swap = self.index_swap();
        swap.clear()?;
        // The lock is a link to a file of ours, so one that a crash leaves is known to be ours.
        disk::write_new(&swap.ours, b"")?;
        match fs::hard_link(&swap.ours, &swap.lock) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return refused(format_args!("{} exists; is git running?", swap.lock.display()));
            }
            linked => linked.at(&swap.lock)?,
        }
        let (mut state, mut contested, mut due) = (read(&swap.index)?, Vec::new(), Vec::new());
        for change in changes {
            let staged = state.entry_by_path(change.path.as_bytes().into());
            match staged.map(|staged| (staged.stage(), as_entry(staged))) {
                Some((stage, _)) if stage != Stage::Unconflicted => {
                    contested.push(change.path.clone())
                }
                now if now.map(|(_, entry)| entry) == change.old => due.push(change),
                now if now.map(|(_, entry)| entry) == change.new => {}
                _ => contested.push(change.path.clone()),
            }
        }
        let paths: HashSet<_> = due.iter().map(|change| change.path.as_bytes()).collect();
        state.remove_entries(|_, path, _| paths.contains(&**path));
        // Git does not trust the stat data of a file that is as new as the index. A newer index would hide that, so it goes.
        let written = state.timestamp().unix_seconds();
        for entry in
            state.entries_mut().iter_mut().filter(|it| i64::from(it.stat.mtime.secs) >= written)
        {
            entry.stat = Stat::default();
        }
        for Change { path, new, .. } in due {
            if let Some(new) = new {
                push(&mut state, path, *new);
            }
        }
        state.sort_entries();
        disk::fail_point(&swap.ours)?;
        fs::write(&swap.ours, encode(state)?).at(&swap.ours)?;
        disk::sync(&swap.ours)?;
        Ok((swap, contested))
    }

    /// The paths of a swap, with no lock taken. Dropping it removes a lock of ours that a crash has left.
    pub(crate) fn index_swap(&self) -> IndexSwap {
        let index = self.index_file();
        IndexSwap {
            ours: index.with_extension("landing"),
            lock: index.with_extension("lock"),
            index,
        }
    }
}

/// Git's lock on an index, which holds the next one.
pub(crate) struct IndexSwap {
    index: PathBuf,
    lock: PathBuf,
    ours: PathBuf,
}

impl IndexSwap {
    pub(crate) fn commit(self) -> Result<()> {
        disk::rename(&self.lock, &self.index)?;
        self.index.parent().map_or(Ok(()), disk::sync)
    }

    fn clear(&self) -> Result<()> {
        let Some(ours) = fs::metadata(&self.ours).if_present(&self.ours)? else { return Ok(()) };
        if fs::metadata(&self.lock).is_ok_and(|lock| lock.ino() == ours.ino()) {
            disk::remove(&self.lock)?;
        }
        disk::remove(&self.ours)
    }
}

impl Drop for IndexSwap {
    fn drop(&mut self) {
        if let Err(error) = self.clear() {
            tracing::warn!(%error, "cannot remove the lock on git's index");
        }
    }
}
