//! Holds the contents that a session's edits have written, until their stretch closes and they go into a pack.
//!
//! A pack costs two syncs, which is more than the edit itself. This file costs none, and outlasts a kill. After a power
//! loss the folder as it is then has to stand in for what is missing here.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use crate::{
    disk::{self, Reader, put_field},
    error::{At, Result},
    objects::{self, Batch, Id, Objects},
};

const MAX_BYTES: u64 = 16 << 20;

pub(crate) struct Spool {
    path: PathBuf,
}

impl Spool {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path }
    }

    pub(crate) fn add(&self, objects: &Objects, id: Id, bytes: &[u8]) -> Result<()> {
        let mut record = id.0.to_vec();
        put_field(&mut record, &objects::compress(bytes));
        let write = || {
            disk::fail_point()?;
            let mut file =
                File::options().append(true).create(true).mode(0o600).open(&self.path)?;
            file.write_all(&record)?;
            file.metadata()
        };
        if write().at(&self.path)?.len() > MAX_BYTES { self.flush(objects) } else { Ok(()) }
    }

    /// Copies the contents that are `wanted` into `batch`. A torn record and all after it are passed over.
    pub(crate) fn copy_to(&self, batch: &Batch<'_>, wanted: impl Fn(Id) -> bool) -> Result<()> {
        let bytes = fs::read(&self.path).if_present(&self.path)?.unwrap_or_default();
        let mut reader = Reader(&bytes);
        while let Some((id, compressed)) = reader.array().map(Id).zip(reader.field()) {
            if let Some(content) = wanted(id).then(|| objects::expand(id, compressed)).flatten() {
                batch.put_as(id, &content)?;
            }
        }
        Ok(())
    }

    /// Moves everything into a pack.
    pub(crate) fn flush(&self, objects: &Objects) -> Result<()> {
        let batch = objects.batch()?;
        self.copy_to(&batch, |_| true)?;
        batch.commit()?;
        self.clear()
    }

    pub(crate) fn clear(&self) -> Result<()> {
        fs::remove_file(&self.path).if_present(&self.path).map(drop)
    }
}
