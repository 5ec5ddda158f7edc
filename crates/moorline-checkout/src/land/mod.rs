//! Lands a task's changes: merges them into the project's files, or commits them on a branch.
//!
//! A [`Plan`] is worked out first, and may be checked in a [`Trial`]. It is then written to the journal, and only then
//! touches anything.

mod branch;
mod carry_out;
mod fate;
mod files;
mod hand_back;
mod plan;
mod resolved;
mod select;
mod trial;
mod uncommitted;
mod undo;

use std::path::{Path, PathBuf};

use moorline_checkpoint::{
    ChangeKind,
    trees::{Change, Id, RelPath, Trees},
};
pub use plan::Plan;
pub use trial::Trial;

use crate::{Checkout, CheckoutError, error::Result, git, journal::History};

/// How often a landing starts again because the destination has changed under it.
const ATTEMPTS: usize = 5;

/// What to land, and where.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LandOptions {
    paths: Vec<PathBuf>,
    branch: Option<String>,
    message: Option<String>,
    folder: Option<PathBuf>,
    session: Option<String>,
    after_cleaning: bool,
    dry_run: bool,
}

impl LandOptions {
    /// All of the changes, into the project's files. Neither HEAD nor the index is touched.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes only these paths and all below them. They are relative to the task's folder.
    pub fn paths(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.paths.extend(paths.into_iter().map(Into::into));
        self
    }

    /// Makes one commit on this branch instead, which starts at the checkout's first commit if it is new. If it is
    /// checked out, its files and index get the changes too.
    pub fn branch(self, name: impl Into<String>) -> Self {
        Self { branch: Some(name.into()), ..self }
    }

    /// Sets that commit's message.
    pub fn message(self, text: impl Into<String>) -> Self {
        Self { message: Some(text.into()), ..self }
    }

    /// Lands in another copy of the project's folder, such as a parent task's.
    pub fn into_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Names the checkpoint session whose work the writes are. Other sessions in that folder are told so.
    pub fn as_session(self, session: impl Into<String>) -> Self {
        Self { session: Some(session.into()), ..self }
    }

    /// Says that the task has run a command which can discard uncommitted work, such as `git checkout` or `git clean`. The
    /// files alone do not always show that. Where the task has written something in the place of such work, that is then
    /// a conflict, and not an edit.
    pub fn after_cleaning(self, after_cleaning: bool) -> Self {
        Self { after_cleaning, ..self }
    }

    /// Only says what would change.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }
}

/// What a landing or its undoing did, or would do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Landed {
    /// The files that changed at the destination.
    pub paths: Vec<LandedPath>,
    /// The branch, if it was one.
    pub branch: Option<String>,
    /// The commit that holds the changes, or that an undo has put the branch back at.
    pub commit: Option<String>,
    /// Where the outcome is not just the task's work: what was held back, or was not checked.
    pub warnings: Vec<String>,
    /// What else the user should know.
    pub notices: Vec<String>,
}

/// What a landing did to one file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LandedPath {
    /// Relative to the task's folder.
    pub path: PathBuf,
    /// What happened to it.
    pub kind: ChangeKind,
}

/// The changes to files and links among these.
pub(crate) fn of_files(changes: &[Change]) -> Vec<Change> {
    let of_file = |change: &Change| {
        let [old, new] =
            [change.old, change.new].map(|side| side.filter(|it| it.content().is_some()));
        (old != new).then(|| Change::new(change.path.clone(), old, new))
    };
    changes.iter().filter_map(of_file).collect()
}

fn differ(trees: &Trees, old: Id, new: Id) -> Result<bool> {
    Ok(!of_files(&trees.changes(old, new)?).is_empty())
}

impl Checkout {
    /// Merges what has changed up to the end of `task` into the destination, or changes nothing. What has landed there
    /// before does not land again. The folder is [put away](Self::put_away) once all of its changes have landed.
    ///
    /// # Errors
    /// [`CheckoutError::Conflicts`] if the destination has changed the same things, and [`CheckoutError::Stale`] if it keeps
    /// changing. Otherwise as [`plan`](Self::plan).
    pub fn land(&self, task: &str, options: &LandOptions) -> Result<Landed> {
        retrying(|| self.plan(task, options)?.commit())
    }

    /// Whether `task` is the latest here, and there are changes that have landed nowhere: in the folder, or only on
    /// another branch of its repository, on none, or in its stash.
    ///
    /// # Errors
    /// As [`join`](Self::join).
    pub fn has_unlanded(&self, task: &str) -> Result<bool> {
        let is_latest = self.tasks()?.last().is_some_and(|latest| latest == task);
        Ok(self.has_unlanded_files(task)? || (is_latest && !self.side_work().is_empty()))
    }

    fn side_work(&self) -> Vec<String> {
        let look = |folder: PathBuf| git::side_work(&folder, self.borrowed_objects());
        self.git_folder().map(look).unwrap_or_default()
    }

    fn has_unlanded_files(&self, task: &str) -> Result<bool> {
        let mut open = self.open()?;
        if open.history.latest().is_none_or(|latest| latest.task != task) {
            return Ok(false);
        }
        open.save_latest()?;
        let History { base, tree, unsaved, done, pending, .. } = &open.history;
        let landed = done.iter().filter(|done| done.moves_base).map(|done| done.landing.base_after);
        for base in landed.rev().chain([*base]) {
            if !differ(&open.trees, base, *tree)? {
                return Ok(pending.is_some() || !unsaved.is_empty());
            }
        }
        Ok(true)
    }

    /// The files that have changed up to the end of `task`, whether they have landed or not.
    ///
    /// # Errors
    /// [`CheckoutError::Refused`] if `task` has not joined. Otherwise as [`tasks`](Self::tasks).
    pub fn changed_paths(&self, task: &str) -> Result<Vec<PathBuf>> {
        let open = self.open()?;
        let tree = open.history.members[open.member(task)?].tree();
        Ok(self.all_shown(
            of_files(&open.trees.changes(open.history.base, tree)?).iter().map(|it| &it.path),
        ))
    }

    /// The task whose changes land for `task`: itself, or the last one that they were [handed back](Plan::hand_back) to.
    ///
    /// # Errors
    /// [`CheckoutError::Refused`] if `task` has not joined, or that other task has been deleted and `task` is not the newest.
    /// Otherwise as [`tasks`](Self::tasks).
    pub fn resolver_of(&self, task: &str) -> Result<String> {
        let open = self.open()?;
        Ok(open.history.stand_in(open.member(task)?)?.task.clone())
    }

    /// From the top to the task's folder.
    pub(crate) fn prefix(&self) -> &Path {
        self.folder().strip_prefix(&self.top).unwrap_or("".as_ref())
    }

    /// A path from the top, as seen from the task's folder.
    pub(crate) fn shown(&self, path: &RelPath) -> PathBuf {
        let (mut prefix, mut up) = (self.prefix(), PathBuf::new());
        loop {
            match path.as_path().strip_prefix(prefix) {
                Ok(rest) => return up.join(rest),
                Err(_) => (prefix, up) = (prefix.parent().unwrap_or("".as_ref()), up.join("..")),
            }
        }
    }

    fn all_shown<'a>(&self, paths: impl IntoIterator<Item = &'a RelPath>) -> Vec<PathBuf> {
        paths.into_iter().map(|path| self.shown(path)).collect()
    }

    fn landed_paths(&self, changes: &[Change]) -> Vec<LandedPath> {
        changes
            .iter()
            .map(|it| LandedPath { path: self.shown(&it.path), kind: it.kind() })
            .collect()
    }
}

fn retrying(attempt: impl Fn() -> Result<Landed>) -> Result<Landed> {
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err(CheckoutError::Stale) => {
                tracing::debug!("the destination has changed; merging again")
            }
            outcome => return outcome,
        }
    }
    attempt()
}
