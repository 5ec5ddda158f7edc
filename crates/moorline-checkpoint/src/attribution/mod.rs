//! Decides whose each change in a folder is.
//!
//! A stretch is measured by comparing its checkpoint with the folder now. Each difference is then the agent's, someone
//! else's or unsure. That goes by what the agent was doing, by the [notes of other sessions](crate::neighbours), and,
//! where no checkpoint marks a call's beginning or end, by [the times of the files](dating).

pub(crate) mod arrivals;
mod children;
mod dating;
mod edits;
mod git_dating;
mod left_out;
pub(crate) mod process_log;
mod sorter;

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path};

pub(crate) use sorter::LateChanges;

use self::{dating::CallSpan, edits::Edits, process_log::Processes, sorter::ChangeSorter};
use crate::{
    change::Change,
    entry::{Entry, SkipReason},
    error::{At, CheckpointError, Result},
    file_time::Interval,
    git::{GitChanges, Repo},
    ledger::{self, Cause, LedgerRecord, OpenStretch, Opening, Stretch},
    metrics::Domain,
    neighbours::{Neighbours, OthersChanges},
    objects::Batch,
    scan::{Snapshot, SnapshotId},
    store::{Store, StoreAccess},
    tree,
    worktree::Worktree,
};

/// The circumstances in which a stretch is measured.
#[derive(Default)]
pub(crate) struct Circumstances {
    /// This process opened it and has followed it since.
    pub(crate) is_opened_here: bool,
    /// It is to be closed, so processes that are being killed and edits that are under way get time to end.
    pub(crate) waits: bool,
    /// When the work ended, if that was some time ago.
    pub(crate) ended: Option<Interval>,
}

/// What a measurement found.
#[derive(Default)]
pub(crate) struct Measurement {
    /// Empty if no stretch is open, and several for a child's work.
    pub(crate) stretches: Vec<Stretch>,
    /// The folder now, if it had to be looked at as a whole.
    pub(crate) snapshot: Option<Snapshot>,
    /// What changed after [`Circumstances::ended`], and so is in none of the stretches.
    pub(crate) late: LateChanges,
}

/// How a stretch's work ended.
#[derive(Clone, Copy, PartialEq)]
enum WorkEnd {
    /// Just now, or not yet.
    Now,
    /// A moment ago, as the agent has told.
    Told(Interval),
    /// In a crash, when its processes were killed.
    Killed(Interval),
    /// In a crash, at an unknown time.
    Unknown,
}

/// The differences between a stretch's checkpoint and the folder now.
#[derive(Default)]
struct Differences {
    files: Vec<Change>,
    git: GitChanges,
    snapshot: Option<Snapshot>,
}

/// Measures the stretches of one session in one folder.
#[derive(Clone, Copy)]
pub(crate) struct Measurer<'a> {
    pub(crate) store: &'a Store,
    pub(crate) session: &'a str,
    pub(crate) folder: &'a Path,
}

impl Measurer<'_> {
    /// What the open stretch of `records` has changed so far. The objects that it names are stored.
    pub(crate) fn measure(
        &self,
        access: &StoreAccess,
        records: &[LedgerRecord],
        circumstances: &Circumstances,
    ) -> Result<Measurement> {
        let Some(open) = ledger::open(records) else { return Ok(Measurement::default()) };
        let Opening { turn, setting, .. } = open.opening;
        if let Cause::Child(child) = open.opening.cause() {
            let stretches =
                self.stretches_of_child(access, records, *turn, child, circumstances.waits)?;
            return Ok(Measurement { stretches, ..Measurement::default() });
        }
        let worktree = self.store.worktree(self.folder)?;
        let has_restarted = !circumstances.is_opened_here
            && (open.opening.boot != boot() || open.opening.boot.is_none());
        let ending = self.ending(&open, circumstances, has_restarted)?;
        let mut stretch =
            Stretch { turn: *turn, skipped: open.opening.skipped.clone(), ..Stretch::default() };
        // After a power loss the records of edits may be missing, so the whole folder is compared.
        let compares_whole_folder = !open.is_edits() || has_restarted;
        let found = match compares_whole_folder {
            true => self.compare(access, &worktree, open.opening, &mut stretch)?,
            false => Differences::default(),
        };
        let span = CallSpan {
            checkpoint_ns: setting.as_ref().map_or(0, |setting| setting.at_ns),
            began: setting.as_ref().and_then(|setting| setting.began),
            ended: match ending {
                WorkEnd::Told(ended) | WorkEnd::Killed(ended) => Some(ended),
                WorkEnd::Now | WorkEnd::Unknown => None,
            },
        };
        let heard = self.heard(&worktree, open.opening, &found, circumstances.waits);
        let mut sorter = ChangeSorter::new(&worktree, &open, ending, span, heard);
        if let Some(snapshot) = found.snapshot.as_ref().filter(|_| !open.is_edits()) {
            stretch.skipped.extend(left_out::touched(&worktree.path, &snapshot.skipped, &span));
        }
        self.store.options.meter.capture(Domain::Hunks, || {
            let batch = self.store.objects.batch()?;
            stretch.git = sorter.git(&batch, found.git);
            let files = compares_whole_folder.then_some(found.files);
            sorter.files(&batch, files, Edits::of(open.records), circumstances.is_opened_here)?;
            sorter.store(&batch, &self.store.spool(self.session), &mut stretch)?;
            batch.commit()
        })?;
        let late = sorter.finish(
            &mut stretch,
            compares_whole_folder && !circumstances.is_opened_here && circumstances.waits,
        );
        Ok(Measurement { stretches: vec![stretch], snapshot: found.snapshot, late })
    }

    /// Works out when the stretch's work ended. After a crash, only the log of its processes can say.
    fn ending(
        &self,
        open: &OpenStretch<'_>,
        circumstances: &Circumstances,
        has_restarted: bool,
    ) -> Result<WorkEnd> {
        if circumstances.is_opened_here {
            return Ok(circumstances.ended.map_or(WorkEnd::Now, WorkEnd::Told));
        }
        let Some(setting) = &open.opening.setting else { return Ok(WorkEnd::Unknown) };
        if has_restarted || setting.inode != inode(self.folder)? {
            return Ok(WorkEnd::Unknown);
        }
        let neighbours = self.neighbours(&self.store.worktree(self.folder)?);
        if !circumstances.waits
            && setting.pigeonhole.as_ref().is_some_and(|name| neighbours.is_in_use(name))
        {
            return Ok(WorkEnd::Now);
        }
        // A tool has no processes that keep the log, and an edit needs times only if its content is unknown.
        let needs_times = !open.is_edits() || Edits::of(open.records).has_edit_of_unknown_content();
        if setting.cause == Cause::Tool || !needs_times {
            return Ok(WorkEnd::Unknown);
        }
        if open.is_edits() && !self.store.process_log(self.session).exists() {
            // The caller edits with no processes, and so gives nothing to go by but the path's name.
            return Ok(WorkEnd::Now);
        }
        Ok(match process_log::read(&self.store.process_log(self.session), circumstances.waits) {
            Processes::Running => WorkEnd::Now,
            Processes::Gone(gone) => WorkEnd::Killed(gone),
            Processes::Unknown => WorkEnd::Unknown,
        })
    }

    fn neighbours(&self, worktree: &Worktree) -> Neighbours {
        Neighbours::new(self.store, self.session, &worktree.path)
    }

    /// Takes a snapshot and compares it with the stretch's checkpoint. What cannot be compared is noted in `stretch`.
    fn compare(
        &self,
        access: &StoreAccess,
        worktree: &Worktree,
        before: &Opening,
        stretch: &mut Stretch,
    ) -> Result<Differences> {
        let (objects, turn) = (&self.store.objects, before.turn);
        let batch = objects.batch()?;
        let after = match self.store.snapshot(access, self.folder) {
            Err(error @ CheckpointError::TooLarge { .. }) => {
                stretch.incomplete = true;
                stretch.notes.push(format!(
                    "the files that turn {turn} created, and what it did in git, were not recorded and stay: {error}"
                ));
                let files = self.compare_known_paths(worktree, &batch, before)?;
                return batch.commit().map(|()| Differences { files, ..Differences::default() });
            }
            after => after?,
        };
        let mut git = GitChanges::default();
        match (before.git_state(objects)?, &after.git) {
            (Some(old), new) => match new.as_ref().and_then(|new| GitChanges::between(&old, new)) {
                Some(changes) => git = changes,
                None => stretch.notes.push(format!(
                    "the git repository was gone after turn {turn}; only the files can be put back"
                )),
            },
            (None, None) => stretch.notes.extend(Repo::why_unreadable(&worktree.path)),
            (None, Some(_)) => {}
        }
        let mut files = tree::diff(objects, before.tree, after.tree)?;
        for change in &mut files {
            // Ignoring a file does not hide what the turn did to it.
            if change.old.is_some_and(|old| old.skip_reason().is_none())
                && change.new == Some(Entry::skipped(SkipReason::Ignored))
            {
                change.new = worktree.save(&batch, &change.path, change.old)?;
            }
        }
        batch.commit()?;
        Ok(Differences { files, git, snapshot: Some(after) })
    }

    /// For a folder that has grown too large to walk: reads each path that it had before.
    fn compare_known_paths(
        &self,
        worktree: &Worktree,
        batch: &Batch<'_>,
        before: &Opening,
    ) -> Result<Vec<Change>> {
        let mut changes = BTreeMap::new();
        for (path, old) in tree::paths(&self.store.objects, before.tree)? {
            let new = worktree.save(batch, &path, Some(old))?;
            if new != Some(old) {
                changes.insert(path.clone(), Change { path, old: Some(old), new });
            }
        }
        Ok(changes.into_values().collect())
    }

    /// What other sessions say they did during the stretch.
    fn heard(
        &self,
        worktree: &Worktree,
        opening: &Opening,
        found: &Differences,
        waits: bool,
    ) -> OthersChanges {
        let Some(setting) = &opening.setting else { return OthersChanges::default() };
        let has_changes = !found.files.is_empty() || !found.git.items.is_empty();
        let Some(name) = setting.pigeonhole.as_ref().filter(|_| has_changes) else {
            return OthersChanges::default();
        };
        if waits {
            // An edit that the snapshot has seen sends its note before it lets go of the folder.
            drop(self.store.lock_folder(self.folder));
        }
        let from = SnapshotId { tree: opening.tree, git: setting.git };
        let to = found.snapshot.as_ref().map_or(from, Snapshot::id);
        self.neighbours(worktree).heard(&self.store.objects, name, from, to)
    }
}

impl Stretch {
    /// Stands for a turn in a folder that was too large.
    pub(crate) fn missed(turn: u32) -> Self {
        let note = format!(
            "turn {turn} has no checkpoint, because the folder was too large; its changes stay"
        );
        Self { turn, notes: vec![note], incomplete: true, ..Self::default() }
    }
}

/// The id of this boot of the machine. If a record has another, the machine has restarted, and unsynced records may be
/// gone.
pub(crate) fn boot() -> Option<String> {
    #[cfg(feature = "failpoints")]
    fail::fail_point!("boot", |name| name);
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|id| id.trim().into())
}

pub(crate) fn inode(folder: &Path) -> Result<u64> {
    Ok(fs::metadata(folder).at(folder)?.ino())
}
