//! Reading and mending the two line logs of a task: its journal and its inbox.
//!
//! Only a cut-off line or zero fill counts as a [torn tail](moorline_disk::log). Any other bad line is damage, even the
//! last: it may be a synced record, and dropping it could repeat an effect.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use moorline_disk::log::{self, Line, LogReader, Tear};

use super::{attachment::LOCK, disk::Context};
use crate::{Damage, MAX_RECORD_BYTES, Page, Position, Record, StoreError, TaskId};

const INBOX: &str = "inbox.jsonl";
const PAGE_BYTES: u64 = 1 << 20;
const TAIL_BYTES: u64 = 256 << 10;
const MAX_LINE_BYTES: u64 = MAX_RECORD_BYTES as u64 + 64;

#[derive(Clone, Copy)]
pub(super) enum LogKind {
    /// One writer, which counts its records.
    Journal,
    /// Many writers, so a record's `seq` is its offset plus one, which needs no reading to find.
    Inbox,
}

pub(super) struct Log {
    task: TaskId,
    kind: LogKind,
    pub(super) path: PathBuf,
}

impl Log {
    pub(super) fn new(task: TaskId, folder: &Path, kind: LogKind) -> Self {
        let name = match kind {
            LogKind::Journal => "events.jsonl",
            LogKind::Inbox => INBOX,
        };
        Self { task, kind, path: folder.join(name) }
    }

    /// `None` if it has not been made yet, as in a task that another tool wrote.
    pub(super) fn open(&self) -> Result<Option<File>, StoreError> {
        let open = || File::open(&self.path).if_present("open", &self.path);
        let file = open()?;
        // A missing journal is damage if it once existed, since starting the task over would repeat its effects. It did
        // exist if both the lock's file and the inbox do: every release makes the journal before one of those two.
        let is_there = |name| self.path.with_file_name(name).exists();
        if file.is_some()
            || matches!(self.kind, LogKind::Inbox)
            || !(is_there(LOCK) && is_there(INBOX))
        {
            return Ok(file);
        }
        // It may have been made just now.
        let missing = || Damage::new(self.task, 1, format!("{} is missing", self.path.display()));
        Ok(Some(open()?.ok_or_else(missing)?))
    }

    fn expected_seq(&self, at: Position) -> u64 {
        match self.kind {
            LogKind::Journal => at.seq() + 1,
            LogKind::Inbox => at.offset() + 1,
        }
    }

    pub(super) fn read_page(&self, file: &File, from: Position) -> Result<Page, StoreError> {
        // A tail that is cut and written over during a read can look like damage once.
        self.try_read_page(file, from).or_else(|error| {
            tracing::debug!(%error, "reading the page again");
            self.try_read_page(file, from)
        })
    }

    fn try_read_page(&self, file: &File, from: Position) -> Result<Page, StoreError> {
        let mut lines = lines(self.reader_at(file, from.offset())?);
        let mut page = Page::new(Vec::new(), from);
        while lines.record_bytes() < PAGE_BYTES {
            let seq = self.expected_seq(page.next);
            let expected = |line: &[u8]| Record::verify(line).filter(|record| record.seq() == seq);
            match lines.next_line(expected).at("read", &self.path)? {
                Line::Record(record) => {
                    page.records.push(record);
                    page.next = Position::new(seq, from.offset() + lines.record_bytes());
                }
                // A page that has records stops short of a bad line, and the next read judges it.
                Line::Bad if page.records.is_empty() => {
                    let is_record = |line: &[u8]| Record::verify(line).is_some();
                    if lines.is_torn_tail(Tear::ZeroFill, is_record).at("read", &self.path)? {
                        break;
                    }
                    let place = format!("{}, at byte {}", self.path.display(), from.offset());
                    return Err(Damage::new(self.task, seq, place).into());
                }
                Line::Bad | Line::End => break,
            }
        }
        Ok(page)
    }

    fn reader_at<'a>(
        &self,
        file: &'a File,
        offset: u64,
    ) -> Result<BufReader<&'a File>, StoreError> {
        let mut reader = BufReader::new(file);
        reader.seek(SeekFrom::Start(offset)).at("read", &self.path)?;
        Ok(reader)
    }

    /// The place before the first whole record in a journal's last `TAIL_BYTES`, or else its start.
    pub(super) fn tail(&self, file: &File) -> Result<Position, StoreError> {
        let length = file.metadata().at("measure", &self.path)?.len();
        let Some(start) = length.checked_sub(TAIL_BYTES) else {
            return Ok(Position::START);
        };
        let mut reader = self.reader_at(file, start)?;
        let offset = start + reader.skip_until(b'\n').at("read", &self.path)? as u64;
        let before = match lines(reader).next_line(Record::verify).at("read", &self.path)? {
            Line::Record(record) => record.seq().checked_sub(1),
            Line::Bad | Line::End => None,
        };
        Ok(before.map_or(Position::START, |seq| Position::new(seq, offset)))
    }

    /// Checks every record, cuts off a torn tail and returns the end. The caller must be the only writer.
    pub(super) fn mend(&self, file: &File) -> Result<Position, StoreError> {
        let mut end = Position::START;
        loop {
            let page = self.try_read_page(file, end)?;
            if page.records.is_empty() {
                break;
            }
            end = page.next;
        }
        log::cut_torn_tail(file, end.offset()).at("cut the torn tail of", &self.path)?;
        Ok(end)
    }

    /// As `mend`, but trusts a log that ends in a newline, so that it costs the same at any length.
    pub(super) fn mend_end(&self, file: &File) -> Result<u64, StoreError> {
        match log::length_if_whole(file).at("read", &self.path)? {
            Some(length) => Ok(length),
            None => Ok(self.mend(file)?.offset()),
        }
    }
}

fn lines<R: BufRead>(reader: R) -> LogReader<R> {
    LogReader::new(reader).max_line_bytes(MAX_LINE_BYTES)
}
