//! Rewind and undo. The whole plan is durable before the first path is touched.

pub(crate) mod apply;
pub(crate) mod plan;
mod report;

use std::collections::BTreeSet;

pub use report::{Conflict, PathChange, RewindNote, RewindOptions, RewindReport};

use self::plan::{FilePlan, History};
use crate::{
    ChangeKind, CheckpointError, Skipped, Timeline,
    change::{self, Change},
    disk,
    error::Result,
    git::{self, GitChanges},
    ledger::{self, Record, Rewinding, Skips},
    log::Survives,
    metrics::Domain,
    store::Access,
    timeline::State,
    tree::Entry,
    worktree::Worktree,
};

const MAX_PATHS_TOLD: usize = 40;

/// What is to be reversed.
#[derive(Default)]
struct Request {
    to_turn: u32,
    undo: bool,
    records: Vec<usize>,
    files: History,
    git: Vec<GitChanges>,
    skipped: Skips,
    notes: Vec<String>,
}

impl Timeline {
    /// Puts files, hunks and git state back as they were before turn `to_turn`, touching only what
    /// that turn and later ones changed. An interrupted rewind is completed first.
    pub fn rewind(&self, to_turn: u32, options: RewindOptions) -> Result<RewindReport> {
        let mut state = self.idle_state()?;
        if state.ledger.records.is_empty() {
            return Ok(RewindReport { to_turn, ..RewindReport::default() });
        }
        let access = self.store.access()?;
        if let Some(unfinished) = ledger::unfinished(&state.ledger.records).cloned() {
            if options.dry_run {
                return self.describe_unfinished(&unfinished);
            }
            let report = self.finish_rewind(&access, &mut state)?;
            if !unfinished.undo && unfinished.to_turn <= to_turn {
                return Ok(report);
            }
        }
        let mut records = Vec::new();
        if !options.dry_run {
            self.close(&access, &mut state, true)?;
        } else if let Some(open) = ledger::open(&state.ledger.records) {
            records.push(Record::Closed(self.measure(&access, &open, true)?.0));
        }
        records.splice(0..0, state.ledger.records.iter().cloned());
        let request = self.gather(&records, to_turn)?;
        self.carry_out(&mut state, request, options)
    }

    /// Reverses the latest rewind that has not been undone.
    pub fn undo(&self, options: RewindOptions) -> Result<RewindReport> {
        let mut state = self.idle_state()?;
        if state.ledger.records.is_empty() {
            return Err(CheckpointError::NothingToUndo);
        }
        let access = self.store.access()?;
        if let Some(unfinished) = ledger::unfinished(&state.ledger.records).cloned() {
            if options.dry_run {
                return self.describe_unfinished(&unfinished);
            }
            let report = self.finish_rewind(&access, &mut state)?;
            if unfinished.undo {
                return Ok(report);
            }
        }
        let last = ledger::rewinds(&state.ledger.records).pop().cloned();
        let last = last.ok_or(CheckpointError::NothingToUndo)?;
        if !options.dry_run {
            self.close(&access, &mut state, true)?;
        }
        let mut request = Request {
            to_turn: last.to_turn,
            undo: true,
            records: last.records,
            git: vec![last.git],
            ..Request::default()
        };
        for change in change::load(&self.store.objects, last.changes)? {
            request.skipped.extend(
                change.old.and_then(Entry::skip_reason).map(|why| (change.path.clone(), why)),
            );
            request.files.add(change);
        }
        self.carry_out(&mut state, request, options)
    }

    /// Whether there is a rewind that [`undo`](Self::undo) would reverse.
    pub fn can_undo(&self) -> Result<bool> {
        Ok(!ledger::rewinds(&self.state()?.ledger.records).is_empty())
    }

    /// Every rewind and undo of this session, oldest first.
    pub fn rewind_notes(&self) -> Result<Vec<RewindNote>> {
        self.notes(&self.state()?.ledger.records)
    }

    /// Those that this method has not returned before.
    pub fn take_rewind_notes(&self) -> Result<Vec<RewindNote>> {
        let mut state = self.state()?;
        let untold = state.ledger.records.rsplit(|record| *record == Record::Told).next();
        let notes = self.notes(untold.unwrap_or_default())?;
        if !notes.is_empty() {
            state.ledger.append(vec![Record::Told], Survives::Kill)?;
        }
        Ok(notes)
    }

    fn notes(&self, records: &[Record]) -> Result<Vec<RewindNote>> {
        let mut notes = Vec::new();
        for record in records {
            let Record::Rewinding(rewinding) = record else { continue };
            let _access = self.store.access()?;
            let changes = change::load(&self.store.objects, rewinding.changes)?;
            let RewindReport { to_turn, paths, git, .. } = describe(rewinding, &changes);
            let mut text = match rewinding.undo {
                false => {
                    format!("The user rewound the workspace to how it was before turn {to_turn}.")
                }
                true => {
                    format!("The user undid a rewind, so the work from turn {to_turn} on is back.")
                }
            };
            text.push_str(" Read these again before you rely on them:");
            for PathChange { path, kind } in paths.iter().take(MAX_PATHS_TOLD) {
                text.push_str(&format!("\n- {path:?} ({kind})"));
            }
            if paths.len() > MAX_PATHS_TOLD {
                text.push_str(&format!("\n- and {} more", paths.len() - MAX_PATHS_TOLD));
            }
            text.extend(git.iter().map(|item| format!("\n- git {item}")));
            notes.push(RewindNote { at_ms: rewinding.at_ms, text });
        }
        Ok(notes)
    }

    pub(crate) fn idle_state(&self) -> Result<parking_lot::MutexGuard<'_, State>> {
        let state = self.state()?;
        if state.turn.is_some() { Err(CheckpointError::TurnRunning) } else { Ok(state) }
    }

    fn gather(&self, records: &[Record], to_turn: u32) -> Result<Request> {
        let mut request = Request { to_turn, ..Request::default() };
        for (position, record) in ledger::in_force(records) {
            match record {
                Record::Closed(stretch) if stretch.turn >= to_turn => {
                    if let Some(list) = stretch.changes {
                        let changes = change::load(&self.store.objects, list)?;
                        changes.into_iter().for_each(|change| request.files.add(change));
                    }
                    request.git.push(stretch.git.clone());
                    request.skipped.extend(stretch.skipped.clone());
                    request.notes.extend(stretch.notes.iter().cloned());
                    if stretch.changes.is_none() && stretch.git.items.is_empty() {
                        continue;
                    }
                }
                Record::Missed { turn } if *turn >= to_turn => {
                    let note =
                        "has no checkpoint, because the folder was too large; its changes stay";
                    request.notes.push(format!("turn {turn} {note}"));
                    continue;
                }
                Record::Rejected { path, old, new } if request.files.0.contains_key(path) => {
                    request.files.add(Change { path: path.clone(), old: *old, new: *new });
                }
                Record::Accepted { path, .. } if request.files.0.contains_key(path) => {}
                _ => continue,
            }
            request.records.push(position);
        }
        request.skipped.retain(|path, _| !request.files.0.contains_key(path));
        request.notes.dedup();
        Ok(request)
    }

    fn carry_out(
        &self,
        state: &mut State,
        request: Request,
        options: RewindOptions,
    ) -> Result<RewindReport> {
        let has_records = !request.records.is_empty();
        let result = self.plan_and_apply(state, request, options);
        if !options.dry_run {
            self.count(&result, has_records);
        }
        result
    }

    fn plan_and_apply(
        &self,
        state: &mut State,
        request: Request,
        options: RewindOptions,
    ) -> Result<RewindReport> {
        let Request { to_turn, undo, records, files, git, skipped, notes } = request;
        let (objects, worktree) = (&self.store.objects, self.worktree()?);
        let batch = objects.batch()?;
        let files = FilePlan::reverse(&worktree, &batch, files)?;
        let git = git::plan(&worktree.path, objects, &batch, &git.iter().collect::<Vec<_>>())?;
        let paths = files.conflicts.iter().map(|path| Conflict::Path(path.to_path_buf()));
        let conflicts: Vec<_> = paths.chain(git.conflicts).collect();
        if !conflicts.is_empty() && !options.force {
            return Err(CheckpointError::Conflicts(conflicts));
        }
        let changes: Vec<_> = files.changes.into_values().collect();
        // Damage must show before anything is touched, not halfway through.
        for id in changes.iter().filter_map(|change| change.new?.content()) {
            objects.read(id)?;
        }
        let rewinding = Rewinding {
            folder: worktree.path.as_path().into(),
            changes: change::store(&batch, &changes)?,
            git: git.changes,
            at_ms: disk::now_ms(),
            to_turn,
            undo,
            records,
        };
        let mut report = describe(&rewinding, &changes);
        if !options.dry_run && !rewinding.records.is_empty() {
            batch.commit()?;
            state.ledger.append(vec![Record::Rewinding(rewinding.clone())], Survives::PowerLoss)?;
            report = self.write(state, &worktree, &rewinding, &changes)?;
        }
        report.forced = conflicts;
        report.skipped = skipped.iter().map(Skipped::new).collect();
        report.notes.extend(notes.into_iter().chain(git.note));
        Ok(report)
    }

    fn write(
        &self,
        state: &mut State,
        worktree: &Worktree,
        rewinding: &Rewinding,
        changes: &[Change],
    ) -> Result<RewindReport> {
        let objects = &self.store.objects;
        let plan = change::load(objects, rewinding.changes)?;
        let kept = apply::finish(worktree, &self.store, &plan, changes)?;
        let left = git::apply(&worktree.path, objects, &rewinding.git)?;
        // If this is lost, the next call finds nothing left to do.
        state.ledger.append(vec![Record::Rewound], Survives::Kill)?;
        let mut report = describe(rewinding, changes);
        let kept: BTreeSet<_> = kept.iter().map(|path| path.as_path()).collect();
        report.paths.retain(|change| !kept.contains(&*change.path));
        report.git.retain(|item| !left.contains(item));
        let kept =
            kept.iter().map(|path| format!("{} stays, since it holds other files", path.display()));
        let left = left.iter().map(|item| format!("git {item} moved meanwhile and was left alone"));
        report.notes.extend(kept.chain(left));
        Ok(report)
    }

    pub(crate) fn finish_rewind(&self, _: &Access, state: &mut State) -> Result<RewindReport> {
        let Some(rewinding) = ledger::unfinished(&state.ledger.records).cloned() else {
            return Ok(RewindReport::default());
        };
        let began_in = rewinding.folder.as_path();
        let worktree =
            Worktree::open(&self.store, if began_in.is_dir() { began_in } else { &self.folder })?;
        let changes = change::load(&self.store.objects, rewinding.changes)?;
        let (left, changed) = apply::remainder(&worktree, changes)?;
        let result = self.write(state, &worktree, &rewinding, &left);
        self.count(&result, true);
        let mut report = result?;
        report.notes.push("an interrupted rewind was completed".into());
        let changed = changed.iter().map(|path| path.as_path().display());
        report
            .notes
            .extend(changed.map(|path| format!("{path} changed meanwhile and was left alone")));
        Ok(report)
    }

    fn describe_unfinished(&self, rewinding: &Rewinding) -> Result<RewindReport> {
        let mut report =
            describe(rewinding, &change::load(&self.store.objects, rewinding.changes)?);
        report.notes.push("this rewind was interrupted, and would be completed first".into());
        Ok(report)
    }

    fn count(&self, result: &Result<RewindReport>, has_records: bool) {
        let did = |changed| if changed { "restored" } else { "unchanged" };
        let [files, hunks, git] = match result {
            Ok(report) => [!report.paths.is_empty(), has_records, !report.git.is_empty()].map(did),
            Err(CheckpointError::Conflicts(conflicts)) => {
                let in_git = conflicts.iter().filter(|c| matches!(c, Conflict::Git(_))).count();
                [in_git < conflicts.len(), false, in_git > 0]
                    .map(|conflict| if conflict { "conflict" } else { "unchanged" })
            }
            Err(_) => ["failed"; 3],
        };
        for (domain, result) in [(Domain::Files, files), (Domain::Hunks, hunks), (Domain::Git, git)]
        {
            self.store.options.meter.restored(domain, result);
        }
    }
}

fn describe(rewinding: &Rewinding, changes: &[Change]) -> RewindReport {
    let paths = changes.iter().filter(|change| change.old != change.new).map(|change| PathChange {
        path: change.path.to_path_buf(),
        kind: ChangeKind::of(change.old, change.new),
    });
    RewindReport {
        to_turn: rewinding.to_turn,
        paths: paths.collect(),
        git: rewinding.git.items.iter().map(|change| change.item.clone()).collect(),
        ..RewindReport::default()
    }
}
