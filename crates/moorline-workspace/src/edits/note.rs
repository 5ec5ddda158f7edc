//! Finds and locks the file in which a session notes a `files` call that is under way, for the next process to recover.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_backend::SessionId;
use rustix::{
    fs::{AtFlags, Mode, OFlags, openat, unlinkat},
    process::geteuid,
};

use crate::{WorkspaceError, config::sha256_hex, confine::Confinement, error::Optional};

/// How often a note is opened again because another process has just removed it or its folder.
const MAX_ATTEMPTS: usize = 100;

/// The folder in the system's temp folder that all of a user's workspaces with a temporary home share.
pub(crate) struct EditNoteFolder(PathBuf);

impl EditNoteFolder {
    /// Fails if something else has taken its name. It is created by the first edit.
    pub(crate) fn under(temp: &Path) -> Result<Self, WorkspaceError> {
        let path = temp.join(format!("moorline-edits-{}", geteuid().as_raw()));
        match open_private(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(WorkspaceError::io(path)(error))
            }
            _ => Ok(Self(path)),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn note(self: &Arc<Self>, place: &Confinement, session: &SessionId) -> EditNote {
        let key = [place.root.as_os_str().as_bytes(), session.as_str().as_bytes()].join(&0);
        EditNote {
            folder: self.0.clone(),
            name: file_name(&key),
            session: session.clone(),
            shared: Some(Arc::clone(self)),
            limit: place.confined.then(|| place.root.clone()),
        }
    }
}

impl Drop for EditNoteFolder {
    fn drop(&mut self) {
        // It stays while it holds another workspace's note.
        fs::remove_dir(&self.0).or_log("remove the folder of notes", &self.0);
    }
}

/// Opens a folder only if it is this user's alone. Anyone can put a folder or a link in the temp folder, and a note
/// says which files to replace.
fn open_private(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let found = folder.metadata()?;
    match found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0 {
        true => Ok(folder),
        false => Err(io::Error::other("it is not private to this user")),
    }
}

fn file_name(key: &[u8]) -> String {
    format!("{}.v1", sha256_hex(key))
}

/// The place of one session's note. Its methods block.
pub(crate) struct EditNote {
    folder: PathBuf,
    name: String,
    pub(super) session: SessionId,
    /// Set unless it is in the home. Held so that the folder is removed after the note.
    shared: Option<Arc<EditNoteFolder>>,
    /// The folder outside which it is not believed.
    limit: Option<PathBuf>,
}

/// An open note. Its lock tells a call that is still running from one that a crash cut short.
pub(super) struct OpenNote<'a> {
    pub(super) file: File,
    folder: File,
    name: &'a str,
}

impl OpenNote<'_> {
    pub(super) fn remove(self) -> io::Result<()> {
        Ok(unlinkat(&self.folder, self.name, AtFlags::empty())?)
    }

    fn is_removed(&self) -> io::Result<bool> {
        Ok(self.file.metadata()?.nlink() == 0)
    }
}

impl EditNote {
    pub(crate) fn in_home(home: &Path, session: &SessionId) -> Self {
        Self {
            folder: home.join("edits"),
            name: file_name(session.as_str().as_bytes()),
            session: session.clone(),
            shared: None,
            limit: None,
        }
    }

    pub(super) fn path(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    /// Whether recovery may touch files in `folder`. A shell that can write in the temp folder could forge a note, and
    /// must gain nothing by it.
    pub(super) fn may_name(&self, folder: &Path) -> bool {
        self.limit.as_ref().is_none_or(|limit| folder.starts_with(limit))
    }

    /// Opens and locks it, if it exists.
    pub(super) fn open(&self) -> io::Result<OpenNote<'_>> {
        self.open_locked(OFlags::RDONLY)
    }

    /// Opens and locks it for writing, and leaves what it holds.
    pub(super) fn create(&self) -> io::Result<File> {
        for _ in 0..MAX_ATTEMPTS {
            match self.open_locked(OFlags::RDWR | OFlags::CREATE) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
                }
                opened => return opened.map(|note| note.file),
            }
        }
        Err(ErrorKind::NotFound.into())
    }

    /// Removes the note once a turn or a session is over. One that is not empty belongs to a call that is still
    /// finishing.
    pub(crate) fn remove_if_empty(&self) {
        let removed = self.open_unlocked(OFlags::RDONLY).and_then(|note| {
            let is_in_use = matches!(note.file.try_lock(), Err(fs::TryLockError::WouldBlock));
            match is_in_use || note.is_removed()? || note.file.metadata()?.len() > 0 {
                true => Ok(()),
                false => note.remove(),
            }
        });
        removed.or_log("remove a note", self.path());
    }

    fn open_locked(&self, flags: OFlags) -> io::Result<OpenNote<'_>> {
        let note = self.open_unlocked(flags)?;
        note.file.lock().or_log("lock a note", self.path());
        // Two programs may have the same root and session id, and so take turns at one note.
        if note.is_removed()? { Err(ErrorKind::NotFound.into()) } else { Ok(note) }
    }

    fn open_unlocked(&self, flags: OFlags) -> io::Result<OpenNote<'_>> {
        let folder = if self.shared.is_some() {
            open_private(&self.folder)
        } else {
            File::open(&self.folder)
        }?;
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = openat(&folder, &self.name, flags, Mode::RUSR | Mode::WUSR)?.into();
        Ok(OpenNote { file, folder, name: &self.name })
    }
}

impl Drop for EditNote {
    fn drop(&mut self) {
        // A program need not end its sessions, and nothing else would clear this away.
        if self.shared.is_some() {
            self.remove_if_empty();
        }
    }
}
