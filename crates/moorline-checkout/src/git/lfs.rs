//! Recognises the files of Git LFS, and lends its store to a checkout. Its filter is never run.

use std::{fs, path::Path};

use sha2::{Digest, Sha256};

use crate::{
    disk,
    error::{At, Result},
};

/// As [`Repo::filter_of`](super::Repo::filter_of) names it.
pub(super) const FILTER: &str = "filter=lfs";
const OBJECTS: &str = "lfs/objects";
/// How many folders lie between the store's top and a file's content.
const DEPTH: usize = 2;
/// The most files and folders of a store that are looked at. Each file costs a link in every checkout.
const MAX_ENTRIES: usize = 250_000;

/// Whether `pointer`, which is what git stores of a file, stands for `content`.
pub(super) fn points_to(pointer: &[u8], content: &[u8]) -> bool {
    let digest: String = Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect();
    let wanted = format!("oid sha256:{digest}");
    pointer.split(|&byte| byte == b'\n').any(|line| line == wanted.as_bytes())
}

/// Gives a private repository links to the contents that the project's has, since it has no remote to fetch them from.
/// Returns a notice if there were too many.
pub(super) fn lend(from_git_folder: &Path, to_git_folder: &Path) -> Result<Option<String>> {
    let (from, to) = (from_git_folder.join(OBJECTS), to_git_folder.join(OBJECTS));
    let mut entries_left = MAX_ENTRIES;
    let is_whole = link_all(&from, &to, DEPTH, &mut entries_left)?;
    Ok((!is_whole).then(|| {
format!("the project's Git LFS store has over {MAX_ENTRIES} entries, so the task's git can read only part of it")
}))
}

/// False if it ran out of `entries_left`.
fn link_all(from: &Path, to: &Path, depth: usize, entries_left: &mut usize) -> Result<bool> {
    let Some(entries) = fs::read_dir(from).if_present(from)? else { return Ok(true) };
    for entry in entries {
        let Some(left) = entries_left.checked_sub(1) else { return Ok(false) };
        *entries_left = left;
        let entry = entry.at(from)?;
        let (source, link) = (entry.path(), to.join(entry.file_name()));
        // The store may be another task's, in which a link to a folder could lead anywhere, or in a circle.
        let is_real_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
        if depth == 0 {
            disk::create_parent(&link)?;
            std::os::unix::fs::symlink(&source, &link).at(&link)?;
        } else if is_real_folder && !link_all(&source, &link, depth - 1, entries_left)? {
            return Ok(false);
        }
    }
    Ok(true)
}

#[test]
fn lending_stops_at_its_limit_and_enters_no_linked_folder() {
    let scratch = tempfile::tempdir().unwrap();
    let store = scratch.path().join("store");
    fs::create_dir_all(store.join("ab/cd")).unwrap();
    for name in ["1", "2", "3"] {
        fs::write(store.join("ab/cd").join(name), name).unwrap();
    }
    let lend = |to: &str, mut entries_left| {
        let to = scratch.path().join(to);
        let is_whole = link_all(&store, &to, DEPTH, &mut entries_left).unwrap();
        (is_whole, disk::list(&to).unwrap().len(), disk::list(&to.join("ab/cd")).unwrap().len())
    };
    assert_eq!(lend("all", 5), (true, 1, 3));
    assert_eq!(lend("part", 4), (false, 1, 2));

    std::os::unix::fs::symlink(".", store.join("circle")).unwrap();
    assert_eq!(lend("linked", 100), (true, 1, 3));
}
