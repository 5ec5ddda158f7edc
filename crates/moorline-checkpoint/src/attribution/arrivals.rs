//! Notes which files a stretch moved in from a place that has no checkpoints. Such a file is older than the stretch.

use std::{collections::HashSet, os::unix::fs::MetadataExt, path::Path};

use crate::{
    change::Change,
    entry::Kind,
    error::Result,
    file_time::nanos,
    ledger::{Arrivals, Stretch},
    objects::Objects,
};

/// How much older than a stretch a file must be. The clock that stamps files lags, and a file that the agent made must
/// never pass for an older one.
pub(crate) const MARGIN_NS: i64 = 20_000_000;

/// The most that a stretch notes. Any others are still known by their age, unless they are written to.
const MAX_ARRIVALS: usize = 1000;

/// What a stretch that is just closing has moved in. It is noted now, because a later edit may replace the file
/// with a new one, whose age says nothing.
pub(crate) fn of(
    objects: &Objects,
    folder: &Path,
    stretch: &Stretch,
    opened_ns: i64,
) -> Result<Arrivals> {
    let changes = stretch.load(objects)?;
    let changes = || changes.iter().map(|attributed| &attributed.change);
    let gone: HashSet<_> = changes().filter_map(|change| change.old?.content()).collect();
    let before_ns = opened_ns - MARGIN_NS;
    let arrivals = changes().filter_map(|Change { path, old, new }| {
        let new = new.filter(|new| new.kind == Kind::File)?;
        let age = Age::of(&folder.join(path)).filter(|age| age.made_ns < before_ns)?;
        // Once it has been written to, it could be any of the files that went away, or the one that was here.
        let may_be_renamed = match age.written_ns < before_ns {
            true => gone.contains(&new.id),
            false => !gone.is_empty() || old.is_some(),
        };
        (!may_be_renamed).then(|| (path.clone(), age.made_ns))
    });
    Ok(arrivals.take(MAX_ARRIVALS).collect())
}

/// When a file was made and last written. A move keeps both; copying or unpacking makes a new file, whatever mtime it
/// gets.
pub(crate) struct Age {
    pub(crate) made_ns: i64,
    pub(crate) written_ns: i64,
}

impl Age {
    /// `None` if the file has another name too, or the file system does not say when it was made.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        let file = path.symlink_metadata().ok().filter(|file| file.nlink() == 1)?;
        Some(Self {
            made_ns: nanos(file.created().ok()?),
            written_ns: nanos(file.modified().ok()?),
        })
    }
}
