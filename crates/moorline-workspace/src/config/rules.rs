//! Reads Claude Code's `rules` folders, whose files may apply to some paths only.

use std::{
    fs,
    path::{Path, PathBuf},
};

use globset::{Glob, GlobSet};

use super::front_matter;
use crate::error::Optional;

/// Links may lead in a circle.
const MAX_DEPTH: usize = 8;
const MAX_ENTRIES: usize = 1024;

/// The Markdown files at any depth, by name, and what to tell the user if some may have been left out.
pub(super) fn files_in(folder: &Path) -> (Vec<PathBuf>, Option<String>) {
    let (mut files, mut pending) = (Vec::new(), vec![(folder.to_owned(), 0)]);
    // One more than the limit, to tell whether there are more.
    let (mut room, mut is_too_deep) = (MAX_ENTRIES + 1, false);
    while let Some((folder, depth)) = pending.pop() {
        let entries = fs::read_dir(&folder).or_log("list rules", &folder).into_iter().flatten();
        for entry in entries.take(room).filter_map(|entry| entry.or_log("list rules", &folder)) {
            room -= 1;
            match entry.path() {
                path if path.is_dir() && depth < MAX_DEPTH => pending.push((path, depth + 1)),
                path if path.is_dir() => is_too_deep = true,
                path if path.extension().is_some_and(|end| end == "md") => files.push(path),
                _ => {}
            }
        }
    }
    files.sort();
    let notice = (room == 0 || is_too_deep).then(|| {
        format!("{} has over {MAX_ENTRIES} entries or is over {MAX_DEPTH} folders deep, so some of it may be left out", folder.display())
    });
    (files, notice)
}

/// The `paths` of a rule's header. With none, or with one that makes no sense, it always applies.
pub(super) fn paths_of(text: &str) -> Option<GlobSet> {
    let value = front_matter::field(&front_matter::split(text)?.0, "paths")?;
    let list = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(&value);
    // A comma in braces is part of a pattern.
    let mut in_braces = false;
    let is_separator = |c: char| {
        in_braces = (in_braces || c == '{') && c != '}';
        !in_braces && (c == ',' || c == ' ')
    };
    let words = list.split(is_separator).map(|word| word.trim_matches(['"', '\'']));
    let patterns =
        words.filter(|word| !["", "-"].contains(word)).map(|word| word.trim_start_matches("./"));
    let globs = patterns.map(Glob::new).collect::<Result<Vec<_>, _>>().and_then(GlobSet::new);
    let globs = globs.inspect_err(|error| tracing::debug!(%error, "a rule's `paths` are not used"));
    globs.ok().filter(|globs| !globs.is_empty())
}

#[test]
fn a_folder_past_a_limit_comes_with_a_notice() {
    let (wide, deep) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for number in 0..MAX_ENTRIES {
        fs::write(wide.path().join(format!("{number}.md")), "").unwrap();
    }
    fs::create_dir_all(deep.path().join("a/".repeat(MAX_DEPTH))).unwrap();
    assert_eq!([files_in(wide.path()).1, files_in(deep.path()).1], [None, None]);

    fs::write(wide.path().join("more.md"), "").unwrap();
    fs::create_dir(deep.path().join("a/".repeat(MAX_DEPTH + 1))).unwrap();
    assert!(files_in(wide.path()).1.is_some() && files_in(deep.path()).1.is_some());
}
