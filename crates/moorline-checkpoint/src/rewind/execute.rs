//! Turns a request into a plan, makes that durable, and carries it out.

use std::collections::BTreeSet;

use super::{RewindOptions, RewindReport, request::Request};
use crate::{
    apply,
    change::{Change, ChangeList},
    conflict::Conflict,
    disk,
    entry::{Entry, SkipReason, Skipped},
    error::{CheckpointError, Result},
    file_plan::FilePlan,
    git,
    ledger::{self, LedgerRecord, Rewinding},
    log::Survives,
    metrics::Domain,
    neighbours::NeighbourNote,
    store::StoreAccess,
    timeline::{Timeline, TimelineState},
    worktree::Worktree,
};

impl Timeline {
    pub(super) fn carry_out(
        &self,
        access: &StoreAccess,
        state: &mut TimelineState,
        request: Request,
        options: RewindOptions,
    ) -> Result<RewindReport> {
        let has_records = !request.records.is_empty();
        let result = self.plan_and_apply(access, state, request, options);
        if !options.dry_run {
            self.count(&result, has_records);
        }
        result
    }

    fn plan_and_apply(
        &self,
        access: &StoreAccess,
        state: &mut TimelineState,
        request: Request,
        options: RewindOptions,
    ) -> Result<RewindReport> {
        let Request {
            to_turn,
            undo,
            redo,
            records,
            selection,
            files,
            git,
            skipped,
            mut notes,
            incomplete,
            began_ns,
            moved_in,
            ..
        } = request;
        let (objects, worktree) = (&self.store.objects, self.worktree()?);
        let _lock = (!options.dry_run).then(|| self.lock_folder());
        let batch = objects.batch()?;
        let mut files = FilePlan::reverse(&worktree, &batch, files)?;
        if let Some(began_ns) = began_ns.filter(|_| !options.force) {
            notes.extend(self.spare_moved_in(access, &worktree, &mut files, began_ns, &moved_in)?);
        }
        files.complete(&worktree, &batch)?;
        let git = git::plan(&worktree.path, &batch, &git.iter().collect::<Vec<_>>())?;
        let contested = files.conflicts.iter().map(|path| Conflict::Path(path.to_path_buf()));
        let unsure = files.unsure.iter().map(|path| Conflict::Unsure(path.to_path_buf()));
        let conflicts: Vec<_> = contested.chain(unsure).chain(git.conflicts).collect();
        if !conflicts.is_empty() && !options.force {
            return Err(CheckpointError::Conflicts(conflicts));
        }
        let changes: Vec<_> = files.changes.into_values().collect();
        // The agent's work may only be out of sight, in a stash or on another branch. If all of it is, nothing is
        // recorded, so that it can still be rewound when it is back.
        let mut is_out_of_sight = false;
        if !undo && !redo && !files.already_back.is_empty() {
            is_out_of_sight = changes.is_empty() && git.changes.items.is_empty();
            let names = crate::path::list(files.already_back.iter());
            let way_on =
                if is_out_of_sight { "rewind again" } else { "undo this and rewind again" };
            notes.push(format!(
                "these were as before already: {names}. If the task's changes to them come back, as from a stash, {way_on}"
            ));
        }
        // Damage must show before anything is touched, not halfway through.
        for id in changes.iter().filter_map(|change| change.new?.content()) {
            objects.read(id)?;
        }
        let rewinding = Rewinding {
            folder: worktree.path.as_path().into(),
            changes: ChangeList::new(&batch, changes.clone())?,
            git: git.changes,
            at_ms: disk::now_ms(),
            forced: !conflicts.is_empty(),
            only: selection.0,
            to_turn,
            undo,
            redo,
            records,
        };
        let mut report = RewindReport::of(&rewinding, &changes);
        if !options.dry_run && !rewinding.records.is_empty() && !is_out_of_sight {
            notes.extend(self.set_aside_unsaved(&worktree, &changes)?);
            batch.commit()?;
            state
                .ledger
                .append(vec![LedgerRecord::Rewinding(rewinding.clone())], Survives::PowerLoss)?;
            report = self.write(state, &worktree, &rewinding, &changes)?;
        }
        (report.forced, report.incomplete) = (conflicts, incomplete || git.incomplete);
        report.skipped = skipped.iter().map(Skipped::new).collect();
        report.notes.extend(notes.into_iter().chain(git.note));
        Ok(report)
    }

    /// No undo can bring back a file that the store does not hold, so it is copied. Returns a note that says where to.
    fn set_aside_unsaved(&self, worktree: &Worktree, changes: &[Change]) -> Result<Option<String>> {
        let is_unsaved = |change: &&Change| {
            change.old.and_then(Entry::skip_reason).is_some_and(SkipReason::is_failure_to_save)
        };
        let paths: Vec<_> = changes.iter().filter(is_unsaved).map(|change| &change.path).collect();
        let place = self.set_aside(worktree, &paths)?;
        let names = crate::path::list(paths.iter());
        Ok(place.map(|place| {
            format!("an undo will not bring back {names}; copies are in {}", place.display())
        }))
    }

    /// Writes what is left of a recorded rewind, which is `changes` and git's state, and records that it is done.
    fn write(
        &self,
        state: &mut TimelineState,
        worktree: &Worktree,
        rewinding: &Rewinding,
        changes: &[Change],
    ) -> Result<RewindReport> {
        let objects = &self.store.objects;
        let plan = rewinding.changes.load(objects)?;
        // A command that another session is running here must not be taken for the author of all this.
        let neighbours = self.neighbours(worktree);
        let git_moves = (!rewinding.git.items.is_empty()).then_some(NeighbourNote::GitMoved);
        neighbours.tell(|| {
            changes.iter().map(|change| neighbours.edited(change)).chain(git_moves).collect()
        })?;
        let kept = apply::finish(worktree, &self.store, &plan, changes)?;
        let left = git::apply(&worktree.path, objects, &rewinding.git).map_err(|error| match error {
            CheckpointError::Git(why) => CheckpointError::Git(format!(
                "{why}; the files have been changed and git's state only in part, so run this again to finish"
            )),
            error => error,
        })?;
        // If this is lost, the next call finds nothing left to do.
        state.ledger.append(vec![LedgerRecord::Rewound], Survives::Kill)?;
        let mut report = RewindReport::of(rewinding, changes);
        let kept: BTreeSet<_> = kept.iter().map(|path| path.as_path()).collect();
        report.paths.retain(|change| !kept.contains(&*change.path));
        report.git.retain(|item| !left.contains(item));
        let kept =
            kept.iter().map(|path| format!("{} stays, since it holds other files", path.display()));
        let left = left.iter().map(|item| format!("git {item} moved meanwhile and was left alone"));
        report.notes.extend(kept.chain(left));
        Ok(report)
    }

    /// Completes the rewind that a crash interrupted, if there is one.
    pub(crate) fn finish_rewind(
        &self,
        _: &StoreAccess,
        state: &mut TimelineState,
    ) -> Result<RewindReport> {
        let Some(rewinding) = ledger::unfinished(&state.ledger.records).cloned() else {
            return Ok(RewindReport::default());
        };
        let began_in = rewinding.folder.as_path();
        let worktree =
            self.store.worktree(if began_in.is_dir() { began_in } else { &self.folder })?;
        let changes = rewinding.changes.load(&self.store.objects)?;
        let _lock = self.lock_folder();
        let (left, changed) = apply::remainder(&worktree, changes)?;
        let result = self.write(state, &worktree, &rewinding, &left);
        let has_records = true;
        self.count(&result, has_records);
        let mut report = result?;
        report.notes.push("an interrupted rewind was completed".into());
        let changed = changed.iter().map(|path| path.as_path().display());
        report
            .notes
            .extend(changed.map(|path| format!("{path} changed meanwhile and was left alone")));
        Ok(report)
    }

    pub(super) fn describe_unfinished(&self, rewinding: &Rewinding) -> Result<RewindReport> {
        let mut report = RewindReport::of(rewinding, &rewinding.changes.load(&self.store.objects)?);
        report.notes.push("this rewind was interrupted, and would be completed first".into());
        Ok(report)
    }

    /// Counts the outcome in the metrics.
    fn count(&self, result: &Result<RewindReport>, has_records: bool) {
        let did = |changed| if changed { "restored" } else { "unchanged" };
        let [files, hunks, git] = match result {
            Ok(report) => [!report.paths.is_empty(), has_records, !report.git.is_empty()].map(did),
            Err(CheckpointError::Conflicts(conflicts)) => {
                let in_git = conflicts
                    .iter()
                    .filter(|c| matches!(c, Conflict::Git(_) | Conflict::UnsureGit(_)))
                    .count();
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
