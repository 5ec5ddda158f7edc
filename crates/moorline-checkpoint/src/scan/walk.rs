//! The first pass: stats, and no reads. A folder that is too large is refused before any file is opened.

use std::{
    io,
    os::fd::OwnedFd,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
};

use rustix::{
    fs::{AtFlags, FileType, Stat, fstat, statat},
    io::Errno,
};

use super::{
    Tracked,
    cache::{Cache, FolderNode},
    rules::{BaseRules, Rules},
    watch::{ChangedFolders, TreeWatcher},
};
use crate::{
    entry::{Entry, Kind, SkipReason},
    error::{At, CheckpointError, Result},
    git::FileStat,
    options::CheckpointOptions,
    path::{RelPath, is_git},
    pool,
    stamp::{Clock, UNSURE},
    tree,
    worktree::{self, Worktree},
};

/// Below this many entries, a thread costs more than it saves.
const PARALLEL_FROM: usize = 1000;
const MAX_IGNORE_FILE: u64 = 1 << 20;
/// In place of a folder's stamp: it is ignored, but holds tracked files.
const FORCED: u64 = 1;

/// A folder's node, still without the ids of its subfolders and changed files.
pub(super) struct FolderDraft {
    pub(super) path: RelPath,
    pub(super) node: FolderNode,
    pub(super) folders: Vec<PendingEntry>,
    pub(super) files: Vec<ChangedFile>,
}

/// An entry whose id is not known yet, and its offset in the folder's tree.
pub(super) struct PendingEntry {
    pub(super) path: RelPath,
    pub(super) entry: Entry,
    pub(super) offset: usize,
}

pub(super) struct ChangedFile {
    pub(super) pending_entry: PendingEntry,
    pub(super) stat: FileStat,
    pub(super) before: Option<Entry>,
    pub(super) resolved: bool,
}

struct Job {
    path: RelPath,
    rules: Rules,
    /// Whether a subfolder for which the watcher has no event may be passed over.
    watched: bool,
}

pub(super) struct Walk<'a> {
    pub(super) worktree: &'a Worktree,
    pub(super) options: &'a CheckpointOptions,
    pub(super) cache: &'a Cache,
    pub(super) tracked: &'a Tracked<'a>,
    pub(super) excluded: &'a [RelPath],
    pub(super) base: &'a BaseRules,
    pub(super) watcher: Option<&'a TreeWatcher>,
    pub(super) changed_folders: Option<&'a ChangedFolders>,
    pub(super) clock: Clock,
    pub(super) examined: AtomicUsize,
}

impl Walk<'_> {
    pub(super) fn run(&self, rules: Rules) -> Result<Vec<FolderDraft>> {
        let root = Job { path: RelPath::default(), rules, watched: self.changed_folders.is_some() };
        let is_large = || self.examined.load(Ordering::Relaxed) > PARALLEL_FROM;
        let drafts = pool::run(vec![root], is_large, |job, more| match self.visit(&job, more) {
            // With no draft, its parent lists it as unreadable.
            Err(CheckpointError::Io { cause, .. })
                if !job.path.is_root() && worktree::is_about_the_path(&cause) =>
            {
                more.clear();
                Ok(None)
            }
            draft => draft.map(Some),
        })?;
        Ok(drafts.into_iter().flatten().collect())
    }

    fn visit(&self, job: &Job, more: &mut Vec<Job>) -> Result<FolderDraft> {
        let Job { path, .. } = job;
        let full = self.worktree.full(path);
        let name = if path.is_root() { &b"."[..] } else { &path.0 };
        let folder = worktree::open_folder(&self.worktree.root, name).at(&full)?;
        if let Some(watcher) = self.watcher {
            watcher.add(&folder, &full, path);
        }
        let listing = self.clock.stamp(&fstat(&folder).at(&full)?);
        let unknown = FolderNode::default();
        let old = self.cache.nodes.get(path).unwrap_or(&unknown);
        let same_names = listing != UNSURE && listing == old.listing;
        let listed = if same_names { Vec::new() } else { worktree::names(&folder).at(&full)? };
        let names: Vec<&[u8]> = match same_names {
            true => old.entries().map(|(name, ..)| name).collect(),
            false => listed.iter().map(Vec::as_slice).collect(),
        };

        let rules = self.rules_inside(job, &folder, &full, &names);
        let same_rules =
            rules.hash == old.rules && (old.tracked == 0 || old.tracked == self.tracked.key);
        let node = FolderNode {
            listing,
            inherited: job.rules.hash,
            rules: rules.hash,
            tracked: if same_rules { old.tracked } else { 0 },
            tree: Vec::with_capacity(old.tree.len()),
            stamps: Vec::with_capacity(names.len()),
            ..FolderNode::default()
        };
        let mut draft =
            FolderDraft { path: path.clone(), node, folders: Vec::new(), files: Vec::new() };
        if old.stamps.is_empty() {
            draft.files.reserve(names.len());
        }
        let (mut olds, mut examined) = (old.entries().peekable(), 0);
        for name in names {
            while olds.next_if(|old| old.0 < name).is_some() {}
            let before = olds.next_if(|old| old.0 == name).map(|(_, entry, stamp)| (entry, stamp));
            let judged = before.filter(|_| same_rules);
            if same_names
                && judged.is_some_and(|(e, _)| e.kind == Kind::Skipped(SkipReason::Ignored))
            {
                draft.skip(name, SkipReason::Ignored);
                continue;
            }
            let stat = match statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => {
                    draft.node.listing = UNSURE;
                    continue;
                }
                stat => stat.at(&full)?,
            };
            let forced = match self.admit(&mut draft, &rules, name, &stat, judged) {
                Ok(forced) => forced,
                Err(reason) => {
                    draft.skip(name, reason);
                    continue;
                }
            };
            examined += 1;
            let entry = worktree::describe(&stat, self.options.max_file_size);
            match entry.kind {
                Kind::Skipped(reason) => draft.skip(name, reason),
                Kind::Folder => {
                    let pending_entry =
                        draft.pending_entry(name, entry, if forced { FORCED } else { UNSURE });
                    let rules = if forced { rules.ignoring_everything() } else { rules.clone() };
                    let was_folder = before.is_some_and(|(entry, _)| entry.is_folder());
                    more.extend(self.descend(
                        &pending_entry.path,
                        rules,
                        job.watched && was_folder,
                    ));
                    draft.folders.push(pending_entry);
                }
                Kind::File | Kind::Link => {
                    draft.file(name, entry, &stat, self.clock.stamp(&stat), before)
                }
            }
        }
        if self.examined.fetch_add(examined, Ordering::Relaxed) + examined
            > self.options.max_entries
        {
            let limit =
                format!("it has over {} files that are not ignored", self.options.max_entries);
            return Err(CheckpointError::TooLarge { folder: self.worktree.path.clone(), limit });
        }
        Ok(draft)
    }

    fn rules_inside(&self, job: &Job, folder: &OwnedFd, full: &Path, names: &[&[u8]]) -> Rules {
        let has = |name: &[u8]| names.binary_search(&name).is_ok();
        let mut rules = job.rules.clone();
        if has(b".git") && !job.path.is_root() {
            // A nested repository answers to its own rules and the user's alone.
            rules = self.base.in_repository(full, &full.join(".git/info/exclude"));
        }
        let read = || -> io::Result<_> {
            let size = statat(folder, ".gitignore", AtFlags::SYMLINK_NOFOLLOW)?.st_size as u64;
            worktree::content(folder, b".gitignore", Kind::File, size.min(MAX_IGNORE_FILE))
        };
        match has(b".gitignore").then(read) {
            Some(Ok(text)) => rules.with(full, text),
            _ => rules,
        }
    }

    /// Whether a name is kept only because it is tracked, or else why it is left out.
    fn admit(
        &self,
        draft: &mut FolderDraft,
        rules: &Rules,
        name: &[u8],
        stat: &Stat,
        judged: Option<(Entry, u64)>,
    ) -> Result<bool, SkipReason> {
        let is_folder = FileType::from_raw_mode(stat.st_mode).is_dir();
        if let Some((entry, stamp)) = judged
            && entry.skip_reason().is_none()
            && entry.is_folder() == is_folder
        {
            return Ok(stamp == FORCED);
        }
        if is_git(name) {
            return Err(SkipReason::Repository);
        }
        if self.excluded.is_empty() && rules.is_empty() {
            return Ok(false);
        }
        let path = draft.path.join(name);
        if self.excluded.contains(&path) {
            Err(SkipReason::Excluded)
        } else if rules.ignores(&self.worktree.full(&path), is_folder) {
            draft.node.tracked = self.tracked.key;
            self.tracked.contains(&path).then_some(true).ok_or(SkipReason::Ignored)
        } else {
            Ok(false)
        }
    }

    /// `None` if the watcher says that nothing below `path` has changed.
    fn descend(&self, path: &RelPath, rules: Rules, watched: bool) -> Option<Job> {
        let changed_folders = self
            .changed_folders
            .filter(|changed_folders| watched && !changed_folders.replaced.contains(path));
        let unchanged = changed_folders
            .is_some_and(|changed_folders| !changed_folders.folders.contains(path))
            && self.cache.nodes.get(path).is_some_and(|node| node.inherited == rules.hash);
        (!unchanged).then(|| Job { path: path.clone(), rules, watched: changed_folders.is_some() })
    }
}

impl FolderDraft {
    fn push(&mut self, name: &[u8], entry: Entry, stamp: u64) {
        tree::push(&mut self.node.tree, name, entry);
        self.node.stamps.push(stamp.to_le_bytes());
    }

    fn skip(&mut self, name: &[u8], reason: SkipReason) {
        self.node.has_skips = true;
        self.push(name, Entry::skipped(reason), UNSURE);
    }

    fn pending_entry(&mut self, name: &[u8], entry: Entry, stamp: u64) -> PendingEntry {
        let offset = self.node.tree.len();
        self.push(name, entry, stamp);
        PendingEntry { path: self.path.join(name), entry, offset }
    }

    fn file(
        &mut self,
        name: &[u8],
        entry: Entry,
        stat: &Stat,
        stamp: u64,
        before: Option<(Entry, u64)>,
    ) {
        // A write through another link is not reported to this folder's watch.
        self.node.volatile |= stat.st_nlink > 1;
        match before {
            Some((known, old)) if old == stamp && stamp != UNSURE && known.kind == entry.kind => {
                self.push(name, known, stamp);
            }
            _ => {
                let (pending_entry, before) =
                    (self.pending_entry(name, entry, stamp), before.map(|(entry, _)| entry));
                self.files.push(ChangedFile {
                    pending_entry,
                    stat: FileStat::of(stat),
                    before,
                    resolved: false,
                });
            }
        }
    }
}
