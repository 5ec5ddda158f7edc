//! Open workspace handles. Tasks with the same folder and guards share one, and so its MCP servers.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Weak, atomic::AtomicBool},
};

use moorline_checkout::{Checkout, Checkouts};
use moorline_checkpoint::{CheckpointOptions, Checkpoints};
use moorline_workspace::{SandboxMode, WorkspaceHandle, WorkspaceMetrics, WorkspaceOptions};
use parking_lot::Mutex;

use crate::{Error, Settings, stack::EngineConfig};

/// Where private folders lie in the data folder.
const FOLDERS: &str = "folders";

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    folder: PathBuf,
    sandbox: SandboxMode,
    allow_write: Vec<PathBuf>,
    hide: Vec<PathBuf>,
    no_network: bool,
    allow_host: Vec<String>,
}

impl Key {
    fn of(folder: &Path, checkout: Option<&Checkout>, settings: &Settings) -> Self {
        let copy_of = |path: &PathBuf| in_copy(checkout?, path);
        Self {
            folder: folder.to_owned(),
            sandbox: settings.sandbox_mode(),
            // A path in the project means its copy. What is hidden is hidden in both.
            allow_write: settings
                .allow_write
                .iter()
                .map(|it| copy_of(it).unwrap_or(it.clone()))
                .collect(),
            hide: settings
                .hide
                .iter()
                .cloned()
                .chain(settings.hide.iter().filter_map(copy_of))
                .collect(),
            no_network: settings.no_network,
            allow_host: settings.allow_host.clone(),
        }
    }
}

/// Locked while its handle is being opened, which holds up only the tasks that want the same one.
type Slot = Arc<Mutex<Weak<WorkspaceHandle>>>;

/// The handle that a server keeps open between its tasks. One that replaces it is kept in its place.
pub(crate) type HostedHandle = Mutex<Arc<WorkspaceHandle>>;

pub(crate) struct Workspaces {
    config: Arc<EngineConfig>,
    /// Holds the metrics from the start, so that a server shows all that was counted.
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub(crate) registry: prometheus::Registry,
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub(crate) is_served: AtomicBool,
    pub(crate) hosted: Mutex<Weak<HostedHandle>>,
    metrics: WorkspaceMetrics,
    /// One store for all handles, so that a folder's stat cache and watches outlive them.
    checkpoints: Checkpoints,
    pub(crate) checkouts: Checkouts,
    open: Mutex<HashMap<Key, Slot>>,
}

impl Workspaces {
    pub(crate) fn new(config: Arc<EngineConfig>) -> Result<Self, Error> {
        let registry = prometheus::Registry::new();
        let metrics = WorkspaceMetrics::register(&registry)
            .map_err(|error| Error::Invalid(error.to_string()))?;
        let EngineConfig { environment, data_dir, config_dir, .. } = &*config;
        let mut options = CheckpointOptions::new(data_dir.join("checkpoints"))
            .exclude(data_dir)
            .git_environment(|name| environment.get_os(name))
            .metrics(metrics.checkpoints());
        if let Some(folder) = config_dir {
            options = options.exclude(folder);
        }
        let checkpoints = Checkpoints::new(options);
        let mut checkouts = Checkouts::new(data_dir.join(FOLDERS), checkpoints.clone());
        if let Some(home) = environment.get_os("HOME") {
            checkouts = checkouts.home(home);
        }
        let is_served = AtomicBool::new(false);
        Ok(Self {
            config,
            registry,
            is_served,
            hosted: Mutex::default(),
            metrics,
            checkpoints,
            checkouts,
            open: Mutex::default(),
        })
    }

    pub(crate) fn checkpoints(&self) -> &Checkpoints {
        &self.checkpoints
    }

    /// A handle whose hooks, rules and trust are those of the files as they are now. `checkout` is the one that `folder`
    /// lies in. Blocks. Give the handle back with [`release`].
    pub(crate) fn acquire(
        &self,
        folder: &Path,
        checkout: Option<&Checkout>,
        settings: &Settings,
    ) -> Result<Arc<WorkspaceHandle>, Error> {
        let key = Key::of(folder, checkout, settings);
        let slot = self.slot(&key);
        // Checked without the lock, so that tasks which begin together do not queue for it.
        let seen = slot.lock().upgrade();
        if let Some(handle) = seen.filter(|handle| handle.has_current_guards()) {
            return Ok(handle);
        }
        let mut slot = slot.lock();
        let earlier = slot.upgrade();
        // Another task may have opened one meanwhile.
        if let Some(handle) = earlier.clone().filter(|handle| handle.has_current_guards()) {
            return Ok(handle);
        }
        let handle = Arc::new(WorkspaceHandle::open(self.options(&key, checkout)?)?);
        *slot = Arc::downgrade(&handle);
        if let Some((earlier, hosted)) = earlier.zip(self.hosted.lock().upgrade()) {
            let mut hosted = hosted.lock();
            if Arc::ptr_eq(&hosted, &earlier) {
                *hosted = Arc::clone(&handle);
            }
        }
        Ok(handle)
    }

    fn slot(&self, key: &Key) -> Slot {
        let mut open = self.open.lock();
        if !open.contains_key(key) {
            // A slot that nobody else refers to is not locked, so this never waits.
            open.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.lock().strong_count() > 0);
        }
        Arc::clone(open.entry(key.clone()).or_default())
    }

    fn options(&self, key: &Key, checkout: Option<&Checkout>) -> Result<WorkspaceOptions, Error> {
        let EngineConfig { environment, data_dir, config_dir, .. } = &*self.config;
        let mut options = WorkspaceOptions::new(&key.folder)
            .home(data_dir)
            .checkpoints(self.checkpoints().clone())
            .trust(self.config.trust())
            .environment(environment.for_workspace())
            .metrics(self.metrics.clone())
            .inherits_toolchains(false)
            .names_flags(self.config.additions.is_like_the_command)
            .sandbox(key.sandbox)
            .no_network(key.no_network);
        if let Some(checkout) = checkout {
            options =
                options.copy_of(checkout.top(), checkout.project()).freeze(data_dir.join(FOLDERS));
            options =
                checkout.borrowed_objects().into_iter().fold(options, WorkspaceOptions::allow_read);
            // The sandbox keeps a build from writing in the project, so a target folder there moves into the copy.
            let target = environment
                .get_os("CARGO_TARGET_DIR")
                .and_then(|it| in_copy(checkout, it.as_ref()));
            options = options.environment(target.map(|folder| ("CARGO_TARGET_DIR", folder)));
        }
        options = environment.agent_keys().fold(options, WorkspaceOptions::secret);
        if let Some(folder) = config_dir {
            options = options.config_dir(folder);
        }
        if let Some(home) = environment.get("HOME") {
            options = options.user_home(home);
        }
        for host in &key.allow_host {
            options = options.allow_host(
                host.parse().map_err(|error| Error::Invalid(format!("allow-host: {error}")))?,
            );
        }
        options = key.hide.iter().fold(options, WorkspaceOptions::hide_if_present);
        Ok(key.allow_write.iter().fold(options, WorkspaceOptions::allow_write))
    }
}

/// The copy of a path of the project's.
fn in_copy(checkout: &Checkout, path: &Path) -> Option<PathBuf> {
    Some(checkout.top().iter().chain(path.strip_prefix(checkout.project()).ok()?).collect())
}

/// The last user of a handle shuts it down.
pub(crate) async fn release(handle: Arc<WorkspaceHandle>) {
    if let Some(handle) = Arc::into_inner(handle) {
        handle.shutdown().await;
    }
}
