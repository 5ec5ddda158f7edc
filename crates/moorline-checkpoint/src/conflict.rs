//! What stops a rewind.

use std::{fmt, path::PathBuf};

/// Something that a rewind would restore, and that someone else has changed, or may have.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conflict {
    /// A path, relative to the folder.
    Path(PathBuf),
    /// `HEAD`, `index`, `operation in progress` or the full name of a branch.
    Git(String),
    /// A path that changed at a time when the agent and someone else may both have been at work.
    Unsure(PathBuf),
    /// The same for a part of git's state.
    UnsureGit(String),
}

impl Conflict {
    /// Whether it is only in doubt whose change it is.
    pub fn is_unsure(&self) -> bool {
        matches!(self, Self::Unsure(_) | Self::UnsureGit(_))
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) | Self::Unsure(path) => path.display().fmt(f),
            Self::Git(item) | Self::UnsureGit(item) => write!(f, "git {item}"),
        }
    }
}
