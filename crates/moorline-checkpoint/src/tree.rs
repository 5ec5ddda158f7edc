//! Trees: the listings of folders, stored as objects.
//!
//! Unlike git's, they keep every permission bit, empty folders and the names of what was skipped.

use std::{cmp::Ordering, collections::HashSet};

use crate::{
    change::Change,
    disk::{Reader, put_field},
    entry::{Entry, Kind},
    error::Result,
    objects::{Id, Objects},
    path::RelPath,
};

/// Adds an entry to a tree's bytes. Names must be pushed in order.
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

/// What a tree has at `path`. What lies below a skipped folder is skipped too.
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
pub(crate) fn add_reachable(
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
