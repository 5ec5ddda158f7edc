//! What may be searched, and how it is walked.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use ignore::{DirEntry, WalkBuilder};
use rustix::fs::{Mode, OFlags};

use crate::SearchError;

/// What may be searched: a root, less what is excluded. Results name paths from the root.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Scope {
    root: PathBuf,
    start: PathBuf,
    excluded: Vec<PathBuf>,
}

/// Which of the files that are usually passed over a walk visits.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Visibility {
    pub(crate) hidden: bool,
    pub(crate) ignored: bool,
}

impl Scope {
    /// Everything under `root`.
    ///
    /// # Errors
    /// [`SearchError::Io`] if `root` does not exist.
    pub fn new(root: impl AsRef<Path>) -> Result<Self, SearchError> {
        let root = root.as_ref().canonicalize().map_err(SearchError::io(root.as_ref()))?;
        Ok(Self { start: root.clone(), root, excluded: Vec::new() })
    }

    /// Leaves out a file or folder, which need not exist yet. A relative one starts at the root.
    pub fn exclude(mut self, path: impl AsRef<Path>) -> Self {
        let path = self.root.join(path);
        self.excluded.push(path.canonicalize().unwrap_or(path));
        self
    }

    /// Looks only in one file or folder of the scope, even if that is hidden or ignored.
    ///
    /// # Errors
    /// [`SearchError::Io`] if it does not exist, and [`SearchError::OutOfScope`] if it lies outside the root or is
    /// excluded.
    pub fn within(mut self, path: impl AsRef<Path>) -> Result<Self, SearchError> {
        self.start = self.resolve(path.as_ref())?;
        Ok(self)
    }

    /// The root, with its links resolved.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The real path of something that exists in the scope.
    pub(crate) fn resolve(&self, path: &Path) -> Result<PathBuf, SearchError> {
        let real = self.root.join(path).canonicalize().map_err(SearchError::io(path))?;
        if real.starts_with(&self.root) && !is_under(&real, &self.excluded) {
            Ok(real)
        } else {
            Err(SearchError::OutOfScope(path.into()))
        }
    }

    pub(crate) fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.root).unwrap_or(path)
    }

    /// The `.git` of the repository that the scope lies in.
    pub(crate) fn dot_git(&self) -> Option<PathBuf> {
        self.start.ancestors().map(|folder| folder.join(".git")).find(|git| git.exists())
    }

    pub(crate) fn walk(
        &self,
        visibility: Visibility,
        wanted: impl Fn(&DirEntry) -> bool + Send + Sync + 'static,
    ) -> WalkBuilder {
        let overlaps =
            |path: &&PathBuf| path.starts_with(&self.start) || self.start.starts_with(path);
        let excluded: Vec<_> = self.excluded.iter().filter(overlaps).cloned().collect();
        let in_repository = self.dot_git().is_some();
        let mut walk = WalkBuilder::new(&self.start);
        walk.standard_filters(!visibility.ignored)
            .hidden(!visibility.hidden)
            .git_global(false)
            // With no repository, the tree's own `.gitignore` files still count, but none from above it.
            .require_git(in_repository)
            .parents(!visibility.ignored && (in_repository || self.start != self.root))
            .filter_entry(move |entry| {
                entry.file_name() != ".git" && !is_under(entry.path(), &excluded) && wanted(entry)
            });
        walk
    }
}

fn is_under(path: &Path, folders: &[PathBuf]) -> bool {
    folders.iter().any(|folder| path.starts_with(folder))
}

pub(crate) fn is_file(entry: &DirEntry) -> bool {
    entry.file_type().is_some_and(|kind| kind.is_file())
}

pub(crate) fn is_folder(entry: &DirEntry) -> bool {
    entry.file_type().is_some_and(|kind| kind.is_dir())
}

/// Opens a real path. A link swapped in since it was listed fails, and a pipe does not block.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    let flags =
        OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    #[cfg(all(target_os = "linux", not(moorline_portable)))]
    {
        use rustix::{
            fs::{CWD, ResolveFlags, openat2},
            io::Errno,
        };
        match openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            // An old kernel, or a container that filters the call.
            Err(Errno::NOSYS | Errno::PERM) => {}
            opened => return Ok(opened?.into()),
        }
    }
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}
