//! For fuzz targets. Not part of the stable API.

use crate::provider::{Provider, Wire};
use crate::wire::Reader;

/// Feeds `bytes` to a provider's decoder, `chunk` bytes at a time, and describes the outcome.
/// It must never panic, and the outcome must not depend on `chunk`.
pub fn decode(provider: Provider, bytes: &[u8], chunk: usize) -> String {
    format!("{:?}", Reader::read_all(Wire::of(provider), bytes.chunks(chunk.max(1))))
}
