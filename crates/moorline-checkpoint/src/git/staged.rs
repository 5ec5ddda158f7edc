//! Reads a repository's index, with gitoxide, since libgit2 knows neither split nor sparse ones.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
    thread,
};

use gix_index::{
    Entry, State,
    hash::Kind,
    write::{Extensions, Options},
};
use rustix::fs::Stat;

use crate::{
    error::{At, CheckpointError, Optional, Result},
    objects::{Batch, Id},
    path::RelPath,
};

const READ: &str = "read git's index";
const LARGE_INDEX: usize = 256 << 10;

/// A repository's index, which is read only when first needed.
pub(crate) struct Staged {
    file: PathBuf,
    prefix: RelPath,
    read: OnceLock<Option<(Stat, State)>>,
}

impl Staged {
    pub(super) fn new(file: PathBuf, prefix: RelPath) -> Self {
        Self { file, prefix, read: OnceLock::new() }
    }

    /// The file's stat, and what it holds.
    pub(super) fn read(&self) -> Option<&(Stat, State)> {
        let read = || {
            let stat = rustix::fs::stat(&self.file).or_log("find git's index")?;
            Some((stat, self.parse(&fs::read(&self.file).or_log(READ)?)?.0))
        };
        self.read.get_or_init(read).as_ref()
    }

    /// Stores an index file that holds the same and needs no other file. Also gives its [`digest`], if it can be read.
    pub(super) fn save(&self, batch: &Batch<'_>) -> Result<(Id, Option<Id>)> {
        let stat = rustix::fs::stat(&self.file).at(&self.file)?;
        let bytes = fs::read(&self.file).at(&self.file)?;
        // Storing a large index takes as long as making sense of it, so both are done at once.
        let (stored, parsed) = thread::scope(|scope| {
            let store = || batch.put(&bytes);
            let helper = (bytes.len() > LARGE_INDEX)
                .then(|| thread::Builder::new().spawn_scoped(scope, store));
            let parsed =
                self.parse(&bytes).map(|(state, is_split)| (digest(&state), state, is_split));
            let helper = helper.and_then(|helper| helper.or_log("start a thread"));
            (helper.and_then(|helper| helper.join().ok()).unwrap_or_else(store), parsed)
        });
        let Some((digest, state, is_split)) = parsed else { return Ok((stored?, None)) };
        let object = if is_split { batch.put(&encode(state.clone())?)? } else { stored? };
        self.read.get_or_init(|| Some((stat, state)));
        Ok((object, Some(digest)))
    }

    /// The index, and whether it is a split one.
    fn parse(&self, bytes: &[u8]) -> Option<(State, bool)> {
        let state = decode(bytes)?;
        let Some(link) = state.link() else { return Some((state, false)) };
        // A pipe there would block.
        let shared =
            self.file.with_file_name(format!("sharedindex.{}", link.shared_index_checksum));
        if !shared.is_file() {
            return None;
        }
        let skips_checksum = true;
        let whole = gix_index::File::at(&self.file, Kind::Sha1, skips_checksum, Default::default())
            .or_log(READ)?;
        Some((whole.into(), true))
    }

    /// The entries from a path on, which starts at the top of the repository.
    fn from(&self, path: &[u8]) -> impl Iterator<Item = (&[u8], &Entry)> + use<'_> {
        let state = self.read().map(|(_, state)| state);
        let rest = state.map(|state| {
            let start = state.entries().partition_point(|entry| **entry.path(state) < *path);
            state.entries()[start..].iter().map(move |entry| (&**entry.path(state), entry))
        });
        rest.into_iter().flatten()
    }

    pub(super) fn get(&self, path: &RelPath) -> Option<&Entry> {
        let path = self.prefix.join(&path.0).0;
        self.from(&path).next().filter(|(found, _)| *found == path).map(|(_, entry)| entry)
    }

    /// As [`get`](Self::get), but it looks first at the entry after the one that it found last.
    pub(super) fn finder<'a>(&'a self) -> impl FnMut(&RelPath) -> Option<&'a Entry> {
        let mut rest = self.from(b"");
        move |path| {
            let joined = (!self.prefix.is_root()).then(|| self.prefix.join(&path.0));
            let path = &joined.as_ref().unwrap_or(path).0;
            let is_it = |(found, _): &(&[u8], &Entry)| found == path;
            let found = rest.next().filter(is_it).or_else(|| {
                rest = self.from(path);
                rest.next().filter(is_it)
            });
            found.map(|(_, entry)| entry)
        }
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &[u8]> {
        self.from(b"").map(|(path, _)| path)
    }

    /// Whether the path, or anything below it, is tracked.
    pub(crate) fn contains(&self, path: &RelPath) -> bool {
        let below = self.prefix.join(&path.0).join(b"").0;
        self.get(path).is_some()
            || self.from(&below).next().is_some_and(|(found, _)| found.starts_with(&below))
    }

    pub(crate) fn count_in_folder(&self) -> usize {
        let below = self.prefix.join(b"").0;
        let Some((_, state)) = self.read() else { return 0 };
        let entries = state.entries();
        let rest = &entries[entries.partition_point(|entry| **entry.path(state) < *below)..];
        rest.partition_point(|entry| entry.path(state).starts_with(&below))
    }
}

pub(super) fn decode(bytes: &[u8]) -> Option<State> {
    let time = State::new(Kind::Sha1).timestamp();
    Some(State::from_bytes(bytes, time, Kind::Sha1, Default::default()).or_log(READ)?.0)
}

/// An index file with none of git's optional caches, which git makes again.
pub(super) fn encode(state: State) -> Result<Vec<u8>> {
    let (mut bytes, options) =
        (Vec::new(), Options { extensions: Extensions::None, skip_hash: false });
    let written =
        gix_index::File::from_state(state, Path::new("index")).write_to(&mut bytes, options);
    written.map_err(|error| CheckpointError::Git(error.to_string()))?;
    Ok(bytes)
}

/// The flags that are stored in the file, without the length of the path.
pub(super) fn stored_flags(entry: &Entry) -> u32 {
    entry.flags.bits() & 0x6000_f000
}

/// A hash of what is staged, without the stat data that `git status` rewrites. Stored histories hold these hashes, so
/// the recipe must not change.
pub(super) fn digest(state: &State) -> Id {
    let mut bytes = Vec::with_capacity(state.entries().len() * 32 + state.path_backing().len());
    for entry in state.entries() {
        let path = entry.path(state);
        bytes.extend_from_slice(entry.id.as_bytes());
        bytes.extend(entry.mode.bits().to_le_bytes());
        bytes.extend((stored_flags(entry) | path.len().min(0xfff) as u32).to_le_bytes());
        crate::disk::put_field(&mut bytes, path);
    }
    Id::of(&bytes)
}
