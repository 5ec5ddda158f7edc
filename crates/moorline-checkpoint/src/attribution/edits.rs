//! Gathers a stretch's edits by name from its records, path by path.

use std::collections::{BTreeMap, HashSet};

use crate::{change::Change, entry::Entry, ledger::LedgerRecord, objects::Id, path::RelPath};

/// The edits of one stretch.
#[derive(Default)]
pub(super) struct Edits {
    pub(super) by_path: BTreeMap<RelPath, PathEdits>,
    /// What the edit that is under way may leave at any of its paths; `None` if that is not known.
    expected: Option<HashSet<Id>>,
}

#[derive(Default)]
pub(super) struct PathEdits {
    pub(super) done: Vec<Change>,
    /// What the path held before an edit of which no end is recorded.
    pub(super) under_way: Option<Option<Entry>>,
    pub(super) unsure: bool,
}

impl Edits {
    pub(super) fn of(records: &[LedgerRecord]) -> Self {
        let mut edits = Self::default();
        for record in records {
            match record {
                LedgerRecord::Touched { path, old, intended } => {
                    edits.by_path.entry(path.clone()).or_default().under_way.get_or_insert(*old);
                    if let Some(intended) = intended {
                        // A move brings the content of another of the edit's paths.
                        let contents = old.and_then(Entry::content).into_iter().chain([*intended]);
                        edits.expected.get_or_insert_default().extend(contents);
                    }
                }
                LedgerRecord::Edited { path, new, unsure } => {
                    let of_path = edits.by_path.entry(path.clone()).or_default();
                    if let Some(old) = of_path.under_way.take() {
                        of_path.done.push(Change { path: path.clone(), old, new: *new });
                    }
                    of_path.unsure |= unsure;
                    edits.expected = None;
                }
                _ => {}
            }
        }
        edits
    }

    /// Whether an edit of unknown content is under way.
    pub(super) fn has_edit_of_unknown_content(&self) -> bool {
        self.expected.is_none() && self.by_path.values().any(|edits| edits.under_way.is_some())
    }

    /// Whether the edit that a crash cut short can have left this; `None` if its content was not known.
    pub(super) fn expects(&self, found: Option<Entry>) -> Option<bool> {
        let expected = self.expected.as_ref()?;
        Some(found.is_none_or(|entry| entry.is_folder() || expected.contains(&entry.id)))
    }
}
