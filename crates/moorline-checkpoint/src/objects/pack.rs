//! The format of a pack: compressed objects, their sorted index, a table of where each first byte ends in that, and a
//! version.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufWriter, Write},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use super::{Id, delta};
use crate::{
    disk::{self, Reader},
    error::{At, CheckpointError, Result},
};

const MAGIC: &[u8; 8] = b"MLPACK01";
const ROW: usize = 32;
const TRAILER: usize = 256 * 4 + MAGIC.len();

/// Where an object's stored bytes lie in a pack.
#[derive(Clone, Copy)]
pub(crate) struct PackSpan {
    offset: u64,
    pub(crate) length: u32,
}

pub(crate) struct Pack {
    pub(crate) path: PathBuf,
    pub(crate) size: u64,
    file: File,
    index: u64,
    ends: [u32; 256],
}

impl Pack {
    /// `None` if it has been merged away, or is damaged; what it held is then simply missing.
    pub(crate) fn open(path: &Path) -> Result<Option<Self>> {
        let Some(file) = File::open(path).if_present(path)? else { return Ok(None) };
        let size = file.metadata().at(path)?.len();
        let Some(start) = size.checked_sub(TRAILER as u64) else { return Ok(None) };
        let mut trailer = [0; TRAILER];
        file.read_exact_at(&mut trailer, start).at(path)?;
        let mut reader = Reader(&trailer);
        let ends: [u32; 256] = std::array::from_fn(|_| reader.u32().unwrap_or(0));
        let index = start.checked_sub(u64::from(ends[255]) * ROW as u64);
        let index = index.filter(|_| reader.0 == MAGIC && ends.is_sorted());
        Ok(index.map(|index| Self { path: path.into(), size, file, index, ends }))
    }

    fn rows(&self, rows: Range<u32>) -> Result<Vec<(Id, PackSpan)>> {
        let mut bytes = vec![0; rows.len() * ROW];
        let start = self.index + u64::from(rows.start) * ROW as u64;
        self.file.read_exact_at(&mut bytes, start).at(&self.path)?;
        let mut reader = Reader(&bytes);
        let next = || {
            Some((Id(reader.array()?), PackSpan { offset: reader.u64()?, length: reader.u32()? }))
        };
        Ok(std::iter::from_fn(next).collect())
    }

    pub(crate) fn all(&self) -> Result<Vec<(Id, PackSpan)>> {
        self.rows(0..self.ends[255])
    }

    pub(crate) fn find(&self, id: Id) -> Result<Option<PackSpan>> {
        let first = usize::from(id.0[0]);
        let start = first.checked_sub(1).map_or(0, |before| self.ends[before]);
        let rows = self.rows(start..self.ends[first])?;
        Ok(rows.binary_search_by_key(&id, |row| row.0).ok().map(|found| rows[found].1))
    }

    /// The object that this one is stored as a difference from.
    pub(crate) fn base_of(&self, place: PackSpan) -> Result<Option<Id>> {
        let head =
            self.read(PackSpan { length: place.length.min(delta::HEAD_BYTES as u32), ..place })?;
        Ok(delta::split(&head).map(|(base, _)| base))
    }

    /// Still compressed.
    pub(crate) fn read(&self, place: PackSpan) -> Result<Vec<u8>> {
        if place.offset.saturating_add(place.length.into()) > self.index {
            return Err(CheckpointError::corrupt(self.path.display()));
        }
        let mut bytes = vec![0; place.length as usize];
        self.file.read_exact_at(&mut bytes, place.offset).at(&self.path)?;
        Ok(bytes)
    }
}

pub(crate) struct PackWriter {
    file: BufWriter<NamedTempFile>,
    folder: PathBuf,
    written: u64,
    rows: BTreeMap<Id, PackSpan>,
}

impl PackWriter {
    pub(crate) fn new(folder: &Path) -> Result<Self> {
        let file = BufWriter::with_capacity(256 << 10, disk::scratch_file(folder)?);
        Ok(Self { file, folder: folder.into(), written: 0, rows: BTreeMap::new() })
    }

    pub(crate) fn has(&self, id: Id) -> bool {
        self.rows.contains_key(&id)
    }

    /// Still compressed.
    pub(crate) fn read(&mut self, id: Id) -> Result<Option<Vec<u8>>> {
        let Some(place) = self.rows.get(&id) else { return Ok(None) };
        let mut bytes = vec![0; place.length as usize];
        self.file.flush().at(&self.folder)?;
        self.file.get_ref().as_file().read_exact_at(&mut bytes, place.offset).at(&self.folder)?;
        Ok(Some(bytes))
    }

    pub(crate) fn add(&mut self, id: Id, compressed: &[u8]) -> Result<()> {
        if !self.has(id) {
            self.file.write_all(compressed).at(&self.folder)?;
            self.rows
                .insert(id, PackSpan { offset: self.written, length: compressed.len() as u32 });
            self.written += compressed.len() as u64;
        }
        Ok(())
    }

    /// Makes it durable under a name taken from its index.
    pub(crate) fn finish(mut self) -> Result<PathBuf> {
        let mut tail = Vec::with_capacity(self.rows.len() * ROW + TRAILER);
        let mut counts = [0u32; 256];
        for (id, place) in &self.rows {
            counts[usize::from(id.0[0])] += 1;
            tail.extend(id.0);
            tail.extend(place.offset.to_le_bytes());
            tail.extend(place.length.to_le_bytes());
        }
        let mut end = 0;
        for count in counts {
            end += count;
            tail.extend(end.to_le_bytes());
        }
        tail.extend(MAGIC);
        let path = self.folder.join(format!("{}.pack", Id::of(&tail)));
        self.file.write_all(&tail).at(&path)?;
        disk::publish(
            self.file.into_inner().map_err(|error| error.into_error()).at(&path)?,
            &path,
        )?;
        Ok(path)
    }
}
