//! Fills a checkout's folder, saves what it holds, and puts it away. Each step can be repeated after a crash.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use moorline_checkpoint::{
    SkipReason,
    trees::{Change, Entry, Id, RelPath},
};

use crate::{
    checkout::LockedCheckout,
    disk,
    error::{At, Result},
    git,
    journal::{CheckoutEvent, FolderPresence, Leftovers, Stamp},
};

/// How many folders that were put away are kept for reuse, for each project.
const MAX_SPARES: usize = 4;
/// An ignored path up to this size may be work, and is kept. A larger one is taken for a build's output.
const KEEP_IGNORED_UP_TO: u64 = 16 << 20;

/// What the folder holds now.
pub(crate) struct FolderState {
    pub(crate) tree: Id,
    unsaved: Vec<RelPath>,
    /// What lies in it outside the tree, but for unchanged large files.
    left_out: Vec<(RelPath, SkipReason)>,
}

fn stamp(file: &Path) -> Option<Stamp> {
    let found = file.symlink_metadata().ok()?;
    Some((found.len(), found.modified().ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos() as u64))
}

/// What a snapshot skipped, as these changes from or to a tree with nothing skipped show it.
fn skipped(changes: &[Change], side: fn(&Change) -> Option<Entry>) -> Vec<(RelPath, SkipReason)> {
    let mut found = BTreeMap::new();
    for change in changes {
        if let Some(reason) = side(change).and_then(Entry::skip_reason)
            && !change.path.ancestors().any(|above| found.contains_key(&above))
        {
            found.insert(change.path.clone(), reason);
        }
    }
    found.into_iter().collect()
}

impl LockedCheckout<'_> {
    pub(crate) fn is_here(&self) -> bool {
        self.history.presence == FolderPresence::Here && self.checkout.top.is_dir()
    }

    pub(crate) fn look(&self) -> Result<FolderState> {
        let (Self { trees, history, .. }, top) = (self, &self.checkout.top);
        let mut changes = trees.changes(history.tree, trees.snapshot(top)?)?;
        let regenerated = BTreeMap::from_iter(history.regenerated.iter().map(|it| (&it.path, it)));
        changes.retain(|change| regenerated.get(&change.path) != Some(&change));
        let exposed = self.take_out_included(&mut changes);
        let is_as_lent = |path: &RelPath| {
            history.large.get(path).is_some_and(|&lent| stamp(&top.join(path)) == Some(lent))
        };
        let mut left_out = skipped(&changes, |change| change.new);
        left_out.retain(|(path, _)| !is_as_lent(path));
        left_out.extend(exposed.into_iter().map(|path| (path, SkipReason::Ignored)));
        let is_unsaved = |reason| matches!(reason, SkipReason::TooLarge | SkipReason::Unreadable);
        let unsaved =
            left_out.iter().filter(|(_, reason)| is_unsaved(*reason)).map(|(path, _)| path);
        let changed = history.large.keys().filter(|path| !is_as_lent(path));
        let mut unsaved: Vec<_> = unsaved.chain(changed).cloned().collect();
        unsaved.sort();
        unsaved.dedup();

        let mut edits = BTreeMap::new();
        for Change { path, new, .. } in changes {
            match new.and_then(Entry::skip_reason) {
                None => drop(edits.insert(path, new)),
                // A file of the user's is not deleted by being ignored, but one that the task made is no longer its work.
                Some(SkipReason::Ignored) if trees.lookup(history.base, &path)?.is_none() => {
                    edits.insert(path, None);
                }
                Some(_) => {}
            }
        }
        let draft = trees.draft()?;
        let tree = draft.edit(history.tree, &edits)?;
        draft.save()?;
        Ok(FolderState { tree, unsaved, left_out })
    }

    /// Takes out the copies of ignored paths that nothing ignores any more, such as `.env`, and returns those paths.
    fn take_out_included(&self, changes: &mut Vec<Change>) -> BTreeSet<RelPath> {
        let (included, mut exposed) =
            (BTreeSet::from_iter(&self.history.start.included), BTreeSet::new());
        for Change { path, old, new, .. } in &*changes {
            let is_new = old.is_none() && new.is_some_and(|new| new.skip_reason().is_none());
            if is_new && included.contains(path) {
                exposed.insert(path.clone());
            }
        }
        changes.retain(|Change { path, .. }| {
            !exposed.contains(path) && !path.ancestors().any(|above| exposed.contains(&above))
        });
        exposed
    }

    /// Records what the folder holds, as the work of `task`. `None` if the folder is away.
    pub(crate) fn save(&mut self, task: Option<String>) -> Result<Option<FolderState>> {
        if !self.is_here() {
            return Ok(None);
        }
        let (look, history) = (self.look()?, &self.history);
        let member = task.as_ref().and_then(|task| history.position(task));
        let is_known = member.is_none_or(|at| history.members[at].tree() == look.tree);
        if !is_known || look.tree != history.tree || look.unsaved != history.unsaved {
            self.record(CheckoutEvent::Saved {
                task,
                tree: look.tree,
                unsaved: look.unsaved.clone(),
            })?;
        }
        Ok(Some(look))
    }

    /// Makes the folder hold the latest tree, after finishing any step that a crash cut short.
    pub(crate) fn bring_back(&mut self) -> Result<()> {
        let (top, kept) = (&self.checkout.top, self.checkout.kept());
        match self.history.presence.clone() {
            FolderPresence::Leaving(leftovers) => self.finish_leaving(&leftovers)?,
            FolderPresence::Here | FolderPresence::Behind if !top.is_dir() => {
                self.record(CheckoutEvent::Gone)?
            }
            _ => {}
        }
        match self.history.presence {
            FolderPresence::Away => self.fill()?,
            FolderPresence::Behind => {
                self.trees.restore(top, self.trees.snapshot(top)?, self.history.tree)?;
                self.record(CheckoutEvent::Filled { large: self.history.large.clone() })?;
            }
            _ => {}
        }
        disk::move_into(&kept, top)?;
        disk::remove(&kept)
    }

    fn fill(&mut self) -> Result<()> {
        let (Self { trees, history, checkout, .. }, top) = (&*self, &self.checkout.top);
        disk::create_parent(top)?;
        let is_new = !disk::exists(top) && !self.take_spare()?;
        disk::create_folder(top)?;
        fs::set_permissions(top, Permissions::from_mode(0o755)).at(top)?;
        // The repository comes back first, since snapshots go by its ignore rules.
        let (kept, git_folder) = (checkout.kept().join(".git"), top.join(".git"));
        if disk::exists(&kept) {
            disk::remove(&git_folder)?;
            disk::rename(&kept, &git_folder)?;
        } else if !git_folder.is_dir() {
            git::create_empty(trees, &git_folder)?;
        }
        let refresh_index = || git::refresh_index(top, &trees.entries(history.tree)?);
        if is_new {
            trees.fill(top, history.tree, checkout.project(), refresh_index)??;
        } else {
            let now = trees.snapshot(top)?;
            for (path, _) in skipped(&trees.changes(now, history.tree)?, |change| change.old) {
                if top.join(&path) != git_folder {
                    disk::remove(&top.join(path))?;
                }
            }
            trees.restore(top, now, history.tree)?;
            refresh_index()?;
        }

        let mut large = BTreeMap::new();
        for path in &history.start.large {
            let copy = top.join(path);
            if history.unsaved.contains(path) {
                large.extend(
                    history.large.get_key_value(path).map(|(path, at)| (path.clone(), *at)),
                );
            } else if has_real_parent(&copy) {
                disk::remove(&copy)?;
                disk::copy(&checkout.project().join(path), &copy)?;
                disk::sync(&copy)?;
                large.extend(stamp(&copy).map(|at| (path.clone(), at)));
            }
        }
        top.ancestors().take(3).try_for_each(disk::sync)?;
        self.record(CheckoutEvent::Filled { large })
    }

    fn spares(&self) -> PathBuf {
        self.checkout.root.join("spares").join(disk::hashed_path(self.checkout.project()))
    }

    fn take_spare(&self) -> Result<bool> {
        for spare in disk::list(&self.spares())? {
            // Another process may be quicker.
            if fs::rename(&spare, &self.checkout.top).is_ok() {
                self.trees.folder_moved(&spare, Some(&self.checkout.top));
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Saves the folder and gives it up. Returns the ignored paths that were too large to keep.
    pub(crate) fn put_away(&mut self) -> Result<Vec<PathBuf>> {
        if self.history.presence == FolderPresence::Away {
            return Ok(Vec::new());
        }
        self.bring_back()?;
        let task = self.history.latest().map(|member| member.task.clone());
        let Some(look) = self.save(task)? else { return Ok(Vec::new()) };
        let (keep, dropped): (Vec<_>, Vec<_>) =
            look.left_out.into_iter().partition(|(path, reason)| {
                let mut budget = KEEP_IGNORED_UP_TO;
                *reason != SkipReason::Ignored
                    || disk::fits(&self.checkout.top.join(path), &mut budget)
            });
        let paths =
            |found: Vec<(RelPath, _)>| Vec::from_iter(found.into_iter().map(|(path, _)| path));
        let (keep, dropped) = (paths(keep), paths(dropped));
        // The project still has these.
        let lent = self.history.large.keys().filter(|path| !keep.contains(path));
        let leftovers = Leftovers { delete: dropped.iter().chain(lent).cloned().collect(), keep };
        self.record(CheckoutEvent::Leaving(leftovers.clone()))?;
        self.finish_leaving(&leftovers)?;
        Ok(dropped.iter().map(|path| path.as_path().into()).collect())
    }

    /// Makes the folder a spare one, or deletes it if there are enough.
    fn finish_leaving(&mut self, Leftovers { keep, delete }: &Leftovers) -> Result<()> {
        let (top, kept, spares) = (&self.checkout.top, self.checkout.kept(), self.spares());
        for path in keep.iter().filter(|path| is_reached_directly(&top.join(path))) {
            disk::create_parent(&kept.join(path))?;
            disk::rename(&top.join(path), &kept.join(path))?;
        }
        kept.ancestors().take(2).try_for_each(disk::sync)?;
        if top.is_dir() && disk::list(&spares)?.len() < MAX_SPARES {
            let mut doomed =
                delete.iter().map(|path| top.join(path)).filter(|path| is_reached_directly(path));
            doomed.try_for_each(|path| disk::remove(&path))?;
            let spare = spares.join(&self.checkout.key);
            disk::create_folder(&spares)?;
            disk::remove(&spare)?;
            disk::rename(top, &spare)?;
            self.trees.folder_moved(top, Some(&spare));
            disk::sync(&spares)?;
        }
        self.trees.folder_moved(top, None);
        disk::remove(top.parent().unwrap_or(top))?;
        self.record(CheckoutEvent::Gone)
    }
}

/// Whether the folder that holds `path` is there, with no link on the way that could lead to the user's files.
fn has_real_parent(path: &Path) -> bool {
    path.parent().is_some_and(|folder| folder.canonicalize().is_ok_and(|real| real == folder))
}

fn is_reached_directly(path: &Path) -> bool {
    has_real_parent(path) && disk::exists(path)
}
