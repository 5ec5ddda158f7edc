//! What a session has done to its folder, in order. Everything else is a fold over these records.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::{
    SkipReason, change,
    error::Result,
    git::{GitChanges, GitState},
    objects::{Id, Objects},
    path::RelPath,
    tree::{self, Entry},
};

pub(crate) type Skips = BTreeMap<RelPath, SkipReason>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Record {
    /// The checkpoint before a stretch of a turn. A turn that is paused and resumed has several.
    Opened(Opening),
    /// A path that is about to be edited by name, as it was.
    Touched { path: RelPath, old: Option<Entry> },
    /// From here on, anything in the folder may have been changed by the agent.
    Widened,
    /// The checkpoint after that stretch.
    Closed(Stretch),
    /// The folder was too large for this turn to be recorded.
    Missed { turn: u32 },
    /// Hunks of this path are now measured from here.
    Accepted { path: RelPath, baseline: Option<Entry> },
    /// A hunk was taken back.
    Rejected { path: RelPath, old: Option<Entry>, new: Option<Entry> },
    /// Written before a rewind or an undo touches anything.
    Rewinding(Rewinding),
    /// It has finished.
    Rewound,
    /// The model has heard of the rewinds so far.
    Told,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Opening {
    pub(crate) turn: u32,
    pub(crate) tree: Id,
    pub(crate) git: Option<GitState>,
    pub(crate) skipped: Skips,
    /// `Touched` is not synced, so the list is only known to be whole until the machine restarts.
    pub(crate) boot: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stretch {
    pub(crate) turn: u32,
    pub(crate) changes: Option<Id>,
    pub(crate) git: GitChanges,
    pub(crate) skipped: Skips,
    pub(crate) notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rewinding {
    /// The folder, as an absolute path.
    pub(crate) folder: RelPath,
    pub(crate) to_turn: u32,
    pub(crate) undo: bool,
    /// The positions of the records that it cancels, or brings back.
    pub(crate) records: Vec<usize>,
    pub(crate) changes: Id,
    pub(crate) git: GitChanges,
    pub(crate) at_ms: u64,
}

/// A stretch that has no closing checkpoint yet.
pub(crate) struct Open<'a> {
    pub(crate) opening: &'a Opening,
    pub(crate) touched: BTreeMap<&'a RelPath, Option<Entry>>,
    pub(crate) wide: bool,
}

pub(crate) fn open(records: &[Record]) -> Option<Open<'_>> {
    let (mut touched, mut wide) = (BTreeMap::new(), false);
    for record in records.iter().rev() {
        match record {
            Record::Opened(opening) => return Some(Open { opening, touched, wide }),
            Record::Touched { path, old } => drop(touched.insert(path, *old)),
            Record::Widened => wide = true,
            Record::Closed(_) => break,
            _ => {}
        }
    }
    None
}

pub(crate) fn unfinished(records: &[Record]) -> Option<&Rewinding> {
    records.iter().rev().find_map(|record| match record {
        Record::Rewinding(rewinding) => Some(Some(rewinding)),
        Record::Rewound => Some(None),
        _ => None,
    })?
}

/// The rewinds that have not been undone, oldest first.
pub(crate) fn rewinds(records: &[Record]) -> Vec<&Rewinding> {
    let mut stack = Vec::new();
    for record in records {
        match record {
            Record::Rewinding(rewinding) if rewinding.undo => drop(stack.pop()),
            Record::Rewinding(rewinding) => stack.push(rewinding),
            _ => {}
        }
    }
    stack
}

/// The records that no rewind has cancelled, with their positions.
pub(crate) fn in_force(records: &[Record]) -> impl Iterator<Item = (usize, &Record)> {
    let cancelled: HashSet<_> = rewinds(records).into_iter().flat_map(|r| &r.records).collect();
    records.iter().enumerate().filter(move |(position, _)| !cancelled.contains(position))
}

/// Adds the files' objects that `records` need to `found`, except what is `known`.
pub(crate) fn reach(
    objects: &Objects,
    records: &[Record],
    known: &HashSet<Id>,
    found: &mut HashSet<Id>,
) -> Result<()> {
    let (mut entries, mut lists) = (Vec::new(), Vec::new());
    if let Some(open) = open(records) {
        tree::reach(objects, open.opening.tree, known, found)?;
        entries.extend(open.touched.into_values());
    }
    for record in records {
        match record {
            Record::Closed(stretch) => lists.extend(stretch.changes),
            Record::Rewinding(rewinding) => lists.push(rewinding.changes),
            Record::Accepted { baseline, .. } => entries.push(*baseline),
            Record::Rejected { old, new, .. } => entries.extend([*old, *new]),
            _ => {}
        }
    }
    for list in lists.into_iter().filter(|list| !known.contains(list)) {
        found.insert(list);
        entries.extend(change::load(objects, list)?.iter().flat_map(|c| [c.old, c.new]));
    }
    let contents = entries.into_iter().flatten().filter_map(Entry::content);
    found.extend(contents.filter(|id| !known.contains(id)));
    Ok(())
}

/// The objects that hold git's state. They stay on the machine that has the repository.
pub(crate) fn git_objects(records: &[Record]) -> Vec<Id> {
    let mut found = Vec::new();
    found.extend(open(records).and_then(|open| open.opening.git.as_ref()?.index.as_ref()?.object));
    for record in records {
        if let Record::Closed(Stretch { git, .. }) | Record::Rewinding(Rewinding { git, .. }) =
            record
        {
            found.extend(git.objects());
        }
    }
    found
}
