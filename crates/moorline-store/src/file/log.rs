//! Reading and mending the two line logs of a task.
//!
//! A *torn tail* is what a crash leaves after the last whole record: bytes with no final newline, or lines that hold
//! zero fill and have no whole record after them. Any other bad line is *damage*, even the last: it may be a synced
//! record, and dropping it could repeat an effect.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use super::{attachment::LOCK, disk::Context};
use crate::{Damage, MAX_RECORD_BYTES, Page, Position, Record, StoreError, TaskId};

const INBOX: &str = "inbox.jsonl";
const PAGE_BYTES: u64 = 1 << 20;
const TAIL_BYTES: u64 = 256 << 10;
const MAX_LINE_BYTES: u64 = MAX_RECORD_BYTES as u64 + 64;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// One writer, which counts its records.
    Journal,
    /// Many writers, so a record's `seq` is its offset plus one, which needs no reading to find.
    Inbox,
}

pub(super) struct Log {
    task: TaskId,
    kind: Kind,
    pub(super) path: PathBuf,
}

impl Log {
    pub(super) fn new(task: TaskId, folder: &Path, kind: Kind) -> Self {
        let name = match kind {
            Kind::Journal => "events.jsonl",
            Kind::Inbox => INBOX,
        };
        Self { task, kind, path: folder.join(name) }
    }

    /// `None` if it has not been made yet, as in a task that another tool wrote.
    pub(super) fn open(&self) -> Result<Option<File>, StoreError> {
        let open = || File::open(&self.path).if_present("open", &self.path);
        let file = open()?;
        // A journal is made before the lock's file, so with that there it has been deleted. Starting the task over
        // would repeat its effects. The first release made the lock's file first, but the inbox afterwards.
        let is_there = |name| self.path.with_file_name(name).exists();
        if file.is_some()
            || matches!(self.kind, Kind::Inbox)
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
            Kind::Journal => at.seq() + 1,
            Kind::Inbox => at.offset() + 1,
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
        let mut reader = BufReader::new(file);
        reader.seek(SeekFrom::Start(from.offset())).at("read", &self.path)?;
        let mut page = Page::new(Vec::new(), from);
        let mut line = Vec::new();
        while page.next.offset() - from.offset() < PAGE_BYTES
            && next_line(&mut reader, &mut line).at("read", &self.path)?
        {
            let seq = self.expected_seq(page.next);
            if let Some(record) = whole_record(&line).filter(|record| record.seq() == seq) {
                page.records.push(record);
                page.next = Position::new(seq, page.next.offset() + line.len() as u64);
            } else if page.records.is_empty()
                && !is_zero_filled_tail(&mut reader, &mut line).at("read", &self.path)?
            {
                let place = format!("{}, at byte {}", self.path.display(), page.next.offset());
                return Err(Damage::new(self.task, seq, place).into());
            } else {
                break;
            }
        }
        Ok(page)
    }

    /// The place before the first whole record in a journal's last `TAIL_BYTES`, or else its start.
    pub(super) fn tail(&self, file: &File) -> Result<Position, StoreError> {
        let Some(start) = self.len(file)?.checked_sub(TAIL_BYTES) else {
            return Ok(Position::START);
        };
        let (mut reader, mut line) = (BufReader::new(file), Vec::new());
        reader.seek(SeekFrom::Start(start)).at("read", &self.path)?;
        let offset = start + reader.skip_until(b'\n').at("read", &self.path)? as u64;
        next_line(&mut reader, &mut line).at("read", &self.path)?;
        let before = whole_record(&line).and_then(|record| record.seq().checked_sub(1));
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
        if self.len(file)? > end.offset() {
            file.set_len(end.offset()).at("cut the torn tail of", &self.path)?;
        }
        Ok(end)
    }

    /// As `mend`, but trusts a log that ends in a newline, so that it costs the same at any length.
    pub(super) fn mend_end(&self, file: &File) -> Result<u64, StoreError> {
        let length = self.len(file)?;
        let mut last = [b'\n'];
        if length > 0 {
            file.read_exact_at(&mut last, length - 1).at("read", &self.path)?;
        }
        if last == [b'\n'] { Ok(length) } else { Ok(self.mend(file)?.offset()) }
    }

    fn len(&self, file: &File) -> Result<u64, StoreError> {
        Ok(file.metadata().at("measure", &self.path)?.len())
    }
}

/// False when the file ends before the line does.
fn next_line(reader: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    let read = reader.take(MAX_LINE_BYTES).read_until(b'\n', line)?;
    Ok(line.ends_with(b"\n") || read as u64 == MAX_LINE_BYTES)
}

fn whole_record(line: &[u8]) -> Option<Record> {
    Record::verify(line.strip_suffix(b"\n")?)
}

fn is_zero_filled_tail(reader: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    if !line.contains(&0) {
        return Ok(false);
    }
    loop {
        // Zeros that swallowed a newline glue the next record to this line.
        if line.rsplit(|&byte| byte == 0).next().and_then(whole_record).is_some() {
            return Ok(false);
        }
        if !next_line(reader, line)? {
            return Ok(true);
        }
    }
}
