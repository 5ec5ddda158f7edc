//! Frees what no session needs.

use std::{collections::HashSet, fs, io::Write, os::unix::fs::MetadataExt, path::Path};

use crate::{
    Checkpoints, disk,
    error::{At, Result},
    ledger::{self, Record},
    log::Log,
    objects::{Id, PackWriter, compress},
    store::Store,
    travel::Trail,
};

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
    pub fn forget(&self, session: &str) -> Result<()> {
        for extension in ["ledger", "trail"] {
            let path = self.0.session_file(session, extension);
            fs::remove_file(&path).if_present(&path)?;
        }
        let path = self.0.session_file(session, "displaced");
        fs::remove_dir_all(&path).if_present(&path).map(drop)
    }

    /// Deletes the objects that no session refers to, and the stat caches. Captures and rewinds in
    /// any process wait until it is done.
    pub fn collect(&self) -> Result<Collected> {
        let store = &*self.0;
        if !store.root.exists() {
            return Ok(Collected::default());
        }
        let mut lock = store.lock_file()?;
        lock.lock().at(&store.root)?;
        store.objects.forget();
        let (before, mut needed) = (size(&store.root)?, needed(store)?);
        // Every cache, in memory or on disk, must be dead before an object is.
        lock.write_all(b".").and_then(|()| disk::sync(&lock)).at(&store.root)?;
        for path in disk::list(&store.caches())? {
            fs::remove_file(&path).at(&path)?;
        }
        disk::sync_folder(&store.caches())?;

        let (mut writer, mut objects) = (PackWriter::new(&store.objects.folder)?, 0);
        let (mut kept, mut written) = (Vec::new(), false);
        for pack in store.objects.refresh()?.iter().rev() {
            let rows = pack.all()?;
            let live: Vec<_> = rows.iter().filter(|(id, _)| needed.remove(id)).collect();
            objects += rows.len() - live.len();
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
            if let Some(bytes) = store.objects.try_read(id)? {
                writer.add(id, &compress(&bytes))?;
                written = true;
            }
        }
        kept.extend(written.then(|| writer.finish()).transpose()?);
        for path in disk::list(&store.objects.folder)?.iter().filter(|path| !kept.contains(path)) {
            disk::fail_point().and_then(|()| fs::remove_file(path)).if_present(path)?;
        }
        fs::remove_dir_all(&store.objects.borrowed).if_present(&store.objects.borrowed)?;
        store.objects.forget();
        Ok(Collected { objects, bytes: before.saturating_sub(size(&store.root)?) })
    }
}

/// A history that cannot be read stops the collection, since what it needs is unknown.
fn needed(store: &Store) -> Result<HashSet<Id>> {
    let mut needed = HashSet::new();
    for path in disk::list(&store.sessions())? {
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("ledger") => {
                let mut log = Log::<Record>::new(path);
                log.refresh()?;
                ledger::reach(&store.objects, &log.records, &HashSet::new(), &mut needed)?;
                needed.extend(ledger::git_objects(&log.records));
            }
            Some("trail") => Trail::new(path).reach(&store.objects, &mut needed)?,
            _ => {}
        }
    }
    Ok(needed)
}

/// Without the files that a repository also links to.
fn size(path: &Path) -> Result<u64> {
    match fs::symlink_metadata(path).if_present(path)? {
        Some(found) if found.is_dir() => disk::list(path)?.iter().map(|path| size(path)).sum(),
        found => Ok(found.filter(|found| found.nlink() == 1).map_or(0, |found| found.len())),
    }
}
