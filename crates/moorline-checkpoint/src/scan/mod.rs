//! Takes snapshots of one folder, for all of the sessions in it.
//!
//! A snapshot has three steps. [`walk`] stats every path and compares it with the [`cache`]. [`borrow`] names the
//! changed files that git's packs already hold. [`finish`] reads the rest and builds the trees. In a large folder,
//! [`watch`] lets the walk pass over the folders in which nothing has happened.

mod borrow;
mod cache;
mod finish;
mod rules;
mod walk;
mod watch;

use std::{
    collections::BTreeSet,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::{
    cache::Cache,
    rules::{BaseRules, Rules},
    walk::Walk,
    watch::{ChangedFolders, TreeWatcher},
};
use crate::{
    disk,
    entry::{SkipReason, Skips},
    error::{At, CheckpointError, Optional, Result},
    git::{GitState, IndexMemo, Repo, Staged},
    metrics::Domain,
    objects::{Batch, Id, Objects},
    options::CheckpointOptions,
    path::RelPath,
    stamp::{Clock, UNSURE, mix},
    tree,
    worktree::Worktree,
};

/// The most skipped paths that a snapshot names.
const MAX_SKIPS: usize = 200;
const REFUSAL_LASTS: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(crate) tree: Id,
    pub(crate) git: Option<GitState>,
    /// The same state, as it is stored.
    pub(crate) git_object: Option<Id>,
    pub(crate) skipped: Skips,
    pub(crate) examined: usize,
    pub(crate) hashed: usize,
}

/// The ids of a snapshot's tree and git state, by which another session can look it up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SnapshotId {
    pub(crate) tree: Id,
    pub(crate) git: Option<Id>,
}

impl Snapshot {
    pub(crate) fn id(&self) -> SnapshotId {
        SnapshotId { tree: self.tree, git: self.git_object }
    }
}

/// The paths that ignore rules do not apply to.
struct Tracked<'a> {
    /// A hash of the set, which is never 0.
    key: u64,
    staged: Option<&'a Staged>,
    objects: &'a Objects,
    /// A restored folder has no index, so the tree that it was restored from stands in for one.
    carried: Option<Id>,
}

impl Tracked<'_> {
    fn contains(&self, path: &RelPath) -> bool {
        let carried =
            || tree::lookup(self.objects, self.carried?, path).or_log("read a carried tree")?;
        self.staged.is_some_and(|staged| staged.contains(path))
            || carried().is_some_and(|entry| entry.skip_reason().is_none())
    }
}

pub(crate) struct Scanner {
    folder: PathBuf,
    /// Its cache files are this with an extension.
    stem: PathBuf,
    /// The file that names the tree last given to [`carry`](Self::carry).
    carried: PathBuf,
    excluded: Vec<RelPath>,
    /// A hash of `excluded`.
    salt: u64,
    /// How many snapshots have begun.
    begun: AtomicU64,
    state: Mutex<ScannerState>,
}

#[derive(Default)]
struct ScannerState {
    cache: Option<Cache>,
    index: Option<IndexMemo>,
    /// With the inode of the folder that it watches.
    watcher: Option<(TreeWatcher, u64)>,
    /// Some folder could not be watched, so no more watchers are made.
    cannot_watch: bool,
    /// The latest snapshot, with its number.
    last: Option<(u64, Snapshot)>,
    /// When the folder last proved too large, and by which limit.
    refused: Option<(Instant, String)>,
}

impl Scanner {
    pub(crate) fn new(
        options: &CheckpointOptions,
        caches: &Path,
        sessions: &Path,
        folder: PathBuf,
    ) -> Self {
        let name = Id::of(folder.as_os_str().as_bytes());
        let excluded = options.excluded.iter().chain([&options.folder]);
        let excluded = excluded.map(|path| path.canonicalize().unwrap_or_else(|_| path.clone()));
        let excluded: Vec<_> =
            excluded.filter_map(|path| Some(path.strip_prefix(&folder).ok()?.into())).collect();
        Self {
            stem: caches.join(name.to_string()),
            carried: sessions.join(format!("{name}.carried")),
            salt: excluded.iter().map(|path: &RelPath| Id::of(&path.0).short()).fold(1, mix),
            excluded,
            folder,
            begun: AtomicU64::new(0),
            state: Mutex::default(),
        }
    }

    /// Keeps the paths of `tree` in later snapshots, whatever the ignore rules say.
    pub(crate) fn carry(&self, tree: Id) -> Result<()> {
        disk::replace(&self.carried, tree.to_string().as_bytes())
    }

    /// Tells the next snapshot that the folder probably holds `tree`, so that it checks the files and saves none twice.
    pub(crate) fn expect(&self, objects: &Objects, tree: Id) -> Result<()> {
        let (mut pending, mut nodes) = (vec![(RelPath::default(), tree)], Vec::new());
        while let Some((path, id)) = pending.pop() {
            let (tree, mut stamps) = (objects.read(id)?, Vec::new());
            for (name, entry) in tree::entries(&tree) {
                pending.extend(entry.subtree().map(|id| (path.join(name), id)));
                stamps.push(UNSURE.to_le_bytes());
            }
            nodes.push((
                path,
                cache::FolderNode { id, tree, stamps, ..cache::FolderNode::default() },
            ));
        }
        let mut cache = Cache::load(self.stem.with_extension("stat"));
        cache.nodes = nodes.into_iter().collect();
        *self.state.lock() = ScannerState { cache: Some(cache), ..ScannerState::default() };
        Ok(())
    }

    /// Gives this folder's stat cache to the scanner of its new place, if it has one, and removes its other caches.
    pub(crate) fn move_caches_to(&self, successor: Option<&Self>) {
        let stat = self.stem.with_extension("stat");
        if let Some(successor) = successor {
            fs::rename(&stat, successor.stem.with_extension("stat")).or_log("move a stat cache");
        }
        for file in [&stat, &self.stem.with_extension("index"), &self.carried] {
            fs::remove_file(file).if_present(file).or_log("remove a cache");
        }
    }

    pub(crate) fn snapshot(
        &self,
        options: &CheckpointOptions,
        objects: &Objects,
    ) -> Result<Snapshot> {
        let asked = self.begun.load(Ordering::SeqCst);
        let mut state = self.state.lock();
        // A snapshot that began while this call waited for the lock is recent enough to share.
        if let Some((_, snapshot)) = state.last.as_ref().filter(|(number, _)| *number > asked) {
            return Ok(snapshot.clone());
        }
        if let Some((when, limit)) = &state.refused
            && when.elapsed() < REFUSAL_LASTS
        {
            return Err(CheckpointError::TooLarge {
                folder: self.folder.clone(),
                limit: limit.clone(),
            });
        }
        let number = self.begun.fetch_add(1, Ordering::SeqCst) + 1;
        let result = self.capture(options, objects, &mut state);
        match &result {
            Ok(snapshot) => {
                let Snapshot { tree, examined, hashed, .. } = snapshot;
                tracing::debug!(folder = ?self.folder, %tree, examined, hashed, "took a snapshot");
                state.last = Some((number, snapshot.clone()));
            }
            Err(CheckpointError::TooLarge { limit, .. }) => {
                state.refused = Some((Instant::now(), limit.clone()));
            }
            Err(_) => {}
        }
        result
    }

    fn capture(
        &self,
        options: &CheckpointOptions,
        objects: &Objects,
        state: &mut ScannerState,
    ) -> Result<Snapshot> {
        let (meter, batch) = (&options.meter, objects.batch()?);
        let (repo, rules, base) = self.repository(options);
        let staged = repo.as_ref().map(Repo::staged);
        let memo_file = self.stem.with_extension("index");
        let known = state.index.clone().or_else(|| IndexMemo::load(&memo_file));
        let git = repo.as_ref().zip(staged.as_ref()).map(|(repo, staged)| {
            meter.capture(Domain::Git, || repo.capture(&batch, staged, known.as_ref()))
        });
        let (git, memo) = match git.transpose() {
            // The files are worth saving even if the repository is broken.
            Err(error @ CheckpointError::Git(_)) => {
                tracing::warn!(%error, "the snapshot leaves the repository out");
                (None, None)
            }
            git => git?.map_or((None, None), |(git, memo)| (Some(git), memo)),
        };
        let carried = disk::read_cache(&self.carried)
            .and_then(|hex| Id::parse(&String::from_utf8_lossy(&hex)));
        let index = memo.as_ref().map(|memo| Id::of(memo.value.text.as_bytes()));
        let key = [index, carried].into_iter().map(|id| id.map_or(0, Id::short)).fold(0, mix) | 1;
        let tracked = Tracked { key, staged: staged.as_ref(), objects, carried };
        let source = GitContext { repo: repo.as_ref(), rules, base, tracked };
        let git_object = git.as_ref().map(|git| git.store(&batch)).transpose()?;
        let snapshot =
            meter.capture(Domain::Files, || self.scan(options, objects, state, batch, &source))?;
        if let Some(memo) = memo.as_ref().filter(|&memo| Some(memo) != known.as_ref()) {
            memo.save(&memo_file);
        }
        state.index = memo;
        Ok(Snapshot { git, git_object, ..snapshot })
    }

    /// The repository that the folder is part of, the rules that reach it from there, and where a nested one starts.
    fn repository(&self, options: &CheckpointOptions) -> (Option<Repo>, Rules, BaseRules) {
        let repo = Repo::around(&self.folder);
        let base = BaseRules::new(self.salt, options.git_user.ignoring(repo.as_ref()));
        let none = || (None, base.outside_repository(), base.clone());
        let Some(repo) = repo else { return none() };
        let mut rules = base.in_repository(&repo.top, &repo.exclude_file());
        let mut folder = repo.top.clone();
        for name in repo.prefix.as_path() {
            rules = rules.with_file(&folder, &folder.join(".gitignore"));
            folder.push(name);
            if rules.ignores(&folder, true) {
                return none();
            }
        }
        (Some(repo), rules, base)
    }

    fn scan(
        &self,
        options: &CheckpointOptions,
        objects: &Objects,
        state: &mut ScannerState,
        batch: Batch<'_>,
        source: &GitContext<'_>,
    ) -> Result<Snapshot> {
        let worktree = Worktree::open(&self.folder, options.max_file_size)?;
        let cache =
            state.cache.get_or_insert_with(|| Cache::load(self.stem.with_extension("stat")));
        let inode = rustix::fs::fstat(&worktree.root).at(&self.folder)?.st_ino;
        // Taken, so that a scan which fails drops the watcher: the events that it has drained cannot be read again.
        let (watcher, mut changed_folders) = match state.watcher.take() {
            Some((watcher, was)) => {
                let changed_folders = watcher.drain().filter(|_| was == inode);
                (Some(watcher), changed_folders)
            }
            None => {
                let entries = match cache.nodes.is_empty() {
                    true => source.tracked.staged.map_or(0, Staged::count_in_folder),
                    false => cache.entry_count(),
                };
                let wanted = !state.cannot_watch && entries >= options.watch_from;
                (wanted.then(TreeWatcher::new).flatten(), None)
            }
        };
        if let Some(changed_folders) = &mut changed_folders {
            for (path, node) in &cache.nodes {
                // What git tracks overrides the ignore rules, and changes with no event in the folder.
                if node.volatile || ![0, source.tracked.key].contains(&node.tracked) {
                    changed_folders.add(path);
                }
            }
        }
        let walk = |changed_folders: Option<&ChangedFolders>| {
            let walk = Walk {
                worktree: &worktree,
                options,
                cache,
                tracked: &source.tracked,
                excluded: &self.excluded,
                base: &source.base,
                watcher: watcher.as_ref(),
                changed_folders,
                clock: Clock::now(),
                examined: AtomicUsize::new(0),
            };
            walk.run(source.rules.clone()).map(|drafts| (drafts, walk.examined.into_inner()))
        };
        let (mut drafts, mut examined) = walk(changed_folders.as_ref())?;
        // A new hard link may have a twin in a folder that is believed to be unchanged.
        if changed_folders.is_some()
            && drafts.iter().flat_map(|d| &d.files).any(|file| file.stat.has_other_names)
        {
            changed_folders = None;
            (drafts, examined) = walk(None)?;
        }

        if let (Some(repo), Some(staged)) = (source.repo, source.tracked.staged) {
            borrow::resolve(repo, staged, objects, cache.nodes.is_empty(), &mut drafts);
        }
        let hashed = finish::read_files(&worktree, options, &batch, &mut drafts)?;
        let unvisited = |path: &RelPath| {
            changed_folders
                .as_ref()
                .is_some_and(|d| !d.folders.contains(path) && !d.replaced.contains(path))
        };
        let built = finish::build_trees(cache, &batch, drafts, unvisited)?;
        batch.commit()?;
        built.removed.into_iter().for_each(|path| cache.remove(path));
        cache.update(built.changed);
        state.cannot_watch |= watcher.as_ref().is_some_and(|watcher| !watcher.is_complete());
        state.watcher = watcher.filter(TreeWatcher::is_complete).map(|watcher| (watcher, inode));
        Ok(Snapshot {
            tree: built.root,
            git: None,
            git_object: None,
            skipped: skips(cache),
            examined,
            hashed,
        })
    }
}

/// What a scan needs to know of git.
struct GitContext<'a> {
    repo: Option<&'a Repo>,
    rules: Rules,
    base: BaseRules,
    tracked: Tracked<'a>,
}

/// The skipped paths to report. Only folders that the root still leads to count, since the cache may remember others.
fn skips(cache: &Cache) -> Skips {
    let is_listed = |path: &RelPath| {
        let (parent, name) = path.split();
        let mut entries = cache.nodes.get(&parent).into_iter().flat_map(cache::FolderNode::entries);
        entries.any(|(found, entry, _)| found == name && entry.is_folder())
    };
    let folders = cache.nodes.iter().filter(|(_, node)| node.has_skips);
    let folders: BTreeSet<_> = folders.map(|(path, _)| path).collect();
    let reachable = |path: &&RelPath| {
        path.is_root() || (is_listed(path) && path.ancestors().all(|above| is_listed(&above)))
    };
    let skips = folders.into_iter().filter(reachable).flat_map(|path| {
        cache.nodes[path].entries().filter_map(move |(name, entry, _)| {
            match entry.skip_reason()? {
                SkipReason::Repository | SkipReason::Excluded => None,
                reason => Some((path.join(name), reason)),
            }
        })
    });
    skips.take(MAX_SKIPS).collect()
}
