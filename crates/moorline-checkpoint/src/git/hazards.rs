//! libgit2 opens a repository's files without looking. A pipe there would block it for ever, and a device or a huge
//! file would fill the memory.

use std::{
    fs,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

const MAX_FILE_BYTES: u64 = 1 << 30;
/// Ends a loop of links among the branches.
const MAX_DEPTH: usize = 16;

/// Whether the repository whose working tree starts at `top` holds nothing of the kind where libgit2 reads.
pub(super) fn is_safe_to_open(top: &Path) -> bool {
    let dot_git = top.join(".git");
    let own = follow(&dot_git, "gitdir:").unwrap_or(dot_git);
    let common = follow(&own.join("commondir"), "").unwrap_or(own.clone());
    let shallow = [own, common.join("info"), common.join("objects/info"), common.clone()];
    shallow.iter().all(|folder| is_harmless(folder, 1))
        && is_harmless(&common.join("refs/heads"), MAX_DEPTH)
}

/// The folder that a one-line file points at.
fn follow(file: &Path, prefix: &str) -> Option<PathBuf> {
    fs::metadata(file).ok().filter(|found| found.is_file() && found.len() < 8192)?;
    Some(file.parent()?.join(fs::read_to_string(file).ok()?.strip_prefix(prefix)?.trim()))
}

fn is_harmless(path: &Path, depth: usize) -> bool {
    let Ok(found) = fs::metadata(path) else { return true };
    if found.is_dir() {
        let entries = (depth > 0).then(|| fs::read_dir(path).ok()).flatten();
        return entries
            .into_iter()
            .flatten()
            .flatten()
            .all(|entry| is_harmless(&entry.path(), depth - 1));
    }
    // Opening a socket, such as the file system monitor's, just fails.
    (found.is_file() && found.len() <= MAX_FILE_BYTES) || found.file_type().is_socket()
}
