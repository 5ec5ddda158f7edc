//! The second pass: reads the files that changed, and builds the trees from the leaves up.

use std::collections::{BTreeMap, HashMap};

use super::{
    cache::{Cache, FolderNode},
    walk::{ChangedFile, FolderDraft, PendingEntry},
};
use crate::{
    entry::{Entry, SkipReason},
    error::{At, CheckpointError, Result},
    objects::{Batch, Id},
    options::CheckpointOptions,
    path::RelPath,
    pool,
    worktree::{self, Worktree},
};

const FILES_A_JOB: usize = 64;
/// Below this many new entries, hashing their trees is not worth a thread.
const PARALLEL_FROM: usize = 5000;

/// Returns how many files it read.
pub(super) fn read_files(
    worktree: &Worktree,
    options: &CheckpointOptions,
    batch: &Batch<'_>,
    drafts: &mut [FolderDraft],
) -> Result<usize> {
    let files = drafts.iter_mut().flat_map(|draft| &mut draft.files);
    let mut files: Vec<_> = files.filter(|file| !file.resolved).collect();
    if files.iter().map(|file| file.stat.size).sum::<u64>() > options.max_new_bytes {
        let limit = format!("it has over {} MiB to save", options.max_new_bytes >> 20);
        return Err(CheckpointError::TooLarge { folder: worktree.path.clone(), limit });
    }
    let count = files.len();
    pool::run(
        files.chunks_mut(FILES_A_JOB).collect(),
        || count > 2 * FILES_A_JOB,
        |files, _| files.iter_mut().try_for_each(|file| read_file(worktree, batch, file)),
    )?;
    Ok(count)
}

fn read_file(worktree: &Worktree, batch: &Batch<'_>, file: &mut ChangedFile) -> Result<()> {
    let PendingEntry { path, entry, .. } = &mut file.pending_entry;
    match worktree::content(&worktree.root, &path.0, entry.kind, file.stat.size) {
        Err(error) if worktree::is_about_the_path(&error) => {
            tracing::debug!(%error, "skipping a file that cannot be read");
            *entry = Entry::skipped(SkipReason::Unreadable);
        }
        bytes => {
            let bytes = bytes.at(&worktree.path)?;
            entry.id = Id::of(&bytes);
            if file.before.and_then(Entry::content) != Some(entry.id) {
                batch.put_as(entry.id, &bytes)?;
            }
        }
    }
    Ok(())
}

pub(super) struct Built {
    pub(super) root: Id,
    pub(super) changed: Vec<(RelPath, FolderNode)>,
    pub(super) removed: Vec<RelPath>,
}

/// `unvisited` says whether a folder with no draft was left out because it has not changed.
pub(super) fn build_trees(
    cache: &Cache,
    batch: &Batch<'_>,
    drafts: Vec<FolderDraft>,
    unvisited: impl Fn(&RelPath) -> bool + Sync,
) -> Result<Built> {
    let mut built = Built { root: Id::default(), changed: Vec::new(), removed: Vec::new() };
    let (mut ids, mut by_depth) =
        (HashMap::with_capacity(drafts.len()), BTreeMap::<_, Vec<_>>::new());
    for draft in drafts {
        by_depth.entry(draft.path.as_path().iter().count()).or_default().push(draft);
    }
    for level in by_depth.into_values().rev() {
        let id_of = |path: &RelPath| {
            let kept = || cache.nodes.get(path).filter(|_| unvisited(path)).map(|node| node.id);
            ids.get(path).copied().or_else(kept)
        };
        let is_large = level.iter().map(|draft| draft.files.len()).sum::<usize>() > PARALLEL_FROM;
        let done =
            pool::run(level, || is_large, |draft, _| build_tree(cache, batch, draft, id_of))?;
        for Finished { path, node, removed } in done {
            built.root = node.id;
            built.removed.extend(removed);
            ids.insert(path.clone(), node.id);
            if cache.nodes.get(&path) != Some(&node) {
                built.changed.push((path, node));
            }
        }
    }
    Ok(built)
}

struct Finished {
    path: RelPath,
    node: FolderNode,
    /// The subfolders that it no longer has.
    removed: Vec<RelPath>,
}

/// `id_of` gives a subfolder's tree, unless that could not be read.
fn build_tree(
    cache: &Cache,
    batch: &Batch<'_>,
    FolderDraft { path, mut node, mut folders, files }: FolderDraft,
    id_of: impl Fn(&RelPath) -> Option<Id>,
) -> Result<Finished> {
    for PendingEntry { path, entry, .. } in &mut folders {
        match id_of(path) {
            Some(id) => entry.id = id,
            None => *entry = Entry::skipped(SkipReason::Unreadable),
        }
    }
    for pending_entry in folders.iter().chain(files.iter().map(|file| &file.pending_entry)) {
        node.tree[pending_entry.offset..][..Entry::SIZE]
            .copy_from_slice(&pending_entry.entry.encode());
        let unreadable = pending_entry.entry.skip_reason().is_some();
        node.has_skips |= unreadable;
        node.volatile |= unreadable;
    }
    let old = cache.nodes.get(&path);
    if let Some(old) = old.filter(|old| old.tree == node.tree) {
        node.id = old.id;
        return Ok(Finished { path, node, removed: Vec::new() });
    }
    let olds = old.into_iter().flat_map(FolderNode::entries).filter(|old| old.1.is_folder());
    let removed = olds.map(|(name, ..)| path.join(name)).filter(|path| {
        let found = folders.binary_search_by(|pending_entry| pending_entry.path.cmp(path));
        !found.is_ok_and(|found| folders[found].entry.is_folder())
    });
    let removed = removed.collect();
    node.id = batch.put(&node.tree)?;
    Ok(Finished { path, node, removed })
}
