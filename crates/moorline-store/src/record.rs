//! The records of journals and inboxes, and the pages in which they are read.

use serde::{Deserialize, Serialize};

use crate::{StoreError, TaskId};

/// The largest record that a journal or an inbox takes.
pub const MAX_RECORD_BYTES: usize = 64 << 20;

const SEQ_PREFIX: &str = "{\"seq\":";
const CRC_PREFIX: &str = ",\"crc\":\"";
const CRC_SUFFIX_LEN: usize = CRC_PREFIX.len() + 8 + "\"}".len();

/// One stored line: the caller's JSON object with a `seq` put first and a `crc` last.
///
/// The checksum is the CRC-32 of all bytes before `,"crc"`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    seq: u64,
    line: String,
}

impl Record {
    /// Numbers and checksums `body`, a non-empty JSON object on one line.
    ///
    /// # Errors
    /// [`StoreError::TooLarge`] if it is over [`MAX_RECORD_BYTES`], and [`StoreError::NotARecord`] if it is no such
    /// object.
    pub fn seal(seq: u64, body: &[u8]) -> Result<Self, StoreError> {
        if body.len() > MAX_RECORD_BYTES {
            return Err(StoreError::TooLarge(body.len()));
        }
        let members = str::from_utf8(body)
            .ok()
            .and_then(|body| body.strip_prefix('{')?.strip_suffix('}'))
            .filter(|members| {
                members.starts_with('"') && !members.contains('\n') && !members.contains('\0')
            })
            .ok_or(StoreError::NotARecord)?;
        let mut line = format!("{SEQ_PREFIX}{seq},{members}");
        line += &checksum_suffix(&line);
        Ok(Self { seq, line })
    }

    /// Reads a stored line, without its newline. `None` if it is not exactly what was sealed.
    pub fn verify(line: &[u8]) -> Option<Self> {
        let line = str::from_utf8(line).ok()?;
        let (covered, suffix) = line.split_at_checked(line.len().checked_sub(CRC_SUFFIX_LEN)?)?;
        let seq = covered.strip_prefix(SEQ_PREFIX)?.split_once(',')?.0.parse().ok()?;
        (suffix == checksum_suffix(covered)).then(|| Self { seq, line: line.to_owned() })
    }

    /// Rises strictly within a journal or an inbox. A journal counts 1, 2, 3.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// The whole line, without a newline.
    pub fn json(&self) -> &str {
        &self.line
    }
}

fn checksum_suffix(covered: &str) -> String {
    format!("{CRC_PREFIX}{:08x}\"}}", crc32fast::hash(covered.as_bytes()))
}

/// A place in a journal or an inbox, between two records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    seq: u64,
    offset: u64,
}

impl Position {
    /// Before the first record.
    pub const START: Self = Self::new(0, 0);

    /// For stores: just after record `seq`. `offset` is the store's own, such as a place in a file.
    pub const fn new(seq: u64, offset: u64) -> Self {
        Self { seq, offset }
    }

    /// The `seq` of the record before this place.
    pub fn seq(self) -> u64 {
        self.seq
    }

    /// The store's own bookmark.
    pub fn offset(self) -> u64 {
        self.offset
    }
}

/// A bounded run of records. An empty page means that there are no more yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// In order.
    pub records: Vec<Record>,
    /// Where to read on from.
    pub next: Position,
}

impl Page {
    /// For stores.
    pub fn new(records: Vec<Record>, next: Position) -> Self {
        Self { records, next }
    }
}

/// Names a record that is corrupt, missing or out of order.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("record {seq} of task {task} is damaged ({place})")]
#[non_exhaustive]
pub struct Damage {
    /// The task.
    pub task: TaskId,
    /// The `seq` that the record should have.
    pub seq: u64,
    /// Where to look, such as a file and an offset.
    pub place: String,
}

impl Damage {
    /// For stores.
    pub fn new(task: TaskId, seq: u64, place: impl Into<String>) -> Self {
        Self { task, seq, place: place.into() }
    }
}
