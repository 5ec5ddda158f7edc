//! Whose change is it?
//!
//! A stretch is measured by comparing its checkpoint with the folder now. Each difference is then the agent's, someone
//! else's or unsure, going by what the agent was doing, by the [notes of other sessions](crate::neighbours), and, where the
//! checkpoints do not mark the call's beginning and end, by [the times of the files](dating).

pub(crate) mod arrivals;
mod children;
mod dating;
mod edits;
mod git_dating;
mod judge;
mod left_out;
pub(crate) mod process_log;

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path};

pub(crate) use judge::Late;

use self::{dating::Span, edits::Edits, judge::Judge, process_log::Processes};
use crate::{
    change::Change,
    entry::{Entry, SkipReason},
    error::{At, CheckpointError, Result},
    file_time::Interval,
    git::{GitChanges, Repo},
    ledger::{self, Cause, Open, Opening, Record, Stretch},
    metrics::Domain,
    neighbours::{Heard, Neighbours},
    objects::Batch,
    scan::{Point, Snapshot},
    store::{Access, Store},
    tree,
    worktree::Worktree,
};

/// The circumstances in which a stretch is measured.
#[derive(Default)]
pub(crate) struct Closing {
    /// This process opened it and has followed it since.
    pub(crate) attended: bool,
    /// It is to be closed, so processes that are being killed and edits that are under way get time to end.
    pub(crate) waits: bool,
    /// When the work ended, if that was some time ago.
    pub(crate) ended: Option<Interval>,
}

#[derive(Default)]
pub(crate) struct Measured {
    /// Empty if no stretch is open, and several for a child's work.
    pub(crate) stretches: Vec<Stretch>,
    /// The folder now, if it had to be looked at as a whole.
    pub(crate) snapshot: Option<Snapshot>,
    /// What changed after [`Closing::ended`], and so is in none of the stretches.
    pub(crate) late: Late,
}

/// How a stretch's work ended.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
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
        access: &Access,
        records: &[Record],
        closing: &Closing,
    ) -> Result<Measured> {
        let Some(open) = ledger::open(records) else { return Ok(Measured::default()) };
        let Opening { turn, setting, .. } = open.opening;
        if let Cause::Child(child) = open.opening.cause() {
            let stretches =
                self.stretches_of_child(access, records, *turn, child, closing.waits)?;
            return Ok(Measured { stretches, ..Measured::default() });
        }
        let worktree = self.store.worktree(self.folder)?;
        let has_restarted =
            !closing.attended && (open.opening.boot != boot() || open.opening.boot.is_none());
        let ending = self.ending(&open, closing, has_restarted)?;
        let mut stretch =
            Stretch { turn: *turn, skipped: open.opening.skipped.clone(), ..Stretch::default() };
        // After a power loss the records of edits may be missing, so the whole folder is compared.
        let is_wide = !open.is_edits() || has_restarted;
        let found = match is_wide {
            true => self.compare(access, &worktree, open.opening, &mut stretch)?,
            false => Differences::default(),
        };
        let span = Span {
            checkpoint_ns: setting.as_ref().map_or(0, |setting| setting.at_ns),
            began: setting.as_ref().and_then(|setting| setting.began),
            ended: match ending {
                Ending::Told(ended) | Ending::Killed(ended) => Some(ended),
                Ending::Now | Ending::Unknown => None,
            },
        };
        let heard = self.heard(&worktree, open.opening, &found, closing.waits);
        let mut judge = Judge::new(&worktree, &open, ending, span, heard);
        if let Some(snapshot) = found.snapshot.as_ref().filter(|_| !open.is_edits()) {
            stretch.skipped.extend(left_out::touched(&worktree.path, &snapshot.skipped, &span));
        }
        self.store.options.meter.capture(Domain::Hunks, || {
            let batch = self.store.objects.batch()?;
            stretch.git = judge.git(&batch, found.git);
            let files = is_wide.then_some(found.files);
            judge.files(&batch, files, Edits::of(open.records), closing.attended)?;
            judge.store(&batch, &self.store.spool(self.session), &mut stretch)?;
            batch.commit()
        })?;
        let late = judge.finish(&mut stretch, is_wide && !closing.attended && closing.waits);
        Ok(Measured { stretches: vec![stretch], snapshot: found.snapshot, late })
    }

    fn ending(&self, open: &Open<'_>, closing: &Closing, has_restarted: bool) -> Result<Ending> {
        if closing.attended {
            return Ok(closing.ended.map_or(Ending::Now, Ending::Told));
        }
        let Some(setting) = &open.opening.setting else { return Ok(Ending::Unknown) };
        if has_restarted || setting.inode != inode(self.folder)? {
            return Ok(Ending::Unknown);
        }
        let neighbours = self.neighbours(&self.store.worktree(self.folder)?);
        if !closing.waits
            && setting.pigeonhole.as_ref().is_some_and(|name| neighbours.is_in_use(name))
        {
            return Ok(Ending::Now);
        }
        // A tool has no processes that keep the log, and an edit needs times only if its content is unknown.
        let needs_times = !open.is_edits() || Edits::of(open.records).is_blind();
        if setting.cause == Cause::Tool || !needs_times {
            return Ok(Ending::Unknown);
        }
        if open.is_edits() && !self.store.process_log(self.session).exists() {
            // The caller edits with no processes, and so gives nothing to go by but the path's name.
            return Ok(Ending::Now);
        }
        Ok(match process_log::read(&self.store.process_log(self.session), closing.waits) {
            Processes::Running => Ending::Now,
            Processes::Gone(gone) => Ending::Killed(gone),
            Processes::Unknown => Ending::Unknown,
        })
    }

    fn neighbours(&self, worktree: &Worktree) -> Neighbours {
        Neighbours::new(self.store, self.session, &worktree.path)
    }

    fn compare(
        &self,
        access: &Access,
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

    fn heard(
        &self,
        worktree: &Worktree,
        opening: &Opening,
        found: &Differences,
        waits: bool,
    ) -> Heard {
        let Some(setting) = &opening.setting else { return Heard::default() };
        let has_changes = !found.files.is_empty() || !found.git.items.is_empty();
        let Some(name) = setting.pigeonhole.as_ref().filter(|_| has_changes) else {
            return Heard::default();
        };
        if waits {
            // An edit that the snapshot has seen sends its note before it lets go of the folder.
            drop(self.store.lock_folder(self.folder));
        }
        let from = Point { tree: opening.tree, git: setting.git };
        let to = found.snapshot.as_ref().map_or(from, Snapshot::point);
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

/// Names this run of the machine, so that a later one can tell that unsynced records may be gone.
pub(crate) fn boot() -> Option<String> {
    #[cfg(feature = "failpoints")]
    fail::fail_point!("boot", |name| name);
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|id| id.trim().into())
}

pub(crate) fn inode(folder: &Path) -> Result<u64> {
    Ok(fs::metadata(folder).at(folder)?.ino())
}
