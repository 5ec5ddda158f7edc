//! Stores bytes by their hash, in our own packs. What those lack is looked for in the packs borrowed from repositories.
//!
//! A pack never changes once it has its name, so any number of processes may read and add at once.

pub(crate) mod delta;
mod id;
mod pack;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use git2::{Odb, Oid};
pub use id::Id;
pub(crate) use pack::{Pack, PackSpan, PackWriter};
use parking_lot::Mutex;

use crate::{
    disk,
    error::{CheckpointError, Optional, Result, git_error},
};

/// Above this many small packs, they are merged.
const MAX_SMALL_PACKS: usize = 32;
const SMALL_PACK: u64 = 32 << 20;
/// LZ4 cannot shrink anything by more than this, so an object that claims more is damaged.
const MAX_RATIO: usize = 256;

pub(crate) struct Objects {
    pub(crate) folder: PathBuf,
    /// Laid out as a git object folder.
    pub(crate) borrowed: PathBuf,
    packs: Mutex<Arc<[Arc<Pack>]>>,
    odb: Mutex<Option<Odb<'static>>>,
}

impl Objects {
    pub(crate) fn new(store: &Path) -> Self {
        Self {
            folder: store.join("packs"),
            borrowed: store.join("borrowed"),
            packs: Mutex::default(),
            odb: Mutex::default(),
        }
    }

    /// Closes every pack, since a collection has replaced them.
    pub(crate) fn forget(&self) {
        *self.packs.lock() = Arc::default();
        *self.odb.lock() = None;
    }

    /// Lists the packs again, since other processes add and merge them. The smallest comes first.
    pub(crate) fn refresh(&self) -> Result<Arc<[Arc<Pack>]>> {
        let mut known = self.packs.lock();
        let mut packs = Vec::new();
        for path in disk::list(&self.folder)? {
            if let Some(pack) = known.iter().find(|pack| pack.path.as_os_str() == path.as_os_str())
            {
                packs.push(Arc::clone(pack));
            } else if path.extension().is_some_and(|extension| extension == "pack") {
                packs.extend(Pack::open(&path)?.map(Arc::new));
            }
        }
        packs.sort_by_key(|pack| pack.size);
        *known = packs.into();
        Ok(Arc::clone(&known))
    }

    pub(crate) fn read(&self, id: Id) -> Result<Vec<u8>> {
        self.try_read(id)?.ok_or_else(|| {
            CheckpointError::corrupt(format_args!("object {id} is missing or damaged"))
        })
    }

    pub(crate) fn try_read(&self, id: Id) -> Result<Option<Vec<u8>>> {
        let mut packs = Arc::clone(&self.packs.lock());
        if packs.is_empty() {
            packs = self.refresh()?;
        }
        if let Some(bytes) = read_from(&packs, id)?.or_else(|| self.read_borrowed(id)) {
            return Ok(Some(bytes));
        }
        // Twice, since a listing made during another process's merge may show neither old nor new.
        match read_from(&self.refresh()?, id)? {
            None => read_from(&self.refresh()?, id),
            found => Ok(found),
        }
    }

    fn read_borrowed(&self, id: Id) -> Option<Vec<u8>> {
        let mut odb = self.odb.lock();
        if odb.is_none() && self.borrowed.join("pack").exists() {
            *odb = self.open_borrowed().or_log("open the borrowed packs");
        }
        let object = odb.as_ref()?.read(Oid::from_bytes(&id.0).ok()?);
        Some(object.or_log("read a borrowed object")?.data().into())
    }

    fn open_borrowed(&self) -> Result<Odb<'static>> {
        let odb = Odb::new().map_err(git_error)?;
        odb.add_disk_alternate(&self.borrowed.to_string_lossy()).map_err(git_error)?;
        Ok(odb)
    }

    pub(crate) fn batch(&self) -> Result<Batch<'_>> {
        Ok(Batch { objects: self, existing: self.refresh()?, writer: Mutex::default() })
    }

    /// Merges the smallest packs, taking in a larger one only once they rival it, so that each byte
    /// is copied a logarithmic number of times.
    fn merge_small(&self) -> Result<()> {
        let packs = self.refresh()?;
        let (mut writer, mut merged, mut total) = (PackWriter::new(&self.folder)?, Vec::new(), 0);
        for pack in packs.iter().filter(|pack| pack.size < SMALL_PACK) {
            if merged.len() >= MAX_SMALL_PACKS / 2 && pack.size > total {
                break;
            }
            for (id, place) in pack.all()? {
                writer.add(id, &pack.read(place)?)?;
            }
            total += pack.size;
            merged.push(&pack.path);
        }
        let kept = writer.finish()?;
        for path in merged.into_iter().filter(|path| **path != kept) {
            fs::remove_file(path).or_log("remove a merged pack");
        }
        Ok(())
    }
}

fn read_from(packs: &[Arc<Pack>], id: Id) -> Result<Option<Vec<u8>>> {
    find_in(packs, id, |stored| match delta::split(stored) {
        Some((base_id, frame)) => {
            let base = find_in(packs, base_id, |stored| Ok(expand(base_id, stored)))?;
            Ok(base.and_then(|base| delta::decode(id, &base, frame)))
        }
        None => Ok(expand(id, stored)),
    })
}

/// The first copy of `id` that `open` can use.
fn find_in(
    packs: &[Arc<Pack>],
    id: Id,
    open: impl Fn(&[u8]) -> Result<Option<Vec<u8>>>,
) -> Result<Option<Vec<u8>>> {
    for pack in packs {
        if let Some(place) = pack.find(id)?
            && let Some(bytes) = open(&pack.read(place)?)?
        {
            return Ok(Some(bytes));
        }
    }
    Ok(None)
}

pub(crate) fn compress(bytes: &[u8]) -> Vec<u8> {
    lz4_flex::compress_prepend_size(bytes)
}

/// `None` unless the result is what `id` names.
pub(crate) fn expand(id: Id, compressed: &[u8]) -> Option<Vec<u8>> {
    let mut reader = disk::Reader(compressed);
    let size = reader.u32().filter(|&size| size as usize / MAX_RATIO <= compressed.len())?;
    lz4_flex::decompress(reader.0, size as usize)
        .or_log("expand an object")
        .filter(|bytes| Id::of(bytes) == id)
}

/// Objects that become readable and durable together, as one pack.
pub(crate) struct Batch<'a> {
    objects: &'a Objects,
    existing: Arc<[Arc<Pack>]>,
    writer: Mutex<Option<PackWriter>>,
}

impl Batch<'_> {
    pub(crate) fn put(&self, bytes: &[u8]) -> Result<Id> {
        let id = Id::of(bytes);
        self.put_as(id, bytes).map(|()| id)
    }

    /// Whether it is in this batch, or in a pack of ours from before it.
    pub(crate) fn has(&self, id: Id) -> Result<bool> {
        for pack in self.existing.iter() {
            if pack.find(id)?.is_some() {
                return Ok(true);
            }
        }
        Ok(self.writer.lock().as_ref().is_some_and(|writer| writer.has(id)))
    }

    /// Also finds what has been put in this batch.
    pub(crate) fn try_read(&self, id: Id) -> Result<Option<Vec<u8>>> {
        let pending = self.writer.lock().as_mut().map(|writer| writer.read(id)).transpose()?;
        match pending.flatten() {
            Some(compressed) => Ok(expand(id, &compressed)),
            None => self.objects.try_read(id),
        }
    }

    pub(crate) fn put_as(&self, id: Id, bytes: &[u8]) -> Result<()> {
        if self.has(id)? {
            return Ok(());
        }
        let compressed = compress(bytes);
        match &mut *self.writer.lock() {
            Some(writer) => writer.add(id, &compressed),
            empty => empty.insert(PackWriter::new(&self.objects.folder)?).add(id, &compressed),
        }
    }

    pub(crate) fn commit(self) -> Result<()> {
        let Some(writer) = self.writer.into_inner() else { return Ok(()) };
        writer.finish()?;
        if self.existing.iter().filter(|pack| pack.size < SMALL_PACK).count() >= MAX_SMALL_PACKS {
            // The objects are safe either way.
            self.objects.merge_small().or_log("merge small packs");
        }
        self.objects.refresh().map(drop)
    }
}
