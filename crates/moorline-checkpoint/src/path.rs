//! Paths inside a checkpointed folder, as bytes.

use std::{
    borrow::Borrow,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A path below a folder, as bytes. It sorts after its ancestors; the folder itself is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RelPath(pub(crate) Vec<u8>);

impl RelPath {
    /// From names with `/` between them.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(bytes.into())
    }

    /// Its names, with `/` between them.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// `None` unless `path`, absolute or relative, is one that a checkpoint of `folder` may hold.
    pub(crate) fn inside(folder: &Path, path: &Path) -> Option<Self> {
        let mut inside = Self::default();
        for component in path.strip_prefix(folder).unwrap_or(path).components() {
            match component {
                Component::Normal(name) => inside = inside.join(name.as_bytes()),
                Component::CurDir => {}
                _ => return None,
            }
        }
        inside.is_safe().then_some(inside)
    }

    /// Whether it stays inside the folder, and out of any `.git`.
    pub(crate) fn is_safe(&self) -> bool {
        self.names().all(|name| !matches!(name, b"" | b"." | b"..") && !is_git(name))
    }

    pub(crate) fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it is `folder` or lies below it.
    pub fn is_within(&self, folder: &Self) -> bool {
        self.as_path().starts_with(folder.as_path())
    }

    /// The path of `name` in this folder.
    pub fn join(&self, name: &[u8]) -> Self {
        Self(if self.is_root() { name.into() } else { [&self.0, &b"/"[..], name].concat() })
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.0.split(|&byte| byte == b'/')
    }

    /// The parent and the last name.
    pub(crate) fn split(&self) -> (Self, &[u8]) {
        match self.0.iter().rposition(|&byte| byte == b'/') {
            Some(slash) => (Self(self.0[..slash].into()), &self.0[slash + 1..]),
            None => (Self::default(), &self.0),
        }
    }

    /// Outermost first, without the root and without itself.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> {
        let slashes = self.0.iter().enumerate().filter(|&(_, &byte)| byte == b'/');
        slashes.map(|(slash, _)| Self(self.0[..slash].into()))
    }

    /// The same bytes as a path.
    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub(crate) fn to_path_buf(&self) -> PathBuf {
        self.as_path().into()
    }
}

/// The first few of `paths`, for a message.
pub(crate) fn list(paths: impl ExactSizeIterator<Item = impl AsRef<Path>>) -> String {
    const SHOWN: usize = 10;
    let more = paths.len().saturating_sub(SHOWN);
    let names: Vec<_> = paths.take(SHOWN).map(|path| path.as_ref().display().to_string()).collect();
    if more == 0 { names.join(", ") } else { format!("{} and {more} more", names.join(", ")) }
}

/// Whether a name is `.git`, in any case, since some file systems ignore case.
pub(crate) fn is_git(name: &[u8]) -> bool {
    name.eq_ignore_ascii_case(b".git")
}

impl From<&Path> for RelPath {
    fn from(path: &Path) -> Self {
        Self(path.as_os_str().as_bytes().into())
    }
}

impl AsRef<Path> for RelPath {
    fn as_ref(&self) -> &Path {
        self.as_path()
    }
}

impl Borrow<[u8]> for RelPath {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

/// One character a byte, so that a name which is not UTF-8 survives JSON.
impl Serialize for RelPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.iter().copied().map(char::from).collect::<String>())
    }
}

impl<'de> Deserialize<'de> for RelPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes: Result<_, _> =
            String::deserialize(deserializer)?.chars().map(u8::try_from).collect();
        bytes.map(Self).map_err(serde::de::Error::custom)
    }
}
