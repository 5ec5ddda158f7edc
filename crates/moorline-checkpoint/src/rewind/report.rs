//! The options of a rewind, and its report.

use std::path::PathBuf;

use crate::{
    change::{Change, ChangeKind},
    conflict::Conflict,
    entry::Skipped,
    ledger::Rewinding,
};

/// How to rewind or undo.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct RewindOptions {
    pub(super) force: bool,
    pub(super) dry_run: bool,
    pub(super) skip_unsure: bool,
}

impl RewindOptions {
    /// Whether it only reports what would change, and touches nothing.
    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }

    /// Stops at any conflict.
    pub fn new() -> Self {
        Self::default()
    }

    /// Overwrites what others have changed since, and takes back what is unsure. An undo brings that back; after a forced
    /// undo, a redo does.
    pub fn force(mut self, force: bool) -> Self {
        self.force = force;
        self
    }

    /// Takes what is unsure for someone else's, and so leaves it alone.
    pub fn skip_unsure(mut self, skip_unsure: bool) -> Self {
        self.skip_unsure = skip_unsure;
        self
    }

    /// Only says what would happen.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.dry_run = dry_run;
        self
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
    /// Which of `HEAD`, `index`, the operation in progress and the branches moved.
    pub git: Vec<String>,
    /// The conflicts that were overwritten by force.
    pub forced: Vec<Conflict>,
    /// What the agent touched that the checkpoints left out, and so stays as it is.
    pub skipped: Vec<Skipped>,
    /// What else the user should know.
    pub notes: Vec<String>,
    /// Some of the agent's changes were never recorded or cannot be reversed, and stay. The notes say which.
    pub incomplete: bool,
    /// It reversed an undo.
    pub redo: bool,
}

impl RewindReport {
    pub(super) fn of(rewinding: &Rewinding, changes: &[Change]) -> Self {
        let paths =
            changes.iter().filter(|change| change.old != change.new).map(|change| PathChange {
                path: change.path.to_path_buf(),
                kind: ChangeKind::of(change.old, change.new),
            });
        Self {
            to_turn: rewinding.to_turn,
            paths: paths.collect(),
            git: rewinding.git.items.iter().map(|change| change.item.clone()).collect(),
            redo: rewinding.redo,
            ..Self::default()
        }
    }

    /// Adds what was done first, to complete an interrupted rewind.
    pub(super) fn after(mut self, earlier: Self) -> Self {
        self.paths.splice(0..0, earlier.paths);
        self.git.splice(0..0, earlier.git);
        self.notes.splice(0..0, earlier.notes);
        self
    }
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
