//! Builds and takes apart step names. A full name is the step's scopes and its own name, joined by slashes.

use sha2::{Digest, Sha256};

const MAX_PART_CHARS: usize = 60;
const TAG_DIGITS: usize = 12;

/// `part` within `scope`. Any text will do: one that is long, or has a slash or a control character, is tidied and gets
/// a tag that keeps it apart from others.
pub(crate) fn join(scope: &str, part: &str) -> String {
    let tidy = |c: char| if c == '/' || c.is_control() { ' ' } else { c };
    let mut short: String = part.chars().take(MAX_PART_CHARS).map(tidy).collect();
    if short != part || part.is_empty() {
        short = format!("{}#{:.TAG_DIGITS$}", short.trim(), digest(part));
    }
    if scope.is_empty() { short } else { format!("{scope}/{short}") }
}

pub(crate) fn scope_of(step: &str) -> &str {
    step.rsplit_once('/').map_or("", |(scope, _)| scope)
}

pub(crate) fn own_name(step: &str) -> &str {
    step.rsplit_once('/').map_or(step, |(_, name)| name)
}

pub(crate) fn is_within(step: &str, scope: &str) -> bool {
    step.strip_prefix(scope).is_some_and(|rest| rest.starts_with('/'))
}

pub(crate) fn digest(text: &str) -> String {
    Sha256::digest(text).iter().take(16).map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn different_names_never_meet() {
    let long = "x".repeat(MAX_PART_CHARS);
    let names = [
        join("a", "b"),
        join("", "a/b"),
        join("", "a b"),
        join("", "a\nb"),
        join("", ""),
        join("", &format!("{long}1")),
        join("", &format!("{long}2")),
    ];
    assert_eq!(std::collections::HashSet::<&String>::from_iter(&names).len(), names.len());
    assert_eq!(names.each_ref().map(|name| scope_of(name)), ["a", "", "", "", "", "", ""]);
}
