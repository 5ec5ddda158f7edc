use std::{
    collections::HashMap,
    ffi::OsString,
    fmt,
    fs::{self, File},
    io::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
};

use parking_lot::Mutex;

use crate::{
    CheckpointMetrics, Timeline, disk,
    error::{At, Result},
    git::UserConfig,
    metrics::Meter,
    objects::{Id, Objects},
    scan::{Scanner, Snapshot},
};

/// How many folders keep their stat cache in memory while nothing uses them.
const MAX_IDLE_FOLDERS: usize = 16;
const MAX_FILE_SIZE: u64 = 1 << 30;

/// Where checkpoints are kept, and their limits.
#[derive(Clone, Debug)]
#[must_use]
pub struct CheckpointOptions {
    pub(crate) folder: PathBuf,
    pub(crate) max_file_size: u64,
    pub(crate) max_entries: usize,
    pub(crate) max_new_bytes: u64,
    pub(crate) watch_from: usize,
    pub(crate) excluded: Vec<PathBuf>,
    pub(crate) git_user: UserConfig,
    pub(crate) meter: Meter,
}

impl CheckpointOptions {
    /// A store in `folder`, which is created when first needed. Processes may share one.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            max_file_size: 64 << 20,
            max_entries: 200_000,
            max_new_bytes: 2 << 30,
            watch_from: 2_000,
            excluded: Vec::new(),
            git_user: UserConfig::default(),
            meter: Meter::default(),
        }
    }

    /// A larger file is skipped. 64 MiB by default, and at most 1 GiB.
    pub fn max_file_size(mut self, bytes: u64) -> Self {
        self.max_file_size = bytes.min(MAX_FILE_SIZE);
        self
    }

    /// A folder with more files and folders, not counting ignored ones, is too large. 200,000 by default.
    pub fn max_entries(mut self, entries: usize) -> Self {
        self.max_entries = entries;
        self
    }

    /// A folder of which one snapshot would have to read more is too large. 2 GiB by default.
    pub fn max_new_bytes(mut self, bytes: u64) -> Self {
        self.max_new_bytes = bytes;
        self
    }

    /// A folder with this many entries is walked once and then watched, on Linux and a local disk.
    /// 2,000 by default; `usize::MAX` never watches.
    pub fn watch_from(mut self, entries: usize) -> Self {
        self.watch_from = entries;
        self
    }

    /// Leaves a file or folder out of every snapshot. The store's own folder always is.
    pub fn exclude(mut self, path: impl Into<PathBuf>) -> Self {
        self.excluded.push(path.into());
        self
    }

    /// Finds the user's git configuration, and so the global ignore file, as git would with these variables: `HOME`,
    /// `XDG_CONFIG_HOME` and `GIT_CONFIG_*`. Without this, only a repository's own rules apply.
    pub fn git_environment(mut self, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        self.git_user = UserConfig::new(variable);
        self
    }

    /// Where to count what happens.
    pub fn metrics(mut self, metrics: CheckpointMetrics) -> Self {
        self.meter = Meter(Some(metrics));
        self
    }
}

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
pub struct Checkpoints(pub(crate) Arc<Store>);

pub(crate) struct Store {
    pub(crate) options: CheckpointOptions,
    /// The layout's version is its last name.
    pub(crate) root: PathBuf,
    pub(crate) objects: Objects,
    /// What the caches in memory were filled from.
    generation: Mutex<Option<Generation>>,
    scanners: Mutex<HashMap<PathBuf, Arc<Scanner>>>,
    /// Whether the last wait for a [`FolderLock`](crate::FolderLock) was in vain.
    pub(crate) lock_timed_out: AtomicBool,
}

/// The store between two collections. A store that was deleted and made again is another one.
struct Generation {
    /// The lock file's device, inode and length.
    identity: [u64; 3],
    /// Held open, so that a new lock file cannot be given the same inode.
    _lock_file: File,
}

/// While this lives, no collection runs.
pub(crate) struct Access {
    _lock: File,
    /// Differs once a collection has run.
    pub(crate) generation: [u64; 3],
}

impl Checkpoints {
    /// Touches no disk.
    pub fn new(options: CheckpointOptions) -> Self {
        let root = options.folder.join("v1");
        Self(Arc::new(Store {
            objects: Objects::new(&root),
            options,
            root,
            generation: Mutex::default(),
            scanners: Mutex::default(),
            lock_timed_out: AtomicBool::new(false),
        }))
    }

    /// The history of `session`, applied to `folder`, which need not be where it was recorded.
    /// Touches no disk. Only one process at a time may change a session's history.
    pub fn timeline(&self, session: &str, folder: impl Into<PathBuf>) -> Timeline {
        Timeline::new(Arc::clone(&self.0), session, folder.into())
    }

    /// Takes a snapshot that belongs to no session, which makes the next one quick.
    pub fn snapshot(&self, folder: &Path) -> Result<SnapshotStats> {
        let access = self.0.access()?;
        let Snapshot { tree, examined, hashed, .. } = self.0.snapshot(&access, folder)?;
        Ok(SnapshotStats { name: tree.to_string(), examined, hashed })
    }
}

impl Store {
    pub(crate) fn sessions(&self) -> PathBuf {
        self.root.join("sessions")
    }

    /// An id is any text, so its files are named by its hash.
    pub(crate) fn session_file(&self, session: &str, extension: &str) -> PathBuf {
        self.sessions().join(format!("{}.{extension}", Id::of(session.as_bytes())))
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

    /// Its length counts the collections. It is made last, and so is whatever else has been deleted.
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
            // The caches vouch for objects in those packs, here and in other processes.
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

    pub(crate) fn access(&self) -> Result<Access> {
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
        Ok(Access { _lock: lock, generation: identity })
    }

    pub(crate) fn scanner(&self, folder: &Path) -> Result<Arc<Scanner>> {
        let folder = folder.canonicalize().at(folder)?;
        let mut scanners = self.scanners.lock();
        if scanners.len() >= MAX_IDLE_FOLDERS && !scanners.contains_key(&folder) {
            scanners.retain(|_, scanner| Arc::strong_count(scanner) > 1);
        }
        let new = |folder: &PathBuf| Arc::new(Scanner::new(self, folder.clone()));
        Ok(Arc::clone(scanners.entry(folder).or_insert_with_key(new)))
    }

    /// Both paths must be free of links.
    pub(crate) fn move_folder(&self, from: &Path, to: Option<&Path>) {
        self.scanners.lock().retain(|folder, _| folder != from && Some(&**folder) != to);
        let heir = to.map(|to| Scanner::new(self, to.into()));
        Scanner::new(self, from.into()).hand_over(heir.as_ref());
    }

    pub(crate) fn snapshot(&self, _: &Access, folder: &Path) -> Result<Snapshot> {
        self.scanner(folder)?.snapshot(self)
    }
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoints")
            .field("folder", &self.0.options.folder)
            .finish_non_exhaustive()
    }
}
