//! The ledger: a session's records of what it has done to its folder, in order.
//!
//! A turn is recorded as *stretches*: one for each command, and one for each run of edits in between. A stretch opens
//! with a checkpoint, and closes with the list of what changed since. Diffs, hunks and rewinds are all worked out from
//! these records. A rewind deletes none; it adds one that cancels others, and the rest are *in force*.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::{
    change::{Change, ChangeList},
    entry::{Entry, Skips},
    error::Result,
    file_time::Interval,
    git::{GitChanges, GitState},
    objects::{Id, Objects},
    path::RelPath,
    tree,
};

/// Files that were moved in from a place with no checkpoints, each with the time at which it was made.
pub(crate) type Arrivals = BTreeMap<RelPath, i64>;

/// One line of a ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LedgerRecord {
    /// The checkpoint before a stretch.
    Opened(Box<Opening>),
    /// A path that is about to be edited by name, as it was.
    Touched {
        path: RelPath,
        old: Option<Entry>,
        /// Given if the content is known beforehand, so that after a crash it can be told from a person's.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        intended: Option<Id>,
    },
    /// That path after the edit. Its content is in the session's spool until the stretch closes.
    Edited {
        path: RelPath,
        new: Option<Entry>,
        /// It had changed again by the time that it was read.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        unsure: bool,
    },
    /// From here on, every change in the folder counts as the agent's.
    Widened,
    /// What a stretch changed.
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
    /// A rewind of an earlier session of the conversation, of which the model has yet to hear.
    Inherited { at_ms: u64, text: String },
    /// The model has heard of the rewinds so far.
    Told,
    /// A caller's own [note](crate::trees::Trees::add_note), and the trees that it needs.
    Noted { note: serde_json::Value, trees: Vec<Id> },
}

/// The checkpoint that a stretch starts from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Opening {
    pub(crate) turn: u32,
    pub(crate) tree: Id,
    /// Only in format 1, as is `skipped`.
    pub(crate) git: Option<GitState>,
    pub(crate) skipped: Skips,
    /// The id of the machine's boot. The records that follow are not synced, so after a restart some may be missing.
    pub(crate) boot: Option<String>,
    /// Absent in format 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) setting: Option<StretchSetting>,
}

/// What it takes to say whose a stretch's changes are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StretchSetting {
    pub(crate) cause: Cause,
    /// Holds a [`GitState`], which lists every branch and is the same for most stretches.
    pub(crate) git: Option<Id>,
    /// The folder's inode. In a copy, the times of the files say nothing.
    pub(crate) inode: u64,
    /// The time of files just before the checkpoint was taken, in nanoseconds since 1970.
    pub(crate) at_ns: i64,
    /// When the work began, if that was between the checkpoint and this record.
    pub(crate) began: Option<Interval>,
    /// The file in which other sessions leave [notes](crate::neighbours) of their own work.
    pub(crate) pigeonhole: Option<String>,
}

/// Why a stretch was opened. See [`Work`](crate::Work).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    Edits,
    Command,
    Tool,
    Background,
    /// The child's own history says what changed, so there is no checkpoint.
    Child(String),
}

impl Opening {
    pub(crate) fn cause(&self) -> &Cause {
        self.setting.as_ref().map_or(&Cause::Edits, |setting| &setting.cause)
    }

    pub(crate) fn git_state(&self, objects: &Objects) -> Result<Option<GitState>> {
        match self.setting.as_ref().and_then(|setting| setting.git) {
            Some(id) => GitState::load(objects, id),
            None => Ok(self.git.clone()),
        }
    }
}

/// What a stretch changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stretch {
    pub(crate) turn: u32,
    /// The agent's changes. A path is listed more than once if someone else changed it in between.
    pub(crate) changes: Option<ChangeList>,
    /// Changes to other paths, which may be the agent's or someone else's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) unsure: Option<ChangeList>,
    pub(crate) git: GitChanges,
    pub(crate) skipped: Skips,
    /// What cannot be put back.
    pub(crate) notes: Vec<String>,
    /// What matters only to someone who rewinds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) remarks: Vec<String>,
    /// The agent changed more than this says.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) incomplete: bool,
    /// If it is a child's work: that session, and how many of its records have been taken over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) from_child: Option<(String, usize)>,
    /// The files that it moved here from a place with no checkpoints, and when each was made.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) arrivals: Arrivals,
}

/// A change, and whether it may be someone else's.
pub(crate) struct Attributed {
    pub(crate) change: Change,
    pub(crate) unsure: bool,
}

impl Stretch {
    pub(crate) fn load(&self, objects: &Objects) -> Result<Vec<Attributed>> {
        let mut all = Vec::new();
        for (list, unsure) in [(&self.changes, false), (&self.unsure, true)] {
            let changes = list.as_ref().map(|list| list.load(objects)).transpose()?;
            all.extend(changes.into_iter().flatten().map(|change| Attributed { change, unsure }));
        }
        Ok(all)
    }
}

/// The whole plan of a rewind, an undo or a redo.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rewinding {
    /// The folder, as an absolute path.
    pub(crate) folder: RelPath,
    pub(crate) to_turn: u32,
    pub(crate) undo: bool,
    /// It is a rewind that reverses an undo.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) redo: bool,
    /// It overwrote what someone else had changed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) forced: bool,
    /// The positions of the records that it cancels, or brings back.
    pub(crate) records: Vec<usize>,
    /// Unless this is empty, it concerns only these paths of those records, and what lies below them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) only: Vec<RelPath>,
    pub(crate) changes: ChangeList,
    pub(crate) git: GitChanges,
    pub(crate) at_ms: u64,
}

/// A stretch that has no closing checkpoint yet.
pub(crate) struct OpenStretch<'a> {
    pub(crate) opening: &'a Opening,
    /// The records since.
    pub(crate) records: &'a [LedgerRecord],
}

impl OpenStretch<'_> {
    pub(crate) fn is_widened(&self) -> bool {
        self.records.contains(&LedgerRecord::Widened)
    }

    /// Whether it is about named paths alone.
    pub(crate) fn is_edits(&self) -> bool {
        *self.opening.cause() == Cause::Edits && !self.is_widened()
    }
}

/// The stretch that has been opened and not closed, if there is one.
pub(crate) fn open(records: &[LedgerRecord]) -> Option<OpenStretch<'_>> {
    let last = records
        .iter()
        .rposition(|r| matches!(r, LedgerRecord::Opened(_) | LedgerRecord::Closed(_)))?;
    let LedgerRecord::Opened(opening) = &records[last] else { return None };
    Some(OpenStretch { opening, records: &records[last + 1..] })
}

/// The rewind that was begun and not finished, if there is one.
pub(crate) fn unfinished(records: &[LedgerRecord]) -> Option<&Rewinding> {
    for record in records.iter().rev() {
        match record {
            LedgerRecord::Rewinding(rewinding) => return Some(rewinding),
            LedgerRecord::Rewound => return None,
            _ => {}
        }
    }
    None
}

/// The rewinds that have not been undone, oldest first.
pub(crate) fn rewinds(records: &[LedgerRecord]) -> Vec<&Rewinding> {
    let mut stack = Vec::new();
    for record in records {
        match record {
            LedgerRecord::Rewinding(rewinding) if rewinding.undo => drop(stack.pop()),
            LedgerRecord::Rewinding(rewinding) => stack.push(rewinding),
            _ => {}
        }
    }
    stack
}

/// The latest undo that has not been redone.
pub(crate) fn last_undo(records: &[LedgerRecord]) -> Option<&Rewinding> {
    let mut stack = Vec::new();
    for record in records {
        match record {
            LedgerRecord::Rewinding(rewinding) if rewinding.undo => stack.push(rewinding),
            LedgerRecord::Rewinding(rewinding) if rewinding.redo => drop(stack.pop()),
            _ => {}
        }
    }
    stack.pop()
}

/// A record that no rewind has cancelled as a whole.
pub(crate) struct InForce<'a> {
    pub(crate) position: usize,
    pub(crate) record: &'a LedgerRecord,
    /// The paths that have been rewound on their own.
    rewound: Vec<&'a RelPath>,
}

impl InForce<'_> {
    fn is_rewound(&self, path: &RelPath) -> bool {
        self.rewound.iter().any(|rewound| path.is_within(rewound))
    }

    /// What it changed, if it is a stretch.
    pub(crate) fn changes(&self, objects: &Objects) -> Result<Vec<Attributed>> {
        let LedgerRecord::Closed(stretch) = self.record else { return Ok(Vec::new()) };
        let mut changes = stretch.load(objects)?;
        changes.retain(|attributed| !self.is_rewound(&attributed.change.path));
        Ok(changes)
    }
}

/// The records that no rewind has cancelled.
pub(crate) fn in_force(records: &[LedgerRecord]) -> Vec<InForce<'_>> {
    in_force_after(records, rewinds(records))
}

/// As [`in_force`], as if only these `rewinds` had been made.
pub(crate) fn in_force_after<'a>(
    records: &'a [LedgerRecord],
    rewinds: Vec<&'a Rewinding>,
) -> Vec<InForce<'a>> {
    let (mut cancelled, mut in_part) = (HashSet::new(), HashMap::<_, Vec<_>>::new());
    for rewinding in rewinds {
        for &position in &rewinding.records {
            if rewinding.only.is_empty() {
                cancelled.insert(position);
            } else {
                in_part.entry(position).or_default().extend(&rewinding.only);
            }
        }
    }
    let mut found = Vec::new();
    for (position, record) in records.iter().enumerate() {
        let rewound = in_part.remove(&position).unwrap_or_default();
        let in_force = InForce { position, record, rewound };
        let is_rewound = match record {
            LedgerRecord::Accepted { path, .. } | LedgerRecord::Rejected { path, .. } => {
                in_force.is_rewound(path)
            }
            _ => false,
        };
        if !is_rewound && !cancelled.contains(&position) {
            found.push(in_force);
        }
    }
    found
}

/// The records since the model last heard of rewinds.
pub(crate) fn untold(records: &[LedgerRecord]) -> &[LedgerRecord] {
    records.rsplit(|record| *record == LedgerRecord::Told).next().unwrap_or_default()
}

/// The lists of changed paths, oldest first.
pub(crate) fn lists(records: &[LedgerRecord]) -> Vec<ChangeList> {
    let mut lists = Vec::new();
    for record in records {
        match record {
            LedgerRecord::Closed(stretch) => {
                lists.extend(stretch.changes.iter().chain(&stretch.unsure).cloned())
            }
            LedgerRecord::Rewinding(rewinding) => lists.push(rewinding.changes.clone()),
            _ => {}
        }
    }
    lists
}

/// Adds the files' objects that `records` need to `found`, except what is `known`.
pub(crate) fn add_reachable(
    objects: &Objects,
    records: &[LedgerRecord],
    known: &HashSet<Id>,
    found: &mut HashSet<Id>,
) -> Result<()> {
    let mut entries = Vec::new();
    if let Some(open) =
        open(records).filter(|open| !matches!(open.opening.cause(), Cause::Child(_)))
    {
        tree::add_reachable(objects, open.opening.tree, known, found)?;
        for record in open.records {
            if let LedgerRecord::Touched { old: entry, .. }
            | LedgerRecord::Edited { new: entry, .. } = record
            {
                entries.push(*entry);
            }
        }
    }
    // Most of one noted tree is in the next as well, and is read only once.
    let mut noted = HashSet::new();
    for record in records {
        match record {
            LedgerRecord::Noted { trees, .. } => {
                for &root in trees {
                    let mut new = HashSet::new();
                    tree::add_reachable(objects, root, &noted, &mut new)?;
                    found.extend(new.difference(known));
                    noted.extend(new);
                }
            }
            LedgerRecord::Accepted { baseline, .. } => entries.push(*baseline),
            LedgerRecord::Rejected { old, new, .. } => entries.extend([*old, *new]),
            _ => {}
        }
    }
    for list in lists(records) {
        if let ChangeList::Stored(id) = list {
            if known.contains(&id) {
                continue;
            }
            found.insert(id);
        }
        entries.extend(list.load(objects)?.iter().flat_map(|c| [c.old, c.new]));
    }
    let contents = entries.into_iter().flatten().filter_map(Entry::content);
    found.extend(contents.filter(|id| !known.contains(id)));
    Ok(())
}

/// The objects that hold git's state. They stay on the machine that has the repository.
pub(crate) fn git_objects(objects: &Objects, records: &[LedgerRecord]) -> Result<Vec<Id>> {
    let mut found = Vec::new();
    for record in records {
        if let LedgerRecord::Closed(Stretch { git, .. })
        | LedgerRecord::Rewinding(Rewinding { git, .. }) = record
        {
            found.extend(git.objects());
        }
    }
    if let Some(OpenStretch { opening, .. }) = open(records) {
        found.extend(opening.setting.as_ref().and_then(|setting| setting.git));
        found.extend(opening.git_state(objects)?.iter().flat_map(GitState::objects));
    }
    Ok(found)
}
