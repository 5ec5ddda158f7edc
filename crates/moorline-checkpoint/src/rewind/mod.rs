//! Rewind, undo and redo.
//!
//! A [request] is gathered from the ledger and turned into a plan. The whole plan is made durable before the first path
//! is touched, so whoever finds it after a crash can finish it.

mod execute;
mod moved_in;
mod notes;
mod report;
mod request;

use std::path::Path;

pub use report::{PathChange, RewindNote, RewindOptions, RewindReport};

use self::request::Request;
use crate::{
    error::{CheckpointError, Result},
    ledger::{self, Rewinding},
    store::StoreAccess,
    timeline::{Timeline, TimelineState},
};

impl Timeline {
    /// Takes back what the agent did to files, hunks and git's state from turn `to_turn` on. What others changed stays.
    /// An interrupted rewind is completed first.
    ///
    /// # Errors
    /// [`Conflicts`](CheckpointError::Conflicts) if someone else has changed what would be restored, or may have, and
    /// `options` do not force it. [`TurnRunning`](CheckpointError::TurnRunning) during a turn,
    /// [`Corrupt`](CheckpointError::Corrupt) if a saved content is damaged, and [`Git`](CheckpointError::Git) if the
    /// repository is locked. If writing fails halfway, the next call finishes the rewind.
    pub fn rewind(&self, to_turn: u32, options: RewindOptions) -> Result<RewindReport> {
        self.rewind_paths(to_turn, &[] as &[&Path], options)
    }

    /// As [`rewind`](Self::rewind), for these paths and all below them, unless there are none. They are relative to the
    /// folder. Git's state is then left alone.
    ///
    /// # Errors
    /// As [`rewind`](Self::rewind). [`OutsideFolder`](CheckpointError::OutsideFolder) or
    /// [`UnknownPath`](CheckpointError::UnknownPath) for a bad path.
    pub fn rewind_paths(
        &self,
        to_turn: u32,
        paths: &[impl AsRef<Path>],
        options: RewindOptions,
    ) -> Result<RewindReport> {
        let mut state = self.idle_state()?;
        if state.ledger.records.is_empty() {
            return self
                .select(paths, &[])
                .map(|_| RewindReport { to_turn, ..RewindReport::default() });
        }
        let access = self.store.access()?;
        let covers = |unfinished: &Rewinding| {
            !unfinished.undo
                && !unfinished.redo
                && unfinished.to_turn <= to_turn
                && unfinished.only.is_empty()
        };
        let completed = match self.complete_first(&access, &mut state, options, covers)? {
            Interrupted::Same(report) => return Ok(report),
            Interrupted::Other(report) => report,
        };
        if !options.dry_run {
            self.close(&access, &mut state, None)?;
        }
        let records = self.records_so_far(&access, &state)?;
        let selection = self.select(paths, &records)?;
        let request_for = |in_force| {
            Request::rewind(&self.store.objects, in_force, to_turn, selection.clone(), options)
        };
        let mut request = request_for(ledger::in_force(&records))?;
        // The work may have been rewound in another copy of the folder, and still be here. If so, rewind it here too.
        let here = self.worktree()?.path;
        let (in_this_copy, elsewhere): (Vec<_>, Vec<_>) = ledger::rewinds(&records)
            .into_iter()
            .partition(|rewinding| rewinding.folder.as_path() == here);
        if request.records.is_empty() && !elsewhere.is_empty() {
            let again = || request_for(ledger::in_force_after(&records, in_this_copy.clone()));
            let trial = self.carry_out(&access, &mut state, again()?, options.dry_run(true))?;
            if !trial.paths.is_empty() {
                request = again()?;
            }
        }
        self.carry_out(&access, &mut state, request, options).map(|report| report.after(completed))
    }

    /// Reverses the latest rewind that has not been undone. If there is none, it takes back an undo that was forced.
    ///
    /// # Errors
    /// [`NothingToUndo`](CheckpointError::NothingToUndo) if there is neither. Otherwise as [`rewind`](Self::rewind).
    pub fn undo(&self, options: RewindOptions) -> Result<RewindReport> {
        let is_undo = |unfinished: &Rewinding| unfinished.undo;
        self.reverse(options, CheckpointError::NothingToUndo, is_undo, |records| {
            ledger::rewinds(records)
                .pop()
                .or_else(|| ledger::last_undo(records).filter(|undo| undo.forced))
        })
    }

    /// Reverses the latest undo, which also brings back whatever that overwrote by force.
    ///
    /// # Errors
    /// [`NothingToRedo`](CheckpointError::NothingToRedo) if there is no such undo. Otherwise as
    /// [`rewind`](Self::rewind).
    pub fn redo(&self, options: RewindOptions) -> Result<RewindReport> {
        self.reverse(
            options,
            CheckpointError::NothingToRedo,
            |unfinished| unfinished.redo,
            ledger::last_undo,
        )
    }

    fn reverse(
        &self,
        options: RewindOptions,
        if_none: CheckpointError,
        is_same: impl FnOnce(&Rewinding) -> bool,
        choose: impl FnOnce(&[ledger::LedgerRecord]) -> Option<&Rewinding>,
    ) -> Result<RewindReport> {
        let mut state = self.idle_state()?;
        if state.ledger.records.is_empty() {
            return Err(if_none);
        }
        let access = self.store.access()?;
        if let Interrupted::Same(report) =
            self.complete_first(&access, &mut state, options, is_same)?
        {
            return Ok(report);
        }
        let last = choose(&state.ledger.records).cloned().ok_or(if_none)?;
        if !options.dry_run {
            self.close(&access, &mut state, None)?;
        }
        self.carry_out(&access, &mut state, Request::reverse(&self.store.objects, last)?, options)
    }

    /// Whether there is a rewind that [`undo`](Self::undo) would reverse.
    ///
    /// # Errors
    /// If the session's history is unreadable or damaged.
    pub fn can_undo(&self) -> Result<bool> {
        Ok(!ledger::rewinds(&self.state()?.ledger.records).is_empty())
    }

    /// Completes an interrupted rewind. `is_same` says whether that was all that is being asked for.
    fn complete_first(
        &self,
        access: &StoreAccess,
        state: &mut TimelineState,
        options: RewindOptions,
        is_same: impl FnOnce(&Rewinding) -> bool,
    ) -> Result<Interrupted> {
        let Some(unfinished) = ledger::unfinished(&state.ledger.records).cloned() else {
            return Ok(Interrupted::Other(RewindReport::default()));
        };
        if options.dry_run {
            return self.describe_unfinished(&unfinished).map(Interrupted::Same);
        }
        let report = self.finish_rewind(access, state)?;
        Ok(if is_same(&unfinished) {
            Interrupted::Same(report)
        } else {
            Interrupted::Other(report)
        })
    }
}

/// What was done about an interrupted rewind.
enum Interrupted {
    Same(RewindReport),
    /// Empty if there was none.
    Other(RewindReport),
}
