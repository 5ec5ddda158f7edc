//! Changes to single paths, and lists of them. A stretch is stored as such a list, so a rewind never has to walk a
//! tree.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    disk::{Reader, put_field},
    entry::Entry,
    error::{CheckpointError, Result},
    objects::{Batch, Id, Objects},
    path::RelPath,
};

/// A list up to this long is kept in its record. Most calls change a few paths, and a separate object costs a pack and
/// two syncs.
const MAX_INLINE: usize = 8;

/// How one path differs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// The path.
    pub path: RelPath,
    /// `None` if it was not there.
    pub old: Option<Entry>,
    /// `None` if it is gone.
    pub new: Option<Entry>,
}

impl Change {
    /// Describes a change.
    pub fn new(path: RelPath, old: Option<Entry>, new: Option<Entry>) -> Self {
        Self { path, old, new }
    }

    /// What happened to the path.
    pub fn kind(&self) -> ChangeKind {
        ChangeKind::of(self.old, self.new)
    }
}

/// Changes as a record holds them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum ChangeList {
    Stored(Id),
    Inline(Vec<Change>),
}

impl ChangeList {
    pub(crate) fn new(batch: &Batch<'_>, changes: Vec<Change>) -> Result<Self> {
        if changes.len() <= MAX_INLINE {
            Ok(Self::Inline(changes))
        } else {
            store(batch, &changes).map(Self::Stored)
        }
    }

    /// A hash of the changes, however they are stored.
    pub(crate) fn name(&self) -> Id {
        match self {
            Self::Stored(id) => *id,
            Self::Inline(changes) => Id::of(&encode(changes)),
        }
    }

    pub(crate) fn load(&self, objects: &Objects) -> Result<Vec<Change>> {
        match self {
            Self::Stored(id) => load(objects, *id),
            Self::Inline(changes) => Ok(changes.clone()),
        }
    }
}

fn store(batch: &Batch<'_>, changes: &[Change]) -> Result<Id> {
    batch.put(&encode(changes))
}

fn encode(changes: &[Change]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for Change { path, old, new } in changes {
        put_field(&mut bytes, &path.0);
        for side in [old, new] {
            put_field(&mut bytes, side.map(Entry::encode).as_ref().map_or(&[], |entry| entry));
        }
    }
    bytes
}

fn load(objects: &Objects, id: Id) -> Result<Vec<Change>> {
    let bytes = objects.read(id)?;
    let (mut reader, mut changes) = (Reader(&bytes), Vec::new());
    while !reader.0.is_empty() {
        let change = decode(&mut reader);
        changes.push(change.ok_or_else(|| CheckpointError::corrupt(format_args!("list {id}")))?);
    }
    Ok(changes)
}

fn decode(reader: &mut Reader<'_>) -> Option<Change> {
    let path = RelPath(reader.field()?.into());
    let mut side = || reader.field().map(|bytes| Entry::decode(&mut Reader(bytes)));
    Some(Change { path, old: side()?, new: side()? })
}

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeKind {
    /// It was not there before.
    Created,
    /// Its content, its mode or its type changed.
    Modified,
    /// It is no longer there.
    Deleted,
}

impl ChangeKind {
    pub(crate) fn of(old: Option<Entry>, new: Option<Entry>) -> Self {
        match (old, new) {
            (None, _) => Self::Created,
            (_, None) => Self::Deleted,
            _ => Self::Modified,
        }
    }
}

impl fmt::Display for ChangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Created => "created",
            Self::Modified => "modified",
            Self::Deleted => "deleted",
        })
    }
}

/// Joins the changes of one path where nobody else came between them, and drops those that come to nothing.
pub(crate) fn join(changes: Vec<Change>) -> Vec<Change> {
    let mut joined: Vec<Change> = Vec::new();
    for change in changes {
        match joined.last_mut() {
            Some(last) if last.new == change.old => last.new = change.new,
            _ => joined.push(change),
        }
    }
    joined.retain(|change| change.old != change.new);
    joined
}
