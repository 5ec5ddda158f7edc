//! Makes a `files` call all or none across `kill -9`.
//!
//! While it writes, a note in the home names its scratch files. The last rename is the point of no
//! return: whoever finds the note takes back the others unless that one happened.

use std::{
    ffi::OsString,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use moorline_backend::SessionId;
use serde::{Deserialize, Serialize};

use crate::{WorkspaceError, trust::sha256_hex};

/// A file's inode, size and mtime, none of which a rename changes.
pub(super) type Identity = (u64, u64, i64, i64);

#[derive(Serialize, Deserialize)]
pub(super) struct Planned {
    pub(super) target: OsString,
    pub(super) staged: Option<String>,
    pub(super) backup: String,
    pub(super) existed: bool,
}

pub(super) fn path(home: &Path, session: &SessionId) -> PathBuf {
    home.join("edits").join(format!("{}.v1", sha256_hex(session.as_str().as_bytes())))
}

/// Never synced. Dropping it empties the note, which says that nothing is left to recover. The file stays for the
/// session's next call, since making one costs the file system as much as the edit does.
pub(super) struct Intent(File);

impl Intent {
    pub(super) fn begin(path: &Path, plan: &[Planned]) -> io::Result<Self> {
        let file = File::create(path).or_else(|_| {
            DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
            File::create(path)
        });
        let mut intent = Self(file?);
        intent.add(&plan).map(|()| intent)
    }

    /// Says that everything is staged, and renames may follow.
    pub(super) fn staged(&mut self, plan: &[Planned]) -> io::Result<()> {
        let staged = |step: &Planned| identity(&step.beside(step.staged.as_ref()?));
        self.add(&plan.iter().map(staged).collect::<Vec<_>>())
    }

    fn add(&mut self, line: &impl Serialize) -> io::Result<()> {
        self.0.write_all((serde_json::to_string(line)? + "\n").as_bytes())
    }
}

impl Drop for Intent {
    fn drop(&mut self) {
        let _ = self.0.set_len(0);
    }
}

/// For a session that is over. A note that says something belongs to a call that is still finishing.
pub(crate) fn remove_empty_note(home: &Path, session: &SessionId) {
    let path = path(home, session);
    if fs::metadata(&path).is_ok_and(|note| note.len() == 0) {
        let _ = fs::remove_file(path);
    }
}

fn identity(path: &Path) -> Option<Identity> {
    let found = path.symlink_metadata().ok()?;
    Some((found.ino(), found.len(), found.mtime(), found.mtime_nsec()))
}

impl Planned {
    fn beside(&self, name: &str) -> PathBuf {
        Path::new(&self.target).with_file_name(name)
    }

    fn is_done(&self) -> bool {
        match &self.staged {
            Some(staged) => identity(&self.beside(staged)).is_none(),
            None => {
                identity(self.target.as_ref()).is_none()
                    || identity(&self.beside(&self.backup)).is_some()
            }
        }
    }

    /// Unless someone has changed the path since.
    fn take_back(&self, written: Option<Identity>) -> io::Result<()> {
        let (now, backup) = (identity(self.target.as_ref()), self.beside(&self.backup));
        if identity(&backup).is_some() && (now == written || now.is_none()) {
            fs::rename(backup, &self.target)
        } else if !self.existed && now.is_some() && now == written {
            fs::remove_file(&self.target)
        } else {
            Ok(())
        }
    }
}

/// Takes back a `files` call of `session` that a crash cut short, and removes its scratch files.
/// A session does this itself at its turn boundaries. It must not be running.
pub fn recover_edits(home: &Path, session: &SessionId) -> Result<(), WorkspaceError> {
    let path = path(home, session);
    let Ok(note) = fs::read_to_string(&path) else { return Ok(()) };
    let (plan, written) = note.split_once('\n').unwrap_or_default();
    let plan: Vec<Planned> = serde_json::from_str(plan).unwrap_or_default();
    let written: Vec<Option<Identity>> = serde_json::from_str(written).unwrap_or_default();
    // A link may have been swapped in for one of the folders.
    let in_place = |step: &&Planned| {
        let folder = Path::new(&step.target).parent();
        folder.is_some_and(|folder| folder.canonicalize().is_ok_and(|real| real == folder))
    };
    if plan.last().is_some_and(|last| !last.is_done()) {
        for (step, written) in plan.iter().zip(written).rev().filter(|(step, _)| in_place(step)) {
            step.take_back(written).map_err(WorkspaceError::io(&step.target))?;
        }
    }
    for step in plan.iter().filter(in_place) {
        for name in step.staged.iter().chain([&step.backup]) {
            let _ = fs::remove_file(step.beside(name));
        }
    }
    fs::remove_file(&path).map_err(WorkspaceError::io(&path))
}
