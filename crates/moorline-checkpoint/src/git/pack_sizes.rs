//! The sizes of the objects in a git pack, without unpacking them.

use std::collections::HashMap;

use gix_pack::data::{File, Offset, entry::Header};
use gix_zlib::Inflate;

use crate::error::Optional;

const READ: &str = "read an object's size";
/// Two sizes of up to 32 GiB, at seven bits a byte.
const DELTA_HEAD: usize = 10;

pub(super) struct PackSizes<'a> {
    pack: &'a File,
    inflate: Inflate,
    /// What the deltas so far have said of their bases.
    bases: HashMap<Offset, u64>,
}

impl<'a> PackSizes<'a> {
    pub(super) fn new(pack: &'a File) -> Self {
        Self { pack, inflate: Inflate::default(), bases: HashMap::new() }
    }

    /// A delta begins with its base's size and its own, but compressed, which makes them slow to get. A base lies
    /// before its deltas, so asking from the pack's end to its start spares that work for every base.
    pub(super) fn at(&mut self, offset: Offset) -> Option<u64> {
        if let Some(size) = self.bases.remove(&offset) {
            return Some(size);
        }
        let entry = self.pack.entry(offset).or_log(READ)?;
        if entry.header.is_base() {
            return Some(entry.decompressed_size);
        }
        let compressed = self.pack.entry_slice(entry.data_offset..self.pack.pack_end() as u64)?;
        let mut head = [0; DELTA_HEAD];
        self.inflate.reset();
        let (.., length) = self.inflate.prefix(compressed, &mut head).or_log(READ)?;
        let mut head = &head[..length];
        let base_size = take_size(&mut head)?;
        if let Header::OfsDelta { base_distance } = entry.header {
            self.bases.insert(entry.checked_base_pack_offset(base_distance)?, base_size);
        }
        take_size(&mut head)
    }
}

/// Seven bits a byte, the lowest first. The top bit says that more follow.
fn take_size(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().position(|byte| byte & 0x80 == 0)?;
    let digits = bytes.split_off(..=last)?;
    Some(digits.iter().rev().fold(0, |size, byte| size << 7 | u64::from(byte & 0x7f)))
}
