//! Collects from a session's history what a rewind, an undo or a redo is to reverse.

use std::collections::BTreeSet;

use super::{RewindOptions, moved_in::MovedInFiles};
use crate::{
    change::Change,
    entry::{Entry, Skips},
    error::Result,
    file_plan::NetChanges,
    git::GitChanges,
    ledger::{Attributed, InForce, LedgerRecord, Rewinding, Stretch},
    objects::Objects,
    path,
    selection::Selection,
};

const OPEN_OPERATION: &str = "the task left a merge, rebase, cherry-pick or revert in progress, and a rewind of paths \
    does not end that; check `git status` before you commit, or rewind with no paths";

#[derive(Default)]
pub(super) struct Request {
    pub(super) to_turn: u32,
    pub(super) undo: bool,
    pub(super) redo: bool,
    pub(super) records: Vec<usize>,
    pub(super) selection: Selection,
    pub(super) files: NetChanges,
    pub(super) git: Vec<GitChanges>,
    pub(super) skipped: Skips,
    pub(super) notes: Vec<String>,
    pub(super) incomplete: bool,
    /// The time of files when the work began, if it is a rewind and that is known.
    pub(super) began_ns: Option<i64>,
    pub(super) moved_in: MovedInFiles,
    /// The unsure changes that the caller wants left alone.
    passed_over: BTreeSet<String>,
    /// Whether the agent left a merge or the like in progress, which a rewind of some paths does not end.
    leaves_operation: bool,
}

impl Request {
    pub(super) fn rewind(
        objects: &Objects,
        in_force: Vec<InForce<'_>>,
        to_turn: u32,
        selection: Selection,
        options: RewindOptions,
    ) -> Result<Self> {
        let began_ns = beginning(&in_force, to_turn);
        let mut request = Self { to_turn, selection, began_ns, ..Self::default() };
        for in_force in in_force {
            let is_reversed = match in_force.record {
                LedgerRecord::Closed(stretch) if stretch.turn >= to_turn => {
                    request.add_caveats(stretch);
                    request.add_stretch(objects, &in_force, stretch, options)?
                }
                LedgerRecord::Missed { turn } if *turn >= to_turn => {
                    request.add_caveats(&Stretch::missed(*turn));
                    false
                }
                LedgerRecord::Rejected { path, old, new } if request.files.contains(path) => {
                    request.files.add_own(Change { path: path.clone(), old: *old, new: *new });
                    true
                }
                LedgerRecord::Accepted { path, .. } => request.files.contains(path),
                _ => false,
            };
            request.records.extend(is_reversed.then_some(in_force.position));
        }
        let Self { skipped, files, selection, .. } = &mut request;
        skipped.retain(|path, _| !files.contains(path) && selection.overlaps(path));
        if !request.passed_over.is_empty() {
            let names = path::list(request.passed_over.iter());
            request.notes.push(format!("left alone, since they may be someone else's: {names}"));
        }
        if request.leaves_operation {
            request.notes.push(OPEN_OPERATION.into());
        }
        Ok(request)
    }

    /// Reverses a rewind or an undo.
    pub(super) fn reverse(objects: &Objects, last: Rewinding) -> Result<Self> {
        let mut request = Self {
            to_turn: last.to_turn,
            undo: !last.undo,
            redo: last.undo,
            records: last.records,
            selection: Selection(last.only),
            git: vec![last.git],
            ..Self::default()
        };
        for change in last.changes.load(objects)? {
            request.skipped.extend(
                change.old.and_then(Entry::skip_reason).map(|why| (change.path.clone(), why)),
            );
            request.files.add_own(change);
        }
        Ok(request)
    }

    fn add_caveats(&mut self, stretch: &Stretch) {
        self.incomplete |= stretch.incomplete;
        self.skipped.extend(stretch.skipped.clone());
        let remarks = stretch.remarks.iter().filter(|_| self.selection.is_everything());
        for note in stretch.notes.iter().chain(remarks) {
            if !self.notes.contains(note) {
                self.notes.push(note.clone());
            }
        }
    }

    /// Returns whether any of it is to be reversed.
    fn add_stretch(
        &mut self,
        objects: &Objects,
        in_force: &InForce<'_>,
        stretch: &Stretch,
        options: RewindOptions,
    ) -> Result<bool> {
        let mut reversed = Vec::new();
        for Attributed { change, unsure } in in_force.changes(objects)? {
            if !self.selection.contains(&change.path) {
                continue;
            }
            if unsure && options.skip_unsure {
                self.passed_over.insert(change.path.as_path().display().to_string());
            } else {
                reversed.push(change.clone());
                self.files.add(change, unsure);
            }
        }
        self.moved_in.follow(stretch, &reversed);
        let mut is_reversed = !reversed.is_empty();
        if self.selection.is_everything() {
            let mut git = stretch.git.clone();
            // If one item is unsure, all are passed over: half of a merge, or a branch without its index, is of no use.
            let is_passed_over =
                options.skip_unsure && git.items.iter().any(|change| change.unsure);
            let passed_over = git.items.extract_if(.., |_| is_passed_over);
            self.passed_over.extend(passed_over.map(|change| format!("git {}", change.item)));
            is_reversed |= !git.items.is_empty();
            self.git.push(git);
        } else {
            self.leaves_operation = stretch.git.leaves_operation().unwrap_or(self.leaves_operation);
        }
        Ok(is_reversed)
    }
}

/// When the work from `turn` on began. `None` if its first stretch is a child's or of format 1, since those have no
/// time.
fn beginning(in_force: &[InForce<'_>], turn: u32) -> Option<i64> {
    for in_force in in_force {
        match in_force.record {
            LedgerRecord::Opened(opening) if opening.turn >= turn => {
                return Some(opening.setting.as_ref()?.at_ns).filter(|&at_ns| at_ns > 0);
            }
            LedgerRecord::Closed(stretch) if stretch.turn >= turn => return None,
            _ => {}
        }
    }
    None
}
