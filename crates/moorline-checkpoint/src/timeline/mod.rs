//! A session's turns, recorded as they run.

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

use self::{stretches::LiveStretch, unannounced::Unannounced};
use crate::{
    FolderLock, HunkTracker, Skipped,
    attribution::{Closing, neighbours::Neighbours, process_log},
    error::Result,
    ledger::{self, Record, Skips},
    log::Log,
    path::RelPath,
    spool::Spool,
    store::{Access, Store},
    travel::Trail,
    tree::Entry,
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
    state: Arc<Mutex<State>>,
}

pub(crate) struct State {
    pub(crate) ledger: Log<Record>,
    pub(crate) trail: Trail,
    pub(crate) turn: Option<Turn>,
}

#[derive(Default)]
pub(crate) struct Turn {
    number: u32,
    /// The stretch that this process has open.
    stretch: Option<LiveStretch>,
    unannounced: Option<Unannounced>,
    /// The folder is too large, so the turn runs with no checkpoint.
    missed: bool,
    /// What its closed stretches come to.
    summary: Summary,
}

#[derive(Default)]
struct Summary {
    /// Whether any record was written.
    has_records: bool,
    checkpoint: Option<String>,
    /// Each path's first and last state.
    changed: BTreeMap<RelPath, [Option<Entry>; 2]>,
    skipped: Skips,
    notes: Vec<String>,
}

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
    pub(crate) fn new(store: Arc<Store>, session: &str, folder: PathBuf) -> Self {
        let state = State {
            ledger: Log::new(store.session_file(session, "ledger")),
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

    /// The session's hunks.
    pub fn hunk_tracker(&self) -> HunkTracker {
        HunkTracker(self.clone())
    }

    /// Waits until no other session, in any process, is editing in this folder or one above or below it. Hold the lock
    /// from reading a file until [`after_edits`](Self::after_edits). If some other program keeps the folder locked for
    /// ten seconds, this goes on without.
    pub fn lock_folder(&self) -> FolderLock {
        FolderLock::acquire(&self.folder, &self.store.lock_timed_out)
    }

    /// The file in which the processes of [`Work::Command`] and [`Work::Background`] are to log when they were gone, as
    /// `moorline_process::Command::log_lifetime` does. After a crash, what changed later than that is not the agent's.
    ///
    /// A record is one byte and a file time, as nanoseconds since 1970 in eight little-endian bytes. The byte is `S` when
    /// a tree of processes starts, `K` when it is about to be killed, and `G` when it is gone. The writer holds a shared
    /// `flock` on the file until then.
    pub fn process_log(&self) -> PathBuf {
        self.store.session_file(&self.session, "processes")
    }

    pub(crate) fn spool(&self) -> Spool {
        Spool(self.store.session_file(&self.session, "spool"))
    }

    pub(crate) fn neighbours(&self, worktree: &Worktree) -> Neighbours {
        Neighbours::new(&self.store, &self.session, &worktree.path)
    }

    pub(crate) fn state(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        state.ledger.refresh()?;
        Ok(state)
    }

    /// The session's records, as if a stretch that is still open ended now.
    pub(crate) fn records_so_far(&self, access: &Access, state: &State) -> Result<Vec<Record>> {
        let mut records = state.ledger.records.clone();
        if self.folder.is_dir() {
            let open = self.measure(access, &records, &state.glance())?.stretches;
            records.extend(open.into_iter().map(Record::Closed));
        }
        Ok(records)
    }

    pub(crate) fn worktree(&self) -> Result<Worktree> {
        Worktree::open(&self.store, &self.folder)
    }

    /// Starts or resumes a turn. Unless a crash left something to finish, this only reads one small file.
    pub fn begin_turn(&self, number: u32) -> Result<()> {
        let mut state = self.state()?;
        if ledger::unfinished(&state.ledger.records).is_some() {
            self.finish_rewind(&self.store.access()?, &mut state)?;
        }
        self.stop_waiting(&mut state)?;
        let stretch = state.turn.take().and_then(|turn| turn.stretch);
        state.turn = Some(Turn { number, stretch, ..Turn::default() });
        if ledger::open(&state.ledger.records).is_some() {
            let closed = self.close(&self.store.access()?, &mut state, None);
            closed.inspect_err(|_| state.turn = None)?;
        }
        if !state.ledger.records.is_empty() {
            process_log::clear(&self.process_log());
        }
        Ok(())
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

    /// Ends whatever is being measured, and makes the turn's record durable. Call it whatever the outcome, and also when
    /// the turn is to be resumed later.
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

    fn close_turn(&self, state: &mut State) -> Result<()> {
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

impl State {
    /// For a look at the open stretch that leaves it open.
    pub(crate) fn glance(&self) -> Closing {
        let attended = self.turn.as_ref().is_some_and(|turn| turn.stretch.is_some());
        Closing { attended, ..Closing::default() }
    }
}

impl Turn {
    fn is_widened(&self) -> bool {
        self.stretch.as_ref().is_some_and(|stretch| stretch.is_widened)
    }
}

impl Summary {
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

impl fmt::Debug for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Timeline");
        debug.field("session", &self.session).field("folder", &self.folder).finish_non_exhaustive()
    }
}
