use std::{fmt, path::PathBuf};

use crate::{ChangeKind, Skipped};

/// How to rewind or undo.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct RewindOptions {
    pub(super) force: bool,
    pub(super) dry_run: bool,
}

impl RewindOptions {
    /// Whether it only reports.
    #[doc(hidden)]
    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }

    /// Stops at any conflict.
    pub fn new() -> Self {
        Self::default()
    }

    /// Overwrites what others have changed since. After a rewind, an undo brings that back too.
    pub fn force(mut self, force: bool) -> Self {
        self.force = force;
        self
    }

    /// Only says what would happen.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.dry_run = dry_run;
        self
    }
}

/// Something that a rewind would restore, and that someone else has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conflict {
    /// A path, relative to the folder.
    Path(PathBuf),
    /// `HEAD`, `index` or the full name of a branch.
    Git(String),
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Git(item) => write!(f, "git {item}"),
        }
    }
}

/// What a rewind did to one path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathChange {
    /// Relative to the folder.
    pub path: PathBuf,
    /// What the rewind did, which is the reverse of what the agent did.
    pub kind: ChangeKind,
}

/// What a rewind or an undo did, or would do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RewindReport {
    /// The turn before which the rewind stops.
    pub to_turn: u32,
    /// The files and folders.
    pub paths: Vec<PathChange>,
    /// Which of `HEAD`, `index` and the branches moved.
    pub git: Vec<String>,
    /// The conflicts that were overwritten by force.
    pub forced: Vec<Conflict>,
    /// What the checkpoints left out, and so was not touched.
    pub skipped: Vec<Skipped>,
    /// What else the user should know.
    pub notes: Vec<String>,
}

/// A rewind or an undo, in words for the model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RewindNote {
    /// When it happened, in milliseconds since 1970.
    pub at_ms: u64,
    /// What happened, and to which paths.
    pub text: String,
}
