//! The folders that a call's paths start from.

use std::path::PathBuf;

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
}

impl Place {
    /// An absolute folder, in which commands start too. Set the other fields directly.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        Self { shell_folder: folder.clone(), folder, home: None }
    }
}
