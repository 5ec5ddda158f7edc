//! The whole stack, wired from an environment.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use moorline_engine::{Engine, TaskRequest};
use moorline_store::{FileStore, Store, TaskId, WorkspaceKey};
use moorline_workspace::TrustStore;

use crate::{
    Environment, Error, Settings,
    backends::Backends,
    builder::ProgramAdditions,
    provision::TaskProvisioner,
    stored_files::{self, FolderOwner, StoredFiles},
    watched_settings::WatchedSettings,
    workspaces::Workspaces,
};

const DEFAULT_LEASE: Duration = Duration::from_secs(15);

/// An engine over the configured store, whose tasks get the backend and workspace that their options name.
#[derive(Clone)]
pub struct Moorline {
    engine: Engine,
    pub(crate) config: Arc<EngineConfig>,
    pub(crate) backends: Arc<Backends>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) provisioner: Arc<TaskProvisioner>,
}

/// Where things are, and what the user and the program have set for all tasks.
pub(crate) struct EngineConfig {
    pub(crate) environment: Environment,
    pub(crate) data_dir: PathBuf,
    /// `None` with no home folder, which is no obstacle if the data folder is named.
    pub(crate) config_dir: Option<PathBuf>,
    /// The folders below this one are the tasks' alone.
    pub(crate) own_folders: OnceLock<PathBuf>,
    /// The builder's settings, filled in from the user's `config.toml`.
    pub(crate) user_settings: Settings,
    pub(crate) watched_settings: Arc<WatchedSettings>,
    pub(crate) additions: ProgramAdditions,
}

impl EngineConfig {
    pub(crate) fn shares_store(&self) -> bool {
        self.environment.shares_store()
    }

    pub(crate) fn owner_of(&self, folder: &Path) -> FolderOwner {
        let is_own = self.own_folders.get().is_some_and(|root| folder.starts_with(root));
        if is_own { FolderOwner::Task } else { FolderOwner::Person }
    }

    pub(crate) fn trust(&self) -> TrustStore {
        TrustStore::new(self.data_dir.join("trust"))
    }
}

impl Moorline {
    /// Opens what the command does: [`builder`](Self::builder) with [its defaults](crate::Builder::like_the_command).
    ///
    /// # Errors
    /// As [`Builder::open`](crate::Builder::open).
    pub async fn open(environment: Environment) -> Result<Self, Error> {
        Self::builder(environment).like_the_command().open().await
    }

    /// As [`open`](Self::open), ignoring the user's `config.toml`. It is for looking at, stopping and undoing tasks,
    /// which a mistake in that file must not prevent.
    ///
    /// # Errors
    /// If there is no data folder, or the database cannot be reached.
    pub async fn open_without_settings(environment: Environment) -> Result<Self, Error> {
        Self::builder(environment).like_the_command().without_user_settings().open().await
    }

    /// Puts a provisioner and the engine that uses it together.
    pub(crate) fn of(provisioner: Arc<TaskProvisioner>, engine: Engine) -> Self {
        let (config, backends) =
            (Arc::clone(&provisioner.config), Arc::clone(&provisioner.backends));
        Self {
            engine,
            config,
            backends,
            workspaces: Arc::clone(&provisioner.workspaces),
            provisioner,
        }
    }

    pub(crate) fn user_settings(&self) -> &Settings {
        &self.config.user_settings
    }

    /// The engine.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The environment that it was opened with.
    pub fn environment(&self) -> &Environment {
        &self.config.environment
    }

    /// Whether the store is one that other machines share.
    pub fn shares_store(&self) -> bool {
        self.config.shares_store()
    }

    /// How long a shared store waits for a silent driver, from `MOORLINE_LEASE`.
    ///
    /// # Errors
    /// If the variable is not a duration.
    pub fn lease(&self) -> Result<Duration, Error> {
        lease(self.environment())
    }

    /// Records a task. An isolated one starts from its workspace as that is now. With a shared store its files are saved
    /// too, so that any machine can begin it.
    ///
    /// # Errors
    /// If the prompt is empty or too large, a child lacks [its parent's rules](Self::with_rules_of), the store fails, or
    /// the private folder cannot be made.
    pub async fn spawn(&self, request: TaskRequest) -> Result<TaskId, Error> {
        self.require_parents_rules(&request).await?;
        self.spawn_from(request, None).await
    }

    /// `project` is where the workspace's files are on this machine, if not in the workspace itself.
    pub(crate) async fn spawn_from(
        &self,
        request: TaskRequest,
        project: Option<&Path>,
    ) -> Result<TaskId, Error> {
        let task = self.engine.spawn_task(request).await?;
        // A task that waits for an earlier one gets its folder when its turn comes.
        if task.private_folder.is_some()
            && !self.engine.unsettled_predecessors(&task).await?.is_empty()
        {
            return Ok(task.id);
        }
        if let Err(error) =
            self.provisioner.checkout(&self.engine, &task, project.unwrap_or(&task.workspace)).await
        {
            if self.engine.inspect(task.id).await?.turns == 0 {
                self.remove_by_force(task.id).await?;
            }
            return Err(error);
        }
        if self.shares_store() {
            let view = self.engine.inspect(task.id).await?;
            let project = project.unwrap_or(&view.workspace);
            let private_folder = self.provisioner.enter(&self.engine, &task, project).await?;
            let folder = private_folder
                .as_ref()
                .map_or(project, |(private_folder, _)| private_folder.stay.folder());
            let stored_files =
                StoredFiles::of(&self.engine, self.checkpoints(), &view, folder).await?;
            self.engine.save_files(task.id, &stored_files).await?;
        }
        Ok(task.id)
    }

    /// Brings a settled task's files from a shared store into `folder`, unless that holds other work.
    /// With the file store there is nothing to bring.
    ///
    /// # Errors
    /// If the folder holds other work, or the store has no files of the task.
    pub async fn fetch_files(&self, task: TaskId, folder: &Path) -> Result<(), Error> {
        if self.shares_store() {
            stored_files::bring_into(
                &self.engine,
                self.checkpoints(),
                task,
                folder,
                self.config.owner_of(folder),
            )
            .await?;
        }
        Ok(())
    }

    /// Says that no person works in the folders below `root`, as with a worker's. A task that comes back to one of them
    /// gets exactly its stored files, and what an abandoned call left there is set aside. Any other folder is never
    /// reverted. Only one root can be named.
    ///
    /// # Errors
    /// If `root` does not exist, or another has been named.
    pub fn own_folders_below(&self, root: &Path) -> Result<(), Error> {
        let root = existing_folder(root)?;
        match *self.config.own_folders.get_or_init(|| root.clone()) == root {
            true => Ok(()),
            false => Err(Error::Invalid("another folder has been named for the tasks' own".into())),
        }
    }

    /// Where tasks, checkpoints, grants and tokens are kept.
    pub fn data_dir(&self) -> &Path {
        &self.config.data_dir
    }

    /// The key that a folder's tasks are listed under.
    ///
    /// # Errors
    /// If the folder does not exist.
    pub fn workspace_key(&self, folder: &Path) -> Result<WorkspaceKey, Error> {
        Ok(WorkspaceKey::of(&existing_folder(folder)?))
    }

    /// The canonical form of a folder that a task is to go on in. With a shared store, a missing one is made.
    ///
    /// # Errors
    /// If the folder does not exist, and is not or cannot be made.
    pub fn destination(&self, folder: &Path) -> Result<PathBuf, Error> {
        if self.shares_store() {
            std::fs::create_dir_all(folder)
                .map_err(|cause| Error::Folder { path: folder.to_owned(), cause })?;
        }
        existing_folder(folder)
    }

    /// The user's grants of trust.
    pub fn trust(&self) -> TrustStore {
        self.config.trust()
    }
}

fn lease(environment: &Environment) -> Result<Duration, Error> {
    let lease = environment
        .get("MOORLINE_LEASE")
        .map_or(Ok(DEFAULT_LEASE), |lease| Settings::parse_duration(&lease));
    lease.map_err(|error| Error::Invalid(format!("MOORLINE_LEASE: {error}")))
}

pub(crate) async fn open_store(
    config: &EngineConfig,
    reads_inline: bool,
) -> Result<Arc<dyn Store>, Error> {
    let Some(url) = config.environment.get("MOORLINE_STORE") else {
        let store = FileStore::new(&config.data_dir);
        return Ok(Arc::new(if reads_inline { store.with_inline_reads() } else { store }));
    };
    if !matches!(url.trim().split_once("://"), Some(("postgres" | "postgresql", _))) {
        return Err(Error::Invalid(
            "MOORLINE_STORE must be a postgres:// URL, or unset for the file store".into(),
        ));
    }
    open_postgres(url.trim(), &config.environment).await
}

#[cfg(feature = "postgres")]
async fn open_postgres(url: &str, environment: &Environment) -> Result<Arc<dyn Store>, Error> {
    Ok(Arc::new(
        moorline_store_postgres::PostgresStore::builder(url)
            .environment(|name| environment.get(name))
            .lease(lease(environment)?)
            .connect()
            .await?,
    ))
}

#[cfg(not(feature = "postgres"))]
async fn open_postgres(_url: &str, _environment: &Environment) -> Result<Arc<dyn Store>, Error> {
    Err(Error::Invalid("MOORLINE_STORE is set, but this build lacks the `postgres` feature".into()))
}

pub(crate) fn existing_folder(path: &Path) -> Result<PathBuf, Error> {
    let folder = path.canonicalize().and_then(|real| {
        if real.is_dir() { Ok(real) } else { Err(io::ErrorKind::NotADirectory.into()) }
    });
    folder.map_err(|cause| Error::Folder { path: path.to_owned(), cause })
}

impl fmt::Debug for Moorline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Moorline").field("data_dir", &self.config.data_dir).finish_non_exhaustive()
    }
}
