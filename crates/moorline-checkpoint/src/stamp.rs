//! Stamps: hashes of a file's `stat`, which say whether it has changed without reading it.

use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::Stat;

/// A stamp that matches nothing.
pub(crate) const UNSURE: u64 = 0;

/// Adds a value to a hash. Stamps are stored, so the recipe must not change.
pub(crate) fn mix(hash: u64, value: u64) -> u64 {
    let product = u128::from(hash ^ value ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

/// The moment at which a scan began, in nanoseconds.
#[derive(Clone, Copy)]
pub(crate) struct Clock(i128);

impl Clock {
    pub(crate) fn now() -> Self {
        Self(SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |now| now.as_nanos() as i128))
    }

    /// Changes whenever the file does: a program can set its mtime back, but not its ctime.
    /// [`UNSURE`] if the file changed so lately that one more change could get the same time.
    #[allow(clippy::unnecessary_cast, reason = "the field types differ between platforms")]
    pub(crate) fn stamp(self, stat: &Stat) -> u64 {
        let tick = if stat.st_ctime_nsec == 0 { 2_000_000_000 } else { 20_000_000 };
        if stat.st_ctime as i128 * 1_000_000_000 + stat.st_ctime_nsec as i128 + tick > self.0 {
            return UNSURE;
        }
        let fields = [
            stat.st_ino as u64,
            stat.st_size as u64,
            stat.st_mode as u64,
            stat.st_mtime as u64,
            stat.st_mtime_nsec as u64,
            stat.st_ctime as u64,
            stat.st_ctime_nsec as u64,
        ];
        fields.into_iter().fold(0, mix) | 1
    }
}
