//! The folders that a call's paths start from.

use std::path::{Path, PathBuf};

/// Where a call is made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Place {
    /// The task's folder, at which the paths of rules and actions start.
    pub folder: PathBuf,
    /// The folder that a command starts in.
    pub shell_folder: PathBuf,
    /// What `~` stands for.
    pub home: Option<PathBuf>,
    /// Set if the task works in a copy of the project.
    pub copy: Option<CopiedProject>,
}

/// A project and a private copy of it. A rule about a path in one is about the same path in the other.
#[derive(Clone, Debug)]
pub struct CopiedProject {
    original: PathBuf,
    copy: PathBuf,
}

impl CopiedProject {
    /// The tops of the two, as absolute paths with no links.
    pub fn new(original: impl Into<PathBuf>, copy: impl Into<PathBuf>) -> Self {
        Self { original: original.into(), copy: copy.into() }
    }

    /// The top of the project itself.
    pub fn original(&self) -> &Path {
        &self.original
    }

    /// The top of the copy.
    pub fn copy(&self) -> &Path {
        &self.copy
    }

    /// Where a path of the copy lies in the original. Any other path stays as it is.
    pub fn in_original(&self, path: &Path) -> PathBuf {
        match path.strip_prefix(&self.copy) {
            Ok(below) => self.original.iter().chain(below).collect(),
            Err(_) => path.to_owned(),
        }
    }
}

impl Place {
    /// An absolute folder, in which commands start too. Set the other fields directly.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        Self { shell_folder: folder.clone(), folder, home: None, copy: None }
    }
}
