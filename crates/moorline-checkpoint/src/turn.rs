//! Begins and ends a turn. What happens in between is in [`timeline`](crate::timeline).

use std::path::PathBuf;

use crate::{
    attribution::process_log,
    entry::Skipped,
    error::Result,
    ledger,
    timeline::{Timeline, TimelineState, TurnSummary},
};

/// What [`Timeline::end_turn`] recorded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TurnRecord {
    /// Names the checkpoint; `None` if the turn changed nothing.
    pub checkpoint: Option<String>,
    /// The paths that it changed, relative to the folder.
    pub changed: Vec<PathBuf>,
    /// What it touched that the checkpoints leave out, up to a few hundred paths.
    pub skipped: Vec<Skipped>,
    /// What else a rewind will not be able to put back.
    pub notes: Vec<String>,
}

impl Timeline {
    /// Starts or resumes a turn. Unless a crash left something to finish, this only reads one small file.
    ///
    /// # Errors
    /// If the session's history is unreadable or damaged, or what a crash left cannot be finished.
    pub fn begin_turn(&self, number: u32) -> Result<()> {
        let mut state = self.state()?;
        if ledger::unfinished(&state.ledger.records).is_some() {
            self.finish_rewind(&self.store.access()?, &mut state)?;
        }
        self.stop_waiting(&mut state)?;
        state.start_turn(number);
        if ledger::open(&state.ledger.records).is_some() {
            let closed = self.close(&self.store.access()?, &mut state, None);
            closed.inspect_err(|_| state.turn = None)?;
        }
        if !state.ledger.records.is_empty() {
            process_log::clear(&self.process_log());
        }
        Ok(())
    }

    /// Ends whatever is being measured, and makes the turn's record durable. Call it whatever the outcome, and also when
    /// the turn is to be resumed later.
    ///
    /// # Errors
    /// If the folder is gone, or the closing checkpoint cannot be saved. The turn is over all the same, and the next
    /// one measures what was left open.
    pub fn end_turn(&self, completed: bool) -> Result<TurnRecord> {
        let mut state = self.state.lock();
        state.turn.get_or_insert_default();
        let closed = self.close_turn(&mut state);
        let summary = state.turn.take().unwrap_or_default().summary;
        let result = closed.map(|()| summary.into_record());
        let outcome = match &result {
            Ok(TurnRecord { checkpoint: Some(_), .. }) => "recorded",
            Ok(_) => "unchanged",
            Err(_) => "failed",
        };
        tracing::debug!(session = &*self.session, outcome, "ended a turn's checkpoints");
        self.store.options.meter.finalized(completed, outcome);
        result
    }

    fn close_turn(&self, state: &mut TimelineState) -> Result<()> {
        state.ledger.refresh()?;
        if ledger::open(&state.ledger.records).is_some() {
            self.close(&self.store.access()?, state, None)?;
        }
        self.stop_waiting(state)?;
        if state.turn.as_ref().is_some_and(|turn| turn.summary.has_records) {
            state.ledger.sync()?;
            self.mark_idle(&self.store.access()?, state)?;
        }
        Ok(())
    }
}

impl TurnSummary {
    fn into_record(self) -> TurnRecord {
        let changed = self.changed.iter().filter(|(_, [first, last])| first != last);
        TurnRecord {
            checkpoint: self.checkpoint,
            changed: changed.map(|(path, _)| path.to_path_buf()).collect(),
            skipped: self.skipped.iter().map(Skipped::new).collect(),
            notes: self.notes,
        }
    }
}
