//! Follows what the agent is doing, which decides whose the changes in its folder are.

use std::{ops::RangeInclusive, time::SystemTime};

use super::{Timeline, TimelineState, stretches::Start, unannounced::NextCall};
use crate::{
    attribution::process_log,
    error::Result,
    file_time::Interval,
    ledger::{Cause, LedgerRecord},
    log::Survives,
    neighbours::OwnerState,
    store::StoreAccess,
};

/// What an agent is doing to its folder, apart from edits by name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Work {
    /// Nothing: the model thinks, or a call waits for a person. What changes is someone else's.
    #[default]
    Nothing,
    /// A command runs. What changes is the agent's, unless another session is at work there too. Its processes keep the
    /// [process log](Timeline::process_log).
    Command,
    /// As `Command`, for a call that has no processes of its own. If a crash cuts it off, all that has changed by the
    /// next time is unsure.
    Tool,
    /// Only a background job runs. What changes is unsure.
    Background,
    /// Nothing, as far as is known, but the agent tells of a command only once it has begun. See
    /// [`set_work_since`](Timeline::set_work_since) and [`look`](Timeline::look).
    Unannounced,
    /// The session of this name works for the agent, with the same store. What its history gains is the agent's too.
    Child(String),
}

impl Timeline {
    /// Says what the agent does from now on. It takes the checkpoints before and after a command. Outside a turn it
    /// does nothing.
    ///
    /// # Errors
    /// [`TooLarge`](crate::CheckpointError::TooLarge) comes once a turn, which may then go on unrecorded. After any other
    /// error the checkpoint has not been saved, so the work that follows could not be rewound.
    pub fn set_work(&self, work: Work) -> Result<()> {
        self.change_work(work, None)
    }

    /// As [`set_work`](Self::set_work), for a command that began or ended a moment ago, at some time in `since`. The
    /// times of the files then decide what falls within it. A beginning counts only after [`Work::Unannounced`].
    ///
    /// # Errors
    /// As [`set_work`](Self::set_work).
    pub fn set_work_since(&self, work: Work, since: RangeInclusive<SystemTime>) -> Result<()> {
        self.change_work(work, Some(since))
    }

    /// Counts every change in the folder as the agent's, whoever makes it, until [`set_work`](Self::set_work) or the
    /// turn's end. After a crash that lasts until the session is next opened. It is for a caller that cannot tell when
    /// the agent acts. Outside a turn it does nothing.
    ///
    /// # Errors
    /// [`TooLarge`](crate::CheckpointError::TooLarge) comes once a turn, which may then go on unrecorded. After any other
    /// error the checkpoint has not been saved, so the work that follows could not be rewound.
    pub fn before_effects(&self) -> Result<()> {
        let mut state = self.state()?;
        state.notice_lost_checkpoint();
        if state.turn.as_ref().is_none_or(|turn| turn.is_widened() || turn.missed) {
            return Ok(());
        }
        let access = self.store.access()?;
        self.close(&access, &mut state, None)?;
        self.open_for_edits(&access, &mut state)?;
        state.ledger.append(vec![LedgerRecord::Widened], Survives::PowerLoss)?;
        if let Some(live) = state.turn.as_mut().and_then(|turn| turn.stretch.as_mut()) {
            live.is_widened = true;
        }
        Ok(())
    }

    fn change_work(&self, work: Work, since: Option<RangeInclusive<SystemTime>>) -> Result<()> {
        let mut state = self.state()?;
        state.notice_lost_checkpoint();
        let Some(turn) = state.turn.as_ref().filter(|turn| !turn.missed) else { return Ok(()) };
        let cause = match &work {
            Work::Nothing | Work::Unannounced => None,
            Work::Command => Some(Cause::Command),
            Work::Tool => Some(Cause::Tool),
            Work::Background => Some(Cause::Background),
            Work::Child(session) => Some(Cause::Child(session.clone())),
        };
        let open =
            turn.stretch.as_ref().filter(|live| live.cause != Cause::Edits || live.is_widened);
        let is_waiting = turn.unannounced.is_some();
        let is_as_wanted = open.map(|live| &live.cause) == cause.as_ref()
            && is_waiting == (work == Work::Unannounced);
        if is_as_wanted {
            return Ok(());
        }
        let ends_call = open.is_some_and(|live| matches!(live.cause, Cause::Command | Cause::Tool));
        let access = self.store.access()?;
        let ended = since.as_ref().filter(|_| ends_call).map(Interval::end);
        let began = since.as_ref().filter(|_| !ends_call).map(Interval::beginning);
        match cause {
            Some(cause) => self.begin_work(&access, &mut state, cause, began),
            None if work == Work::Unannounced => self.begin_waiting(&access, &mut state, ended),
            None => {
                let measured = self.close(&access, &mut state, ended)?;
                self.settle_late(&mut state, measured.late, NextCall::NotYet)?;
                self.stop_waiting(&mut state)
            }
        }
    }

    fn begin_work(
        &self,
        access: &StoreAccess,
        state: &mut TimelineState,
        cause: Cause,
        began: Option<Interval>,
    ) -> Result<()> {
        if let Cause::Child(_) = cause {
            self.close(access, state, None)?;
            self.stop_waiting(state)?;
            return self.open(state, cause, Start::default());
        }
        let neighbours = self.neighbours(&self.worktree()?);
        // Opened before the snapshot, so that the others post a note of every change after it.
        let mut pigeonhole = neighbours.open(OwnerState::Working)?;
        let name = pigeonhole.name.clone();
        let begin = || {
            let now_ns = pigeonhole.file_time()?;
            let closing = self.close(access, state, None)?.snapshot;
            let mut start = match self.start_from_waiting(access, state, began, &mut pigeonhole)? {
                Some(start) => start,
                None => Start { snapshot: closing, at_ns: now_ns, ..Start::default() },
            };
            let snapshot =
                start.snapshot.take().map_or_else(|| self.checkpoint(access, state), Ok)?;
            self.end_waiting(state, Some(&snapshot))?;
            neighbours.begin_work(&mut pigeonhole, snapshot.id())?;
            process_log::create(&self.process_log())?;
            self.open(
                state,
                cause,
                Start { snapshot: Some(snapshot), pigeonhole: Some(pigeonhole), ..start },
            )
        };
        begin().inspect_err(|_| neighbours.remove(&name))
    }
}
