//! Makes a `files` call all or none across `kill -9`.
//!
//! While it writes, a [`EditNote`] names its scratch files. The last rename is the point of no
//! return: whoever finds the note takes back the others unless that one happened.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Seek, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use moorline_backend::SessionId;
use moorline_disk::log;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::EditNote;
use crate::{WorkspaceError, error::Optional};

/// A file's inode, size and mtime, none of which a rename changes.
pub(super) type Identity = (u64, u64, i64, i64);

/// One file's part in a call, as the note's first line lists it.
#[derive(Serialize, Deserialize)]
pub(super) struct PlannedStep {
    pub(super) target: OsString,
    pub(super) staged: Option<String>,
    pub(super) backup: String,
    pub(super) existed: bool,
}

/// Never synced. Dropping it empties the note, which says that nothing is left to recover. The file stays for the
/// session's next call, since making one costs the file system as much as the edit does.
pub(super) struct Intent(File);

impl Intent {
    pub(super) fn begin(note: &EditNote, plan: &[PlannedStep]) -> io::Result<Self> {
        let mut file = note.create()?;
        // Another process may have been killed since this one's turn began.
        if file.metadata()?.len() > 0 {
            take_back(note, &io::read_to_string(&file)?).map_err(io::Error::other)?;
            file.set_len(0)?;
            file.rewind()?;
        }
        let mut intent = Self(file);
        intent.add(&plan).map(|()| intent)
    }

    /// Says that everything is staged, and renames may follow.
    pub(super) fn staged(&mut self, plan: &[PlannedStep]) -> io::Result<()> {
        let staged = |step: &PlannedStep| identity(&step.beside(step.staged.as_ref()?));
        self.add(&plan.iter().map(staged).collect::<Vec<_>>())
    }

    fn add(&mut self, line: &impl Serialize) -> io::Result<()> {
        self.0.write_all(&log::json_lines(&[line])?)
    }
}

impl Drop for Intent {
    fn drop(&mut self) {
        if let Err(error) = self.0.set_len(0) {
            tracing::warn!(%error, "cannot empty the note of a finished edit");
        }
    }
}

fn identity(path: &Path) -> Option<Identity> {
    let found = path.symlink_metadata().or_log("look at a file", path)?;
    Some((found.ino(), found.len(), found.mtime(), found.mtime_nsec()))
}

impl PlannedStep {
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

    /// Puts the path back as it was, unless someone has changed it since.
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
/// `home` is the handle's [home](crate::WorkspaceOptions::home). Blocks.
///
/// A session does this itself at its turn boundaries. Call it before you read or restore the files
/// of a session that is not open, as a rewind does. The session must not be running in any process,
/// though a call that it has left running is waited for.
///
/// # Errors
/// [`WorkspaceError::Io`] if a file cannot be put back, or the record of the call cannot be removed.
pub fn recover_edits(home: &Path, session: &SessionId) -> Result<(), WorkspaceError> {
    recover(&EditNote::in_home(home, session))
}

/// Takes back the call that a note describes, if there is one, and removes the note. Blocks.
pub(crate) fn recover(note: &EditNote) -> Result<(), WorkspaceError> {
    let Some(held) = note.open().or_log("open a note", note.path()) else { return Ok(()) };
    let text = io::read_to_string(&held.file).or_log("read a note", note.path());
    let Some(text) = text else { return Ok(()) };
    take_back(note, &text)?;
    held.remove().map_err(WorkspaceError::io(note.path()))
}

fn take_back(note: &EditNote, text: &str) -> Result<(), WorkspaceError> {
    // A line that is missing or torn was never acted on.
    let mut lines = log::whole_lines(text.as_bytes());
    let plan: Vec<PlannedStep> = list_in(lines.next());
    let written: Vec<Option<Identity>> = list_in(lines.next());
    if !plan.is_empty() {
        tracing::info!(session = %note.session, files = plan.len(), "recovering an edit that a crash cut short");
    }
    // A link may have been swapped in for one of the folders.
    let in_place = |step: &&PlannedStep| {
        let folder = Path::new(&step.target).parent();
        folder
            .filter(|folder| note.may_name(folder))
            .is_some_and(|folder| folder.canonicalize().is_ok_and(|real| real == folder))
    };
    if plan.last().is_some_and(|last| !last.is_done()) {
        for (step, written) in plan.iter().zip(written).rev().filter(|(step, _)| in_place(step)) {
            step.take_back(written).map_err(WorkspaceError::io(&step.target))?;
        }
    }
    for step in plan.iter().filter(in_place) {
        for name in step.staged.iter().chain([&step.backup]) {
            fs::remove_file(step.beside(name)).or_log("remove a scratch file", name);
        }
    }
    Ok(())
}

/// Empty if the line is missing or cannot be read.
fn list_in<T: DeserializeOwned>(line: Option<&[u8]>) -> Vec<T> {
    let Some(line) = line else { return Vec::new() };
    let parsed = serde_json::from_slice(line);
    parsed
        .inspect_err(|error| tracing::debug!(%error, "a note's line is damaged"))
        .unwrap_or_default()
}

#[cfg(all(target_os = "linux", not(moorline_portable)))]
#[test]
fn recovery_waits_for_a_call_that_is_still_running() {
    let (home, session) = (tempfile::tempdir().unwrap(), SessionId::from("s"));
    let folder = home.path().canonicalize().unwrap();
    let (target, staged) = (folder.join("a"), folder.join("staged"));
    let plan = [PlannedStep {
        target: target.clone().into(),
        staged: Some("staged".into()),
        backup: "backup".into(),
        existed: false,
    }];
    let intent = Intent::begin(&EditNote::in_home(&folder, &session), &plan).unwrap();
    fs::write(&staged, "new").unwrap();
    let waiter = format!("-> FLOCK  ADVISORY  WRITE {} ", std::process::id());
    let inode = format!(":{} ", intent.0.metadata().unwrap().ino());
    let is_waiting = || {
        fs::read_to_string("/proc/locks")
            .unwrap()
            .lines()
            .any(|line| line.contains(&waiter) && line.contains(&inode))
    };
    std::thread::scope(|scope| {
        let recovery = scope.spawn(|| recover_edits(&folder, &session));
        while !recovery.is_finished() && !is_waiting() {
            std::thread::yield_now();
        }
        fs::rename(&staged, &target).unwrap();
        drop(intent);
        recovery.join().unwrap().unwrap();
    });
    assert_eq!(fs::read_to_string(target).unwrap(), "new");
}
