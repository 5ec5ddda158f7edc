//! Says from the times of files whether a change fell within a call.
//!
//! It is needed where no checkpoint marks the call's beginning or end: after a crash, and for an agent that tells of a
//! call only once it is under way. Nothing can set a file's ctime back.

use std::{collections::HashSet, fs::Metadata, os::unix::fs::MetadataExt, path::Path};

use crate::{
    change::Change,
    entry::Entry,
    error::{At, Optional},
    file_time::{Interval, ctime, nanos},
};

/// For file systems that keep only seconds, or every other one.
const COARSE_TICK_NS: i64 = 2_000_000_000;

/// When a change was made, relative to a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Timing {
    Before,
    During,
    After,
    Unclear,
}

impl Timing {
    /// Combines two pieces of evidence about one change. If they disagree, its time is unclear.
    pub(super) fn agreed(self, other: Self) -> Self {
        if self == other { self } else { Self::Unclear }
    }

    pub(super) fn is_outside(self) -> bool {
        matches!(self, Self::Before | Self::After)
    }
}

/// The part of the time between two checkpoints in which a call ran.
#[derive(Clone, Copy)]
pub(crate) struct CallSpan {
    /// When the first checkpoint was taken.
    pub(crate) checkpoint_ns: i64,
    /// `None` if it began at the first checkpoint.
    pub(crate) began: Option<Interval>,
    /// `None` if it lasted until the second.
    pub(crate) ended: Option<Interval>,
}

impl CallSpan {
    pub(super) fn is_whole(&self) -> bool {
        self.began.is_none() && self.ended.is_none()
    }

    /// Where a file's time falls. A time in whole seconds may come from a coarse file system, and so stand for a later
    /// one.
    fn place(&self, time: i64) -> Timing {
        let up_to =
            if time % 1_000_000_000 == 0 { time.saturating_add(COARSE_TICK_NS) } else { time };
        match (self.began, self.ended) {
            (Some(began), _) if up_to < began.earliest => Timing::Before,
            (_, Some(ended)) if time > ended.latest => Timing::After,
            (Some(began), _) if time < began.latest => Timing::Unclear,
            (_, Some(ended)) if up_to >= ended.earliest => Timing::Unclear,
            _ => Timing::During,
        }
    }

    fn is_since_checkpoint(&self, time: i64) -> bool {
        let tick = if time % 1_000_000_000 == 0 { COARSE_TICK_NS } else { 0 };
        time + tick >= self.checkpoint_ns
    }

    /// Whether the call may have been the last to change this file.
    pub(crate) fn may_have_changed(&self, file: &Metadata) -> bool {
        let time = ctime(file);
        self.is_since_checkpoint(time)
            && matches!(self.place(time), Timing::During | Timing::Unclear)
    }

    /// When a file was last written; `None` if it is not there.
    pub(super) fn of_file(&self, path: &Path) -> Option<Timing> {
        Some(self.place(ctime(&metadata(path)?)))
    }

    /// When a file was made; `None` unless that is known, and since the checkpoint.
    pub(super) fn of_birth(&self, path: &Path) -> Option<Timing> {
        self.born(&metadata(path)?)
    }

    fn born(&self, file: &Metadata) -> Option<Timing> {
        let born = file.created().ok().map(nanos).filter(|&born| self.is_since_checkpoint(born));
        born.map(|born| self.place(born))
    }

    /// For a time in whole seconds since 1970.
    pub(super) fn of_second(&self, second: i64) -> Timing {
        self.place(second.saturating_mul(1_000_000_000))
    }

    /// As [`of_change`](Self::of_change) for each of `changes`, which are sorted by path. One change can cast doubt on
    /// another.
    pub(super) fn of_changes(&self, folder: &Path, changes: &[Change]) -> Vec<Timing> {
        let mut times: Vec<_> =
            changes.iter().map(|change| self.of_change(folder, change)).collect();
        // A deletion is dated by its folder's time. If someone changed files before the call, they may also have deleted
        // this one, and the call may have moved the folder's time since.
        let others_were_at_work = times.contains(&Timing::Before);
        let mut later_folders = HashSet::new();
        for (change, when) in changes.iter().zip(&mut times) {
            let came_with_folder =
                || change.path.ancestors().any(|above| later_folders.contains(&above));
            if *when == Timing::During
                && (change.new.is_none() && others_were_at_work || came_with_folder())
            {
                *when = Timing::Unclear;
            }
            let is_new_folder = change.new.is_some_and(Entry::is_folder)
                && !change.old.is_some_and(Entry::is_folder);
            if is_new_folder
                && self.ended.is_some()
                && matches!(when, Timing::After | Timing::Unclear)
            {
                later_folders.insert(change.path.clone());
            }
        }
        times
    }

    /// When a change was made, going by the times of its file.
    pub(crate) fn of_change(&self, folder: &Path, change: &Change) -> Timing {
        if self.is_whole() {
            return Timing::During;
        }
        let path = folder.join(change.path.as_path());
        let Some(found) = metadata(&path).filter(|found| self.is_since_checkpoint(ctime(found)))
        else {
            return self.of_folder_above(folder, &path);
        };
        let changed = self.place(ctime(&found));
        let was_only_filled =
            (found.mtime(), found.mtime_nsec()) == (found.ctime(), found.ctime_nsec());
        match (self.born(&found), changed) {
            // A folder's ctime also moves with what is put in it. Moving the folder leaves its mtime behind.
            (Some(born), _) if found.is_dir() && was_only_filled => born,
            (None, Timing::After) if found.is_dir() => Timing::Unclear,
            // It was made on one side of the call's beginning or end, and changed on the other.
            (Some(born), changed) if born != changed => Timing::Unclear,
            _ => changed,
        }
    }

    /// A path that is gone, or that came with its folder, has no time of its own.
    fn of_folder_above(&self, top: &Path, path: &Path) -> Timing {
        let folders = path.ancestors().skip(1).take_while(|folder| folder.starts_with(top));
        let mut times = folders.filter_map(metadata).map(|found| ctime(&found));
        match times.find(|&time| self.is_since_checkpoint(time)).map(|time| self.place(time)) {
            // The later change may have been to any other name in that folder.
            Some(Timing::After) | None => Timing::Unclear,
            Some(when) => when,
        }
    }
}

fn metadata(path: &Path) -> Option<Metadata> {
    path.symlink_metadata().if_present(path).or_log("read a file's times")?
}
