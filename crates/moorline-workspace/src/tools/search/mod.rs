//! The tools that find things. Their answers are short, and say what was left out.

mod find;
#[cfg(feature = "lsp")]
mod lsp;
#[cfg(feature = "symbols")]
mod symbols;
mod text;

use std::path::{Path, PathBuf};

pub(super) use find::FIND;
#[cfg(feature = "lsp")]
pub(super) use lsp::LSP;
use moorline_backend::{Action, ToolCall, Verdict};
use moorline_search::SearchError;
use serde_json::Value;
#[cfg(feature = "symbols")]
pub(super) use symbols::SYMBOLS;
pub(super) use text::SEARCH;

use super::{ToolError, read::READ};
use crate::{WorkspaceError, confine::Confinement, navigation::SessionSearch};

const MAX_RESULTS: usize = 1000;
const MAX_BYTES: usize = 32 * 1024;
const SOME_DENIED: &str = "whatever lies in files that a rule guards is left out";

impl From<SearchError> for ToolError {
    fn from(error: SearchError) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<WorkspaceError> for ToolError {
    fn from(error: WorkspaceError) -> Self {
        Self::Failed(error.to_string())
    }
}

/// The real path that a call names, by default the working folder. It lies in the root even where
/// the file tools are not confined. Blocks.
fn target(finder: &SessionSearch, path: Option<PathBuf>) -> Result<PathBuf, ToolError> {
    let place = Confinement { confined: true, ..finder.paths.place.clone() };
    let path = path.filter(|path| !path.as_os_str().is_empty()).unwrap_or(".".into());
    finder.paths.refuse_shell_syntax(&path)?;
    let path = place.resolve(&path)?;
    path.real().metadata().map_err(|error| format!("cannot search {path}: {error}"))?;
    Ok(path.real().into())
}

/// Whether a rule may keep a file from being read. An answer then says so whatever was found, and counts only what it may
/// show. Otherwise a model could test its guesses about such a file's content.
fn has_guarded_files(finder: &SessionSearch) -> bool {
    finder.rules.is_aimed_at(&Action::read([""]))
}

/// Tells whether the rules let a call show what it finds in a file. The call itself has passed them, since it `named` only
/// a folder or another file. Both block.
fn may_show(finder: &SessionSearch, named: &Path) -> impl Fn(&Path) -> bool + Sync {
    let place = finder.paths.place_for_rules();
    let judge = move |file: &Path| {
        let action = Action::read([file.to_string_lossy()]);
        finder.rules.judge(&ToolCall::new("", READ.name, Value::Null).with_action(action), &place)
    };
    let was_approved = matches!(judge(named), Verdict::Ask(_));
    move |file| {
        finder.rules.is_empty()
            || match judge(file) {
                Verdict::Deny(_) => false,
                Verdict::Ask(_) => was_approved,
                _ => true,
            }
    }
}

/// A path from the root, in a form that the other tools take.
fn shown(finder: &SessionSearch, path: &Path) -> String {
    let place = &finder.paths.place;
    let path = place.root.join(path);
    path.strip_prefix(&place.folder).unwrap_or(&path).display().to_string()
}

#[cfg(any(feature = "symbols", feature = "lsp"))]
fn shown_place(finder: &SessionSearch, at: &moorline_search::Location) -> String {
    format!("{}:{}:{}", shown(finder, &at.path), at.position.line, at.position.column)
}

fn limit(asked: Option<usize>, default: usize) -> usize {
    asked.filter(|&limit| limit > 0).unwrap_or(default).min(MAX_RESULTS)
}

/// An answer of bounded size.
#[derive(Default)]
struct Listing {
    text: String,
    rows: usize,
}

impl Listing {
    /// As many of the rows as fit.
    fn of(rows: impl IntoIterator<Item = String>) -> Self {
        let mut listing = Self::default();
        for row in rows {
            if listing.text.len() >= MAX_BYTES {
                break;
            }
            listing.text.extend([&row[..row.floor_char_boundary(MAX_BYTES)], "\n"]);
            listing.rows += 1;
        }
        listing
    }

    fn note_if(mut self, applies: bool, note: impl std::fmt::Display) -> Self {
        if applies {
            self.text += &format!("[{note}]\n");
        }
        self
    }

    /// Says so if there are more than the rows, or none at all.
    fn out_of(self, total: usize, none: &str) -> Self {
        let rows = self.rows;
        self.note_if(total == 0, none)
            .note_if(rows < total, format_args!("{rows} of {total} shown"))
    }

    fn finish(mut self) -> super::Reply {
        self.text.pop();
        Ok(self.text)
    }
}
