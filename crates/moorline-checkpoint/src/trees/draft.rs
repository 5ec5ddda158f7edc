//! Trees that are made from other trees, and not from a folder.

use std::{collections::BTreeMap, fmt, path::Path};

use crate::{
    entry::Entry,
    error::{CheckpointError, Result},
    objects::{Batch, Id},
    path::RelPath,
    store::Store,
    tree,
};

const NEW_FOLDER_MODE: u16 = 0o755;

/// New contents and trees. Only this can read them until they are [saved](Self::save).
#[must_use]
pub struct Draft<'a> {
    pub(super) store: &'a Store,
    pub(super) batch: Batch<'a>,
}

/// The edits to one name in a folder.
#[derive(Default)]
struct Edits<'a> {
    own: Option<Option<Entry>>,
    below: Vec<(&'a [u8], Option<Entry>)>,
}

impl Draft<'_> {
    /// Adds the bytes of a file or link. With none, they are also the empty tree.
    ///
    /// # Errors
    /// [`Io`](CheckpointError::Io) if the store cannot be written.
    pub fn put(&self, bytes: &[u8]) -> Result<Id> {
        self.batch.put(bytes)
    }

    /// `None` if neither the draft nor the store has them.
    ///
    /// # Errors
    /// If a pack cannot be read.
    pub fn read(&self, id: Id) -> Result<Option<Vec<u8>>> {
        self.batch.try_read(id)
    }

    /// Adds what is at one path of a folder now, ignored or not.
    ///
    /// # Errors
    /// [`OutsideFolder`](CheckpointError::OutsideFolder) if `path` leaves the folder, and [`Io`](CheckpointError::Io)
    /// if the folder is missing.
    pub fn put_path(&self, folder: &Path, path: &RelPath) -> Result<Option<Entry>> {
        self.store.worktree(folder)?.save(&self.batch, path, None)
    }

    /// A tree like `tree`, but for these paths. `None` removes one, though a folder only if nothing is left in it. The
    /// folders above a new path are made as needed.
    ///
    /// # Errors
    /// [`OutsideFolder`](CheckpointError::OutsideFolder) if a new path has `..` or `.git` in it, and
    /// [`Corrupt`](CheckpointError::Corrupt) if part of `tree` is missing.
    pub fn edit(&self, tree: Id, edits: &BTreeMap<RelPath, Option<Entry>>) -> Result<Id> {
        if let Some(path) = edits.keys().find(|path| {
            // A `.git` is named in a tree, and may be taken out of it.
            !path.is_safe() && edits[*path].is_some()
        }) {
            return Err(CheckpointError::OutsideFolder(path.to_path_buf()));
        }
        if edits.is_empty() {
            return Ok(tree);
        }
        let edits = edits.iter().map(|(path, entry)| (path.as_bytes(), *entry)).collect();
        self.put(&self.edit_folder(Some(tree), edits)?)
    }

    fn edit_folder(&self, tree: Option<Id>, edits: Vec<(&[u8], Option<Entry>)>) -> Result<Vec<u8>> {
        let missing = |id| CheckpointError::corrupt(format_args!("tree {id} is missing"));
        let listing = tree.map(|id| self.read(id)?.ok_or_else(|| missing(id))).transpose()?;
        let listing = listing.unwrap_or_default();
        let mut entries: BTreeMap<_, _> = tree::entries(&listing).collect();
        let mut by_name = BTreeMap::<&[u8], Edits<'_>>::new();
        for (path, entry) in edits {
            match path.iter().position(|&byte| byte == b'/') {
                Some(at) => {
                    by_name.entry(&path[..at]).or_default().below.push((&path[at + 1..], entry))
                }
                None => by_name.entry(path).or_default().own = Some(entry),
            }
        }
        for (name, edits) in by_name {
            match self.edit_entry(entries.get(name).copied(), edits)? {
                Some(entry) => entries.insert(name, entry),
                None => entries.remove(name),
            };
        }
        let mut listing = Vec::new();
        entries.into_iter().for_each(|(name, entry)| tree::push(&mut listing, name, entry));
        Ok(listing)
    }

    fn edit_entry(&self, old: Option<Entry>, edits: Edits<'_>) -> Result<Option<Entry>> {
        let Edits { own, below } = edits;
        let (old_folder, new) = (old.filter(|old| old.is_folder()), own.flatten());
        if new.is_some_and(|new| !new.is_folder()) {
            return Ok(new);
        }
        let gains_paths = below.iter().any(|(_, entry)| entry.is_some());
        if old_folder.or(new).is_none() && !gains_paths {
            return Ok(own.unwrap_or(old));
        }
        let listing = self.edit_folder(old_folder.map(|folder| folder.id), below)?;
        if own == Some(None) && listing.is_empty() {
            return Ok(None);
        }
        let mode = new.or(old_folder).map_or(NEW_FOLDER_MODE, |folder| folder.mode);
        Ok(Some(Entry { id: self.put(&listing)?, ..Entry::folder(mode) }))
    }

    /// Makes it all durable, and readable through [`Trees`](super::Trees).
    ///
    /// # Errors
    /// [`Io`](CheckpointError::Io) if the store cannot be written.
    pub fn save(self) -> Result<()> {
        self.batch.commit()
    }
}

impl fmt::Debug for Draft<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Draft").finish_non_exhaustive()
    }
}
