//! Lists of changed paths. A turn is stored as one, so a rewind never has to walk a tree.

use crate::{
    CheckpointError,
    disk::{Reader, put_field},
    error::Result,
    objects::{Batch, Id, Objects},
    path::RelPath,
    tree::Entry,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Change {
    pub(crate) path: RelPath,
    pub(crate) old: Option<Entry>,
    pub(crate) new: Option<Entry>,
}

pub(crate) fn store(batch: &Batch<'_>, changes: &[Change]) -> Result<Id> {
    let mut bytes = Vec::new();
    for Change { path, old, new } in changes {
        put_field(&mut bytes, &path.0);
        for side in [old, new] {
            put_field(&mut bytes, side.map(Entry::encode).as_ref().map_or(&[], |entry| entry));
        }
    }
    batch.put(&bytes)
}

pub(crate) fn load(objects: &Objects, id: Id) -> Result<Vec<Change>> {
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
