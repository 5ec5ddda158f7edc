//! Keeps the file tools inside a root.
//!
//! A path is first resolved to one with no links in it, and judged. The I/O then goes through
//! directory handles opened without following links, so a link swapped in after the check fails.

use std::{
    ffi::OsStr,
    fmt,
    fs::{self, File},
    io,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use cap_std::{ambient_authority, fs::Dir};
use rustix::fs::{Mode, OFlags, openat};

use crate::{WorkspaceError, config::PROJECT_CONFIGURATION};

const MAX_LINKS: u32 = 40;

#[cfg(all(target_os = "linux", not(moorline_portable)))]
const TRAVERSE: OFlags = OFlags::PATH;
#[cfg(any(not(target_os = "linux"), moorline_portable))]
const TRAVERSE: OFlags = OFlags::RDONLY;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum PathError {
    #[error("the path is empty")]
    Empty,
    #[error("{0} is outside the workspace")]
    Outside(PathBuf),
    #[error("{0} goes through a symlink whose target is missing")]
    Dangling(PathBuf),
    #[error("{0} goes through a loop of symlinks")]
    Loop(PathBuf),
    #[error("{0} is private to Moorline or to the user")]
    Hidden(PathBuf),
    #[error("{0} is git, hook or MCP configuration, which this tool does not write")]
    Protected(PathBuf),
}

/// Where a session's file tools may go. All of these paths are free of links.
#[derive(Clone)]
pub(crate) struct Confinement {
    pub(crate) root: PathBuf,
    /// Where relative paths start.
    pub(crate) folder: PathBuf,
    pub(crate) confined: bool,
    pub(crate) hidden: Arc<[PathBuf]>,
    /// What may not be written, beyond what is known by its name.
    pub(crate) protected: Arc<[PathBuf]>,
    /// A second folder that is open to them.
    pub(crate) scratch: Option<PathBuf>,
}

/// An absolute path with no links above its last name, which a [`Confinement`] has admitted.
#[derive(Clone, Debug)]
pub(crate) struct ConfinedPath {
    real: PathBuf,
    given: PathBuf,
}

/// What a path means if its last name is a link.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LastLink {
    /// What the link leads to.
    Follow,
    /// The link itself, as for deleting or moving it.
    Keep,
}

impl Confinement {
    pub(crate) fn within(root: PathBuf) -> Self {
        Self {
            folder: root.clone(),
            root,
            confined: true,
            hidden: Arc::default(),
            protected: Arc::default(),
            scratch: None,
        }
    }

    pub(crate) fn resolve(&self, given: &Path) -> Result<ConfinedPath, PathError> {
        self.admit(given, LastLink::Follow)
    }

    /// As [`resolve`](Self::resolve), and refuses the configuration that can make a program run.
    pub(crate) fn resolve_for_write(
        &self,
        given: &Path,
        last_link: LastLink,
    ) -> Result<ConfinedPath, PathError> {
        let path = self.admit(given, last_link)?;
        let named = |path: &Path| is_configuration(path.strip_prefix(&self.root).unwrap_or(path));
        let linked = |name: &&str| {
            let link = self.root.join(name);
            link.exists() && path.real.starts_with(real_path(&link))
        };
        let is_listed = self.protected.iter().any(|protected| path.real.starts_with(protected));
        if is_listed
            || named(&path.real)
            || PROJECT_CONFIGURATION.iter().chain(&[".git"]).any(linked)
        {
            return Err(PathError::Protected(given.into()));
        }
        Ok(path)
    }

    fn admit(&self, given: &Path, last_link: LastLink) -> Result<ConfinedPath, PathError> {
        if given.as_os_str().is_empty() {
            return Err(PathError::Empty);
        }
        let mut walk = Walk { real: self.folder.clone(), links: 0, dangling: false };
        match given.file_name().zip(given.parent()).filter(|_| last_link == LastLink::Keep) {
            Some((name, parent)) => {
                walk.descend(parent);
                walk.real.push(name);
            }
            None => walk.descend(given),
        }
        // A root that itself lies in a hidden folder is meant to be used.
        let hides = |hidden: &PathBuf| {
            walk.real.starts_with(hidden)
                && !(walk.real.starts_with(&self.root)
                    && self.root.starts_with(hidden)
                    && self.root != *hidden)
        };
        let in_scratch =
            self.scratch.as_ref().is_some_and(|scratch| walk.real.starts_with(scratch));
        let refusal = if walk.links > MAX_LINKS {
            PathError::Loop
        } else if self.confined && !walk.real.starts_with(&self.root) && !in_scratch {
            PathError::Outside
        } else if walk.dangling {
            PathError::Dangling
        } else if walk.real.starts_with("/proc") || self.hidden.iter().any(hides) {
            PathError::Hidden
        } else {
            return Ok(ConfinedPath { real: walk.real, given: given.into() });
        };
        Err(refusal(given.into()))
    }
}

/// Whether a path is in git's, a hook's or an MCP server's configuration. It may be at any depth, since a subfolder may
/// be opened as a workspace later, and in any case, since some file systems ignore case.
fn is_configuration(path: &Path) -> bool {
    let path = format!("/{}/", path.to_string_lossy().to_lowercase());
    PROJECT_CONFIGURATION.iter().chain(&[".git"]).any(|name| path.contains(&format!("/{name}/")))
        || path.ends_with("/.moorline/")
        || path.ends_with("/.claude/")
}

/// Resolves a path name by name, following its links.
struct Walk {
    real: PathBuf,
    links: u32,
    dangling: bool,
}

impl Walk {
    fn descend(&mut self, path: &Path) {
        let in_link = false;
        self.descend_from(path, in_link);
    }

    /// `in_link` says that `path` is the target of a link, so that a missing name makes that link dangle.
    fn descend_from(&mut self, path: &Path, in_link: bool) {
        for component in path.components() {
            match component {
                _ if self.links > MAX_LINKS => return,
                Component::CurDir => {}
                Component::ParentDir => drop(self.real.pop()),
                name => {
                    self.real.push(name);
                    match fs::read_link(&self.real) {
                        Ok(target) => {
                            self.links += 1;
                            self.real.pop();
                            let in_link = true;
                            self.descend_from(&target, in_link);
                        }
                        Err(error) => {
                            self.dangling |= in_link && error.kind() == io::ErrorKind::NotFound
                        }
                    }
                }
            }
        }
    }
}

/// An absolute path with its links resolved, whether or not it exists.
pub(crate) fn real_path(path: &Path) -> PathBuf {
    let mut walk = Walk { real: PathBuf::new(), links: 0, dangling: false };
    walk.descend(&std::path::absolute(path).unwrap_or_else(|_| path.into()));
    walk.real
}

pub(crate) fn real_folder(path: &Path) -> Result<PathBuf, WorkspaceError> {
    let real = path.canonicalize().and_then(|real| match real.is_dir() {
        true => Ok(real),
        false => Err(io::ErrorKind::NotADirectory.into()),
    });
    real.map_err(|cause| WorkspaceError::Folder { path: path.into(), cause })
}

impl ConfinedPath {
    pub(crate) fn real(&self) -> &Path {
        &self.real
    }

    pub(crate) fn name(&self) -> &OsStr {
        self.real.file_name().unwrap_or(OsStr::new("."))
    }

    pub(crate) fn open_parent(&self) -> io::Result<Dir> {
        self.open_parent_with(|_, _| Err(io::ErrorKind::NotFound.into()))
    }

    /// `missing` is called for each folder on the way that does not exist, and may create it.
    pub(crate) fn open_parent_with(
        &self,
        mut missing: impl FnMut(&Dir, &OsStr) -> io::Result<()>,
    ) -> io::Result<Dir> {
        // One call does it where all is well. The walk below finds out what is wrong, and serves older kernels.
        #[cfg(all(target_os = "linux", not(moorline_portable)))]
        if let Some(Ok(parent)) = self.real.parent().map(open_without_links) {
            return Ok(parent);
        }
        let mut folder = Dir::open_ambient_dir("/", ambient_authority())?;
        for name in self.real.parent().into_iter().flatten().skip(1) {
            folder = match enter(&folder, name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    missing(&folder, name)?;
                    enter(&folder, name)?
                }
                entered => entered?,
            };
        }
        Ok(folder)
    }

    pub(crate) fn open_folder(&self) -> io::Result<Dir> {
        enter(&self.open_parent()?, self.name())
    }

    pub(crate) fn open_file(&self) -> io::Result<File> {
        // Without NONBLOCK, opening a pipe would wait for a writer.
        let flags =
            OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = File::from(openat(self.open_parent()?, self.name(), flags, Mode::empty())?);
        match file.metadata()?.file_type() {
            kind if kind.is_file() => Ok(file),
            kind if kind.is_dir() => Err(io::Error::other("it is a folder; use `list`")),
            _ => Err(io::Error::other("it is not a regular file")),
        }
    }
}

#[cfg(all(target_os = "linux", not(moorline_portable)))]
fn open_without_links(folder: &Path) -> io::Result<Dir> {
    use rustix::fs::{CWD, ResolveFlags, openat2};
    let flags = TRAVERSE | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(Dir::from(openat2(CWD, folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?))
}

fn enter(folder: &Dir, name: &OsStr) -> io::Result<Dir> {
    let flags = TRAVERSE | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(Dir::from(openat(folder, name, flags, Mode::empty())?))
}

impl fmt::Display for ConfinedPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.given.display().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_swapped_in_after_the_check_gains_nothing() {
        let temp = tempfile::tempdir().unwrap();
        let top = temp.path().canonicalize().unwrap();
        for folder in ["root/sub", "outside"] {
            fs::create_dir_all(top.join(folder)).unwrap();
            fs::write(top.join(folder).join("f"), "").unwrap();
        }
        let path = Confinement::within(top.join("root")).resolve(Path::new("sub/f")).unwrap();
        path.open_file().unwrap();

        fs::remove_file(top.join("root/sub/f")).unwrap();
        symlink(top.join("outside/f"), top.join("root/sub/f")).unwrap();
        path.open_file().unwrap_err();

        fs::remove_dir_all(top.join("root/sub")).unwrap();
        symlink(top.join("outside"), top.join("root/sub")).unwrap();
        path.open_file().unwrap_err();
        path.open_parent().unwrap_err();
    }
}
