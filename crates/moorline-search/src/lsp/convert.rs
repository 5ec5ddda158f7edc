//! Converts between the protocol's places, which count UTF-16 units from 0, and ours, which count characters from 1.

use std::path::{Path, PathBuf};

use lsp_types::{DiagnosticSeverity, TextDocumentIdentifier, Url};

use super::{Diagnostic, Locations, answers};
use crate::{Location, Position, Scope, SearchError, location::source_if_readable};

const MAX_LOCATIONS: usize = 1000;

/// Fails only for a relative path, and a scope gives none.
pub(super) fn uri(path: &Path) -> Result<Url, SearchError> {
    Url::from_file_path(path).map_err(|()| SearchError::OutOfScope(path.into()))
}

pub(super) fn document(path: &Path) -> Result<TextDocumentIdentifier, SearchError> {
    uri(path).map(TextDocumentIdentifier::new)
}

pub(super) fn path(uri: &Url) -> Option<PathBuf> {
    if uri.scheme() == "file" { uri.to_file_path().ok() } else { None }
}

/// `None` if `source` has no such line.
pub(super) fn position(source: &str, at: Position) -> Option<lsp_types::Position> {
    let number = at.line.checked_sub(1)?;
    let line = source.lines().nth(number as usize)?;
    let before = line.chars().take(at.column.saturating_sub(1) as usize);
    let units: usize = before.map(char::len_utf16).sum();
    Some(lsp_types::Position::new(number, units.try_into().ok()?))
}

fn location(path: &Path, lines: &[&str], at: answers::Position) -> Location {
    let line = lines.get(at.line as usize).unwrap_or(&"");
    let (mut units, mut bytes) = (0, 0);
    for character in line.chars() {
        units += character.len_utf16();
        if units > at.character as usize {
            break;
        }
        bytes += character.len_utf8();
    }
    Location::new(path, at.line, line, bytes)
}

/// Blocks, to read the lines.
pub(super) fn locations(scope: &Scope, targets: &[answers::Target]) -> Locations {
    let inside = |target: &answers::Target| {
        let (uri, start) = target.start()?;
        Some((scope.resolve(&path(uri)?).ok()?, start))
    };
    let mut places: Vec<_> = targets.iter().filter_map(inside).collect();
    let outside = targets.len() - places.len();
    places.sort();
    places.dedup();
    let mut found = Locations { locations: Vec::new(), total: places.len(), outside };
    places.truncate(MAX_LOCATIONS);
    for in_file in places.chunk_by(|a, b| a.0 == b.0) {
        let source = source_if_readable(&in_file[0].0).unwrap_or_default();
        let lines = Vec::from_iter(source.lines());
        for (path, at) in in_file {
            found.locations.push(location(scope.relative(path), &lines, *at));
        }
    }
    found
}

/// The gravest first. One that gives no severity is an error.
pub(super) fn diagnostics(
    path: &Path,
    source: &str,
    mut items: Vec<answers::Diagnostic>,
) -> Vec<Diagnostic> {
    let lines = Vec::from_iter(source.lines());
    items
        .sort_by_key(|item| (item.severity.unwrap_or(DiagnosticSeverity::ERROR), item.range.start));
    let convert = |item: answers::Diagnostic| Diagnostic {
        severity: match item.severity {
            Some(DiagnosticSeverity::WARNING) => "warning",
            Some(DiagnosticSeverity::INFORMATION) => "information",
            Some(DiagnosticSeverity::HINT) => "hint",
            _ => "error",
        },
        message: item.message,
        location: location(path, &lines, item.range.start),
    };
    items.into_iter().map(convert).collect()
}
