//! Keeps recent snapshots for an agent that tells of a command only once it has begun.
//!
//! A checkpoint taken then would be too late. The command's stretch starts from the last snapshot that was taken before
//! it began.

use std::collections::{BTreeSet, VecDeque};

use super::{Timeline, TimelineState, stretches::Start};
use crate::{
    attribution::{self, LateChanges},
    entry::Entry,
    error::{Optional, Result},
    file_time::{self, Interval},
    ledger::Stretch,
    neighbours::{OwnerState, Pigeonhole},
    path::RelPath,
    scan::Snapshot,
    store::StoreAccess,
    tree,
};

/// How many snapshots are kept: the first, and the latest few.
const MAX_BASELINES: usize = 6;

/// What is kept between an agent's calls, for the next one to start from.
pub(super) struct Baselines {
    pigeonhole: Pigeonhole,
    /// Oldest first, and never empty.
    snapshots: VecDeque<Baseline>,
    /// What the last call's closing checkpoint showed beyond that call.
    late: LateChanges,
    /// The store's generation when the baselines were taken. No record names them, so a collection deletes their objects.
    generation: [u64; 3],
}

struct Baseline {
    snapshot: Snapshot,
    /// Times from just before it was taken, and just after.
    begun_ns: i64,
    taken_ns: i64,
    /// How much was in the pigeonhole before.
    heard: u64,
}

/// Whether the agent's next call was under way when the checkpoint after the last one was taken.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NextCall {
    HadBegun,
    NotYet,
}

impl Timeline {
    /// During [`Work::Unannounced`], takes a checkpoint for the next command to start from. Called every second or so, it
    /// keeps a person's edit to a file apart from what the command then does to the same file.
    ///
    /// [`Work::Unannounced`]: crate::Work::Unannounced
    ///
    /// # Errors
    /// [`TooLarge`](crate::CheckpointError::TooLarge) if the folder has outgrown a limit, and
    /// [`Io`](crate::CheckpointError::Io) if it is gone or the store cannot be written.
    pub fn look(&self) -> Result<()> {
        let mut state = self.state()?;
        let Some(waiting) = state.turn.as_mut().and_then(|turn| turn.unannounced.as_mut()) else {
            return Ok(());
        };
        let access = self.store.access()?;
        let (begun_ns, heard) = (waiting.pigeonhole.file_time()?, waiting.pigeonhole.length()?);
        let snapshot = self.store.snapshot(&access, &self.folder)?;
        let baseline = Baseline { snapshot, begun_ns, taken_ns: now_ns(), heard };
        if waiting.generation != access.generation {
            waiting.snapshots.clear();
            (waiting.generation, waiting.late) = (access.generation, LateChanges::default());
        } else if waiting.snapshots.len() == MAX_BASELINES {
            waiting.snapshots.remove(1);
        }
        waiting.snapshots.push_back(baseline);
        Ok(())
    }

    /// Closes the open stretch, and starts to keep snapshots for the next call.
    pub(super) fn begin_waiting(
        &self,
        access: &StoreAccess,
        state: &mut TimelineState,
        ended: Option<Interval>,
    ) -> Result<()> {
        let neighbours = self.neighbours(&self.worktree()?);
        let pigeonhole = neighbours.open(OwnerState::Waiting)?;
        let begun_ns = pigeonhole.file_time()?;
        let measured = self.close(access, state, ended)?;
        let snapshot = measured.snapshot.map_or_else(|| self.checkpoint(access, state), Ok);
        let snapshot = snapshot.inspect_err(|_| neighbours.remove(&pigeonhole.name))?;
        attribution::process_log::create(&self.process_log())?;
        let snapshots = [Baseline { snapshot, begun_ns, taken_ns: now_ns(), heard: 0 }].into();
        let waiting =
            Baselines { pigeonhole, snapshots, late: measured.late, generation: access.generation };
        if let Some(turn) = &mut state.turn {
            turn.unannounced = Some(waiting);
        }
        Ok(())
    }

    /// The start for a command that `began` a moment ago. `None` if it has yet to begin, or nothing was kept.
    pub(super) fn start_from_waiting(
        &self,
        access: &StoreAccess,
        state: &mut TimelineState,
        began: Option<Interval>,
        pigeonhole: &mut Pigeonhole,
    ) -> Result<Option<Start>> {
        let waiting = state.turn.as_mut().and_then(|turn| turn.unannounced.as_mut());
        let (Some(waiting), Some(mut began)) = (waiting, began) else { return Ok(None) };
        if waiting.generation != access.generation {
            let note = "a collection ran just as a call began, so its first changes may stay";
            let turn = state.turn.as_ref().map_or(0, |turn| turn.number);
            let lost =
                Stretch { turn, incomplete: true, notes: vec![note.into()], ..Stretch::default() };
            return self.record(state, vec![lost]).map(|()| None);
        }
        let earlier =
            waiting.snapshots.iter().rposition(|baseline| baseline.taken_ns <= began.earliest);
        let baseline = &waiting.snapshots[earlier.unwrap_or(0)];
        let neighbours = self.neighbours(&self.worktree()?);
        if !neighbours.copy_notes(&waiting.pigeonhole, baseline.heard, pigeonhole)? {
            began.latest = now_ns();
        }
        let snapshot = Some(baseline.snapshot.clone());
        let start =
            Start { snapshot, at_ns: baseline.begun_ns, began: Some(began), pigeonhole: None };
        if earlier.is_none() {
            // This call had begun before the last one's closing checkpoint was taken.
            let late = std::mem::take(&mut waiting.late);
            self.settle_late(state, late, NextCall::HadBegun)?;
        }
        Ok(Some(start))
    }

    /// Records what the closing checkpoint of a call showed beyond that call. If the next call had begun, all of it is
    /// the agent's.
    pub(super) fn settle_late(
        &self,
        state: &mut TimelineState,
        late: LateChanges,
        next: NextCall,
    ) -> Result<()> {
        let LateChanges { mut unclear, after, mut git } = late;
        if unclear.is_empty() && after.is_empty() && git.items.is_empty() {
            return Ok(());
        }
        let turn = state.turn.as_ref().map_or(0, |turn| turn.number);
        let (mut stretch, batch) =
            (Stretch { turn, ..Stretch::default() }, self.store.objects.batch()?);
        if next == NextCall::HadBegun {
            unclear.extend(after);
            stretch.changes = stretch.store(&batch, unclear)?;
            git.items.iter_mut().for_each(|change| change.unsure = false);
        } else {
            stretch.unsure = stretch.store(&batch, unclear)?;
            stretch.note_left_alone(after.iter().map(|change| &change.path));
            git.items.retain(|change| change.unsure);
        }
        batch.commit()?;
        self.record(state, vec![Stretch { git, ..stretch }])
    }

    /// As [`end_waiting`](Self::end_waiting), with a snapshot of its own if it needs one.
    pub(crate) fn stop_waiting(&self, state: &mut TimelineState) -> Result<()> {
        if state.turn.as_ref().is_none_or(|turn| turn.unannounced.is_none()) {
            return Ok(());
        }
        let access = self.store.access()?;
        let snapshot = self.store.snapshot(&access, &self.folder).or_log("take a last look");
        self.end_waiting(state, snapshot.as_ref())
    }

    /// Notes what changed between the last call and `now`, in case the agent did it and never said so.
    pub(super) fn end_waiting(
        &self,
        state: &mut TimelineState,
        now: Option<&Snapshot>,
    ) -> Result<()> {
        let Some(turn) = &mut state.turn else { return Ok(()) };
        let (number, Some(waiting)) = (turn.number, turn.unannounced.take()) else { return Ok(()) };
        self.neighbours(&self.worktree()?).remove(&waiting.pigeonhole.name);
        self.settle_late(state, waiting.late, NextCall::NotYet)?;
        let trees =
            waiting.snapshots.front().zip(now).map(|(first, now)| (first.snapshot.tree, now.tree));
        let changes = trees
            .and_then(|(old, new)| tree::diff(&self.store.objects, old, new).or_log("compare"));
        let is_saved =
            |entry: Option<Entry>| entry.is_some_and(|entry| entry.skip_reason().is_none());
        let changes = changes
            .into_iter()
            .flatten()
            .filter(|change| is_saved(change.old) || is_saved(change.new));
        let paths: BTreeSet<RelPath> = changes.map(|change| change.path).collect();
        if paths.is_empty() {
            return Ok(());
        }
        let mut stretch = Stretch { turn: number, ..Stretch::default() };
        stretch.note_left_alone(paths.iter());
        self.record(state, vec![stretch])
    }
}

fn now_ns() -> i64 {
    file_time::nanos(std::time::SystemTime::now())
}
