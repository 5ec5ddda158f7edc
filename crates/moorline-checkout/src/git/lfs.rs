//! The little that has to be known of Git LFS, whose filter is never run.

use std::path::Path;

use sha2::{Digest, Sha256};

use crate::{
    disk,
    error::{At, Result},
};

/// As [`Repo::filter_of`](super::Repo::filter_of) names it.
pub(super) const FILTER: &str = "filter=lfs";
const OBJECTS: &str = "lfs/objects";
/// How many folders lie between that and a file's content.
const DEPTH: usize = 2;

/// Whether `pointer`, which is what git stores of a file, stands for `content`.
pub(super) fn points_to(pointer: &[u8], content: &[u8]) -> bool {
    let digest: String = Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect();
    let wanted = format!("oid sha256:{digest}");
    pointer.split(|&byte| byte == b'\n').any(|line| line == wanted.as_bytes())
}

/// Links to the contents that one repository has from another, which has no remote to get them from.
pub(super) fn lend(from_git_folder: &Path, to_git_folder: &Path) -> Result<()> {
    link_all(&from_git_folder.join(OBJECTS), &to_git_folder.join(OBJECTS), DEPTH)
}

fn link_all(from: &Path, to: &Path, depth: usize) -> Result<()> {
    for entry in disk::list(from)? {
        let link = to.join(entry.file_name().unwrap_or_default());
        if depth == 0 {
            disk::create_parent(&link)?;
            std::os::unix::fs::symlink(&entry, &link).at(&link)?;
        } else if entry.is_dir() {
            link_all(&entry, &link, depth - 1)?;
        }
    }
    Ok(())
}
