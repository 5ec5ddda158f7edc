//! Keeps the language servers of each root, which its sessions share.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_search::{LanguageServer, LanguageServerConfig, LanguageServers};
use parking_lot::Mutex;
use tempfile::TempDir;

use super::{SessionSearch, cancellable};
use crate::{
    ConfigError, WorkspaceError, blocking::blocking, config::subfolders, error::Optional,
    scratch::temp_folder,
};

#[derive(Default)]
pub(crate) struct Servers {
    /// Those that may start. Of two for one extension, the later wins.
    pub(super) configs: Vec<LanguageServerConfig>,
    roots: Mutex<BTreeMap<PathBuf, Arc<Root>>>,
}

struct Root {
    servers: LanguageServers,
    /// Their own, since they outlive the session that started them.
    temp: TempDir,
}

impl Servers {
    pub(super) fn load(&mut self, folder: &Path, errors: &mut Vec<ConfigError>) {
        for entry in files_in(folder).iter().flat_map(|file| LanguageServerConfig::load(file)) {
            match entry {
                Ok(config) => self.configs.push(config),
                Err(error) => errors.push(error),
            }
        }
    }

    pub(super) async fn shutdown(&self) {
        let roots = std::mem::take(&mut *self.roots.lock());
        for (folder, root) in roots {
            root.servers.shutdown().await;
            blocking(move || drop(root)).await.or_log("remove the servers' temp folder", folder);
        }
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let plugins = subfolders(&folder.join("plugins")).into_iter();
    plugins.map(|plugin| plugin.join(".lsp.json")).chain([folder.join("lsp.json")]).collect()
}

impl SessionSearch {
    pub(crate) async fn language_server(
        self: &Arc<Self>,
        path: &Path,
    ) -> Result<Arc<LanguageServer>, WorkspaceError> {
        let finder = Arc::clone(self);
        let root = cancellable(move |_| finder.server_root()).await?;
        let (jail, temp) = (Arc::clone(&self.paths.terminal.jail), root.temp.path().to_owned());
        let prepare = |command| cancellable(move |_| jail.language_server(command, &temp));
        Ok(root.servers.for_file_with(path, prepare).await?)
    }

    /// Blocks.
    fn server_root(&self) -> Result<Arc<Root>, WorkspaceError> {
        let scope = self.scope()?;
        let Servers { configs, roots, .. } = &self.navigation.servers;
        let mut roots = roots.lock();
        if let Some(root) = roots.get(scope.root()) {
            return Ok(Arc::clone(root));
        }
        let (folder, temp) =
            (scope.root().into(), temp_folder(&self.paths.setup.options.environment)?);
        let root = Arc::new(Root { servers: LanguageServers::new(scope, configs.clone()), temp });
        roots.insert(folder, Arc::clone(&root));
        Ok(root)
    }
}
