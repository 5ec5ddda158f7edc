//! Keeps copies of files that are about to be overwritten, and that no undo could bring back.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use crate::{
    disk,
    error::{At, Result},
    path::RelPath,
    timeline::Timeline,
    worktree::Worktree,
};

impl Timeline {
    /// Returns the new folder that holds the copies, which lasts until the session is forgotten.
    pub(crate) fn set_aside(
        &self,
        worktree: &Worktree,
        paths: &[&RelPath],
    ) -> Result<Option<PathBuf>> {
        if paths.is_empty() {
            return Ok(None);
        }
        let all = self.store.session_file(&self.session, "displaced");
        let mut number = disk::now_ms();
        while all.join(number.to_string()).exists() {
            number += 1;
        }
        let place = all.join(number.to_string());
        for path in paths {
            let (source, copy) = (worktree.full(path), place.join(path));
            disk::create_folder(disk::parent(&copy))?;
            duplicate(&source, &copy).at(&source)?;
            let folders = copy
                .ancestors()
                .skip(1)
                .take_while(|folder| folder.starts_with(self.store.sessions()));
            folders.into_iter().try_for_each(disk::sync_folder)?;
        }
        Ok(Some(place))
    }
}

fn duplicate(source: &Path, copy: &Path) -> io::Result<()> {
    if source.is_symlink() {
        return symlink(fs::read_link(source)?, copy);
    }
    // A link also serves for a file that cannot be read. The original is replaced, never written to.
    fs::hard_link(source, copy)
        .or_else(|_| fs::copy(source, copy).and_then(|_| disk::sync(&fs::File::open(copy)?)))
}
