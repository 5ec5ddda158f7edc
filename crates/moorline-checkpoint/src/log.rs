//! An append-only file of records, one a line: version, checksum, JSON.
//!
//! Any bad lines at its end count as a [torn tail](moorline_disk::log), and are dropped. Most records are not synced,
//! and their loss is made up for: a stretch that lacks its closing record, for one, is measured again.

use std::{
    fs::{self, File, Metadata},
    io::Write,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::PathBuf,
};

use moorline_disk::{
    crash_sweep,
    log::{self, Line, LogReader, Tear},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    disk,
    error::{At, CheckpointError, Optional, Result},
};

/// Raised to 2 so that the first release refuses these logs. It would pass over the fields that it does not know, and
/// its collection would delete the objects that they name.
const VERSION: &str = "2";
const READABLE: [&str; 2] = ["1", VERSION];

/// What an append must outlast, and so whether it is synced.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Survives {
    Kill,
    PowerLoss,
}

pub(crate) struct Log<R> {
    pub(crate) path: PathBuf,
    pub(crate) records: Vec<R>,
    valid_length: u64,
    /// The file as it was last read or written.
    seen: Option<[i64; 4]>,
}

impl<R: Serialize + DeserializeOwned> Log<R> {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, records: Vec::new(), valid_length: 0, seen: None }
    }

    /// Takes in what other processes have done to the file.
    pub(crate) fn refresh(&mut self) -> Result<()> {
        let found = fs::metadata(&self.path).if_present(&self.path)?.as_ref().map(identity);
        if found == self.seen {
            return Ok(());
        }
        let bytes = fs::read(&self.path).if_present(&self.path)?.unwrap_or_default();
        let damaged = || {
            let path = self.path.display();
            CheckpointError::corrupt(format_args!("{path} is damaged, or from a newer version"))
        };
        let (mut lines, mut records) = (LogReader::new(&bytes[..]), Vec::new());
        loop {
            let read =
                lines.next_line(|line| checked(line).map(|(version, json)| decode(version, json)));
            match read.at(&self.path)? {
                Line::Record(record) => records.push(record.ok_or_else(damaged)?),
                Line::End => break,
                Line::Bad => {
                    let is_record = |line: &[u8]| checked(line).is_some();
                    if !lines.is_torn_tail(Tear::AnyBytes, is_record).at(&self.path)? {
                        return Err(damaged());
                    }
                    break;
                }
            }
        }
        self.records = records;
        self.valid_length = lines.record_bytes();
        self.seen = found;
        Ok(())
    }

    pub(crate) fn append(&mut self, records: Vec<R>, survives: Survives) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let (path, bytes) = (self.path.clone(), encode(&records)?);
        let mut options = File::options();
        let file = options.write(true).create(true).mode(0o600).open(&path).at(&path)?;
        file.lock().at(&path)?;
        self.refresh()?;
        let write = || {
            disk::fail_point()?;
            log::cut_torn_tail(&file, self.valid_length)?;
            file.write_all_at(&bytes, self.valid_length)?;
            if survives == Survives::PowerLoss {
                disk::sync(&file)?;
                crash_sweep::log_synced(&path);
            }
            file.metadata()
        };
        let written = write().at(&path)?;
        if self.valid_length == 0 {
            disk::sync_folder(disk::parent(&path))?;
        }
        (self.valid_length, self.seen) = (written.len(), Some(identity(&written)));
        self.records.extend(records);
        Ok(())
    }

    /// Makes all that has been appended survive a power loss.
    pub(crate) fn sync(&self) -> Result<()> {
        let Some(file) = File::open(&self.path).if_present(&self.path)? else { return Ok(()) };
        disk::sync(&file).at(&self.path)?;
        crash_sweep::log_synced(&self.path);
        Ok(())
    }

    pub(crate) fn replace(&mut self, records: &[R]) -> Result<()> {
        let mut file = disk::scratch_file(disk::parent(&self.path))?;
        file.write_all(&encode(records)?).at(&self.path)?;
        disk::publish(file, &self.path)?;
        crash_sweep::log_synced(&self.path);
        self.refresh()
    }
}

fn identity(file: &Metadata) -> [i64; 4] {
    [file.ino() as i64, file.len() as i64, file.ctime(), file.ctime_nsec()]
}

/// A line's version and JSON, if its checksum is right.
fn checked(line: &[u8]) -> Option<(&str, &str)> {
    let (version, rest) = str::from_utf8(line).ok()?.split_once(' ')?;
    let (sum, json) = rest.split_once(' ')?;
    (u32::from_str_radix(sum, 16) == Ok(crc32fast::hash(json.as_bytes())))
        .then_some((version, json))
}

/// `None` if this release cannot read the record.
fn decode<R: DeserializeOwned>(version: &str, json: &str) -> Option<R> {
    if !READABLE.contains(&version) {
        return None;
    }
    serde_json::from_str(json).or_log("parse a record")
}

fn encode<R: Serialize>(records: &[R]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for record in records {
        let json = serde_json::to_string(record).map_err(CheckpointError::corrupt)?;
        bytes
            .extend(format!("{VERSION} {:08x} {json}\n", crc32fast::hash(json.as_bytes())).bytes());
    }
    Ok(bytes)
}
