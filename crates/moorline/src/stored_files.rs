//! With a shared store, a task's files follow it: as a chain of bundles, kept as its blobs and named in its journal.

use std::{collections::HashSet, path::Path};

use moorline_backend::async_trait;
use moorline_checkout::CheckoutError;
use moorline_checkpoint::{CheckpointError, Checkpoints, Restored, Timeline, trees::Id};
use moorline_engine::{Engine, EngineError, Pause, PauseCode, Snapshots, Task, TaskView};
use moorline_store::{Store, StoreError, TaskId};
use parking_lot::Mutex;

use crate::{Error, blocking::blocking};

/// The blob that lists the bundles made after the task settled, by rewinds, when its journal takes no more.
const LATER_BUNDLES: &str = "later bundles";

/// Whose a folder is.
#[derive(Clone, Copy)]
pub(crate) enum FolderOwner {
    /// A person may work there, so nothing in it may be reverted.
    Person,
    Task,
}

/// One of a task's bundles.
#[derive(Clone, Copy)]
pub(crate) enum Bundle {
    At(usize),
    Latest,
}

/// One task's bundles in the shared store, and the folder of this machine that they are saved from and restored to.
pub(crate) struct StoredFiles {
    engine: Engine,
    checkpoints: Checkpoints,
    task: TaskId,
    /// The task whose files this one's began as, and whose bundles hold most of them.
    base_task: Option<TaskId>,
    timeline: Timeline,
    bundles: Mutex<Vec<String>>,
}

impl StoredFiles {
    /// `bundles` are those that the store already has, oldest first.
    pub(crate) fn new(
        engine: &Engine,
        checkpoints: &Checkpoints,
        task: &Task,
        timeline: Timeline,
        bundles: Vec<String>,
    ) -> Self {
        Self {
            engine: engine.clone(),
            checkpoints: checkpoints.clone(),
            task: task.id,
            base_task: task.continues.filter(|_| task.private_folder.is_some()).or(task.parent),
            timeline,
            bundles: Mutex::new(bundles),
        }
    }

    /// All that the store has of a task, for use in `folder`.
    pub(crate) async fn of(
        engine: &Engine,
        checkpoints: &Checkpoints,
        view: &TaskView,
        folder: &Path,
    ) -> Result<Self, Error> {
        let task = view.task.id;
        let bundles =
            [view.snapshots.clone(), later_bundles(&**engine.store(), task).await?].concat();
        let timeline = checkpoints.timeline(&task.to_string(), folder);
        Ok(Self::new(engine, checkpoints, &view.task, timeline, bundles))
    }

    /// The stored files that this task's bundles build on. `None` if there is no such task, or it has been removed.
    async fn base_task(&self) -> Result<Option<Self>, Error> {
        let Some(base_task) = self.base_task else { return Ok(None) };
        let view = match self.engine.inspect(base_task).await {
            Err(error) if error.is_not_found() => return Ok(None),
            view => view?,
        };
        Self::of(&self.engine, &self.checkpoints, &view, self.timeline.folder()).await.map(Some)
    }

    /// The files of a bundle, which are fetched if need be.
    pub(crate) async fn tree(&self, bundle: Bundle) -> Result<Option<Id>, Error> {
        let name = match bundle {
            Bundle::At(position) => self.bundles.lock().get(position).cloned(),
            Bundle::Latest => self.bundles.lock().last().cloned(),
        };
        let Some(name) = name else { return Ok(None) };
        self.fetch().await?;
        self.on_timeline(move |timeline| timeline.tree_of(&name).map(Some)).await
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bundles.lock().is_empty()
    }

    async fn on_timeline<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Timeline) -> Result<T, CheckpointError> + Send + 'static,
    ) -> Result<T, Error> {
        let timeline = self.timeline.clone();
        blocking(move || work(&timeline)).await
    }

    /// Fetches the bundles that this machine lacks, and those of earlier tasks that they need. No folder is touched.
    pub(crate) async fn fetch(&self) -> Result<(), Error> {
        let (mut base_tasks, mut seen) = (Vec::<Self>::new(), HashSet::from([self.task]));
        loop {
            let current = base_tasks.last().unwrap_or(self);
            match current.fetch_own().await {
                Ok(()) if base_tasks.is_empty() => return Ok(()),
                Ok(()) => drop(base_tasks.pop()),
                Err(missing @ Error::Checkpoint(CheckpointError::MissingBase)) => {
                    let base_task =
                        current.base_task().await?.filter(|base_task| seen.insert(base_task.task));
                    base_tasks.push(base_task.ok_or(missing)?);
                }
                failed => return failed,
            }
        }
    }

    async fn fetch_own(&self) -> Result<(), Error> {
        let names = self.bundles.lock().clone();
        let lacking = |timeline: &Timeline| {
            let has = names
                .iter()
                .map(|name| timeline.has_bundle(name))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(Vec::from_iter(
                names.into_iter().zip(has).filter_map(|(name, has)| (!has).then_some(name)),
            ))
        };
        for name in self.on_timeline(lacking).await? {
            let missing = || EngineError::Unreadable {
                task: self.task,
                what: format!("snapshot {name}"),
                cause: "it is missing".into(),
            };
            let bytes = self.engine.store().blob(self.task, &name).await?.ok_or_else(missing)?;
            // One at a time, so that only one is in memory.
            self.on_timeline(|timeline| timeline.import([bytes])).await?;
        }
        Ok(())
    }

    /// Brings the folder up to the latest files. A child's may hold its parent's files, as they were when it began.
    async fn restore(&self, owner: FolderOwner, is_child: bool) -> Result<Restored, Error> {
        self.fetch().await?;
        let names = self.bundles.lock().clone();
        self.on_timeline(move |timeline| {
            let (Some(first), Some(latest)) = (names.first(), names.last()) else {
                return Ok(Restored::default());
            };
            match (owner, is_child) {
                (FolderOwner::Person, false) => timeline.resume(latest),
                (FolderOwner::Person, true) => timeline.resume_from(first, latest),
                (FolderOwner::Task, false) => timeline.restore(latest),
                (FolderOwner::Task, true) => {
                    timeline.restore(first).and_then(|_| timeline.restore(latest))
                }
            }
        })
        .await
    }

    async fn save(&self) -> Result<Option<String>, Error> {
        let latest = self.bundles.lock().last().cloned();
        let base_task = if latest.is_none() { self.base_task().await? } else { None };
        let base = match base_task {
            Some(base_task) => base_task.tree(Bundle::Latest).await?,
            None => None,
        };
        let export = move |timeline: &Timeline| match base {
            Some(base) => timeline.export_beyond(base),
            None => timeline.export(latest.as_deref()),
        };
        let bundle = match self.on_timeline(export).await {
            // The turn's checkpoint tells the user, and the task still runs where its files are.
            Err(Error::Checkpoint(CheckpointError::TooLarge { .. })) if self.is_empty() => None,
            exported => exported?,
        };
        let Some(bundle) = bundle else { return Ok(None) };
        self.engine.store().put_blob(self.task, &bundle.name, bundle.bytes).await?;
        self.bundles.lock().push(bundle.name.clone());
        Ok(Some(bundle.name))
    }

    /// Stores the folder and its history as a rewind has left them.
    pub(crate) async fn save_after_settling(&self) -> Result<(), Error> {
        let Some(name) = self.save().await? else { return Ok(()) };
        let names = [later_bundles(&**self.engine.store(), self.task).await?, vec![name]].concat();
        Ok(self
            .engine
            .store()
            .put_blob(self.task, LATER_BUNDLES, names.join(" ").into_bytes())
            .await?)
    }
}

async fn later_bundles(store: &dyn Store, task: TaskId) -> Result<Vec<String>, StoreError> {
    let list = store.blob(task, LATER_BUNDLES).await?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&list).split_whitespace().map(str::to_owned).collect())
}

#[async_trait]
impl Snapshots for StoredFiles {
    async fn capture(&self) -> Result<Option<String>, Pause> {
        self.save().await.map_err(pause)
    }
}

/// What [`bring_into`] did.
#[derive(Default)]
pub(crate) struct BroughtFiles {
    pub(crate) changed_files: bool,
    pub(crate) notices: Vec<String>,
}

/// Brings a task's files into `folder`, and then those of the children that its unfinished `spawn` calls were running.
pub(crate) async fn bring_into(
    engine: &Engine,
    checkpoints: &Checkpoints,
    task: TaskId,
    folder: &Path,
    owner: FolderOwner,
) -> Result<BroughtFiles, Error> {
    let (mut brought, mut view) = (BroughtFiles::default(), engine.inspect(task).await?);
    let stored_files = StoredFiles::of(engine, checkpoints, &view, folder).await?;
    if stored_files.is_empty() && folder != view.task.workspace {
        return Err(Error::NoFiles { task, workspace: view.task.workspace });
    }
    // A flow's folder is not one step's to revert, and already holds the flow's files.
    let shares_flows_folder = view.task.step.is_some() && view.task.private_folder.is_none();
    let owner = if shares_flows_folder { FolderOwner::Person } else { owner };
    brought.note(stored_files.restore(owner, shares_flows_folder).await?);
    while let Some(child) = view.running_child {
        view = match engine.inspect(child).await {
            // Its parent will be told that it was removed.
            Err(error) if error.is_not_found() => break,
            view => view?,
        };
        // Its files come only when they land.
        if view.task.options.isolate {
            break;
        }
        brought.note(
            StoredFiles::of(engine, checkpoints, &view, folder).await?.restore(owner, true).await?,
        );
    }
    Ok(brought)
}

impl BroughtFiles {
    fn note(&mut self, restored: Restored) {
        self.changed_files |= restored.changed > 0;
        let say = |copies: std::path::PathBuf| {
            format!(
                "the folder was brought up to the task's stored files; copies of those that were replaced are in {}",
                copies.display()
            )
        };
        self.notices.extend(restored.displaced.map(say));
    }
}

pub(crate) fn pause(error: Error) -> Pause {
    match error {
        Error::Engine(error) => error.into(),
        Error::Checkpoint(CheckpointError::Io { ref cause, .. })
        | Error::Checkout(
            CheckoutError::Io { ref cause, .. }
            | CheckoutError::Checkpoint(CheckpointError::Io { ref cause, .. }),
        ) if cause.kind() != std::io::ErrorKind::NotFound => Pause::new(PauseCode::Storage, error),
        error => Pause::new(PauseCode::Workspace, error),
    }
}
