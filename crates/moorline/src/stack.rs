//! The whole stack, wired from an environment.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use moorline_backend_http::CodexAuth;
use moorline_engine::{Engine, TaskRequest};
use moorline_store::{FileStore, Store, TaskId, WorkspaceKey};
use moorline_workspace::TrustStore;

use crate::{
    Environment, Error, Settings,
    backends::Backends,
    blocking::blocking,
    provision::Wirer,
    travel::{self, Keeper, Luggage},
    workspaces::Workspaces,
};

const DEFAULT_LEASE: Duration = Duration::from_secs(15);

/// An engine over the configured store, whose tasks get the backend and workspace that their options name.
#[derive(Clone)]
pub struct Moorline {
    engine: Engine,
    places: Arc<Places>,
    pub(crate) user_settings: Settings,
    pub(crate) backends: Arc<Backends>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) wirer: Arc<Wirer>,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Run,
    Manage,
    OneJob,
}

/// Where things are.
pub(crate) struct Places {
    pub(crate) environment: Environment,
    pub(crate) data_dir: PathBuf,
    /// `None` with no home folder, which is no obstacle if the data folder is named.
    pub(crate) config_dir: Option<PathBuf>,
    /// The folders below this one are the tasks' alone.
    own_folders: OnceLock<PathBuf>,
}

impl Places {
    pub(crate) fn shares_store(&self) -> bool {
        self.environment.shares_store()
    }

    pub(crate) fn keeper_of(&self, folder: &Path) -> Keeper {
        let is_own = self.own_folders.get().is_some_and(|root| folder.starts_with(root));
        if is_own { Keeper::Task } else { Keeper::Person }
    }

    pub(crate) fn trust(&self) -> TrustStore {
        TrustStore::new(self.data_dir.join("trust"))
    }

    pub(crate) fn codex_token_file(&self) -> PathBuf {
        self.data_dir.join("codex-auth.json")
    }
}

impl Moorline {
    /// Reads the user's configuration and opens the store. With the file store, nothing is written yet.
    pub async fn open(environment: Environment) -> Result<Self, Error> {
        Self::assemble(environment, Purpose::Run).await
    }

    /// As [`open`](Self::open), ignoring the user's `config.toml`. It is for looking at, stopping and undoing tasks,
    /// which a mistake in that file must not prevent.
    pub async fn open_without_settings(environment: Environment) -> Result<Self, Error> {
        Self::assemble(environment, Purpose::Manage).await
    }

    /// As [`open_without_settings`](Self::open_without_settings), for a program that does one short job, such as a
    /// rewind. The file store then reads on the async thread, which is quicker and holds up any other work there.
    pub async fn open_for_one_job(environment: Environment) -> Result<Self, Error> {
        Self::assemble(environment, Purpose::OneJob).await
    }

    async fn assemble(environment: Environment, purpose: Purpose) -> Result<Self, Error> {
        let data_dir = moorline_config::data_dir(|name| environment.get_os(name))?;
        let data_dir = std::path::absolute(&data_dir)
            .map_err(|cause| Error::Folder { path: data_dir, cause })?;
        let config_dir = moorline_config::config_dir(|name| environment.get_os(name))
            .map_err(io::Error::other)
            .and_then(std::path::absolute)
            .inspect_err(|error| tracing::debug!(%error, "there is no configuration folder"))
            .ok();
        let user_settings = match config_dir.as_ref().filter(|_| purpose == Purpose::Run) {
            Some(folder) => {
                let file = folder.join("config.toml");
                let read = blocking(|| moorline_config::read_toml::<Settings>(file)).await?;
                read.unwrap_or_default()
                    .anchored(folder, environment.get_os("HOME").as_deref().map(Path::new))
            }
            None => Settings::default(),
        };
        let places =
            Arc::new(Places { environment, data_dir, config_dir, own_folders: OnceLock::new() });
        let store = open_store(&places, purpose).await?;
        let backends = Arc::new(Backends::new(Arc::clone(&places), &user_settings));
        let workspaces = Arc::new(Workspaces::new(Arc::clone(&places))?);
        let wirer = Arc::new(Wirer {
            places: Arc::clone(&places),
            backends: Arc::clone(&backends),
            workspaces: Arc::clone(&workspaces),
        });
        let mut engine = Engine::new(store, wirer.clone());
        if let Some(depth) = user_settings.max_depth {
            engine = engine.with_max_depth(depth);
        }
        Ok(Self { engine, places, user_settings, backends, workspaces, wirer })
    }

    /// The engine.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The environment that it was opened with.
    pub fn environment(&self) -> &Environment {
        &self.places.environment
    }

    /// Whether the store is one that other machines share.
    pub fn shares_store(&self) -> bool {
        self.places.shares_store()
    }

    /// How long a shared store waits for a silent driver, from `MOORLINE_LEASE`.
    pub fn lease(&self) -> Result<Duration, Error> {
        lease(self.environment())
    }

    /// Records a task. An isolated one starts from its workspace as that is now. With a shared store its files are saved
    /// too, so that any machine can begin it.
    pub async fn spawn(&self, request: TaskRequest) -> Result<TaskId, Error> {
        let task = self.engine.spawn_task(request).await?;
        // A task that waits for an earlier one gets its folder when its turn comes.
        if task.private_folder.is_some()
            && !self.engine.unsettled_predecessors(&task).await?.is_empty()
        {
            return Ok(task.id);
        }
        if let Err(error) = self.wirer.checkout(&self.engine, &task, &task.workspace).await {
            if self.engine.inspect(task.id).await?.turns == 0 {
                self.remove_by_force(task.id).await?;
            }
            return Err(error);
        }
        if self.shares_store() {
            let view = self.engine.inspect(task.id).await?;
            let tenant = self.wirer.enter(&self.engine, &task, &view.workspace).await?;
            let folder =
                tenant.as_ref().map_or(&*view.workspace, |(tenant, _)| tenant.stay.folder());
            let luggage = Luggage::of(&self.engine, self.checkpoints(), &view, folder).await?;
            self.engine.save_files(task.id, &luggage).await?;
        }
        Ok(task.id)
    }

    /// Brings a settled task's files from a shared store into `folder`, unless that holds other work.
    /// With the file store there is nothing to bring.
    pub async fn fetch_files(&self, task: TaskId, folder: &Path) -> Result<(), Error> {
        if self.shares_store() {
            travel::arrive(
                &self.engine,
                self.checkpoints(),
                task,
                folder,
                self.places.keeper_of(folder),
            )
            .await?;
        }
        Ok(())
    }

    /// Says that no person works in the folders below `root`, as with a worker's. A task that comes back to one of them
    /// gets exactly its stored files, and what an abandoned call left there is set aside. Any other folder is never
    /// reverted. Only one root can be named.
    pub fn own_folders_below(&self, root: &Path) -> Result<(), Error> {
        let root = existing_folder(root)?;
        match *self.places.own_folders.get_or_init(|| root.clone()) == root {
            true => Ok(()),
            false => Err(Error::Invalid("another folder has been named for the tasks' own".into())),
        }
    }

    /// Where tasks, checkpoints, grants and tokens are kept.
    pub fn data_dir(&self) -> &Path {
        &self.places.data_dir
    }

    /// The key that a folder's tasks are listed under.
    pub fn workspace_key(&self, folder: &Path) -> Result<WorkspaceKey, Error> {
        Ok(WorkspaceKey::of(&existing_folder(folder)?))
    }

    /// The canonical form of a folder that a task is to go on in. With a shared store, a missing one is made.
    pub fn destination(&self, folder: &Path) -> Result<PathBuf, Error> {
        if self.shares_store() {
            std::fs::create_dir_all(folder)
                .map_err(|cause| Error::Folder { path: folder.to_owned(), cause })?;
        }
        existing_folder(folder)
    }

    /// The user's grants of trust.
    pub fn trust(&self) -> TrustStore {
        self.places.trust()
    }

    /// The sign-in that `--provider codex` uses.
    pub fn codex_auth(&self) -> Result<CodexAuth, Error> {
        Ok(CodexAuth::from_env(self.places.codex_token_file(), |name| {
            self.environment().get(name)
        })?)
    }
}

fn lease(environment: &Environment) -> Result<Duration, Error> {
    let lease = environment
        .get("MOORLINE_LEASE")
        .map_or(Ok(DEFAULT_LEASE), |lease| Settings::parse_duration(&lease));
    lease.map_err(|error| Error::Invalid(format!("MOORLINE_LEASE: {error}")))
}

async fn open_store(places: &Places, purpose: Purpose) -> Result<Arc<dyn Store>, Error> {
    let Some(url) = places.environment.get("MOORLINE_STORE") else {
        let store = FileStore::new(&places.data_dir);
        return Ok(Arc::new(if purpose == Purpose::OneJob {
            store.with_inline_reads()
        } else {
            store
        }));
    };
    if !matches!(url.trim().split_once("://"), Some(("postgres" | "postgresql", _))) {
        return Err(Error::Invalid(
            "MOORLINE_STORE must be a postgres:// URL, or unset for the file store".into(),
        ));
    }
    open_postgres(url.trim(), &places.environment).await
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
        f.debug_struct("Moorline").field("data_dir", &self.places.data_dir).finish_non_exhaustive()
    }
}
