//! A program's output, kept within a limit.

use std::collections::VecDeque;

/// The start and the end of a stream, within a fixed size. The middle is counted and dropped.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    head_limit: usize,
    tail_limit: usize,
    omitted: u64,
}

impl Capture {
    /// Keeps at most `limit` bytes: half from the start and half from the end.
    pub fn new(limit: usize) -> Self {
        Self { head_limit: limit / 2, tail_limit: limit - limit / 2, ..Self::default() }
    }

    pub(crate) fn tail_only(limit: usize) -> Self {
        Self { tail_limit: limit, ..Self::default() }
    }

    /// Adds the stream's next bytes.
    pub fn push(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(self.head_limit - self.head.len()));
        self.head.extend_from_slice(head);
        let excess = (self.tail.len() + rest.len()).saturating_sub(self.tail_limit);
        let from_tail = excess.min(self.tail.len());
        self.tail.drain(..from_tail);
        self.tail.extend(&rest[excess - from_tail..]);
        self.omitted += excess as u64;
    }

    /// How many bytes were dropped.
    pub fn omitted(&self) -> u64 {
        self.omitted
    }

    /// The bytes that were kept, with nothing to mark a gap.
    pub fn bytes(&self) -> Vec<u8> {
        self.head.iter().chain(&self.tail).copied().collect()
    }

    /// What was kept as text, with a line that marks any gap. Invalid UTF-8 is replaced.
    pub fn text(&self) -> String {
        let bytes = self.bytes();
        if self.omitted == 0 {
            return String::from_utf8_lossy(&bytes).into_owned();
        }
        let (head, tail) = bytes.split_at(self.head.len());
        let (head, tail) = (String::from_utf8_lossy(head), String::from_utf8_lossy(tail));
        let newline = if head.is_empty() { "" } else { "\n" };
        format!("{head}{newline}[{} bytes omitted]\n{tail}", self.omitted)
    }
}
