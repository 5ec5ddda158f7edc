//! Deletes the objects that no session needs, and stores the versions of large files as differences.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs,
    io::Write,
    os::unix::fs::MetadataExt,
    path::Path,
};

use crate::{
    disk,
    entry::Entry,
    error::{At, Result},
    ledger::{self, LedgerRecord},
    log::Log,
    neighbours,
    objects::{Id, Objects, PackSpan, PackWriter, compress, delta},
    path::RelPath,
    spool::Spool,
    store::{Checkpoints, Store},
    trail::Trail,
};

/// A smaller object is not worth storing as a difference.
const DELTA_FROM: u32 = 16 << 10;
/// A difference is kept only if it is this many times smaller than the object.
const DELTA_GAIN: usize = 4;

/// What [`Checkpoints::collect`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Collected {
    /// How many objects it deleted.
    pub objects: usize,
    /// How much smaller the store became.
    pub bytes: u64,
}

impl Checkpoints {
    /// Deletes a session's history. Its objects go at the next [`collect`](Self::collect).
    ///
    /// # Errors
    /// [`Io`](crate::CheckpointError::Io) if one of the session's files cannot be removed.
    pub fn forget(&self, session: &str) -> Result<()> {
        for extension in ["ledger", "trail", "spool", "processes"] {
            let path = self.store.session_file(session, extension);
            fs::remove_file(&path).if_present(&path)?;
        }
        neighbours::remove_all_of(&self.store, session)?;
        let path = self.store.session_file(session, "displaced");
        fs::remove_dir_all(&path).if_present(&path).map(drop)
    }

    /// Deletes the objects that no session refers to, and the stat caches, and stores the versions of a large file as
    /// differences. Captures and rewinds in any process wait until it is done.
    ///
    /// # Errors
    /// [`Corrupt`](crate::CheckpointError::Corrupt) if any session's history cannot be read, since what it needs is
    /// then unknown; no object is deleted. [`Io`](crate::CheckpointError::Io) if the packs cannot be rewritten.
    pub fn collect(&self) -> Result<Collected> {
        let store = &*self.store;
        if !store.root.exists() {
            return Ok(Collected::default());
        }
        let mut lock = store.lock_file()?;
        lock.lock().at(&store.root)?;
        store.objects.forget();
        let (before, live_objects) = (size(&store.root)?, LiveObjects::of(store)?);
        // The caches name objects, so they go first. A longer lock file tells every process to drop those in its memory.
        lock.write_all(b".").and_then(|()| disk::sync(&lock)).at(&store.root)?;
        for path in disk::list(&store.caches())? {
            fs::remove_file(&path).at(&path)?;
        }
        disk::sync_folder(&store.caches())?;

        let mut objects = 0;
        loop {
            let swept = sweep(&store.objects, &live_objects)?;
            objects += swept.deleted;
            if !swept.spared_a_base {
                break;
            }
        }
        fs::remove_dir_all(&store.objects.borrowed).if_present(&store.objects.borrowed)?;
        store.objects.forget();
        Ok(Collected { objects, bytes: before.saturating_sub(size(&store.root)?) })
    }
}

/// The objects that some session's records name.
#[derive(Default)]
struct LiveObjects {
    objects: HashSet<Id>,
    /// The contents that each path has had.
    versions: BTreeMap<RelPath, Vec<Id>>,
}

impl LiveObjects {
    /// A history that cannot be read stops the collection, since what it needs is unknown.
    fn of(store: &Store) -> Result<Self> {
        let (mut live_objects, objects) = (Self::default(), &store.objects);
        for path in disk::list(&store.sessions())? {
            match path.extension().and_then(|extension| extension.to_str()) {
                Some("ledger") => {
                    let mut log = Log::<LedgerRecord>::new(path);
                    log.refresh()?;
                    if ledger::open(&log.records).is_none() {
                        Spool::new(log.path.with_extension("spool")).clear()?;
                    }
                    live_objects.add(objects, &log.records)?;
                }
                Some("trail") => {
                    Trail::new(path).add_reachable(objects, &mut live_objects.objects)?
                }
                _ => {}
            }
        }
        Ok(live_objects)
    }

    fn add(&mut self, objects: &Objects, records: &[LedgerRecord]) -> Result<()> {
        ledger::add_reachable(objects, records, &HashSet::new(), &mut self.objects)?;
        self.objects.extend(ledger::git_objects(objects, records)?);
        for list in ledger::lists(records) {
            for change in list.load(objects)? {
                let contents =
                    [change.old, change.new].into_iter().flatten().filter_map(Entry::content);
                self.versions.entry(change.path).or_default().extend(contents);
            }
        }
        Ok(())
    }
}

struct Swept {
    deleted: usize,
    /// An object was kept only as the base of differences that this sweep deleted, so another sweep frees more.
    spared_a_base: bool,
}

/// What the packs hold, before a sweep.
#[derive(Default)]
struct PackedObjects {
    sizes: HashMap<Id, u32>,
    /// Of each object that is stored as a difference.
    bases: HashMap<Id, Id>,
}

/// Rewrites the packs that hold unneeded objects, and deletes the old ones.
fn sweep(objects: &Objects, live_objects: &LiveObjects) -> Result<Swept> {
    let (packs, mut packed) = (objects.refresh()?, PackedObjects::default());
    for pack in packs.iter() {
        for (id, place) in pack.all()? {
            packed.sizes.insert(id, place.length);
            packed.bases.extend(pack.base_of(place)?.map(|base| (id, base)));
        }
    }
    // Were a base to go before its differences, a crash could leave objects that seem to be there and cannot be read.
    let mut needed: HashSet<_> =
        live_objects.objects.iter().chain(packed.bases.values()).copied().collect();
    let live_bases = packed
        .bases
        .iter()
        .filter(|(id, _)| live_objects.objects.contains(id))
        .map(|(_, base)| base);
    let useful = live_objects.objects.iter().chain(live_bases).collect::<HashSet<_>>().len();
    let mut swept = Swept { deleted: 0, spared_a_base: useful < needed.len() };

    let mut writer = PackWriter::new(&objects.folder)?;
    let shrunk = shrink(objects, live_objects, &packed, &mut writer)?;
    needed.retain(|id| !shrunk.contains(id));
    let (mut kept, mut written) = (Vec::new(), !shrunk.is_empty());
    for pack in packs.iter().rev() {
        let rows = pack.all()?;
        let live: Vec<&(Id, PackSpan)> = rows.iter().filter(|(id, _)| needed.remove(id)).collect();
        swept.deleted += rows.iter().filter(|(id, _)| !shrunk.contains(id)).count() - live.len();
        if live.len() == rows.len() {
            kept.push(pack.path.clone());
            continue;
        }
        for (id, place) in live {
            writer.add(*id, &pack.read(*place)?)?;
            written = true;
        }
    }
    // What is left is in borrowed packs, which also hold a whole history that is not needed.
    for id in needed {
        if let Some(bytes) = objects.try_read(id)? {
            writer.add(id, &compress(&bytes))?;
            written = true;
        }
    }
    kept.extend(written.then(|| writer.finish()).transpose()?);
    for path in disk::list(&objects.folder)?.iter().filter(|path| !kept.contains(path)) {
        disk::fail_point().and_then(|()| fs::remove_file(path)).if_present(path)?;
    }
    disk::sync_folder(&objects.folder).map(|()| swept)
}

/// Writes later versions of a file as differences from an earlier one, and returns those that it wrote.
fn shrink(
    objects: &Objects,
    live_objects: &LiveObjects,
    packed: &PackedObjects,
    writer: &mut PackWriter,
) -> Result<HashSet<Id>> {
    let (mut shrunk, mut bases) =
        (HashSet::new(), packed.bases.values().copied().collect::<HashSet<_>>());
    for versions in live_objects.versions.values() {
        let mut base: Option<(Id, Vec<u8>)> = None;
        let is_large_and_whole =
            |id: &&Id| packed.sizes.get(id) >= Some(&DELTA_FROM) && !packed.bases.contains_key(id);
        for &id in versions.iter().filter(is_large_and_whole) {
            if shrunk.contains(&id) || base.as_ref().is_some_and(|(base, _)| *base == id) {
                continue;
            }
            let Some(bytes) = objects.try_read(id)?.filter(|bytes| bytes.len() <= delta::MAX_BYTES)
            else {
                continue;
            };
            if let Some((base_id, base)) = base.as_ref().filter(|_| !bases.contains(&id)) {
                let stored = delta::encode(*base_id, base, &bytes).at(&objects.folder)?;
                if stored.len() * DELTA_GAIN < packed.sizes[&id] as usize {
                    writer.add(id, &stored)?;
                    shrunk.insert(id);
                    bases.insert(*base_id);
                    continue;
                }
            }
            base = Some((id, bytes));
        }
    }
    Ok(shrunk)
}

/// The bytes that lie at `path`, without the packs that are hard links to a repository's.
fn size(path: &Path) -> Result<u64> {
    match fs::symlink_metadata(path).if_present(path)? {
        Some(found) if found.is_dir() => disk::list(path)?.iter().map(|path| size(path)).sum(),
        found => Ok(found.filter(|found| found.nlink() == 1).map_or(0, |found| found.len())),
    }
}
