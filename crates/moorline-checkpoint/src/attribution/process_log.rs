//! Reads when a session's processes were gone, after the process that drove them was killed.
//!
//! The format is described at [`Timeline::process_log`](crate::Timeline::process_log).

use std::{
    fs::File,
    io::Read,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::{Duration, Instant},
};

use crate::{
    error::{At, Optional, Result},
    file_time::Interval,
    folder_lock::lock_by,
};

/// A supervisor gives up on a tree of processes after about as long.
const MAX_WAIT: Duration = Duration::from_secs(15);
const MAX_BYTES: u64 = 16 << 20;

pub(super) enum Processes {
    Running,
    /// The last of them went at this time.
    Gone(Interval),
    /// Their supervisor was killed as well, or the log is lost.
    Unknown,
}

/// Makes sure that the log exists, so that an empty one can be told from a lost one.
pub(crate) fn create(path: &Path) -> Result<()> {
    File::options().append(true).create(true).mode(0o600).open(path).map(drop).at(path)
}

/// Empties the log, unless processes are still to report to it.
pub(crate) fn clear(path: &Path) {
    let log = File::options().write(true).open(path).if_present(path);
    if let Some(Some(log)) = log.or_log("open the process log")
        && log.try_lock().is_ok()
    {
        log.set_len(0).or_log("empty the process log");
    }
}

/// If `waits`, processes that are just being killed get time to go.
pub(super) fn read(path: &Path, waits: bool) -> Processes {
    let Some(log) = File::open(path).or_log("open the process log") else {
        return Processes::Unknown;
    };
    let deadline = Instant::now() + if waits { MAX_WAIT } else { Duration::ZERO };
    if !lock_by(&log, File::try_lock, deadline) {
        return if waits { Processes::Unknown } else { Processes::Running };
    }
    let mut bytes = Vec::new();
    if log.take(MAX_BYTES).read_to_end(&mut bytes).or_log("read the process log").is_none() {
        return Processes::Unknown;
    }
    let (mut running, mut end) = (0, Interval { earliest: 0, latest: 0 });
    for [kind, time @ ..] in bytes.as_chunks::<9>().0 {
        let time = i64::from_le_bytes(*time);
        match kind {
            b'S' => running += 1,
            b'K' => end.earliest = end.earliest.max(time),
            b'G' => (running, end.latest) = (running - 1, end.latest.max(time)),
            _ => return Processes::Unknown,
        }
    }
    if running == 0 { Processes::Gone(end) } else { Processes::Unknown }
}
