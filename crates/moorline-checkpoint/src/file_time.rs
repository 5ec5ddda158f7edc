//! Times as the file system stamps them on files, in nanoseconds since 1970.

use std::{
    fs::Metadata,
    ops::RangeInclusive,
    os::unix::fs::MetadataExt,
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

/// A moment that is only known to lie between two times of files, in nanoseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Interval {
    pub(crate) earliest: i64,
    pub(crate) latest: i64,
}

impl Interval {
    /// For a call that began at some time in `times`. The range is moved earlier, since the clock that stamps files
    /// lags.
    pub(crate) fn beginning(times: &RangeInclusive<SystemTime>) -> Self {
        Self {
            earliest: nanos(*times.start()) - 2 * tick_ns(),
            latest: nanos(*times.end()) - tick_ns(),
        }
    }

    /// For a call that ended at some time in `times`.
    pub(crate) fn end(times: &RangeInclusive<SystemTime>) -> Self {
        Self { earliest: nanos(*times.start()) + 1, latest: nanos(*times.end()) }
    }
}

pub(crate) fn nanos(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as i64)
}

/// No file that changes from now on gets an earlier time.
pub(crate) fn file_time_floor() -> i64 {
    nanos(SystemTime::now()) - 2 * tick_ns()
}

/// The clock that stamps files lags behind the real one by up to this, and on a busy machine now and then by more.
fn tick_ns() -> i64 {
    #[cfg(all(target_os = "linux", not(moorline_portable)))]
    return rustix::time::clock_getres(rustix::time::ClockId::RealtimeCoarse).tv_nsec;
    #[cfg(any(not(target_os = "linux"), moorline_portable))]
    return 10_000_000;
}

pub(crate) fn ctime(file: &Metadata) -> i64 {
    file.ctime().saturating_mul(1_000_000_000).saturating_add(file.ctime_nsec())
}
