//! A session's turns: the checkpoints before and after each.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};

use crate::{
    CheckpointError, HunkTracker, SkipReason, Skipped,
    change::{self, Change},
    error::Result,
    git::{GitChanges, Repo},
    ledger::{self, Open, Opening, Record, Stretch},
    log::{Log, Survives},
    metrics::Domain,
    objects::Id,
    path::RelPath,
    scan::Snapshot,
    store::{Access, Store},
    travel::Trail,
    tree::{self, Entry},
    worktree::Worktree,
};

/// One session's history in one folder. Cheap to clone.
///
/// A turn is [`begin_turn`](Self::begin_turn), then [`before_effects`](Self::before_effects) or
/// [`before_edits`](Self::before_edits) ahead of anything that may change files, then
/// [`end_turn`](Self::end_turn). After a crash, another process may repeat any of them.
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

pub(crate) struct Turn {
    number: u32,
    /// The tree that this process knows the turn's first checkpoint by.
    before: Option<Id>,
    wide: bool,
    touched: BTreeSet<RelPath>,
    /// The folder is too large, so the turn runs with no checkpoint.
    missed: bool,
    /// It goes on from a checkpoint that a crash left open.
    after_crash: bool,
}

/// What [`Timeline::end_turn`] recorded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TurnRecord {
    /// Names the checkpoint; `None` if the turn changed nothing.
    pub checkpoint: Option<String>,
    /// The paths that it changed, relative to the folder.
    pub changed: Vec<PathBuf>,
    /// What the checkpoints left out, up to a few hundred paths.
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

    pub(crate) fn state(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        state.ledger.refresh()?;
        Ok(state)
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
        if ledger::open(&state.ledger.records).is_some_and(|open| open.opening.turn != number) {
            self.close(&self.store.access()?, &mut state, true)?;
        }
        state.turn = Some(Turn {
            number,
            before: None,
            wide: false,
            touched: BTreeSet::new(),
            missed: false,
            after_crash: ledger::open(&state.ledger.records).is_some(),
        });
        Ok(())
    }

    /// Whether [`before_effects`](Self::before_effects) may have work to do. Never blocks.
    pub fn needs_checkpoint(&self) -> bool {
        let state = self.state.try_lock();
        state.is_none_or(|state| state.turn.as_ref().is_some_and(|turn| !turn.wide && !turn.missed))
    }

    /// Whether [`end_turn`](Self::end_turn) may have a checkpoint to take. Reads at most one small file.
    #[doc(hidden)]
    pub fn has_open_checkpoint(&self) -> bool {
        self.state.try_lock().is_none_or(|mut state| {
            state.ledger.refresh().is_err() || ledger::open(&state.ledger.records).is_some()
        })
    }

    /// Takes the turn's first checkpoint, if it has none, ahead of something that may change any file.
    /// Outside a turn it does nothing.
    ///
    /// [`TooLarge`](CheckpointError::TooLarge) comes once a turn, which may then go on unrecorded.
    pub fn before_effects(&self) -> Result<()> {
        let mut state = self.state.lock();
        if state.turn.as_ref().is_none_or(|turn| turn.wide || turn.missed) {
            return Ok(());
        }
        self.open(&self.store.access()?, &mut state, true)
    }

    /// Like [`before_effects`](Self::before_effects), ahead of an edit of known paths. They are saved
    /// even if ignored; those outside the folder are passed over. A turn that only makes such edits
    /// is charged with no other change, whatever else goes on in the folder.
    pub fn before_edits<'a>(&self, paths: impl IntoIterator<Item = &'a Path>) -> Result<()> {
        let mut state = self.state.lock();
        let Some(turn) = state.turn.as_ref().filter(|turn| !turn.missed) else { return Ok(()) };
        let paths = paths.into_iter().filter_map(|path| RelPath::inside(&self.folder, path));
        let paths =
            paths.flat_map(|path| path.ancestors().chain([path.clone()]).collect::<Vec<_>>());
        let mut paths: BTreeSet<_> = paths.filter(|path| !turn.touched.contains(path)).collect();
        if paths.is_empty() {
            return Ok(());
        }
        let access = self.store.access()?;
        if turn.before.is_none() {
            self.open(&access, &mut state, false)?;
        }
        let State { ledger, turn: Some(turn), .. } = &mut *state else { return Ok(()) };
        let Some(before) = turn.before else { return Ok(()) };
        paths.retain(|path| !turn.touched.contains(path));
        let (worktree, batch) = (self.worktree()?, self.store.objects.batch()?);
        let (mut records, mut survives) = (Vec::new(), Survives::Kill);
        for path in &paths {
            let saved = tree::lookup(&self.store.objects, before, path)?;
            let saved = saved.map(Entry::shallow);
            // Once the agent may have changed a file by other means, only the checkpoint has its old state.
            let trusted = turn.wide && saved.is_none_or(|entry| entry.skip_reason().is_none());
            let old = if trusted { saved } else { worktree.save(&batch, path, saved)? };
            if old != saved {
                survives = Survives::PowerLoss;
            }
            records.push(Record::Touched { path: path.clone(), old });
        }
        batch.commit()?;
        ledger.append(records, survives)?;
        turn.touched.extend(paths);
        Ok(())
    }

    fn open(&self, access: &Access, state: &mut State, wide: bool) -> Result<()> {
        state.ledger.refresh()?;
        let State { ledger, trail, turn: Some(turn) } = state else { return Ok(()) };
        let mut records = Vec::new();
        let (before, was_wide) = match ledger::open(&ledger.records) {
            Some(open) => {
                turn.touched.extend(open.touched.into_keys().cloned());
                (open.opening.tree, open.wide)
            }
            None => {
                let snapshot = self.store.snapshot(access, &self.folder);
                if let Err(CheckpointError::TooLarge { .. }) = snapshot {
                    ledger.append(vec![Record::Missed { turn: turn.number }], Survives::Kill)?;
                    turn.missed = true;
                }
                let Snapshot { tree, git, skipped, .. } = snapshot?;
                records.push(Record::Opened(Opening {
                    turn: turn.number,
                    tree,
                    git,
                    skipped,
                    boot: boot(),
                }));
                (tree, false)
            }
        };
        records.extend((wide && !was_wide).then_some(Record::Widened));
        trail.mark_busy(&self.folder)?;
        ledger.append(records, Survives::PowerLoss)?;
        (turn.before, turn.wide) = (Some(before), wide || was_wide);
        Ok(())
    }

    /// Takes the checkpoint after a turn, if one was taken before it. Call it whatever the outcome,
    /// and also when the turn is to be resumed later, so that edits made in between are not the agent's.
    pub fn end_turn(&self, completed: bool) -> Result<TurnRecord> {
        let mut state = self.state.lock();
        let attended = state.turn.take().is_some_and(|turn| !turn.after_crash);
        let result =
            state.ledger.refresh().and_then(|()| match ledger::open(&state.ledger.records) {
                Some(_) => self.close(&self.store.access()?, &mut state, !attended),
                None => Ok(TurnRecord::default()),
            });
        let outcome = match &result {
            Ok(TurnRecord { checkpoint: Some(_), .. }) => "recorded",
            Ok(_) => "unchanged",
            Err(_) => "failed",
        };
        self.store.options.meter.finalized(completed, outcome);
        result
    }

    /// `late` says that the stretch ended some time ago, in a crash.
    pub(crate) fn close(
        &self,
        access: &Access,
        state: &mut State,
        late: bool,
    ) -> Result<TurnRecord> {
        let Some(open) = ledger::open(&state.ledger.records) else {
            return Ok(TurnRecord::default());
        };
        let (stretch, changes) = self.measure(access, &open, late)?;
        let git = (!stretch.git.items.is_empty()).then_some(open.opening.tree);
        let record = TurnRecord {
            checkpoint: stretch.changes.or(git).map(|id| id.to_string()),
            changed: changes.iter().map(|change| change.path.to_path_buf()).collect(),
            skipped: stretch.skipped.iter().map(Skipped::new).collect(),
            notes: stretch.notes.clone(),
        };
        state.ledger.append(vec![Record::Closed(stretch)], Survives::PowerLoss)?;
        self.mark_idle(access, state)?;
        Ok(record)
    }

    /// What has changed since a stretch was opened.
    pub(crate) fn measure(
        &self,
        access: &Access,
        open: &Open<'_>,
        late: bool,
    ) -> Result<(Stretch, Vec<Change>)> {
        let Opening { turn, skipped, .. } = open.opening;
        let mut stretch = Stretch {
            turn: *turn,
            changes: None,
            git: GitChanges::default(),
            skipped: skipped.clone(),
            notes: Vec::new(),
        };
        let mut found = Vec::new();
        if open.wide || open.opening.boot != boot() || (late && open.opening.boot.is_none()) {
            found = self.compare(access, open.opening, &mut stretch)?;
            if late {
                let note =
                    "was cut off, so all that changed until it was next opened counts as its work";
                stretch.notes.push(format!("turn {turn} {note}"));
            }
        }
        let changes = self.store.options.meter.capture(Domain::Hunks, || {
            let (worktree, batch) = (self.worktree()?, self.store.objects.batch()?);
            let mut changes = BTreeMap::new();
            for mut change in found {
                // Ignoring a file does not hide what the turn did to it.
                if change.old.is_some_and(|old| old.skip_reason().is_none())
                    && change.new == Some(Entry::skipped(SkipReason::Ignored))
                {
                    change.new = worktree.save(&batch, &change.path, change.old)?;
                }
                changes.insert(change.path.clone(), change);
            }
            for (&path, &old) in &open.touched {
                let new = worktree.save(&batch, path, old)?;
                stretch.skipped.remove(path);
                changes.insert(path.clone(), Change { path: path.clone(), old, new });
            }
            let changes = stretch.keep_restorable(changes);
            if !changes.is_empty() {
                stretch.changes = Some(change::store(&batch, &changes)?);
            }
            batch.commit().map(|()| changes)
        })?;
        Ok((stretch, changes))
    }

    fn compare(
        &self,
        access: &Access,
        before: &Opening,
        stretch: &mut Stretch,
    ) -> Result<Vec<Change>> {
        let turn = before.turn;
        let after = match self.store.snapshot(access, &self.folder) {
            Err(error @ CheckpointError::TooLarge { .. }) => {
                stretch
                    .notes
                    .push(format!("of turn {turn}, only edits by name were recorded: {error}"));
                return Ok(Vec::new());
            }
            after => after?,
        };
        if let Some(old) = &before.git {
            match after.git.as_ref().and_then(|new| GitChanges::between(old, new)) {
                Some(changes) => stretch.git = changes,
                None => stretch.notes.push(format!(
                    "the git repository was gone after turn {turn}; only the files can be put back"
                )),
            }
        }
        let expects_git =
            || self.folder.join(".git").exists() || Repo::is_unreadable_around(&self.folder);
        if before.git.is_none() && after.git.is_none() && expects_git() {
            let note = "the git repository or its configuration cannot be read; only the files can be put back";
            stretch.notes.push(note.into());
        }
        stretch.skipped.extend(after.skipped);
        tree::diff(&self.store.objects, before.tree, after.tree)
    }
}

impl Stretch {
    /// Leaves out the paths whose old state was never saved, and new ones that are ignored.
    fn keep_restorable(&mut self, changes: BTreeMap<RelPath, Change>) -> Vec<Change> {
        const MAX_LISTED: usize = 400;
        let mut kept = Vec::new();
        for change in changes.into_values() {
            match change.old.or(change.new).and_then(Entry::skip_reason) {
                Some(reason) => {
                    let listed =
                        change.path.ancestors().any(|above| self.skipped.contains_key(&above));
                    if !listed && reason != SkipReason::Excluded && self.skipped.len() < MAX_LISTED
                    {
                        self.skipped.insert(change.path, reason);
                    }
                }
                None if change.old == change.new => {}
                None => {
                    self.skipped.remove(&change.path);
                    kept.push(change);
                }
            }
        }
        kept
    }
}

/// Names this run of the machine, so that a later one can tell that unsynced records may be gone.
fn boot() -> Option<String> {
    #[cfg(feature = "failpoints")]
    fail::fail_point!("boot", |name| name);
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|id| id.trim().into())
}

impl fmt::Debug for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Timeline");
        debug.field("session", &self.session).field("folder", &self.folder).finish_non_exhaustive()
    }
}
