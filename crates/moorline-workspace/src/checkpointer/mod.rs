//! Decides when a session takes checkpoints: around each call that may change files. A turn that changes nothing takes
//! none.

mod activity;
mod calls;

use std::{mem, ops::RangeInclusive, path::Path, sync::Arc, time::SystemTime};

pub(crate) use activity::{CallKind, CallVisibility};
pub(crate) use calls::RunningCall;
use moorline_backend::BoundaryError;
use moorline_checkpoint::{CheckpointError, FolderLock, SkipReason, Timeline, TurnRecord, Work};
use parking_lot::{Mutex, MutexGuard};
use tokio_util::task::AbortOnDropHandle;

use self::activity::{AgentActivity, Attribution};
use crate::{confine::Confinement, recorder::Recorder, terminal::Terminal};

/// Tells a session's timeline what its agent is doing. Its methods block, unless they are async.
pub(crate) struct Checkpointer {
    pub(crate) timeline: Timeline,
    recorder: Arc<Recorder>,
    terminal: Arc<Terminal>,
    place: Confinement,
    /// Held through an edit and through a checkpoint, and taken before any other lock.
    order: Mutex<()>,
    /// Never held across I/O.
    activity: Mutex<AgentActivity>,
    periodic_look: Mutex<Option<AbortOnDropHandle<()>>>,
}

/// While it lives, no other session in any process edits in this folder.
pub(crate) struct EditLocks<'a> {
    checkpointer: &'a Checkpointer,
    _folder: FolderLock,
    _in_workspace: MutexGuard<'a, ()>,
    _order: MutexGuard<'a, ()>,
}

impl Checkpointer {
    pub(crate) fn new(
        timeline: Timeline,
        recorder: Arc<Recorder>,
        terminal: Arc<Terminal>,
        place: Confinement,
    ) -> Self {
        let (order, activity, periodic_look) = Default::default();
        Self { timeline, recorder, terminal, place, order, activity, periodic_look }
    }

    pub(crate) fn begin_turn(
        &self,
        turn: u32,
        visibility: CallVisibility,
    ) -> Result<(), BoundaryError> {
        {
            let _order = self.order.lock();
            *self.activity.lock() = AgentActivity::default();
            self.timeline.begin_turn(turn).map_err(boundary_error)?;
            let last_told = Some(Attribution::Work(Work::Nothing));
            *self.activity.lock() = AgentActivity {
                visibility: Some(visibility),
                last_told,
                ..AgentActivity::default()
            };
        }
        self.update_timeline(None).map_err(boundary_error)
    }

    /// Whether the agent has made a call that may change files in this turn.
    pub(crate) fn has_acted(&self) -> bool {
        self.activity.lock().has_acted
    }

    /// What the model has not yet heard of rewinds.
    pub(crate) fn rewind_notes(&self) -> Result<Vec<String>, BoundaryError> {
        let notes = self.timeline.untold_rewind_notes().map_err(boundary_error)?;
        Ok(notes.into_iter().map(|note| note.text).collect())
    }

    pub(crate) fn mark_rewinds_told(&self) -> Result<(), BoundaryError> {
        self.timeline.mark_rewind_notes_told().map_err(boundary_error)
    }

    /// Whether the timeline already knows what the agent is doing. Does not block.
    fn is_up_to_date(&self) -> bool {
        let has_jobs = !self.terminal.running().is_empty();
        self.activity.lock().due(has_jobs).is_none()
    }

    /// Tells the timeline what the agent is doing now, or has been doing `since`.
    fn update_timeline(
        &self,
        since: Option<RangeInclusive<SystemTime>>,
    ) -> Result<(), CheckpointError> {
        let _order = self.order.lock();
        let has_jobs = !self.terminal.running().is_empty();
        let wanted = {
            // In one step, so that a call which starts meanwhile does not rely on a stretch that is about to close.
            let mut activity = self.activity.lock();
            let Some(wanted) = activity.due(has_jobs) else { return Ok(()) };
            activity.last_told = None;
            wanted
        };
        self.take_over_from_children()?;
        self.unless_too_large(match (wanted.clone(), since) {
            (Attribution::Work(work), Some(since)) => self.timeline.set_work_since(work, since),
            (Attribution::Work(work), None) => self.timeline.set_work(work),
            (Attribution::Everything, _) => self.timeline.before_effects(),
        })?;
        let mut activity = self.activity.lock();
        activity.has_acted |=
            !matches!(wanted, Attribution::Work(Work::Nothing | Work::Unannounced));
        activity.last_told = Some(wanted);
        Ok(())
    }

    /// Records the work of the children that have ended. That happens when a child's stretch closes, and another call
    /// may have closed it before the child was done.
    fn take_over_from_children(&self) -> Result<(), CheckpointError> {
        let children = mem::take(&mut self.activity.lock().ended_children);
        children.into_iter().try_for_each(|child| self.timeline.set_work(Work::Child(child)))
    }

    /// Takes the locks for an edit. The sessions of one handle queue on `in_workspace`, and so need not poll for the
    /// folder's lock.
    pub(crate) fn edit<'a>(&'a self, in_workspace: &'a Mutex<()>) -> EditLocks<'a> {
        let (_order, _in_workspace) = (self.order.lock(), in_workspace.lock());
        EditLocks {
            checkpointer: self,
            _folder: self.timeline.lock_folder(),
            _in_workspace,
            _order,
        }
    }

    /// A path from the root, since the timeline may know the root by a name that goes through a link.
    fn relative<'a>(&self, real: &'a Path) -> &'a Path {
        real.strip_prefix(&self.place.root).unwrap_or(real)
    }

    /// Turns a folder that is too large into a notice, so that the turn goes on without checkpoints.
    fn unless_too_large(&self, taken: Result<(), CheckpointError>) -> Result<(), CheckpointError> {
        let Err(error @ CheckpointError::TooLarge { .. }) = &taken else { return taken };
        self.recorder.notice(format!("{error}; this turn cannot be rewound"));
        Ok(())
    }

    /// Tells the user that a call was not run, and returns the same text for the model.
    fn refusal(&self, error: &CheckpointError) -> String {
        let text =
            format!("a call was not run, because no checkpoint could be saved first: {error}");
        self.recorder.notice(text.clone());
        text
    }

    /// Returns the name of the checkpoint, if the turn changed anything.
    pub(crate) fn end_turn(&self, completed: bool) -> Result<Option<String>, BoundaryError> {
        *self.periodic_look.lock() = None;
        // A cancelled `files` call still runs to its end.
        let _order = self.order.lock();
        let taken_over = self.take_over_from_children();
        *self.activity.lock() = AgentActivity::default();
        let ended = self.timeline.end_turn(completed);
        let TurnRecord { checkpoint, skipped, notes, .. } =
            taken_over.and(ended).map_err(boundary_error)?;
        notes.into_iter().for_each(|note| self.recorder.notice(note));
        // Any build touches ignored files, so only a rewind lists those.
        let mut large = skipped.iter().filter(|skipped| skipped.reason == SkipReason::TooLarge);
        if let Some(first) = large.next() {
            let others = match large.count() {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            let path = first.path.display();
            self.recorder
                .notice(format!("too large for checkpoints, so never rewound: {path}{others}"));
        }
        Ok(checkpoint)
    }
}

impl EditLocks<'_> {
    /// Saves what the paths hold, lets `write` change them, and records the outcome as the agent's work.
    pub(crate) fn record<'a>(
        &self,
        writes: impl Iterator<Item = (&'a Path, &'a [u8])>,
        write: impl FnOnce() -> Result<(), String>,
    ) -> Result<(), String> {
        let this = self.checkpointer;
        this.activity.lock().has_acted = true;
        let saved =
            this.timeline.before_writes(writes.map(|(path, bytes)| (this.relative(path), bytes)));
        let written = this
            .unless_too_large(saved)
            .map_err(|error| this.refusal(&error))
            .and_then(|()| write());
        this.notice_if_failed(this.timeline.after_edits());
        written
    }
}

fn boundary_error(error: CheckpointError) -> BoundaryError {
    let text = format!("cannot save a checkpoint: {error}");
    match error {
        CheckpointError::Io { cause, .. } if cause.kind() == std::io::ErrorKind::NotFound => {
            BoundaryError::Workspace(text)
        }
        _ => BoundaryError::Storage(text),
    }
}
