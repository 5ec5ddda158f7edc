//! Open workspace handles. Tasks with the same folder and guards share one, and so its MCP servers.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock, Weak},
};

use moorline_checkpoint::{CheckpointOptions, Checkpoints};
use moorline_workspace::{SandboxMode, WorkspaceHandle, WorkspaceMetrics, WorkspaceOptions};
use parking_lot::Mutex;

use crate::{Error, stack::Places, stored::Wiring};

#[derive(PartialEq, Eq, Hash)]
struct Key {
    folder: PathBuf,
    sandbox: SandboxMode,
    allow_write: Vec<PathBuf>,
    no_network: bool,
    allow_host: Vec<String>,
}

pub(crate) struct Workspaces {
    places: Arc<Places>,
    pub(crate) metrics: OnceLock<WorkspaceMetrics>,
    checkpoints: OnceLock<Checkpoints>,
    open: Mutex<HashMap<Key, Weak<WorkspaceHandle>>>,
}

impl Workspaces {
    pub(crate) fn new(places: Arc<Places>) -> Self {
        Self {
            places,
            metrics: OnceLock::new(),
            checkpoints: OnceLock::new(),
            open: Mutex::default(),
        }
    }

    /// One store for all handles, so that a folder's stat cache and watches outlive them.
    pub(crate) fn checkpoints(&self) -> &Checkpoints {
        self.checkpoints.get_or_init(|| {
            let Places { data_dir, config_dir, .. } = &*self.places;
            let mut options =
                CheckpointOptions::new(data_dir.join("checkpoints")).exclude(data_dir);
            if let Some(metrics) = self.metrics.get() {
                options = options.metrics(metrics.checkpoints());
            }
            Checkpoints::new(config_dir.iter().fold(options, CheckpointOptions::exclude))
        })
    }

    /// Give the handle back with [`release`].
    pub(crate) fn acquire(
        &self,
        folder: &Path,
        wiring: &Wiring,
    ) -> Result<Arc<WorkspaceHandle>, Error> {
        let key = Key {
            folder: folder.to_owned(),
            sandbox: wiring.sandbox,
            allow_write: wiring.allow_write.clone(),
            no_network: wiring.no_network,
            allow_host: wiring.allow_host.clone(),
        };
        let mut open = self.open.lock();
        if let Some(handle) = open.get(&key).and_then(Weak::upgrade) {
            return Ok(handle);
        }
        let handle = Arc::new(WorkspaceHandle::open(self.options(&key)?)?);
        open.retain(|_, handle| handle.strong_count() > 0);
        open.insert(key, Arc::downgrade(&handle));
        Ok(handle)
    }

    fn options(&self, key: &Key) -> Result<WorkspaceOptions, Error> {
        let Places { environment, data_dir, config_dir } = &*self.places;
        let mut options = WorkspaceOptions::new(&key.folder)
            .home(data_dir)
            .checkpoints(self.checkpoints().clone())
            .trust(self.places.trust())
            .environment(environment.iter())
            .sandbox(key.sandbox)
            .no_network(key.no_network);
        if let Some(metrics) = self.metrics.get() {
            options = options.metrics(metrics.clone());
        }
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
        Ok(key.allow_write.iter().fold(options, WorkspaceOptions::allow_write))
    }
}

/// The last user of a handle shuts it down.
pub(crate) async fn release(handle: Arc<WorkspaceHandle>) {
    if let Some(handle) = Arc::into_inner(handle) {
        handle.shutdown().await;
    }
}
