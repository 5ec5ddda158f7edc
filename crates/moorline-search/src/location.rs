//! Places in source files, and reading those files.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
};

use crate::{content::excerpt, scope};

/// A larger source file is not read. Nearly all such files are generated.
const MAX_SOURCE_BYTES: u64 = 2 << 20;

/// A place in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// Counts from 1.
    pub line: u32,
    /// Counts characters, from 1.
    pub column: u32,
}

/// A place in a tree, with the line that stands there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Location {
    /// From the root.
    pub path: PathBuf,
    /// Where in the file.
    pub position: Position,
    /// The line, trimmed, and cut to 400 bytes if it is longer.
    pub text: String,
}

impl Location {
    /// `number` counts lines from 0, and `offset` is in bytes of `line`.
    pub(crate) fn new(path: &Path, number: u32, line: &str, offset: usize) -> Self {
        let before = line.char_indices().take_while(|(at, _)| *at < offset).count();
        Self {
            path: path.into(),
            position: Position { line: number.saturating_add(1), column: before as u32 + 1 },
            text: excerpt(line.as_bytes(), || offset).trim().into(),
        }
    }
}

/// Reads a source file by its real path, without its byte-order mark.
pub(crate) fn read_source(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    scope::open(path)?.take(MAX_SOURCE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_SOURCE_BYTES {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is over 2 MiB"));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// As [`read_source`], for a file that an answer can do without.
pub(crate) fn source_if_readable(path: &Path) -> Option<String> {
    read_source(path).inspect_err(|error| tracing::debug!(?path, %error, "cannot read")).ok()
}
