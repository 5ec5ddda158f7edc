//! Brings a bundle's files into a folder.

use std::{fs, path::PathBuf};

use super::{adopt, parse};
use crate::{
    apply::{self, apply, is_scratch},
    change::Change,
    disk,
    error::{At, CheckpointError, Result},
    file_plan,
    log::Survives,
    objects::Id,
    store::StoreAccess,
    timeline::{Timeline, TimelineState},
    trail::{FolderMark, identity},
    worktree::Worktree,
};

/// What [`Timeline::restore`] or [`Timeline::resume`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// How many files and folders it wrote or removed. Above zero, ignored outputs may need rebuilding.
    pub changed: usize,
    /// The folder already had that bundle, and someone has edited it since. It was left as it is.
    pub kept_edits: bool,
    /// Where copies of the files that it replaced were put.
    pub displaced: Option<PathBuf>,
}

impl Timeline {
    /// Brings what the session did elsewhere, up to an imported bundle, into a folder that others may work in too. It
    /// reverts nothing that was changed here, and keeps copies of what it replaces. Safe to repeat after a crash.
    ///
    /// # Errors
    /// [`Occupied`](CheckpointError::Occupied) unless the folder is missing, empty, equal to the bundle, or one that this
    /// session has worked in. [`Diverged`](CheckpointError::Diverged) if a file was changed both here and elsewhere, and
    /// [`UnknownBundle`](CheckpointError::UnknownBundle) if the bundle has not been imported.
    pub fn resume(&self, name: &str) -> Result<Restored> {
        self.catch_up(parse(name)?, None)
    }

    /// As [`resume`](Self::resume), taking a folder that the session has never worked in to descend from the bundle
    /// `base`. It is for a child, whose first bundle holds its parent's files.
    ///
    /// # Errors
    /// As [`resume`](Self::resume).
    pub fn resume_from(&self, base: &str, name: &str) -> Result<Restored> {
        self.catch_up(parse(name)?, Some(parse(base)?))
    }

    fn catch_up(&self, bundle: Id, assumed_base: Option<Id>) -> Result<Restored> {
        let mut state = self.idle_state()?;
        let access = self.store.access()?;
        let TimelineState { ledger, trail, .. } = &mut *state;
        trail.log.refresh()?;
        let target = trail.chain(Some(bundle))?.tree.unwrap_or_default();
        let (folder, is_empty) = self.make_folder()?;
        let (worktree, mark) = (self.worktree()?, trail.last_mark(folder));
        let base = match (mark, assumed_base) {
            _ if is_empty => None,
            (Some(mark), _) => trail.common_ancestor(mark.bundle, bundle),
            (None, Some(base)) => Some(base),
            (None, None)
                if worktree
                    .differences(&self.store.objects, self.tree_now(&access)?, target)?
                    .is_empty() =>
            {
                Some(bundle)
            }
            (None, None) => return Err(self.occupied()),
        };
        if mark.is_some() && base == Some(bundle) {
            // The session last worked here, so the history here may even know of a call that was cut off.
            return Ok(Restored::default());
        }
        let _lock = self.lock_folder();
        let from = match trail.chain(base)?.tree {
            Some(tree) => tree,
            None => self.empty_tree()?,
        };
        let (changes, contested) =
            apply::remainder(&worktree, worktree.differences(&self.store.objects, from, target)?)?;
        if !contested.is_empty() {
            let paths = contested.iter().map(|path| path.to_path_buf()).collect();
            return Err(CheckpointError::Diverged { folder: self.folder.to_path_buf(), paths });
        }
        let mut restored = Restored { changed: changes.len(), ..Restored::default() };
        if !changes.is_empty() {
            restored.displaced = self.keep_copies(&worktree, &changes)?;
            trail.mark(FolderMark { folder, bundle: base, tree: None }, Survives::PowerLoss)?;
            self.write_tree(&worktree, target, changes)?;
        }
        adopt(ledger, &trail.chain(Some(bundle))?.ledger)?;
        trail.mark(
            FolderMark { folder, bundle: Some(bundle), tree: Some(target) },
            Survives::PowerLoss,
        )?;
        Ok(restored)
    }

    /// Makes the folder hold the files of an imported bundle. Safe to repeat after a crash.
    ///
    /// It is for a folder that is the session's alone, since whatever changed in an abandoned turn is put back. Use
    /// [`resume`](Self::resume) for a person's folder.
    ///
    /// The folder must be missing, empty, equal to the bundle, or as this session left it on this
    /// machine, even in the middle of a turn. One that had this very bundle and has been edited since
    /// is left as it is.
    ///
    /// # Errors
    /// [`Occupied`](CheckpointError::Occupied) for any other folder, and
    /// [`UnknownBundle`](CheckpointError::UnknownBundle) if the bundle has not been imported.
    pub fn restore(&self, name: &str) -> Result<Restored> {
        let bundle = Some(parse(name)?);
        let mut state = self.idle_state()?;
        let access = self.store.access()?;
        let TimelineState { ledger, trail, .. } = &mut *state;
        trail.log.refresh()?;
        let target = trail.chain(bundle)?.tree.unwrap_or_default();
        let (folder, is_empty) = self.make_folder()?;
        let worktree = self.worktree()?;
        let mark = trail.last_mark(folder).filter(|_| !is_empty);
        let now = self.tree_now(&access)?;
        let changes = worktree.differences(&self.store.objects, now, target)?;
        let is_ours = match mark {
            _ if is_empty || changes.is_empty() => true,
            Some(FolderMark { tree: Some(left), .. }) => {
                worktree.differences(&self.store.objects, now, left)?.is_empty()
            }
            mark => mark.is_some(),
        };
        if !is_ours {
            if mark.is_some_and(|mark| mark.bundle == bundle) {
                return Ok(Restored { kept_edits: true, ..Restored::default() });
            }
            return Err(self.occupied());
        }
        let mut restored = Restored { changed: changes.len(), ..Restored::default() };
        if !changes.is_empty() {
            if mark.is_some_and(|mark| mark.tree.is_none()) {
                restored.displaced = self.keep_copies(&worktree, &changes)?;
            }
            trail.mark(FolderMark { folder, bundle, tree: None }, Survives::PowerLoss)?;
            self.write_tree(&worktree, target, changes)?;
        }
        adopt(ledger, &trail.chain(bundle)?.ledger)?;
        trail.mark(FolderMark { folder, bundle, tree: Some(target) }, Survives::PowerLoss)?;
        Ok(restored)
    }

    fn occupied(&self) -> CheckpointError {
        CheckpointError::Occupied(self.folder.to_path_buf())
    }

    /// Returns its identity, and whether it is empty.
    fn make_folder(&self) -> Result<(Id, bool)> {
        if self.folder.symlink_metadata().is_ok() && !self.folder.is_dir() {
            return Err(self.occupied());
        }
        fs::create_dir_all(&self.folder).at(&self.folder)?;
        Ok((identity(&self.folder)?, disk::list(&self.folder)?.is_empty()))
    }

    fn tree_now(&self, access: &StoreAccess) -> Result<Id> {
        match self.store.snapshot(access, &self.folder) {
            Err(CheckpointError::TooLarge { .. }) => Err(self.occupied()),
            now => Ok(now?.tree),
        }
    }

    fn empty_tree(&self) -> Result<Id> {
        let batch = self.store.objects.batch()?;
        let tree = batch.put(&[])?;
        batch.commit().map(|()| tree)
    }

    /// Carries out the `changes` that lead to `target`.
    fn write_tree(&self, worktree: &Worktree, target: Id, changes: Vec<Change>) -> Result<()> {
        self.store.scanner(&self.folder)?.carry(target)?;
        self.neighbours(worktree).tell_edited(&changes)?;
        let changes = file_plan::with_parents(worktree, &self.store.objects, changes)?;
        apply(worktree, &self.store, &changes).map(drop)
    }

    fn keep_copies(&self, worktree: &Worktree, changes: &[Change]) -> Result<Option<PathBuf>> {
        let has_content = |change: &&Change| {
            change.old.is_some_and(|old| !old.is_folder())
                && !is_scratch(&change.path)
                && change.path.is_safe()
        };
        self.set_aside(
            worktree,
            &Vec::from_iter(changes.iter().filter(has_content).map(|change| &change.path)),
        )
    }
}
