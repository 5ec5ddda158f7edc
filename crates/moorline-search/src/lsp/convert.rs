//! Between the protocol's JSON, which counts UTF-16 units from 0, and our types.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use url::Url;

use super::{Diagnostic, Locations};
use crate::{Location, Position, Scope, location::source_if_readable};

const MAX_LOCATIONS: usize = 1000;

pub(super) fn uri(path: &Path) -> Value {
    Url::from_file_path(path).map_or(Value::Null, |url| url.as_str().into())
}

pub(super) fn path(uri: &Value) -> Option<PathBuf> {
    Url::parse(uri.as_str()?).ok().filter(|url| url.scheme() == "file")?.to_file_path().ok()
}

pub(super) fn position(source: &str, at: Position) -> Option<Value> {
    let number = at.line.checked_sub(1)?;
    let before =
        source.lines().nth(number as usize)?.chars().take(at.column.saturating_sub(1) as usize);
    Some(json!({"line": number, "character": before.map(char::len_utf16).sum::<usize>()}))
}

fn start(range: &Value) -> (u32, u32) {
    let number = |key| range["start"][key].as_u64().and_then(|n| n.try_into().ok()).unwrap_or(0);
    (number("line"), number("character"))
}

fn location(path: &Path, lines: &[&str], (number, units): (u32, u32)) -> Location {
    let line = lines.get(number as usize).unwrap_or(&"");
    let mut seen = 0;
    let before = line.chars().take_while(|character| {
        seen += character.len_utf16();
        seen <= units as usize
    });
    Location::new(path, number, line, before.map(char::len_utf8).sum())
}

/// Nothing, one value or a list of them.
fn several(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(values) => values,
        one => std::slice::from_ref(one),
    }
}

/// Blocks, to read the lines.
pub(super) fn locations(scope: &Scope, answer: &Value) -> Locations {
    let inside = |item: &Value| {
        let (uri, range) = match item.get("targetUri") {
            Some(uri) => (uri, &item["targetSelectionRange"]),
            None => (&item["uri"], &item["range"]),
        };
        Some((scope.resolve(&path(uri)?).ok()?, start(range)))
    };
    let mut places: Vec<_> = several(answer).iter().filter_map(inside).collect();
    let outside = several(answer).len() - places.len();
    places.sort();
    places.dedup();
    let mut found = Locations { locations: Vec::new(), total: places.len(), outside };
    places.truncate(MAX_LOCATIONS);
    for places in places.chunk_by(|a, b| a.0 == b.0) {
        let source = source_if_readable(&places[0].0).unwrap_or_default();
        let lines = Vec::from_iter(source.lines());
        let places = places.iter().map(|(path, at)| location(scope.relative(path), &lines, *at));
        found.locations.extend(places);
    }
    found
}

pub(super) fn hover(answer: &Value) -> String {
    let parts = several(&answer["contents"]).iter();
    let parts: Vec<_> = parts.filter_map(|part| part.as_str().or(part["value"].as_str())).collect();
    parts.join("\n\n").trim().into()
}

pub(super) fn diagnostics(path: &Path, source: &str, items: &Value) -> Vec<Diagnostic> {
    let lines = Vec::from_iter(source.lines());
    let mut items = Vec::from_iter(several(items));
    items.sort_by_key(|item| (item["severity"].as_u64().unwrap_or(1), start(&item["range"])));
    let convert = |item: &Value| Diagnostic {
        severity: match item["severity"].as_u64() {
            Some(2) => "warning",
            Some(3) => "information",
            Some(4) => "hint",
            _ => "error",
        },
        message: item["message"].as_str().unwrap_or_default().into(),
        location: location(path, &lines, start(&item["range"])),
    };
    items.into_iter().map(convert).collect()
}
