//! The [`Timeline`], which records a session's work as it happens.

mod editing;
mod stretches;
mod unannounced;
mod work;

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};
pub use work::Work;

use self::{stretches::LiveStretch, unannounced::Baselines};
use crate::{
    attribution::{Circumstances, Measurer},
    entry::{Entry, Skips},
    error::{CheckpointError, Result},
    folder_lock::FolderLock,
    ledger::{self, LedgerRecord},
    log::{Log, Survives},
    neighbours::Neighbours,
    path::RelPath,
    spool::Spool,
    store::{Checkpoints, Store, StoreAccess},
    trail::{FolderMark, Trail},
    worktree::Worktree,
};

/// One session's history in one folder. Cheap to clone.
///
/// A turn lies between [`begin_turn`](Self::begin_turn) and [`end_turn`](Self::end_turn). Within it, only what the agent
/// is said to do counts as its work:
///
/// - [`set_work`](Self::set_work) marks where a command or a background job begins and ends;
/// - [`before_writes`](Self::before_writes) and [`after_edits`](Self::after_edits) go around an edit of known paths.
///
/// After a crash, another process may begin the same turn again.
#[derive(Clone)]
pub struct Timeline {
    pub(crate) store: Arc<Store>,
    pub(crate) session: Arc<str>,
    pub(crate) folder: Arc<Path>,
    pub(crate) state: Arc<Mutex<TimelineState>>,
}

pub(crate) struct TimelineState {
    pub(crate) ledger: Log<LedgerRecord>,
    pub(crate) trail: Trail,
    pub(crate) turn: Option<RunningTurn>,
}

/// The turn that this process is running.
#[derive(Default)]
pub(crate) struct RunningTurn {
    number: u32,
    /// The stretch that this process has open.
    stretch: Option<LiveStretch>,
    unannounced: Option<Baselines>,
    /// The folder is too large, so the turn runs with no checkpoint.
    missed: bool,
    /// What its closed stretches come to.
    pub(crate) summary: TurnSummary,
}

#[derive(Default)]
pub(crate) struct TurnSummary {
    /// Whether any record was written.
    pub(crate) has_records: bool,
    pub(crate) checkpoint: Option<String>,
    /// Each path's first and last state.
    pub(crate) changed: BTreeMap<RelPath, [Option<Entry>; 2]>,
    pub(crate) skipped: Skips,
    pub(crate) notes: Vec<String>,
}

impl Checkpoints {
    /// The history of `session`, applied to `folder`, which need not be where it was recorded.
    /// Touches no disk. Only one process at a time may change a session's history.
    pub fn timeline(&self, session: &str, folder: impl Into<PathBuf>) -> Timeline {
        Timeline::new(Arc::clone(&self.store), session, folder.into())
    }
}

impl Timeline {
    pub(crate) fn new(store: Arc<Store>, session: &str, folder: PathBuf) -> Self {
        let state = TimelineState {
            ledger: store.ledger(session),
            trail: Trail::new(store.session_file(session, "trail")),
            turn: None,
        };
        Self {
            store,
            session: session.into(),
            folder: folder.into(),
            state: Arc::new(state.into()),
        }
    }

    /// The folder that it reads and restores.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Waits until no other session, in any process, is editing in this folder or one above or below it. Hold the lock
    /// from reading a file until [`after_edits`](Self::after_edits). If some other program keeps the folder locked for
    /// ten seconds, this goes on without.
    pub fn lock_folder(&self) -> FolderLock {
        self.store.lock_folder(&self.folder)
    }

    /// The file in which the processes of [`Work::Command`] and [`Work::Background`] are to log when they were gone, as
    /// `moorline_process::Command::log_lifetime` does. After a crash, what changed later than that is not the agent's.
    ///
    /// A record is one byte and a file time, as nanoseconds since 1970 in eight little-endian bytes. The byte is `S` when
    /// a tree of processes starts, `K` when it is about to be killed, and `G` when it is gone. The writer holds a shared
    /// `flock` on the file until then.
    pub fn process_log(&self) -> PathBuf {
        self.store.process_log(&self.session)
    }

    pub(crate) fn spool(&self) -> Spool {
        self.store.spool(&self.session)
    }

    pub(crate) fn neighbours(&self, worktree: &Worktree) -> Neighbours {
        Neighbours::new(&self.store, &self.session, &worktree.path)
    }

    /// Locks the session's state, and takes in what other processes have added to the ledger.
    pub(crate) fn state(&self) -> Result<MutexGuard<'_, TimelineState>> {
        let mut state = self.state.lock();
        state.ledger.refresh()?;
        Ok(state)
    }

    /// As [`state`](Self::state), but it fails during a turn.
    pub(crate) fn idle_state(&self) -> Result<MutexGuard<'_, TimelineState>> {
        let state = self.state()?;
        if state.turn.is_some() { Err(CheckpointError::TurnRunning) } else { Ok(state) }
    }

    pub(crate) fn measurer(&self) -> Measurer<'_> {
        Measurer { store: &self.store, session: &self.session, folder: &self.folder }
    }

    /// Notes how a turn left the folder, so that a restore can tell that from other work.
    pub(crate) fn mark_idle(&self, access: &StoreAccess, state: &mut TimelineState) -> Result<()> {
        let Some(mark) = state.trail.current_mark(&self.folder)? else { return Ok(()) };
        match self.store.snapshot(access, &self.folder) {
            Err(CheckpointError::TooLarge { .. }) => Ok(()),
            left => {
                state.trail.mark(FolderMark { tree: Some(left?.tree), ..mark }, Survives::PowerLoss)
            }
        }
    }

    /// The session's records, as if a stretch that is still open ended now.
    pub(crate) fn records_so_far(
        &self,
        access: &StoreAccess,
        state: &TimelineState,
    ) -> Result<Vec<LedgerRecord>> {
        let mut records = state.ledger.records.clone();
        if self.folder.is_dir() {
            let open = self
                .measurer()
                .measure(access, &records, &state.circumstances_if_left_open())?
                .stretches;
            records.extend(open.into_iter().map(LedgerRecord::Closed));
        }
        Ok(records)
    }

    pub(crate) fn worktree(&self) -> Result<Worktree> {
        self.store.worktree(&self.folder)
    }

    /// Whether [`before_effects`](Self::before_effects) may have work to do. Never blocks.
    pub fn needs_checkpoint(&self) -> bool {
        let state = self.state.try_lock();
        state.is_none_or(|state| {
            state.turn.as_ref().is_some_and(|turn| !turn.is_widened() && !turn.missed)
        })
    }

    /// Whether [`end_turn`](Self::end_turn) may have a checkpoint to take. It is false when nothing is being
    /// measured, and ending the turn then costs no snapshot. Reads at most one small file.
    pub fn has_open_checkpoint(&self) -> bool {
        self.state.try_lock().is_none_or(|mut state| {
            state.ledger.refresh().is_err() || ledger::open(&state.ledger.records).is_some()
        })
    }
}

impl TimelineState {
    /// A stretch that this process still has open passes to the new turn, which is about to close it.
    pub(crate) fn start_turn(&mut self, number: u32) {
        let stretch = self.turn.take().and_then(|turn| turn.stretch);
        self.turn = Some(RunningTurn { number, stretch, ..RunningTurn::default() });
    }

    /// The circumstances for measuring the open stretch without closing it.
    pub(crate) fn circumstances_if_left_open(&self) -> Circumstances {
        let is_opened_here = self.turn.as_ref().is_some_and(|turn| turn.stretch.is_some());
        Circumstances { is_opened_here, ..Circumstances::default() }
    }
}

impl RunningTurn {
    fn is_widened(&self) -> bool {
        self.stretch.as_ref().is_some_and(|stretch| stretch.is_widened)
    }
}

impl fmt::Debug for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Timeline");
        debug.field("session", &self.session).field("folder", &self.folder).finish_non_exhaustive()
    }
}
