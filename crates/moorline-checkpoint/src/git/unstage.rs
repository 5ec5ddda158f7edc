//! Compares indexes path by path, and takes the agent's changes out of one that someone else has changed too.

use std::collections::BTreeMap;

use git2::Oid;
use gix_index::{Entry, State, entry::Flags};

use super::{GitChange, Value, staged};
use crate::{
    error::{Optional, Result},
    objects::Batch,
};

/// A path has several entries while a merge of it is unresolved.
type Entries = BTreeMap<Vec<u8>, Vec<Entry>>;

/// The index `now` with `history` reversed. `None` if both have changed one path, or an index cannot be read.
pub(super) fn reverse(
    batch: &Batch<'_>,
    history: &[&GitChange],
    mut now: State,
) -> Result<Option<Value>> {
    let (before, mut wanted) = (by_path(&now), BTreeMap::new());
    for change in history.iter().rev() {
        let [Some(old), Some(new)] =
            [load(batch, change.old.as_ref())?, load(batch, change.new.as_ref())?]
        else {
            return Ok(None);
        };
        for path in differing(&old, &new) {
            let (old, new) = (at(&old, path), at(&new, path));
            let current = wanted.get(path).map_or(at(&before, path), Vec::as_slice);
            if !is_same(current, new) && !is_same(current, old) {
                return Ok(None);
            }
            wanted.insert(path.clone(), old.to_vec());
        }
    }
    now.remove_entries(|_, path, _| wanted.contains_key(&**path));
    for (path, entries) in &wanted {
        for entry in entries {
            now.dangerously_push_entry(
                entry.stat,
                entry.id,
                entry.flags,
                entry.mode,
                path[..].into(),
            );
        }
    }
    now.sort_entries();
    let after = by_path(&now);
    if wanted.keys().any(|path| after.contains_key(path) && clashes(&after, path)) {
        return Ok(None);
    }
    let text = staged::digest(&now).to_string();
    Ok(Some(Value { text, object: Some(batch.put(&staged::encode(now)?)?) }))
}

/// The paths that a change of the index stages anew, each with its object now. `None` if an index cannot be read.
pub(crate) fn restaged(
    batch: &Batch<'_>,
    change: &GitChange,
) -> Option<Vec<(Vec<u8>, Option<Oid>)>> {
    let load = |index: &Option<Value>| load(batch, index.as_ref()).or_log("read a saved index")?;
    let (old, new) = (load(&change.old)?, load(&change.new)?);
    let paths = differing(&old, &new);
    Some(paths.map(|path| (path.clone(), at(&new, path).first().and_then(object_of))).collect())
}

/// The blobs that `new` stages where `old` has something else. Empty if either cannot be read.
pub(super) fn new_blobs(
    batch: &Batch<'_>,
    old: Option<&Value>,
    new: Option<&Value>,
) -> Result<Vec<Oid>> {
    let [Some(old), Some(new)] = [load(batch, old)?, load(batch, new)?] else {
        return Ok(Vec::new());
    };
    let entries = differing(&old, &new).flat_map(|path| at(&new, path));
    let is_blob =
        |entry: &&Entry| !entry.mode.is_submodule() && !entry.flags.contains(Flags::INTENT_TO_ADD);
    Ok(entries.filter(is_blob).filter_map(object_of).collect())
}

fn object_of(entry: &Entry) -> Option<Oid> {
    Oid::from_bytes(entry.id.as_bytes()).ok()
}

fn differing<'a>(old: &'a Entries, new: &'a Entries) -> impl Iterator<Item = &'a Vec<u8>> {
    let paths = old.keys().chain(new.keys().filter(|path| !old.contains_key(*path)));
    paths.filter(|path| !is_same(at(old, path), at(new, path)))
}

/// A repository with no index has staged nothing.
fn load(batch: &Batch<'_>, index: Option<&Value>) -> Result<Option<Entries>> {
    let Some(id) = index.and_then(|index| index.object) else { return Ok(Some(Entries::new())) };
    let state = batch.try_read(id)?.and_then(|bytes| staged::decode(&bytes));
    Ok(state.filter(|state| state.link().is_none()).as_ref().map(by_path))
}

fn by_path(state: &State) -> Entries {
    let mut entries = Entries::new();
    for entry in state.entries() {
        entries.entry(entry.path(state).to_vec()).or_default().push(entry.clone());
    }
    entries
}

fn at<'a>(entries: &'a Entries, path: &[u8]) -> &'a [Entry] {
    entries.get(path).map_or(&[], Vec::as_slice)
}

fn is_same(a: &[Entry], b: &[Entry]) -> bool {
    let meaning = |entry: &Entry| (entry.id, entry.mode, staged::stored_flags(entry));
    a.iter().map(meaning).eq(b.iter().map(meaning))
}

/// Whether `path` is also a folder in the index, or lies in what is a file there or a folder that is left sparse.
fn clashes(entries: &Entries, path: &[u8]) -> bool {
    let below = [path.strip_suffix(b"/").unwrap_or(path), b"/"].concat();
    let has_below = entries
        .range(below.clone()..)
        .take(2)
        .any(|(other, _)| other != path && other.starts_with(&below));
    let mut slashes = (0..path.len() - 1).filter(|&at| path[at] == b'/');
    has_below
        || slashes.any(|at| entries.contains_key(&path[..at]) || entries.contains_key(&path[..=at]))
}
