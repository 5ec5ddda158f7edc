//! Opens and closes the stretches of a turn.

use std::collections::HashMap;

use super::{Timeline, TimelineState};
use crate::{
    attribution::{self, Circumstances, Measurement, arrivals},
    entry::Entry,
    error::{CheckpointError, Result},
    file_time::{self, Interval},
    ledger::{self, Cause, LedgerRecord, Opening, Stretch, StretchSetting},
    log::Survives,
    neighbours::Pigeonhole,
    objects::Id,
    path::RelPath,
    scan::Snapshot,
    store::StoreAccess,
};

/// What the process that opened a stretch knows of it.
pub(super) struct LiveStretch {
    /// Where its opening record is in the ledger.
    pub(super) position: usize,
    pub(super) cause: Cause,
    pub(super) tree: Id,
    pub(super) is_widened: bool,
    /// The paths that are being edited, as they were.
    pub(super) under_way: HashMap<RelPath, Option<Entry>>,
    /// What earlier edits have left at their paths.
    pub(super) edited: HashMap<RelPath, Option<Entry>>,
    _pigeonhole: Option<Pigeonhole>,
}

/// What a stretch starts from.
#[derive(Default)]
pub(super) struct Start {
    /// `None` for a child's work.
    pub(super) snapshot: Option<Snapshot>,
    /// A time of files from just before that snapshot.
    pub(super) at_ns: i64,
    pub(super) began: Option<Interval>,
    pub(super) pigeonhole: Option<Pigeonhole>,
}

impl Timeline {
    /// Takes a checkpoint. If the folder is too large, the rest of the turn goes unrecorded.
    pub(super) fn checkpoint(
        &self,
        access: &StoreAccess,
        state: &mut TimelineState,
    ) -> Result<Snapshot> {
        let snapshot = self.store.snapshot(access, &self.folder);
        if let (Err(CheckpointError::TooLarge { .. }), Some(turn)) = (&snapshot, &mut state.turn) {
            state
                .ledger
                .append(vec![LedgerRecord::Missed { turn: turn.number }], Survives::Kill)?;
            turn.missed = true;
        }
        snapshot
    }

    /// Opens a stretch for edits by name, unless one that can hold them is open.
    pub(super) fn open_for_edits(
        &self,
        access: &StoreAccess,
        state: &mut TimelineState,
    ) -> Result<()> {
        state.notice_lost_checkpoint();
        match state.turn.as_ref().and_then(|turn| turn.stretch.as_ref()) {
            Some(LiveStretch { cause: Cause::Child(_), .. }) => {
                drop(self.close(access, state, None)?)
            }
            Some(_) => return Ok(()),
            None => {}
        }
        let at_ns = file_time::file_time_floor();
        let snapshot = Some(self.checkpoint(access, state)?);
        self.end_waiting(state, snapshot.as_ref())?;
        self.open(state, Cause::Edits, Start { snapshot, at_ns, ..Start::default() })
    }

    pub(super) fn open(&self, state: &mut TimelineState, cause: Cause, start: Start) -> Result<()> {
        let TimelineState { ledger, trail, turn: Some(turn) } = state else { return Ok(()) };
        let Start { snapshot, at_ns, began, pigeonhole } = start;
        let tree = snapshot.as_ref().map(|snapshot| snapshot.tree).unwrap_or_default();
        let setting = StretchSetting {
            cause: cause.clone(),
            git: snapshot.and_then(|snapshot| snapshot.git_object),
            inode: attribution::inode(&self.folder)?,
            at_ns,
            began,
            pigeonhole: pigeonhole.as_ref().map(|pigeonhole| pigeonhole.name.clone()),
        };
        let opening = Opening {
            turn: turn.number,
            tree,
            git: None,
            skipped: Default::default(),
            boot: attribution::boot(),
            setting: Some(setting),
        };
        trail.mark_busy(&self.folder)?;
        self.spool().clear()?;
        ledger.append(vec![LedgerRecord::Opened(opening.into())], Survives::PowerLoss)?;
        turn.summary.has_records = true;
        turn.stretch = Some(LiveStretch {
            position: ledger.records.len() - 1,
            cause,
            tree,
            is_widened: false,
            under_way: HashMap::new(),
            edited: HashMap::new(),
            _pigeonhole: pigeonhole,
        });
        Ok(())
    }

    /// Closes the stretch that is open, whichever process opened it. `ended` says when its work did, if not just now.
    pub(crate) fn close(
        &self,
        access: &StoreAccess,
        state: &mut TimelineState,
        ended: Option<Interval>,
    ) -> Result<Measurement> {
        state.notice_lost_checkpoint();
        let circumstances =
            Circumstances { waits: true, ended, ..state.circumstances_if_left_open() };
        self.close_as(access, state, &circumstances)
    }

    pub(crate) fn close_as(
        &self,
        access: &StoreAccess,
        state: &mut TimelineState,
        circumstances: &Circumstances,
    ) -> Result<Measurement> {
        let Some(open) = ledger::open(&state.ledger.records) else {
            return Ok(Measurement::default());
        };
        let setting = open.opening.setting.as_ref();
        let pigeonhole = setting.and_then(|setting| setting.pigeonhole.clone());
        let mut measured = self.measurer().measure(access, &state.ledger.records, circumstances)?;
        if let Some(setting) = setting {
            for stretch in &mut measured.stretches {
                stretch.arrivals.extend(arrivals::of(
                    &self.store.objects,
                    &self.folder,
                    stretch,
                    setting.at_ns,
                )?);
            }
        }
        self.record(state, measured.stretches.clone())?;
        let live = state.turn.as_mut().and_then(|turn| turn.stretch.take());
        if state.turn.is_none() {
            state.ledger.sync()?;
            self.mark_idle(access, state)?;
        }
        if let Some(name) = pigeonhole {
            let neighbours = self.neighbours(&self.worktree()?);
            neighbours.end_work(&name, measured.snapshot.as_ref().map(Snapshot::id))?;
            neighbours.remove(&name);
        }
        drop(live);
        Ok(measured)
    }

    /// Adds closed stretches to the ledger and to the turn's summary. They are not synced: if one is lost, its stretch
    /// is still open and is measured again.
    pub(super) fn record(&self, state: &mut TimelineState, stretches: Vec<Stretch>) -> Result<()> {
        state.ledger.append(
            stretches.iter().cloned().map(LedgerRecord::Closed).collect(),
            Survives::Kill,
        )?;
        let Some(turn) = &mut state.turn else { return Ok(()) };
        let summary = &mut turn.summary;
        summary.has_records = true;
        for stretch in stretches {
            for attributed in stretch.load(&self.store.objects)? {
                let change = attributed.change;
                let [_first, last] = summary.changed.entry(change.path).or_insert([change.old; 2]);
                *last = change.new;
            }
            // A stretch that changed no file is named after its first change in git.
            let git =
                stretch.git.items.first().map(|change| Id::of(format!("{change:?}").as_bytes()));
            let list = stretch.changes.or(stretch.unsure);
            let name = list.map(|list| list.name()).or(git).map(|id| id.to_string());
            summary.checkpoint = name.or(summary.checkpoint.take());
            summary.skipped.extend(stretch.skipped);
            for note in stretch.notes {
                if !summary.notes.contains(&note) {
                    summary.notes.push(note);
                }
            }
        }
        Ok(())
    }
}

impl TimelineState {
    /// If the store was deleted in mid-turn, the rest of the turn starts from a new checkpoint.
    pub(super) fn notice_lost_checkpoint(&mut self) {
        let Some(turn) = &mut self.turn else { return };
        let is_lost = |live: &LiveStretch| {
            !matches!(self.ledger.records.get(live.position), Some(LedgerRecord::Opened(_)))
        };
        if turn.stretch.take_if(|live| is_lost(live)).is_some() {
            tracing::warn!(turn = turn.number, "the turn's checkpoint is gone");
        }
    }
}
