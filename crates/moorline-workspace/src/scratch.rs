//! Makes a session's `$TMPDIR`, which also holds the whole of its long outputs.

use std::{
    collections::VecDeque,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{WorkspaceError, environment::Variables, error::Optional, setup::Setup};

const MAX_SAVED_OUTPUTS: usize = 32;

/// A private folder, by a path with no links.
pub(crate) fn temp_folder(environment: &Variables) -> Result<TempDir, WorkspaceError> {
    let named = environment.get("TMPDIR").map(Path::new).filter(|parent| parent.is_dir());
    let parent = named.unwrap_or(Path::new("/tmp"));
    let mut builder = tempfile::Builder::new();
    builder.prefix("moorline-").permissions(Permissions::from_mode(0o700));
    parent
        .canonicalize()
        .and_then(|real| builder.tempdir_in(real))
        .map_err(WorkspaceError::io(parent))
}

/// Made when it is first needed. All of its methods block.
pub(crate) struct Scratch {
    setup: Arc<Setup>,
    folder: Mutex<Option<TempDir>>,
    outputs: Mutex<VecDeque<PathBuf>>,
}

impl Scratch {
    pub(crate) fn new(setup: Arc<Setup>) -> Self {
        Self { setup, folder: Mutex::default(), outputs: Mutex::default() }
    }

    pub(crate) fn path(&self) -> Result<PathBuf, WorkspaceError> {
        let mut slot = self.folder.lock();
        let folder = match slot.take() {
            // Something may have cleaned the system's temp folder.
            Some(folder) if folder.path().is_dir() => folder,
            _ => temp_folder(&self.setup.options.environment)?,
        };
        Ok(slot.insert(folder).path().to_owned())
    }

    pub(crate) fn path_if_made(&self) -> Option<PathBuf> {
        self.folder.lock().as_ref().map(|folder| folder.path().to_owned())
    }

    /// A new file for the whole of an output. The oldest makes room for it.
    pub(crate) fn create_output(&self) -> io::Result<(File, PathBuf)> {
        let folder = self.path().map_err(io::Error::other)?;
        let file = tempfile::Builder::new().prefix("output-").suffix(".txt").tempfile_in(folder)?;
        let (file, path) = file.keep()?;
        let mut outputs = self.outputs.lock();
        outputs.push_back(path.clone());
        if outputs.len() > MAX_SAVED_OUTPUTS
            && let Some(oldest) = outputs.pop_front()
        {
            fs::remove_file(&oldest).or_log("remove a saved output", &oldest);
        }
        Ok((file, path))
    }

    pub(crate) fn remove(&self) {
        if let Some(folder) = self.folder.lock().take() {
            let path = folder.path().to_owned();
            folder.close().or_log("remove a temp folder", path);
        }
    }
}
