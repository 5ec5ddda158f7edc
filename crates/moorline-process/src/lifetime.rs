//! Notes when a tree of processes started and when it was gone, for whoever comes after an owner that was killed.
//!
//! The supervisor writes the notes, so [`note`] and [`move_log`] must be async-signal-safe.
#![allow(unsafe_code)]

use std::{fs::File, mem, os::fd::RawFd, path::Path, ptr};

pub(crate) const STARTED: u8 = b'S';
pub(crate) const KILLING: u8 = b'K';
pub(crate) const GONE: u8 = b'G';
/// On the lifeline, where no signal has this number: a path follows, up to a zero byte. Unless the path is empty, the
/// supervisor sends the same byte back once it has moved.
pub(crate) const MOVE: u8 = 0;
pub(crate) const MAX_PATH_BYTES: usize = 4096;

/// The lock lasts until the last copy of the descriptor is closed, which is the supervisor's.
pub(crate) fn open(path: &Path) -> Option<File> {
    let log =
        File::options().append(true).open(path).and_then(|log| log.lock_shared().map(|()| log));
    log.inspect_err(|error| tracing::debug!(%error, "a process's lifetime is not logged")).ok()
}

/// Ends the notes in `log`, and begins them in the file whose path comes from `lifeline`, if there is one.
pub(crate) fn move_log(lifeline: RawFd, log: Option<RawFd>) -> Option<RawFd> {
    // One longer than any path, so that it always ends in a zero.
    let mut path = [0u8; MAX_PATH_BYTES + 1];
    for byte in &mut path[..MAX_PATH_BYTES] {
        // SAFETY: reads one byte into a local.
        if unsafe { libc::read(lifeline, ptr::from_mut(byte).cast(), 1) } != 1 || *byte == 0 {
            break;
        }
    }
    note(log, GONE);
    if let Some(log) = log {
        // SAFETY: the old log is not used again.
        unsafe { libc::close(log) };
    }
    if path[0] == 0 {
        return None;
    }
    // SAFETY: `path` is a C string.
    let new = unsafe { libc::open(path.as_ptr().cast(), libc::O_WRONLY | libc::O_APPEND) };
    let new = (new >= 0).then_some(new);
    if let Some(new) = new {
        // SAFETY: `flock` touches no memory.
        unsafe { libc::flock(new, libc::LOCK_SH) };
    }
    note(new, STARTED);
    // SAFETY: writes one byte of a constant.
    unsafe { libc::write(lifeline, [MOVE].as_ptr().cast(), 1) };
    new
}

/// The time is the log's own ctime, since the clock that stamps files lags behind the real one.
#[allow(clippy::unnecessary_cast, reason = "the field types differ between platforms")]
pub(crate) fn note(log: Option<RawFd>, kind: u8) {
    let Some(log) = log else { return };
    // SAFETY: system calls on locals, with their own lengths; all-zero is a valid `stat`.
    unsafe {
        let mut stat: libc::stat = mem::zeroed();
        // Linux stamps a file by a finer clock once its times have been read.
        for _ in 0..2 {
            libc::futimens(log, ptr::null());
            libc::fstat(log, &mut stat);
        }
        let time = (stat.st_ctime as i64)
            .saturating_mul(1_000_000_000)
            .saturating_add(stat.st_ctime_nsec as i64);
        let [a, b, c, d, e, f, g, h] = time.to_le_bytes();
        let record = [kind, a, b, c, d, e, f, g, h];
        libc::write(log, record.as_ptr().cast(), record.len());
    }
}
