//! Checks that a repository is safe for libgit2 to open.
//!
//! libgit2 reads a repository's files without looking at what they are. A pipe there would block it for ever, and a
//! device or a huge file would fill the memory.

use std::{
    fs,
    path::{Path, PathBuf},
};

const MAX_FILE_BYTES: u64 = 1 << 30;
/// How many folders deep a branch's name may go.
const MAX_DEPTH: usize = 64;
const FILES_READ: [&str; 12] = [
    "HEAD",
    "commondir",
    "config",
    "config.worktree",
    "gitdir",
    "index",
    "info/attributes",
    "info/exclude",
    "info/grafts",
    "objects/info/alternates",
    "packed-refs",
    "shallow",
];

/// Whether every file that libgit2 reads, in the repository whose working tree starts at `top`, is an ordinary one.
pub(super) fn is_safe_to_open(top: &Path) -> bool {
    let dot_git = top.join(".git");
    let own = follow(&dot_git, "gitdir:").unwrap_or(dot_git);
    let common = follow(&own.join("commondir"), "").unwrap_or(own.clone());
    let files_are_harmless =
        |folder: &Path| FILES_READ.iter().all(|name| is_harmless(&folder.join(name)));
    files_are_harmless(&own)
        && (own == common || files_are_harmless(&common))
        && branches_are_harmless(&common.join("refs/heads"), MAX_DEPTH)
}

/// The folder that a one-line file points at.
fn follow(file: &Path, prefix: &str) -> Option<PathBuf> {
    fs::metadata(file).ok().filter(|found| found.is_file() && found.len() < 8192)?;
    Some(file.parent()?.join(fs::read_to_string(file).ok()?.strip_prefix(prefix)?.trim()))
}

/// Opening a folder or a missing file just fails.
fn is_harmless(file: &Path) -> bool {
    let Ok(found) = fs::metadata(file) else { return true };
    found.is_dir() || (found.is_file() && found.len() <= MAX_FILE_BYTES)
}

fn branches_are_harmless(folder: &Path, depth: usize) -> bool {
    fs::read_dir(folder).into_iter().flatten().flatten().all(|entry| {
        let path = entry.path();
        match entry.file_type() {
            Ok(kind) if kind.is_dir() => depth > 0 && branches_are_harmless(&path, depth - 1),
            // A linked folder may lead anywhere, or in a circle.
            Ok(kind) if kind.is_symlink() && path.is_dir() => false,
            _ => is_harmless(&path),
        }
    })
}
