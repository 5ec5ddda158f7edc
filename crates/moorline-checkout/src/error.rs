//! The crate's error type, and helpers that turn the errors of the system and of git2 into it.

use std::{
    error::Error,
    io,
    path::{Path, PathBuf},
};

use moorline_checkpoint::CheckpointError;

pub(crate) type Result<T, E = CheckoutError> = std::result::Result<T, E>;

/// Why a folder was not made, or changes did not land.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckoutError {
    /// The task and someone else have changed the same things. Nothing was touched.
    #[error("the changes conflict with others in {}, so nothing was touched", list(.0))]
    Conflicts(Vec<PathBuf>),
    /// The task's changes to these files cannot be parted from work that the user had not committed when it began, so
    /// they cannot land on a branch that lacks that work. Nothing was touched.
    #[error("the commit would hold work that had not been committed, in {}, so nothing was touched", list(.0))]
    Uncommitted(Vec<PathBuf>),
    /// The destination has changed since the [plan](crate::Plan) was made. Make another.
    #[error("the destination kept changing while the changes were landing; try again")]
    Stale,
    /// What was asked for cannot be done, for this reason. Nothing was touched.
    #[error("{0}")]
    Refused(String),
    /// A revision, a branch's name or a path is not one.
    #[error("{0}")]
    Invalid(String),
    /// A file or folder could not be read or written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        #[source]
        cause: io::Error,
    },
    /// A repository could not be read or written.
    #[error("git: {0}")]
    Git(#[source] Box<dyn Error + Send + Sync>),
    /// A checkpoint could not be saved or read.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
}

/// The first few of `paths`, for a message.
pub(crate) fn list(paths: &[impl AsRef<Path>]) -> String {
    const SHOWN: usize = 10;
    let names: Vec<_> =
        paths.iter().take(SHOWN).map(|it| it.as_ref().display().to_string()).collect();
    match paths.len().saturating_sub(SHOWN) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}

pub(crate) fn refused<T>(why: impl ToString) -> Result<T> {
    Err(CheckoutError::Refused(why.to_string()))
}

pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
    /// `None` if the file does not exist.
    fn if_present(self, path: &Path) -> Result<Option<T>>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| CheckoutError::Io { path: path.into(), cause })
    }

    fn if_present(self, path: &Path) -> Result<Option<T>> {
        match self {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some).at(path),
        }
    }
}

/// A method rather than `From`, to keep git2 out of the public API.
pub(crate) trait InGit<T> {
    fn in_git(self) -> Result<T>;
    /// `None` if git does not know what was asked for.
    fn if_known(self) -> Result<Option<T>>;
}

impl<T> InGit<T> for Result<T, git2::Error> {
    fn in_git(self) -> Result<T> {
        self.map_err(|error| CheckoutError::Git(error.into()))
    }

    fn if_known(self) -> Result<Option<T>> {
        use git2::ErrorCode::{NotFound, UnbornBranch};
        match self {
            Err(error) if matches!(error.code(), NotFound | UnbornBranch) => Ok(None),
            other => other.map(Some).in_git(),
        }
    }
}
