//! Append-only files that hold one record a line.
//!
//! A line counts only once its newline is there. A *torn tail* is what a crash leaves after the last whole record: a line
//! with no newline, or bad lines that no whole record follows. Readers pass over it, and the next writer
//! [cuts it off](cut_torn_tail). A bad line with a whole record after it is *damage*, which no crash explains.
//!
//! The caller says what a whole record is, usually by a checksum, and [how bad](Tear) a torn line can be.

use std::{
    fs::File,
    io::{self, BufRead, Read},
    os::unix::fs::FileExt,
};

use serde::Serialize;

/// What [`LogReader::next_line`] found.
#[derive(Debug, PartialEq, Eq)]
pub enum Line<T> {
    /// A whole record.
    Record(T),
    /// A line that is no record. [`LogReader::is_torn_tail`] says whether a crash explains it.
    Bad,
    /// The end of the log, perhaps in the middle of a line.
    End,
}

/// Which bad lines at the end of a log are put down to a crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tear {
    /// Only those that start with a line holding zeros, which is how a file system shows blocks that were never written.
    /// Any other may once have been a synced record. It is for a log whose last record must never be dropped unnoticed.
    ZeroFill,
    /// All of them. It is for a log whose owner can do without its last record.
    AnyBytes,
}

/// Reads a log's lines in order.
#[derive(Debug)]
pub struct LogReader<R> {
    source: R,
    max_line_bytes: u64,
    /// The line that was read last, with its newline if it has one.
    line: Vec<u8>,
    record_bytes: u64,
}

impl<R: BufRead> LogReader<R> {
    /// Reads from `source`, which must be at the start of a line.
    pub fn new(source: R) -> Self {
        Self { source, max_line_bytes: u64::MAX, line: Vec::new(), record_bytes: 0 }
    }

    /// Takes a longer line, counting its newline, for a bad one, and never holds more of it in memory.
    #[must_use]
    pub fn max_line_bytes(self, max_line_bytes: u64) -> Self {
        Self { max_line_bytes, ..self }
    }

    /// Reads one line. `parse` gets it without its newline, and gives `None` unless it is a whole record.
    ///
    /// # Errors
    /// If the source cannot be read.
    pub fn next_line<T>(&mut self, parse: impl FnOnce(&[u8]) -> Option<T>) -> io::Result<Line<T>> {
        if !self.advance()? {
            return Ok(Line::End);
        }
        let Some(record) = self.line.strip_suffix(b"\n").and_then(parse) else {
            return Ok(Line::Bad);
        };
        self.record_bytes += self.line.len() as u64;
        Ok(Line::Record(record))
    }

    /// How many bytes the records so far take up, with their newlines.
    pub fn record_bytes(&self) -> u64 {
        self.record_bytes
    }

    /// After [`Line::Bad`], reads on to see whether that line starts a torn tail. If not, it is damage.
    ///
    /// # Errors
    /// If the source cannot be read.
    pub fn is_torn_tail(
        &mut self,
        tear: Tear,
        is_record: impl Fn(&[u8]) -> bool,
    ) -> io::Result<bool> {
        if tear == Tear::ZeroFill && !self.line.contains(&0) {
            return Ok(false);
        }
        loop {
            let start = match tear {
                // Zeros that took the place of a newline join the next record to this line.
                Tear::ZeroFill => {
                    self.line.iter().rposition(|&byte| byte == 0).map_or(0, |at| at + 1)
                }
                Tear::AnyBytes => 0,
            };
            if self.line[start..].strip_suffix(b"\n").is_some_and(&is_record) {
                return Ok(false);
            }
            if !self.advance()? {
                return Ok(true);
            }
        }
    }

    /// False if the source ends before the next line does.
    fn advance(&mut self) -> io::Result<bool> {
        self.line.clear();
        let read =
            (&mut self.source).take(self.max_line_bytes).read_until(b'\n', &mut self.line)?;
        Ok(self.line.ends_with(b"\n") || read as u64 == self.max_line_bytes)
    }
}

/// The lines that have their newline, each without it. It is for a log with no checksums, whose reader need not tell a
/// torn tail from damage.
pub fn whole_lines(log: &[u8]) -> impl Iterator<Item = &[u8]> {
    log.split_inclusive(|&byte| byte == b'\n').filter_map(|line| line.strip_suffix(b"\n"))
}

/// Each record as JSON on a line of its own, to be appended in one write.
///
/// # Errors
/// If a record has no JSON form, as with a map whose keys are not text.
pub fn json_lines(records: &[impl Serialize]) -> serde_json::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for record in records {
        serde_json::to_writer(&mut bytes, record)?;
        bytes.push(b'\n');
    }
    Ok(bytes)
}

/// The length of a log that is empty or ends in a newline, and `None` for one that ends in the middle of a line. It reads
/// one byte, however long the log is.
///
/// # Errors
/// If the file cannot be read.
pub fn length_if_whole(log: &File) -> io::Result<Option<u64>> {
    let length = log.metadata()?.len();
    let mut last = *b"\n";
    if length > 0 {
        log.read_exact_at(&mut last, length - 1)?;
    }
    Ok((last == *b"\n").then_some(length))
}

/// Cuts off whatever follows the whole records, which end at `end`. The caller must be the only writer.
///
/// # Errors
/// If the file cannot be measured or shortened.
pub fn cut_torn_tail(log: &File, end: u64) -> io::Result<()> {
    if log.metadata()?.len() > end {
        log.set_len(end)?;
    }
    Ok(())
}
