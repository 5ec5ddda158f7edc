//! The error that names a file, a line and a column.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

/// What is wrong with a file. It displays as `FILE:LINE:COLUMN: CAUSE`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ConfigError {
    /// The file.
    pub path: PathBuf,
    /// The line, from 1, unless the trouble is with the whole file.
    pub line: Option<usize>,
    /// The column in characters, from 1.
    pub column: Option<usize>,
    /// The cause.
    pub message: String,
}

impl ConfigError {
    /// Trouble with a file as a whole.
    pub fn new(path: impl Into<PathBuf>, message: impl fmt::Display) -> Self {
        Self { path: path.into(), line: None, column: None, message: message.to_string() }
    }

    /// Places the trouble at a byte offset in the file's text.
    #[must_use]
    pub fn at(mut self, text: &str, offset: usize) -> Self {
        let before = &text[..text.floor_char_boundary(offset)];
        self.line = Some(before.matches('\n').count() + 1);
        self.column = Some(before.chars().rev().take_while(|&c| c != '\n').count() + 1);
        self
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        for number in [self.line, self.column].into_iter().flatten() {
            write!(f, ":{number}")?;
        }
        write!(f, ": {}", self.message)
    }
}

impl std::error::Error for ConfigError {}
