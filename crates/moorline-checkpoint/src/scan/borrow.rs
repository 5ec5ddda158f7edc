//! Between the passes: names the files whose bytes the repository's packs already hold, so that they need no reading.

use std::cmp::Reverse;

use super::walk::{ChangedFile, FolderDraft};
use crate::{
    error::Optional,
    git::{BorrowedPacks, Packed, Repo, Staged},
    objects::Objects,
    pool,
};

/// Looking in the repository's packs pays off from this many changed files, and in a first snapshot.
const BORROW_FROM: usize = 1000;
const BLOBS_A_JOB: usize = 2048;
const BORROW: &str = "borrow objects";

pub(super) fn resolve(
    repo: &Repo,
    staged: &Staged,
    objects: &Objects,
    is_first: bool,
    drafts: &mut [FolderDraft],
) {
    let files = || drafts.iter().flat_map(|draft| &draft.files);
    let is_many = files().count() >= BORROW_FROM;
    if !is_first && !is_many {
        return;
    }
    let bytes = files().map(|file| file.stat.size).sum();
    let Some(lender) = BorrowedPacks::new(repo, staged, objects, bytes) else { return };
    let blobs = &lender.blobs;

    let found = pool::run(
        drafts.iter_mut().collect(),
        || is_many,
        |draft, _| {
            let mut find = blobs.finder();
            let files = draft.files.iter_mut();
            let found =
                files.filter_map(|file| Some((find(&file.pending_entry.path, &file.stat)?, file)));
            Ok(found.collect::<Vec<_>>())
        },
    );
    let mut found: Vec<_> = found.or_log(BORROW).into_iter().flatten().flatten().collect();
    found.retain(|(_, file)| !lender.is_converted(&file.pending_entry.path));
    found.sort_unstable_by_key(|(blob, _)| Reverse(*blob));

    let take_if_same_size = |found: &mut [(Packed, &mut ChangedFile)], _: &mut Vec<_>| {
        let mut size_of = blobs.sizer();
        for (blob, file) in found {
            if size_of(*blob) == Some(file.stat.size) {
                (file.pending_entry.entry.id, file.resolved) = (blob.id, true);
            }
        }
        Ok(())
    };
    pool::run(found.chunks_mut(BLOBS_A_JOB).collect(), || is_many, take_if_same_size)
        .or_log(BORROW);
}
