//! Gives a task its private folder, on this machine.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_checkout::{Checkout, CheckoutError, Checkouts, Origin, Ports, Stay};
use moorline_checkpoint::{CheckpointError, trees::Id};
use moorline_engine::{Engine, Task, TaskView};
use moorline_store::TaskId;

use crate::{
    Error, Moorline,
    blocking::blocking,
    landing::names,
    provision::TaskProvisioner,
    stored_files::{self, BroughtFiles, Bundle, FolderOwner, StoredFiles},
    task_settings::TaskSettings,
};

/// A task's hold on its private folder and ports. The folder stays on the disk while this lives.
pub(crate) struct PrivateFolder {
    pub(crate) stay: Arc<Stay>,
    pub(crate) ports: Ports,
    /// `None` for a child, whose changes there are its parent's.
    task: Option<TaskId>,
}

impl PrivateFolder {
    /// Records what the task has left in the folder. If that fails, the next landing looks again.
    pub(crate) async fn save(&self) {
        let (stay, Some(task)) = (Arc::clone(&self.stay), self.task) else { return };
        if let Err(error) = blocking(move || stay.save(&task.to_string())).await {
            tracing::warn!(%error, "the task's folder has not been saved");
        }
    }

    /// As [`save`](Self::save) after a rewind, when the folder may hold the work of later tasks too.
    pub(crate) async fn save_for_latest_task(mut self) {
        let stay = Arc::clone(&self.stay);
        let tasks = blocking(move || stay.checkout().tasks()).await.unwrap_or_default();
        self.task = tasks.last().and_then(|latest| latest.parse().ok());
        self.save().await;
    }
}

/// Whether a task's changes in its private folder are its own to land.
pub(crate) fn owns_its_changes(task: &Task) -> bool {
    task.private_folder.is_some() && (task.options.isolate || !task.is_subagent())
}

/// The earlier task whose private files this one starts from.
pub(crate) async fn predecessor(engine: &Engine, task: &Task) -> Result<Option<Task>, Error> {
    let Some(previous) = task.continues.filter(|_| task.private_folder.is_some()) else {
        return Ok(None);
    };
    match engine.task(previous).await {
        Err(error) if error.is_not_found() => Ok(None),
        previous => Ok(Some(previous?).filter(|previous| previous.private_folder.is_some())),
    }
}

impl TaskProvisioner {
    /// `None` if the task has no private folder, or none on this machine yet.
    pub(crate) async fn existing_checkout(&self, task: &Task) -> Result<Option<Checkout>, Error> {
        let (checkouts, Some(name)) =
            (self.workspaces.checkouts.clone(), task.private_folder.clone())
        else {
            return Ok(None);
        };
        blocking(move || checkouts.open(&name)).await
    }

    /// The task's checkout, which is made of `project` if need be, and knows the task's latest files. Also says whether
    /// those have just come from another machine.
    pub(crate) async fn checkout(
        &self,
        engine: &Engine,
        task: &Task,
        project: &Path,
    ) -> Result<Option<(Checkout, bool)>, Error> {
        let Some(name) = &task.private_folder else { return Ok(None) };
        let (checkout, is_new) = match self.existing_checkout(task).await? {
            Some(checkout) => (checkout, false),
            None => (self.create(engine, task, name, project).await?, true),
        };
        if !owns_its_changes(task) {
            return Ok(Some((checkout, false)));
        }
        let (id, same) = (task.id.to_string(), checkout.clone());
        let mut stored = self
            .stored_tree(engine, task.id, |_| Bundle::Latest)
            .await?
            .map(|tree| (id.clone(), tree));
        let has_joined = !is_new && blocking(move || same.tasks()).await?.contains(&id);
        if stored.is_none() && !has_joined {
            stored = self.inherited_files(engine, task, is_new).await?;
        }
        // The checkout may have been made here at the spawn, while the set-up command ran on another machine. Its files
        // after that set-up are the true starting point.
        let has_set_up = TaskSettings::of(&task.options)?.settings.setup.is_some();
        let first =
            if has_set_up && !is_new { self.first_files(engine, task).await? } else { None };
        blocking(move || {
            let was_set_up = first.map_or(Ok(false), |tree| checkout.begin_with(tree))?;
            let has_arrived = was_set_up
                | stored.map_or(Ok(false), |(whose, tree)| checkout.catch_up(&whose, tree))?;
            checkout.join(&id).map(|()| Some((checkout, has_arrived)))
        })
        .await
    }

    /// With a shared store, the tree of one of a task's bundles.
    async fn stored_tree(
        &self,
        engine: &Engine,
        task: TaskId,
        choose: fn(&TaskView) -> Bundle,
    ) -> Result<Option<Id>, Error> {
        if !self.config.shares_store() {
            return Ok(None);
        }
        let view = engine.inspect(task).await?;
        StoredFiles::of(engine, self.workspaces.checkpoints(), &view, &view.workspace)
            .await?
            .tree(choose(&view))
            .await
    }

    /// The stored files of the nearest earlier task that has any, and the task that they count for in this checkout.
    async fn inherited_files(
        &self,
        engine: &Engine,
        task: &Task,
        is_new: bool,
    ) -> Result<Option<(String, Id)>, Error> {
        if !self.config.shares_store() || revision_of(task).is_some() {
            return Ok(None);
        }
        let (mut next, mut seen) = (predecessor(engine, task).await?, vec![task.id]);
        while let Some(earlier) = next.filter(|earlier| !seen.contains(&earlier.id)) {
            if let Some(tree) = self.stored_tree(engine, earlier.id, |_| Bundle::Latest).await? {
                // In a new checkout, this task is the only one that there is.
                let is_member = earlier.private_folder == task.private_folder && !is_new;
                return Ok(Some((if is_member { earlier.id } else { task.id }.to_string(), tree)));
            }
            seen.push(earlier.id);
            next = predecessor(engine, &earlier).await?;
        }
        Ok(None)
    }

    /// What the conversation's first isolated task began its work with, if it began on another machine.
    async fn first_files(&self, engine: &Engine, task: &Task) -> Result<Option<Id>, Error> {
        if !self.config.shares_store() {
            return Ok(None);
        }
        let mut lineage = vec![task.clone()];
        while let Some(last) = lineage.last().filter(|last| revision_of(last).is_none())
            && let Some(earlier) = predecessor(engine, last).await?
            && lineage.iter().all(|later| later.id != earlier.id)
        {
            lineage.push(earlier);
        }
        for task in lineage.iter().rev() {
            let once_set_up =
                |view: &TaskView| Bundle::At(view.snapshots_before_turns.saturating_sub(1));
            if let Some(tree) = self.stored_tree(engine, task.id, once_set_up).await? {
                return Ok(Some(tree));
            }
        }
        Ok(None)
    }

    async fn create(
        &self,
        engine: &Engine,
        task: &Task,
        name: &str,
        project: &Path,
    ) -> Result<Checkout, Error> {
        let (mut origin, mut parent_stay) = (Origin::new(project), None);
        let previous = predecessor(engine, task).await?.filter(|_| task.context.is_none());
        let forked = match &previous {
            Some(previous) if task.options.isolate => self.existing_checkout(previous).await?,
            _ => None,
        };
        if let Some(files) = self.first_files(engine, task).await?.filter(|_| forked.is_none()) {
            if !project.exists() {
                origin = Origin::new(self.stand_in_for(project).await?);
            }
            origin = origin.with_files(files);
        } else if engine.inspect(task.id).await?.folder.is_some() {
            return Err(deleted());
        } else if let Some(revision) = revision_of(task) {
            origin = origin.at(revision);
        } else if let Some((checkout, previous)) = forked.zip(previous.as_ref()) {
            origin = origin.fork(&checkout, previous.id.to_string());
        } else if !task.options.isolate || previous.is_some() {
            return Err(deleted());
        } else if let Some(stay) = self.enter_parents_folder(engine, task).await? {
            origin = origin.copy_of(stay.folder());
            parent_stay = Some(stay);
        }
        let (checkouts, name) = (self.workspaces.checkouts.clone(), name.to_owned());
        let member = owns_its_changes(task).then(|| task.id.to_string());
        blocking(move || {
            let _parent_stay = parent_stay;
            checkouts.create_for(&name, origin, member.as_deref())
        })
        .await
    }

    /// An empty folder, for a project that this machine does not have.
    async fn stand_in_for(&self, project: &Path) -> Result<PathBuf, Error> {
        let path = self
            .config
            .data_dir
            .join("absent")
            .join(project.file_name().unwrap_or("project".as_ref()));
        match tokio::fs::create_dir_all(&path).await {
            Ok(()) => Ok(path),
            Err(cause) => Err(Error::Folder { path, cause }),
        }
    }

    /// The private folder of the task's parent, while that has one and has not settled.
    pub(crate) async fn enter_parents_folder(
        &self,
        engine: &Engine,
        task: &Task,
    ) -> Result<Option<Stay>, Error> {
        let Some(parent) = task.parent else { return Ok(None) };
        let parent = match engine.task(parent).await {
            Err(error) if error.is_not_found() => return Ok(None),
            parent => parent?,
        };
        if parent.private_folder.is_none()
            || parent.workspace != task.workspace
            || engine.settlement(parent.id).await?.is_some()
        {
            return Ok(None);
        }
        match self.existing_checkout(&parent).await? {
            Some(checkout) => blocking(move || checkout.enter().map(Some)).await,
            None => Err(Error::Invalid(format!(
                "the folder of its parent, task {}, is on another machine",
                parent.id
            ))),
        }
    }

    /// Brings a task's private folder here, if it has one, with its latest files.
    pub(crate) async fn enter(
        &self,
        engine: &Engine,
        task: &Task,
        project: &Path,
    ) -> Result<Option<(PrivateFolder, BroughtFiles)>, Error> {
        let Some((checkout, has_arrived)) = self.checkout(engine, task, project).await? else {
            return Ok(None);
        };
        let (checkouts, id) = (self.workspaces.checkouts.clone(), task.id);
        // Ports go by the checkout, since a set-up may write its port into a file that the next task there reads.
        let holder = if owns_its_changes(task) { checkout.name().into() } else { id.to_string() };
        let (stay, ports) =
            blocking(move || Ok::<_, Error>((checkout.enter()?, checkouts.ports(&holder)?)))
                .await?;
        let mut brought = BroughtFiles::default();
        if self.config.shares_store() {
            match stored_files::bring_into(
                engine,
                self.workspaces.checkpoints(),
                id,
                stay.folder(),
                FolderOwner::Task,
            )
            .await
            {
                // The task has stored no files yet, or this checkout already had them and has changed since.
                Err(Error::NoFiles { .. } | Error::Checkpoint(CheckpointError::Occupied(_))) => {}
                brought_now => brought = brought_now?,
            }
        }
        brought.changed_files |= has_arrived;
        if task.options.isolate && (task.context.is_none() || task.continues.is_none()) {
            brought.notices.extend_from_slice(stay.checkout().notices());
        }
        brought.notices.extend(work_passed_over(stay.checkout(), task).await?);
        let task = owns_its_changes(task).then_some(id);
        Ok(Some((PrivateFolder { stay: stay.into(), ports, task }, brought)))
    }
}

/// A notice if other tasks have worked in the folder between `task` and the one that it continues. Their changes are in
/// neither task's diff, and land all the same.
pub(crate) async fn work_passed_over(
    checkout: &Checkout,
    task: &Task,
) -> Result<Option<String>, Error> {
    let Some(previous) = task.continues else { return Ok(None) };
    let (checkout, names_of_both) =
        (checkout.clone(), [previous, task.id].map(|id| id.to_string()));
    let (others, present) = blocking(move || {
        let [previous, task] = &names_of_both;
        Ok::<_, Error>((checkout.passed_over(previous, task)?, checkout.tasks()?))
    })
    .await?;
    if others.is_empty() {
        return Ok(None);
    }
    let remedy = if others.iter().all(|other| present.contains(other)) {
        let rewinds = others.iter().rev().map(|other| format!("moorline rewind {other}"));
        format!("To take it back: `{}`", names(&Vec::from_iter(rewinds), "; "))
    } else {
        "Some have been removed, so name the paths that you want to land".into()
    };
    Ok(Some(format!(
        "other tasks have worked in this folder since the one that this continues, and whatever they left lands too. {remedy}"
    )))
}

/// The error for a task whose checkout is gone. Making a fresh one instead would silently lose its work.
fn deleted() -> Error {
    let why = "the checkpoints of the private folder that this task needs have been deleted";
    CheckoutError::Refused(why.into()).into()
}

/// The commit that the task's own folder starts at, if it names one. In a context, only the first task's counts.
fn revision_of(task: &Task) -> Option<&str> {
    let is_first = task.context.is_none() || task.continues.is_none();
    task.options.from.as_deref().filter(|_| task.options.isolate && is_first)
}

impl Moorline {
    /// The tasks of a conversation share a private folder, and a rewind would take files from under one that runs.
    pub(crate) async fn require_no_other_at_work(&self, task: &Task) -> Result<(), Error> {
        let Some(checkout) = self.provisioner.existing_checkout(task).await? else { return Ok(()) };
        let members = blocking(move || checkout.tasks()).await?;
        for other in members.iter().filter_map(|name| name.parse().ok()) {
            if other != task.id && self.engine().store().is_attached(other).await? {
                return Err(Error::Running(other));
            }
        }
        Ok(())
    }

    /// A note for a diff, which covers only the task's own folder, of what else in its repository would land.
    pub(crate) async fn changes_above_folder(&self, task: &Task) -> Result<Option<String>, Error> {
        let checkout = self.provisioner.existing_checkout(task).await?;
        let Some(checkout) = checkout.filter(|it| it.folder() != it.top()) else { return Ok(None) };
        let name = task.id.to_string();
        let mut paths = blocking(move || match checkout.tasks()?.contains(&name) {
            true => checkout.changed_paths(&name),
            false => Ok(Vec::new()),
        })
        .await?;
        paths.retain(|path| path.starts_with(".."));
        Ok((!paths.is_empty()).then(|| {
            let paths = names(&paths, ", ");
            format!("these lie outside the task's own folder, and have changed and would land too: {paths}")
        }))
    }

    /// This machine's private folders. Each is named by a task's [`private_folder`](Task::private_folder).
    pub fn checkouts(&self) -> &Checkouts {
        &self.workspaces.checkouts
    }

    /// Where a task's private folder is on this machine, or will be when it is next needed.
    ///
    /// # Errors
    /// If the checkout's record is damaged or cannot be read.
    pub async fn private_folder(&self, task: &Task) -> Result<Option<PathBuf>, Error> {
        Ok(self.provisioner.existing_checkout(task).await?.map(|checkout| checkout.folder().into()))
    }
}
