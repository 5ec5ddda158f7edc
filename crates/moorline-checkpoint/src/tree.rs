//! A folder's listing as an object. Unlike git's, it keeps every permission bit, empty folders and
//! the names of what was left out.

use std::{cmp::Ordering, collections::HashSet, fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    change::Change,
    disk::{Reader, put_field},
    error::Result,
    objects::{Id, Objects},
    path::RelPath,
};

/// Why a path is not in a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SkipReason {
    /// An ignore rule covers it, and git does not track it.
    Ignored,
    /// It is over the size limit.
    TooLarge,
    /// It could not be read.
    Unreadable,
    /// It is a socket, a pipe or a device.
    Special,
    /// It is a `.git`.
    Repository,
    /// It is the store's own folder, or was excluded by the caller.
    Excluded,
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ignored => "ignored",
            Self::TooLarge => "over the size limit",
            Self::Unreadable => "unreadable",
            Self::Special => "not a regular file",
            Self::Repository => "a git folder",
            Self::Excluded => "excluded",
        })
    }
}

/// A file or folder that is not in a checkpoint, and so is never restored or deleted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// Relative to the folder.
    pub path: PathBuf,
    /// Why.
    pub reason: SkipReason,
}

impl Skipped {
    pub(crate) fn new((path, reason): (&RelPath, &SkipReason)) -> Self {
        Self { path: path.to_path_buf(), reason: *reason }
    }
}

/// What is at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// A regular file.
    File,
    /// A symbolic link.
    Link,
    /// A folder.
    Folder,
    /// Something whose content is not saved.
    Skipped(SkipReason),
}

/// A kind is stored as its position here.
const KINDS: [Kind; 9] = [
    Kind::File,
    Kind::Link,
    Kind::Folder,
    Kind::Skipped(SkipReason::Ignored),
    Kind::Skipped(SkipReason::TooLarge),
    Kind::Skipped(SkipReason::Unreadable),
    Kind::Skipped(SkipReason::Special),
    Kind::Skipped(SkipReason::Repository),
    Kind::Skipped(SkipReason::Excluded),
];

/// The state of one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// What it is.
    pub kind: Kind,
    /// Its permission bits.
    pub mode: u16,
    /// A file's bytes, a link's target or, inside a tree, a folder's tree.
    pub id: Id,
}

impl Entry {
    pub(crate) const SIZE: usize = 23;

    /// A regular file.
    pub fn file(id: Id, mode: u16) -> Self {
        Self { kind: Kind::File, mode, id }
    }

    /// A symbolic link, which has no permissions of its own.
    pub fn link(target: Id) -> Self {
        Self { kind: Kind::Link, mode: 0o777, id: target }
    }

    pub(crate) fn folder(mode: u16) -> Self {
        Self { kind: Kind::Folder, mode, id: Id::default() }
    }

    pub(crate) fn skipped(reason: SkipReason) -> Self {
        Self { kind: Kind::Skipped(reason), mode: 0, id: Id::default() }
    }

    /// Whether it is a folder.
    pub fn is_folder(self) -> bool {
        self.kind == Kind::Folder
    }

    /// Why it is not saved, if it is not.
    pub fn skip_reason(self) -> Option<SkipReason> {
        if let Kind::Skipped(reason) = self.kind { Some(reason) } else { None }
    }

    /// The bytes of a file or link.
    pub fn content(self) -> Option<Id> {
        matches!(self.kind, Kind::File | Kind::Link).then_some(self.id)
    }

    pub(crate) fn subtree(self) -> Option<Id> {
        self.is_folder().then_some(self.id)
    }

    /// The path alone, without what lies below it.
    pub(crate) fn shallow(self) -> Self {
        if self.is_folder() { Self::folder(self.mode) } else { self }
    }

    pub(crate) fn encode(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[0] = KINDS.iter().take_while(|&&kind| kind != self.kind).count() as u8;
        bytes[1..3].copy_from_slice(&self.mode.to_le_bytes());
        bytes[3..].copy_from_slice(&self.id.0);
        bytes
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let kind = *KINDS.get(usize::from(reader.array::<1>()?[0]))?;
        Some(Self { kind, mode: u16::from_le_bytes(reader.array()?), id: Id(reader.array()?) })
    }
}

/// Names must be pushed in order.
pub(crate) fn push(tree: &mut Vec<u8>, name: &[u8], entry: Entry) {
    tree.extend_from_slice(&entry.encode());
    put_field(tree, name);
}

pub(crate) fn entries(tree: &[u8]) -> impl Iterator<Item = (&[u8], Entry)> {
    let mut reader = Reader(tree);
    std::iter::from_fn(move || {
        let entry = Entry::decode(&mut reader)?;
        Some((reader.field()?, entry))
    })
}

/// What lies below a skipped folder is skipped too.
pub(crate) fn lookup(objects: &Objects, root: Id, path: &RelPath) -> Result<Option<Entry>> {
    let mut entry = Entry { id: root, ..Entry::folder(0) };
    for name in path.names() {
        let tree = match entry.kind {
            Kind::Folder => objects.read(entry.id)?,
            Kind::Skipped(_) => break,
            Kind::File | Kind::Link => return Ok(None),
        };
        match entries(&tree).find(|(found, _)| *found == name) {
            Some((_, found)) => entry = found,
            None => return Ok(None),
        }
    }
    Ok(Some(entry))
}

/// Every path that differs, reading only the trees that do. What lies below a folder that is
/// skipped on one side is shown as skipped there.
pub(crate) fn diff(objects: &Objects, old: Id, new: Id) -> Result<Vec<Change>> {
    let root = |id| Some(Entry { id, ..Entry::folder(0) });
    let mut pending = vec![(RelPath::default(), root(old), root(new))];
    let mut changes = Vec::new();
    let read = |entry: Option<Entry>| {
        entry.and_then(Entry::subtree).map_or(Ok(Vec::new()), |id| objects.read(id))
    };
    let absent = |parent: Option<Entry>| parent.filter(|entry| entry.skip_reason().is_some());
    while let Some((folder, old_parent, new_parent)) = pending.pop() {
        let (old_tree, new_tree) = (read(old_parent)?, read(new_parent)?);
        let (mut olds, mut news) = (entries(&old_tree).peekable(), entries(&new_tree).peekable());
        loop {
            let (name, order) = match (olds.peek(), news.peek()) {
                (Some(old), Some(new)) => (old.0.min(new.0), old.0.cmp(new.0)),
                (Some(old), None) => (old.0, Ordering::Less),
                (None, Some(new)) => (new.0, Ordering::Greater),
                (None, None) => break,
            };
            let old = olds.next_if(|_| order.is_le()).map(|old| old.1).or(absent(old_parent));
            let new = news.next_if(|_| order.is_ge()).map(|new| new.1).or(absent(new_parent));
            if old == new {
                continue;
            }
            let path = folder.join(name);
            if old.and_then(Entry::subtree) != new.and_then(Entry::subtree) {
                pending.push((path.clone(), old, new));
            }
            let (old, new) = (old.map(Entry::shallow), new.map(Entry::shallow));
            if old != new {
                changes.push(Change { path, old, new });
            }
        }
    }
    changes.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(changes)
}

/// Every path that a tree has saved.
pub(crate) fn paths(objects: &Objects, root: Id) -> Result<Vec<(RelPath, Entry)>> {
    let mut found = all_paths(objects, root)?;
    found.retain(|(_, entry)| entry.skip_reason().is_none());
    Ok(found)
}

/// Every path that a tree names, each folder before what it holds.
pub(crate) fn all_paths(objects: &Objects, root: Id) -> Result<Vec<(RelPath, Entry)>> {
    let (mut pending, mut found) = (vec![(RelPath::default(), root)], Vec::new());
    while let Some((folder, id)) = pending.pop() {
        for (name, entry) in entries(&objects.read(id)?) {
            pending.extend(entry.subtree().map(|id| (folder.join(name), id)));
            found.push((folder.join(name), entry.shallow()));
        }
    }
    Ok(found)
}

/// Adds a tree and all below it to `found`, except what is `known`. A known tree stands for all below it.
pub(crate) fn reach(
    objects: &Objects,
    root: Id,
    known: &HashSet<Id>,
    found: &mut HashSet<Id>,
) -> Result<()> {
    let (mut pending, mut opened) = (vec![root], HashSet::new());
    while let Some(id) = pending.pop() {
        if known.contains(&id) || !opened.insert(id) {
            continue;
        }
        found.insert(id);
        for (_, entry) in entries(&objects.read(id)?) {
            pending.extend(entry.subtree());
            found.extend(entry.content().filter(|id| !known.contains(id)));
        }
    }
    Ok(())
}
