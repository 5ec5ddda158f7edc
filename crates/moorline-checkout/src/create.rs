//! Makes a checkout: its first tree and its repository. The folder itself comes when someone enters.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use moorline_checkpoint::{
    SkipReason,
    trees::{Id, RelPath, Trees},
};

use crate::{
    Checkout, Checkouts,
    checkout::edits_of,
    checkouts::owner,
    disk,
    error::{At, Result, list, refused},
    git::{self, Repo},
    include,
    journal::{CheckoutEvent, Landing, Start},
};

/// What a checkout starts from.
#[derive(Clone, Debug)]
#[must_use]
pub struct Origin {
    project: PathBuf,
    source: Option<PathBuf>,
    revision: Option<String>,
    fork: Option<(Checkout, String)>,
    /// In place of what the folder holds.
    pub(crate) files: Option<Id>,
    /// In place of what the whole project holds.
    pub(crate) whole: Option<Id>,
}

impl Origin {
    /// This folder as it is now, uncommitted work included, with the rest of its repository.
    pub fn new(project: impl Into<PathBuf>) -> Self {
        let project = project.into();
        Self { project, source: None, revision: None, fork: None, files: None, whole: None }
    }

    /// Takes the files and the repository from another [checkout's folder](crate::Stay::folder) of that project.
    pub fn copy_of(self, folder: impl Into<PathBuf>) -> Self {
        Self { source: Some(folder.into()), ..self }
    }

    /// Starts at a commit, named as git would take it.
    pub fn at(self, revision: impl Into<String>) -> Self {
        Self { revision: Some(revision.into()), ..self }
    }

    /// Starts as `task` left another checkout. What it changed there counts as changed here too.
    pub fn fork(self, checkout: &Checkout, task: impl Into<String>) -> Self {
        Self { fork: Some((checkout.clone(), task.into())), ..self }
    }

    /// Starts with a tree in the place of what the folder holds, as for a task that began on another machine.
    pub fn with_files(self, tree: Id) -> Self {
        Self { files: Some(tree), ..self }
    }
}

/// A snapshot, split into what it saved and what it skipped.
pub(crate) struct SplitSnapshot {
    /// With nothing skipped in it.
    pub(crate) tree: Id,
    pub(crate) skipped: Vec<(RelPath, SkipReason)>,
}

impl SplitSnapshot {
    pub(crate) fn of(trees: &Trees, snapshot: Id) -> Result<Self> {
        let entries = trees.entries(snapshot)?.into_iter();
        let skipped: Vec<_> =
            entries.filter_map(|(path, entry)| Some((path, entry.skip_reason()?))).collect();
        let draft = trees.draft()?;
        let tree = draft
            .edit(snapshot, &skipped.iter().map(|(path, _)| (path.clone(), None)).collect())?;
        draft.save()?;
        Ok(Self { tree, skipped })
    }

    pub(crate) fn skipped_as(&self, wanted: SkipReason) -> Vec<RelPath> {
        let found = self.skipped.iter().filter(|(_, reason)| *reason == wanted);
        found.map(|(path, _)| path.clone()).collect()
    }

    fn notices(&self) -> Vec<String> {
        let nested = self.skipped_as(SkipReason::Repository);
        let nested: Vec<_> = nested.iter().filter_map(|git| git.ancestors().last()).collect();
        let unreadable = self.skipped_as(SkipReason::Unreadable);
        let mut notices = Vec::new();
        if !nested.is_empty() {
            notices.push(format!("the files of these submodules or nested repositories are copied without their history, so git takes them for plain folders: {}", list(&nested)));
        }
        if !unreadable.is_empty() {
            notices.push(format!(
                "these cannot be read, and are not in the task's folder: {}",
                list(&unreadable)
            ));
        }
        notices
    }
}

/// `tree`, with what it has at `prefix` replaced by the tree `files`.
pub(crate) fn graft(trees: &Trees, tree: Id, prefix: &RelPath, files: Id) -> Result<Id> {
    let files = SplitSnapshot::of(trees, files)?.tree;
    let Some(old) = trees.lookup(tree, prefix)?.filter(|old| old.is_folder()) else {
        return refused(format_args!("the folder {} is missing", prefix.as_path().display()));
    };
    let edits = edits_of(trees.changes(old.id, files)?).into_iter();
    let edits: BTreeMap<_, _> =
        edits.map(|(path, new)| (prefix.join(path.as_bytes()), new)).collect();
    let draft = trees.draft()?;
    let tree = draft.edit(tree, &edits)?;
    draft.save()?;
    Ok(tree)
}

impl Checkouts {
    /// The commit that a revision names in the repository around `folder`, as 40 hex digits.
    ///
    /// # Errors
    /// [`Refused`](crate::CheckoutError::Refused) if there is no repository that can be read, and
    /// [`Invalid`](crate::CheckoutError::Invalid) if the revision names no commit.
    pub fn resolve(&self, folder: &Path, revision: &str) -> Result<String> {
        let (trees, folder) = (self.checkpoints.trees()?, folder.canonicalize().at(folder)?);
        let top = self.repository_above(&folder).unwrap_or(&folder);
        Ok(Repo::require(&trees, top)?.commit_named(revision)?.to_string())
    }

    /// Makes a checkout, or gives the one that has this name already. Let a task [join](Checkout::join) it soon, since
    /// [`tidy`](Self::tidy) deletes one that has none.
    ///
    /// # Errors
    /// [`Refused`](crate::CheckoutError::Refused) if the checkouts lie inside the project, or the origin has no such
    /// folder or task to start from. [`Checkpoint`](crate::CheckoutError::Checkpoint) if the project is too large to
    /// snapshot. For a revision, as [`resolve`](Self::resolve).
    pub fn create(&self, name: &str, origin: Origin) -> Result<Checkout> {
        self.create_for(name, origin, None)
    }

    /// As [`create`](Self::create), and lets a task join it in the same step.
    ///
    /// # Errors
    /// As [`create`](Self::create).
    pub fn create_for(&self, name: &str, origin: Origin, task: Option<&str>) -> Result<Checkout> {
        let (key, _hold) = (disk::hashed(name), self.hold()?);
        let trees = self.checkpoints.trees()?;
        let state = self.root()?.join("state").join(&key);
        let changing = disk::lock(&state.join("changing"))?;
        let checkout = match self.open_by_key(&trees, &key)? {
            Some(checkout) => checkout,
            None => {
                let start = self.prepare(&trees, name, origin, &state.join("kept"))?;
                let checkout = Checkout::new(self, &key, &start)?;
                let event = CheckoutEvent::Created(Box::new(start));
                trees.add_note(&owner(&key), &event, event.trees())?;
                checkout
            }
        };
        drop(changing);
        if let Some(task) = task {
            checkout.join(task)?;
        }
        Ok(checkout)
    }

    /// The top of what is copied for `folder`, and its snapshot.
    fn look_at(&self, trees: &Trees, folder: &Path) -> Result<(PathBuf, Id)> {
        // Locked, so that it holds all or none of an edit or a landing.
        let snapshot = |top: &Path| {
            let _lock = trees.lock_folder(top);
            trees.snapshot(top)
        };
        if let Some(top) = self.repository_above(folder) {
            let snapshot = snapshot(top)?;
            let prefix = RelPath::from(folder.strip_prefix(top).unwrap_or(folder));
            // A folder that the repository ignores is no part of it.
            if trees.lookup(snapshot, &prefix)?.is_some_and(|entry| entry.is_folder()) {
                return Ok((top.into(), snapshot));
            }
        }
        Ok((folder.into(), snapshot(folder)?))
    }

    /// Makes the first tree, and puts the repository and the included files in `kept`. Returns the journal's first
    /// record.
    fn prepare(&self, trees: &Trees, name: &str, origin: Origin, kept: &Path) -> Result<Start> {
        let (root, project) = (self.root()?, origin.project.canonicalize().at(&origin.project)?);
        let source = origin.source.as_deref().unwrap_or(&project);
        let source = source.canonicalize().at(source)?;
        if root.starts_with(self.repository_above(&project).unwrap_or(&project)) {
            return refused(format_args!(
                "private folders are kept in {}, which lies inside the project; move Moorline's data folder, or work in a folder beside it",
                root.display()
            ));
        }
        let (top, snapshot) = self.look_at(trees, &source)?;
        let prefix = source.strip_prefix(&top).unwrap_or(&source);
        let split = SplitSnapshot::of(trees, snapshot)?;
        let mut start = Start {
            name: name.into(),
            project: project.ancestors().nth(prefix.iter().count()).unwrap_or(&project).into(),
            prefix: prefix.into(),
            base: split.tree,
            tree: split.tree,
            commit: None,
            commit_in_folder: None,
            objects: None,
            large: split.skipped_as(SkipReason::TooLarge),
            included: Vec::new(),
            landings: Vec::new(),
            conflicts: Vec::new(),
            generated: Vec::new(),
            notices: split.notices(),
        };
        disk::remove(kept)?;
        disk::create_folder(kept)?;
        let ignored = split.skipped_as(SkipReason::Ignored);
        let (included, notice) = include::copy(&top, &start.prefix, &ignored, kept)?;
        start.included = included;
        start.notices.extend(notice);

        match &origin.fork {
            Some((checkout, task)) if origin.revision.is_none() => {
                checkout.lend_to_fork(task, &mut start, &kept.join(".git"))?;
            }
            _ => self.give_repository(trees, &top, &origin, &mut start, &kept.join(".git"))?,
        }
        git::exclude(&kept.join(".git"), &start.included)?;
        if let Some(files) = origin.files {
            start.base = graft(trees, start.base, &start.prefix, files)?;
            start.tree = start.base;
        }
        if trees.lookup(start.tree, &start.prefix)?.is_none_or(|entry| !entry.is_folder()) {
            return refused(format_args!("there is no folder {} to start in", prefix.display()));
        }
        kept.ancestors().take(4).try_for_each(disk::sync)?;
        Ok(start)
    }

    fn give_repository(
        &self,
        trees: &Trees,
        top: &Path,
        origin: &Origin,
        start: &mut Start,
        git_folder: &Path,
    ) -> Result<()> {
        let repo = match &origin.revision {
            Some(_) => Some(Repo::require(trees, top)?),
            None => Repo::open(trees, top),
        };
        let Some(repo) = repo else {
            if self.repository_above(top) == Some(top) {
                start.notices.push("the git repository is of a kind that cannot be read, such as SHA-256 or reftable, so the task gets an empty one".into());
            }
            start.tree = origin.whole.unwrap_or(start.tree);
            start.base = start.tree;
            return git::create_empty(trees, git_folder);
        };
        let at = origin.revision.as_ref().map(|name| repo.commit_named(name)).transpose()?;
        if let Some(whole) = origin.whole {
            start.tree = whole;
        } else if let Some(commit) = at {
            let draft = trees.draft()?;
            let files = repo.files_of(Some(commit))?;
            start.tree =
                repo.working_tree(trees, &draft, start.tree, &files, &mut start.notices)?;
            draft.save()?;
            start.large.retain(|path| {
                let is_lent = files.contains_key(path);
                is_lent && trees.lookup(start.tree, path).is_ok_and(|found| found.is_none())
            });
        }
        start.base = start.tree;
        let (root, made) = (self.root()?, repo.create_private(git_folder, at)?);
        // The objects are lent after the refs were read, so that they include all that those name.
        let objects = repo.lend_objects(&root.join("objects"))?;
        git::borrow_from(git_folder, &objects)?;
        start.objects = objects.strip_prefix(&root).ok().map(RelPath::from);
        start.commit = made.commit.map(|commit| commit.to_string());
        start.commit_in_folder.clone_from(&start.commit);
        start.notices.extend(made.notices);
        Ok(())
    }
}

impl Checkout {
    /// Has `fork` start from what `task` left here, with a copy of this repository.
    fn lend_to_fork(&self, task: &str, fork: &mut Start, git_folder: &Path) -> Result<()> {
        let mut open = self.open()?;
        open.save_latest()?;
        let (at, history) = (open.member(task)?, &open.history);
        let stand_in = &history.stand_in(at)?.task;
        if stand_in != task {
            return refused(format_args!(
                "the files of task {task} have been merged with others since; fork task {stand_in}, which has the merge"
            ));
        }
        history.require_up_to_date(at, "fork")?;
        if history.start.prefix != fork.prefix {
            return refused(format_args!("task {task} worked in another folder of the repository"));
        }
        (fork.base, fork.tree) = (history.base, history.members[at].tree());
        (fork.commit, fork.objects) = (history.commit.clone(), history.start.objects.clone());
        let is_earlier =
            |landing: &Landing| history.position(&landing.task).is_none_or(|it| it <= at);
        let landings = history.done.iter().filter(|done| done.moves_base);
        fork.landings = landings.map(|done| done.landing.clone()).filter(is_earlier).collect();
        fork.commit_in_folder.clone_from(&history.start.commit_in_folder);
        (fork.conflicts, fork.generated) = (history.conflicts.clone(), history.generated.clone());
        match self.git_folder() {
            Some(own) => disk::copy(&own, git_folder),
            None => git::create_empty(&open.trees, git_folder),
        }
    }
}
