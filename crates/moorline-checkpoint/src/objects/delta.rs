//! Stores an object as its difference from another, which is stored whole.
//!
//! The layout is a mark that no whole object starts with, the base's id, and a zstd frame made with the base as its
//! prefix.

use std::io::{self, Read, Write};

use super::Id;
use crate::{disk::Reader, error::Optional};

const MARK: [u8; 4] = [0xff; 4];
pub(super) const HEAD_BYTES: usize = MARK.len() + size_of::<Id>();
const LEVEL: i32 = 3;
/// A base and its successor must fit in the window together.
const MAX_WINDOW_LOG: u32 = 28;
pub(crate) const MAX_BYTES: usize = 1 << (MAX_WINDOW_LOG - 1);

/// The base, and the frame. `None` for an object that is stored whole.
pub(super) fn split(stored: &[u8]) -> Option<(Id, &[u8])> {
    let mut reader = Reader(stored.strip_prefix(&MARK)?);
    Some((Id(reader.array()?), reader.0))
}

pub(crate) fn encode(base_id: Id, base: &[u8], bytes: &[u8]) -> io::Result<Vec<u8>> {
    let head = [&MARK[..], &base_id.0].concat();
    let mut encoder = zstd::Encoder::with_ref_prefix(head, LEVEL, base)?;
    encoder.window_log(
        (base.len() + bytes.len()).next_power_of_two().ilog2().clamp(10, MAX_WINDOW_LOG),
    )?;
    encoder.long_distance_matching(true)?;
    encoder.set_pledged_src_size(Some(bytes.len() as u64))?;
    encoder.write_all(bytes)?;
    encoder.finish()
}

/// `None` unless the result is what `id` names.
pub(super) fn decode(id: Id, base: &[u8], frame: &[u8]) -> Option<Vec<u8>> {
    let decode = || {
        let mut decoder = zstd::Decoder::with_ref_prefix(frame, base)?;
        decoder.window_log_max(MAX_WINDOW_LOG)?;
        let mut bytes = Vec::new();
        decoder.take(MAX_BYTES as u64).read_to_end(&mut bytes).map(|_| bytes)
    };
    decode().or_log("expand an object").filter(|bytes| Id::of(bytes) == id)
}
