//! The store of checkpoints: where its files lie, and the lock that keeps a collection from running during other work.

use std::{
    collections::HashMap,
    fmt,
    fs::{self, File},
    io::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
};

use parking_lot::Mutex;

use crate::{
    disk,
    error::{At, Result},
    folder_lock::FolderLock,
    ledger::LedgerRecord,
    log::Log,
    objects::{Id, Objects},
    options::CheckpointOptions,
    scan::{Scanner, Snapshot},
    spool::Spool,
    worktree::Worktree,
};

/// How many folders keep their stat cache in memory while nothing uses them.
const MAX_IDLE_FOLDERS: usize = 16;

/// What a snapshot found, and what it cost.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnapshotStats {
    /// Equal for equal trees.
    pub name: String,
    /// How many entries were looked at.
    pub examined: usize,
    /// How many files were read.
    pub hashed: usize,
}

/// A store of checkpoints. Cheap to clone. Its calls, and those of its timelines, block.
#[derive(Clone)]
pub struct Checkpoints {
    pub(crate) store: Arc<Store>,
}

pub(crate) struct Store {
    pub(crate) options: CheckpointOptions,
    /// The layout's version is its last name.
    pub(crate) root: PathBuf,
    pub(crate) objects: Objects,
    /// What the caches in memory were filled from.
    generation: Mutex<Option<Generation>>,
    scanners: Mutex<HashMap<PathBuf, Arc<Scanner>>>,
    /// Whether the last wait for a [`FolderLock`] was in vain.
    lock_timed_out: AtomicBool,
}

/// Identifies the store between two collections. A store that was deleted and made again has another generation.
struct Generation {
    /// The lock file's device, inode and length.
    identity: [u64; 3],
    /// Held open, so that a new lock file cannot be given the same inode.
    _lock_file: File,
}

/// A shared lock on the store. While it lives, no collection runs.
pub(crate) struct StoreAccess {
    _lock: File,
    /// Differs once a collection has run.
    pub(crate) generation: [u64; 3],
}

impl Checkpoints {
    /// Touches no disk.
    pub fn new(options: CheckpointOptions) -> Self {
        let root = options.folder.join("v1");
        let store = Store {
            objects: Objects::new(&root),
            options,
            root,
            generation: Mutex::default(),
            scanners: Mutex::default(),
            lock_timed_out: AtomicBool::new(false),
        };
        Self { store: Arc::new(store) }
    }

    /// Takes a snapshot that belongs to no session, which makes the next one quick.
    ///
    /// # Errors
    /// [`TooLarge`](crate::CheckpointError::TooLarge) if the folder is over a limit, and
    /// [`Io`](crate::CheckpointError::Io) if it is missing or the store cannot be written.
    pub fn snapshot(&self, folder: &Path) -> Result<SnapshotStats> {
        let access = self.store.access()?;
        let Snapshot { tree, examined, hashed, .. } = self.store.snapshot(&access, folder)?;
        Ok(SnapshotStats { name: tree.to_string(), examined, hashed })
    }
}

impl Store {
    pub(crate) fn sessions(&self) -> PathBuf {
        self.root.join("sessions")
    }

    /// The path of one of a session's files. A session's name is any text, so they are named by its hash.
    pub(crate) fn session_file(&self, session: &str, extension: &str) -> PathBuf {
        self.sessions().join(format!("{}.{extension}", Id::of(session.as_bytes())))
    }

    /// A session's ledger, still unread.
    pub(crate) fn ledger(&self, session: &str) -> Log<LedgerRecord> {
        Log::new(self.session_file(session, "ledger"))
    }

    pub(crate) fn spool(&self, session: &str) -> Spool {
        Spool::new(self.session_file(session, "spool"))
    }

    pub(crate) fn process_log(&self, session: &str) -> PathBuf {
        self.session_file(session, "processes")
    }

    pub(crate) fn worktree(&self, folder: &Path) -> Result<Worktree> {
        Worktree::open(folder, self.options.max_file_size)
    }

    pub(crate) fn lock_folder(&self, folder: &Path) -> FolderLock {
        FolderLock::acquire(folder, &self.lock_timed_out)
    }

    fn new_scanner(&self, folder: PathBuf) -> Scanner {
        Scanner::new(&self.options, &self.caches(), &self.sessions(), folder)
    }

    pub(crate) fn caches(&self) -> PathBuf {
        self.root.join("caches")
    }

    pub(crate) fn pigeonholes(&self) -> PathBuf {
        self.root.join("pigeonholes")
    }

    fn lock_path(&self) -> PathBuf {
        self.root.join("lock")
    }

    /// Opens the store's lock file, whose length counts the collections. Any missing folder of the store is made first.
    pub(crate) fn lock_file(&self) -> Result<File> {
        let path = self.lock_path();
        let folders = [&self.sessions(), &self.caches(), &self.objects.folder];
        let found = File::options().append(true).open(&path).if_present(&path)?;
        let found = match found {
            Some(file) if folders.iter().all(|folder| folder.is_dir()) => return Ok(file),
            found => found,
        };
        if let Some(mut file) = found.filter(|_| !self.objects.folder.is_dir()) {
            tracing::warn!(store = ?self.root, "the checkpoints' packs have been deleted");
            // The caches name objects in those packs. A longer lock file makes other processes drop theirs too.
            fs::remove_dir_all(self.caches()).if_present(&self.caches())?;
            file.write_all(b".").at(&path)?;
        }
        for folder in folders {
            disk::create_folder(folder)?;
        }
        for folder in [&self.root, &self.options.folder] {
            disk::sync_folder(folder)?;
        }
        File::options().append(true).create(true).open(&path).at(&path)
    }

    /// Waits for any collection, and drops the caches in memory if one has run.
    pub(crate) fn access(&self) -> Result<StoreAccess> {
        let lock = self.lock_file()?;
        let found = lock.lock_shared().and_then(|()| lock.metadata()).at(&self.root)?;
        let identity = [found.dev(), found.ino(), found.len()];
        let mut generation = self.generation.lock();
        if generation.as_ref().is_none_or(|known| known.identity != identity) {
            self.objects.forget();
            self.scanners.lock().clear();
            let path = self.lock_path();
            *generation = Some(Generation { identity, _lock_file: File::open(&path).at(&path)? });
        }
        Ok(StoreAccess { _lock: lock, generation: identity })
    }

    pub(crate) fn scanner(&self, folder: &Path) -> Result<Arc<Scanner>> {
        let folder = folder.canonicalize().at(folder)?;
        let mut scanners = self.scanners.lock();
        if scanners.len() >= MAX_IDLE_FOLDERS && !scanners.contains_key(&folder) {
            scanners.retain(|_, scanner| Arc::strong_count(scanner) > 1);
        }
        let new = |folder: &PathBuf| Arc::new(self.new_scanner(folder.clone()));
        Ok(Arc::clone(scanners.entry(folder).or_insert_with_key(new)))
    }

    /// Moves a folder's caches to its new path, or with `None` drops them. Both paths must be free of links.
    pub(crate) fn move_folder(&self, from: &Path, to: Option<&Path>) {
        self.scanners.lock().retain(|folder, _| folder != from && Some(&**folder) != to);
        let successor = to.map(|to| self.new_scanner(to.into()));
        self.new_scanner(from.into()).move_caches_to(successor.as_ref());
    }

    pub(crate) fn snapshot(&self, _: &StoreAccess, folder: &Path) -> Result<Snapshot> {
        self.scanner(folder)?.snapshot(&self.options, &self.objects)
    }
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoints")
            .field("folder", &self.store.options.folder)
            .finish_non_exhaustive()
    }
}
