//! One checkout, and the tasks that work in it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
};

use moorline_checkpoint::trees::{Change, Entry, Id, RelPath, Trees};
use moorline_disk::Locked;

use crate::{
    Checkouts,
    checkouts::owner,
    create::graft,
    disk,
    error::{Result, refused},
    journal::{CheckoutEvent, History, Start},
};

/// A private copy of a project. Cheap to clone.
///
/// The tasks of one conversation [join](Self::join) it in turn, and each one's work includes that of those before it.
#[derive(Clone)]
pub struct Checkout {
    pub(crate) checkouts: Checkouts,
    pub(crate) key: String,
    pub(crate) root: PathBuf,
    pub(crate) top: PathBuf,
    name: String,
    folder: PathBuf,
    project: PathBuf,
    objects: Option<PathBuf>,
    notices: Vec<String>,
}

/// Keeps a checkout's folder in its place until it is dropped.
#[derive(Debug)]
pub struct Stay {
    checkout: Checkout,
    needs_set_up: bool,
    _lock: Locked,
}

/// A checkout that is locked against other changes, with its history as read from the journal.
pub(crate) struct LockedCheckout<'a> {
    pub(crate) checkout: &'a Checkout,
    pub(crate) trees: Trees,
    pub(crate) history: History,
    _lock: Locked,
}

pub(crate) fn edits_of(
    changes: impl IntoIterator<Item = Change>,
) -> BTreeMap<RelPath, Option<Entry>> {
    changes.into_iter().map(|change| (change.path, change.new)).collect()
}

/// `tree` less the ignored files that were copied into the folder. A tree from another machine has them if its task has
/// stopped ignoring them.
fn without_included(trees: &Trees, history: &History, tree: Id) -> Result<Id> {
    let included = BTreeSet::from_iter(&history.start.included);
    let is_included = |path: &RelPath| {
        included.contains(path) || path.ancestors().any(|above| included.contains(&above))
    };
    let added = trees.changes(history.base, tree)?.into_iter().filter(|it| it.old.is_none());
    let edits = added.filter(|it| is_included(&it.path)).map(|it| (it.path, None)).collect();
    let draft = trees.draft()?;
    let tree = draft.edit(tree, &edits)?;
    draft.save()?;
    Ok(tree)
}

impl Checkout {
    pub(crate) fn new(checkouts: &Checkouts, key: &str, start: &Start) -> Result<Self> {
        let (root, project) = (checkouts.root()?, start.project.as_path());
        // Tools name things after the folder that they run in.
        let top = root.join(key).join(project.file_name().unwrap_or("project".as_ref()));
        Ok(Self {
            checkouts: checkouts.clone(),
            key: key.into(),
            name: start.name.clone(),
            folder: top.iter().chain(start.prefix.as_path()).collect(),
            project: project.into(),
            objects: start.objects.as_ref().map(|objects| root.join(objects)),
            notices: start.notices.clone(),
            root,
            top,
        })
    }

    /// The name that it was made under.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where a task works. It is the same each time that the folder comes back.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The top of its repository. This lies above the [folder](Self::folder) if the project's does.
    pub fn top(&self) -> &Path {
        &self.top
    }

    /// The folder of the user's that the [top](Self::top) is a copy of.
    pub fn project(&self) -> &Path {
        &self.project
    }

    /// Where its repository borrows objects. A sandbox must let a task read there, and must not let it write.
    pub fn borrowed_objects(&self) -> Option<&Path> {
        self.objects.as_deref()
    }

    /// What the copy lacks, for the user.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// The tasks that have joined and not left, oldest first.
    ///
    /// # Errors
    /// [`Refused`](crate::CheckoutError::Refused) if the checkout has been deleted, and
    /// [`Checkpoint`](crate::CheckoutError::Checkpoint) if its journal is damaged.
    pub fn tasks(&self) -> Result<Vec<String>> {
        let members = self.open()?.history.members.into_iter();
        Ok(members.filter(|member| !member.has_left).map(|member| member.task).collect())
    }

    /// Makes `task` the one that works here now, unless it has joined before.
    ///
    /// # Errors
    /// As [`Checkout::tasks`], and if the folder cannot be checkpointed, as when it has grown too large.
    pub fn join(&self, task: &str) -> Result<()> {
        let mut open = self.open()?;
        if open.history.position(task).is_none() {
            open.save_latest()?;
            open.record(CheckoutEvent::Joined { task: task.into() })?;
        }
        Ok(())
    }

    /// Brings the folder back if it is away, from a spare one if there is any.
    ///
    /// # Errors
    /// As [`tasks`](Self::tasks), and if the folder cannot be written or the checkpoints lack one of its files.
    pub fn enter(&self) -> Result<Stay> {
        let mut open = self.open()?;
        let _lock = disk::lock_shared(&self.state().join("staying"))?;
        open.bring_back()?;
        Ok(Stay { checkout: self.clone(), needs_set_up: open.history.needs_set_up, _lock })
    }

    /// Says that the [folder](Self::folder) was set up elsewhere, and then held the tree `files`. If no task has changed it
    /// here, changes are measured from that. Returns whether that is news.
    ///
    /// # Errors
    /// As [`join`](Self::join), and if the checkpoints lack the tree `files`.
    pub fn begin_with(&self, files: Id) -> Result<bool> {
        let mut open = self.open()?;
        open.save_latest()?;
        let LockedCheckout { trees, history, .. } = &open;
        if history.is_used || !history.needs_set_up {
            return Ok(false);
        }
        let base = graft(trees, history.tree, &history.start.prefix, files)?;
        let outputs = trees.changes(history.tree, base)?;
        if outputs.is_empty() {
            return Ok(false);
        }
        open.record(CheckoutEvent::SetUpElsewhere { base, outputs }).map(|()| true)
    }

    /// Says that `task` went on elsewhere and has left the [folder](Self::folder) holding the tree `files`. Returns
    /// whether that is news. If so, the folder holds it at the next [`enter`](Self::enter).
    ///
    /// # Errors
    /// As [`join`](Self::join), and if the checkpoints lack the tree `files`.
    pub fn catch_up(&self, task: &str, files: Id) -> Result<bool> {
        let mut open = self.open()?;
        open.save_latest()?;
        let LockedCheckout { trees, history, .. } = &open;
        let prefix = &history.start.prefix;
        let tree = without_included(trees, history, graft(trees, history.tree, prefix, files)?)?;
        let held = history.position(task).map_or(&[][..], |at| &history.members[at].trees);
        let new = trees.lookup(tree, prefix)?;
        for &earlier in held {
            if trees.lookup(earlier, prefix)? == new {
                return Ok(false);
            }
        }
        open.record(CheckoutEvent::Replaced { task: task.into(), tree }).map(|()| true)
    }

    /// Checkpoints the folder and gives it back, unless someone stays in it. Landing and [`enter`](Self::enter) work as
    /// before. Returns the large ignored paths that went with it, or `None` if it is in use.
    ///
    /// # Errors
    /// As [`Checkout::tasks`], and if the folder cannot be checkpointed, as when it has grown too large.
    pub fn put_away(&self) -> Result<Option<Vec<PathBuf>>> {
        let mut open = self.open()?;
        let Some(_alone) = disk::try_lock(&self.state().join("staying"))? else { return Ok(None) };
        open.put_away().map(Some)
    }

    /// Says that `task` has been deleted. The checkout goes with its last task, and so do any changes that did not land.
    ///
    /// # Errors
    /// As [`tasks`](Self::tasks), and if an interrupted landing cannot be completed or the checkout's files cannot be
    /// removed.
    pub fn leave(&self, task: &str) -> Result<()> {
        self.finish_interrupted_landing()?;
        let mut open = self.open()?;
        if open.history.position(task).is_some() {
            open.record(CheckoutEvent::Left { task: task.into() })?;
        }
        let is_unused = open.history.latest().is_none();
        drop(open);
        if is_unused {
            self.discard()?;
        }
        Ok(())
    }

    /// Deletes the checkout. False, with nothing done, if its folder is in use.
    pub(crate) fn discard(&self) -> Result<bool> {
        let mut open = self.open()?;
        let Some(_alone) = disk::try_lock(&self.state().join("staying"))? else { return Ok(false) };
        if let Err(error) = open.put_away() {
            tracing::debug!(%error, "the folder is deleted and not reused");
        }
        self.checkouts.erase(&self.key).map(|()| true)
    }

    /// The folder of its locks and of what is [kept](Self::kept).
    pub(crate) fn state(&self) -> PathBuf {
        self.root.join("state").join(&self.key)
    }

    /// Where its repository and ignored files wait while its folder is away.
    pub(crate) fn kept(&self) -> PathBuf {
        self.state().join("kept")
    }

    /// Its repository, whether the folder is here or away. `None` if the task has destroyed it.
    pub(crate) fn git_folder(&self) -> Option<PathBuf> {
        let places = [self.kept().join(".git"), self.top.join(".git")];
        places.into_iter().find(|path| path.symlink_metadata().is_ok_and(|found| found.is_dir()))
    }

    /// Locks it, and reads its journal.
    pub(crate) fn open(&self) -> Result<LockedCheckout<'_>> {
        let trees = self.checkouts.checkpoints.trees()?;
        let _lock = disk::lock(&self.state().join("changing"))?;
        match History::of(trees.notes(&owner(&self.key))?) {
            Some(history) => Ok(LockedCheckout { checkout: self, trees, history, _lock }),
            None => refused("the task's folder and its checkpoints have been deleted"),
        }
    }
}

impl LockedCheckout<'_> {
    pub(crate) fn record(&mut self, event: CheckoutEvent) -> Result<()> {
        self.trees.add_note(&owner(&self.checkout.key), &event, event.trees())?;
        self.history.apply(event);
        Ok(())
    }

    /// Lets go of the lock.
    pub(crate) fn close(self) -> (Trees, History) {
        (self.trees, self.history)
    }

    /// The position of `task` among those that have joined.
    pub(crate) fn member(&self, task: &str) -> Result<usize> {
        match self.history.position(task) {
            Some(at) => Ok(at),
            None => refused(format_args!("task {task} has not worked in its folder")),
        }
    }

    /// Records what the folder holds, as the work of the latest task.
    pub(crate) fn save_latest(&mut self) -> Result<()> {
        let task = self.history.latest().map(|member| member.task.clone());
        let History { tree, unsaved, .. } = &self.history;
        // A later task may have been deleted since the folder was put away.
        if !self.is_here() && self.history.latest().is_some_and(|latest| latest.tree() != *tree) {
            return self.record(CheckoutEvent::Saved {
                task,
                tree: *tree,
                unsaved: unsaved.clone(),
            });
        }
        self.save(task).map(drop)
    }
}

impl Stay {
    /// The checkout.
    pub fn checkout(&self) -> &Checkout {
        &self.checkout
    }

    /// Where a task works.
    pub fn folder(&self) -> &Path {
        self.checkout.folder()
    }

    /// Whether the folder has been filled since it was last [set up](Self::mark_set_up), and so lacks ignored outputs.
    pub fn needs_set_up(&self) -> bool {
        self.needs_set_up
    }

    /// Says that the folder has been set up. What the first set-up did will not land, and nor will what a later one does
    /// to the same files.
    ///
    /// # Errors
    /// As [`Checkout::tasks`], and if the folder cannot be checkpointed, as when it has grown too large.
    pub fn mark_set_up(&self) -> Result<()> {
        let mut open = self.checkout.open()?;
        open.history.regenerated.clear();
        let (tree, history) = (open.look()?.tree, &open.history);
        let mut outputs = open.trees.changes(history.tree, tree)?;
        if history.is_used {
            let generated = BTreeSet::from_iter(&history.generated);
            outputs.retain(|change| generated.contains(&change.path));
        }
        let base = (!history.is_used).then_some(tree);
        open.record(CheckoutEvent::SetUp { base, outputs })
    }

    /// Records what the folder holds as the work of `task`, in case the folder is lost.
    ///
    /// # Errors
    /// As [`Checkout::tasks`], and if the folder cannot be checkpointed, as when it has grown too large.
    pub fn save(&self, task: &str) -> Result<()> {
        self.checkout.open()?.save(Some(task.into())).map(drop)
    }
}

impl fmt::Debug for Checkout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkout").field("folder", &self.folder).finish_non_exhaustive()
    }
}
