use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_search::{LanguageServer, LanguageServerConfig, LanguageServers};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{
    ConfigError, Session, Trust, WorkspaceError, WorkspaceOptions, jail, sources::subfolders,
};

#[derive(Default)]
pub(crate) struct Servers {
    /// Those that may start. Of two for one extension, the later wins.
    configs: Vec<LanguageServerConfig>,
    /// Whether the project has servers that are held back for want of trust.
    pub(crate) withheld: bool,
    roots: Mutex<BTreeMap<PathBuf, Arc<Root>>>,
}

struct Root {
    servers: LanguageServers,
    /// Their own, since they outlive the session that started them.
    temp: TempDir,
}

impl Servers {
    pub(crate) fn load(
        &mut self,
        options: &WorkspaceOptions,
        trust: Trust,
        errors: &mut Vec<ConfigError>,
    ) {
        let mut files = options.config_dir.as_deref().map(files_in).unwrap_or_default();
        let project = files_in(&options.root.join(".moorline"));
        if trust == Trust::Trusted {
            files.extend(project);
        } else {
            self.withheld = project.iter().any(|file| file.exists());
        }
        for entry in files.iter().flat_map(|file| LanguageServerConfig::load(file)) {
            match entry {
                Ok(config) => self.configs.push(config),
                Err(error) => errors.push(error),
            }
        }
    }

    pub(super) async fn shutdown(&self) {
        let roots = std::mem::take(&mut *self.roots.lock());
        for root in roots.into_values() {
            root.servers.shutdown().await;
        }
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let plugins = subfolders(&folder.join("plugins")).into_iter();
    plugins.map(|plugin| plugin.join(".lsp.json")).chain([folder.join("lsp.json")]).collect()
}

impl Session {
    /// The language server for a file, which starts now if need be, in a sandbox like the shell's.
    /// Sessions with one root share it. A relative path starts at the root.
    pub async fn language_server(
        &self,
        path: &Path,
    ) -> Result<Arc<LanguageServer>, WorkspaceError> {
        let root = self.server_root()?;
        let prepare = |command| self.0.jail.language_server(command, root.temp.path());
        Ok(root.servers.for_file(path, prepare).await?)
    }

    fn server_root(&self) -> Result<Arc<Root>, WorkspaceError> {
        let (shared, scope) = (&self.0.shared, self.search_scope()?);
        let Servers { configs, roots, .. } = &shared.navigation.servers;
        let mut roots = roots.lock();
        if let Some(root) = roots.get(scope.root()) {
            return Ok(Arc::clone(root));
        }
        let (folder, temp) = (scope.root().into(), jail::temp_folder(&shared.options.environment)?);
        let root = Arc::new(Root { servers: LanguageServers::new(scope, configs.clone()), temp });
        roots.insert(folder, Arc::clone(&root));
        Ok(root)
    }
}
