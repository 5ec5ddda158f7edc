//! What can go wrong at a fail point.
//!
//! A `failpoints` build leaves notes beside what it writes: `LOG.synced` has the length of a log at its last sync, and
//! `NAME.unsynced` exists from when a name appears in a folder until that folder is synced.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use moorline_e2e::scene::Scene;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// SIGKILL, which loses only what was not yet written.
    Kill,
    /// As `Kill`, and then the store and the checkpoints lose all that was not synced, while the tools' effects stay.
    PowerLoss,
    /// That write and all later ones fail with ENOSPC.
    DiskFull,
}

impl Fault {
    /// Makes a command meet this fault at its Nth point.
    pub(super) fn arm(self, scene: &Scene, command: &mut Command, point: usize) {
        let variable =
            if self == Self::DiskFull { "MOORLINE_DISK_FULL_AT" } else { "MOORLINE_CRASH_AT" };
        command.env(variable, point.to_string()).env("MOORLINE_FAIL_WITNESS", scene.path("struck"));
    }
}

/// False if the armed command had fewer points.
pub(super) fn has_struck(scene: &Scene) -> bool {
    fs::remove_file(scene.path("struck")).is_ok()
}

fn paths_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| [paths_under(&path), vec![path]].concat()).collect()
}

fn stored(scene: &Scene, extension: &str) -> Vec<PathBuf> {
    let mut paths = paths_under(&scene.path("data"));
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths
}

fn synced_length(log: &Path) -> usize {
    fs::read_to_string(log.with_added_extension("synced"))
        .map_or(0, |length| length.parse().unwrap())
}

pub(super) fn drop_unsynced(scene: &Scene) {
    for log in ["jsonl", "ledger", "trail"].into_iter().flat_map(|kind| stored(scene, kind)) {
        fs::File::options()
            .write(true)
            .open(&log)
            .unwrap()
            .set_len(synced_length(&log) as u64)
            .unwrap();
    }
    for note in stored(scene, "unsynced") {
        let name = note.with_extension("");
        let _ = if name.is_dir() { fs::remove_dir_all(name) } else { fs::remove_file(name) };
        let _ = fs::remove_file(note);
    }
}

/// The synced part of each journal and inbox.
pub(super) fn durable_journals(scene: &Scene) -> Vec<(PathBuf, Vec<u8>)> {
    let synced = |log: PathBuf| {
        let bytes = fs::read(&log).unwrap()[..synced_length(&log)].to_vec();
        (log, bytes)
    };
    stored(scene, "jsonl").into_iter().map(synced).filter(|(_, bytes)| !bytes.is_empty()).collect()
}
