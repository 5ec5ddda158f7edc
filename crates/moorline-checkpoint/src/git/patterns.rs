//! Matches paths against one ignore file, in git's own dialect of globs.
//!
//! Other dialects differ: git has `[[:digit:]]` but no `{a,b}`, and an unclosed `[` matches nothing.

use std::{os::unix::ffi::OsStrExt, path::Path};

use gix_ignore::glob::{Pattern, pattern::Case, wildmatch::Mode};

pub(crate) struct Patterns(Vec<Pattern>);

impl Patterns {
    pub(crate) fn parse(text: &[u8]) -> Self {
        let has_precious_files = false;
        Self(gix_ignore::parse(text, has_precious_files).map(|(pattern, ..)| pattern).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What the last line that matches says, if one does. `path` starts at the file's folder.
    pub(crate) fn ignores(&self, path: &Path, is_folder: bool, ignores_case: bool) -> Option<bool> {
        let path = path.as_os_str().as_bytes();
        let name_at = path.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
        let case = if ignores_case { Case::Fold } else { Case::Sensitive };
        let matches = |pattern: &&Pattern| {
            let mode = Mode::NO_MATCH_SLASH_LITERAL;
            pattern.matches_repo_relative_path(path.into(), name_at, Some(is_folder), case, mode)
        };
        self.0.iter().rfind(matches).map(|pattern| !pattern.is_negative())
    }
}
