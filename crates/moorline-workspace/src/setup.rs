//! A handle's options, settled once when it is opened.

use std::path::{Path, PathBuf};

use moorline_backend::Secrets;
use tempfile::TempDir;

use crate::{
    WorkspaceError, WorkspaceMetrics, WorkspaceOptions,
    confine::{Confinement, real_folder, real_path},
    environment::{Variables, scrub, secret_values},
    jail::Enforcement,
    scratch::temp_folder,
};

pub(crate) struct Setup {
    /// With its root and folders made real, and its environment scrubbed.
    pub(crate) options: WorkspaceOptions,
    pub(crate) secrets: Secrets,
    pub(crate) place: Confinement,
    pub(crate) enforcement: Enforcement,
    pub(crate) home: PathBuf,
    _temporary_home: Option<TempDir>,
}

impl Setup {
    pub(crate) fn new(mut options: WorkspaceOptions) -> Result<Self, WorkspaceError> {
        options.root = real_folder(&options.root)?;
        let folders = [&mut options.home, &mut options.config_dir, &mut options.user_home];
        for folder in folders.into_iter().flatten() {
            *folder = real_path(folder);
        }
        for path in options.writable.iter_mut().chain(&mut options.hidden) {
            *path = real_path(&options.root.join(&path));
        }
        let (home, temporary_home) = match &options.home {
            Some(home) => (home.clone(), None),
            None => {
                temp_folder(&options.environment).map(|temp| (temp.path().into(), Some(temp)))?
            }
        };

        let own = [
            temporary_home.as_ref().map(TempDir::path),
            options.trust.as_ref().map(|grants| &*grants.folder),
        ];
        let hidden = options.hidden.iter().chain(&options.home).chain(&options.config_dir).cloned();
        let hidden = hidden.chain(own.into_iter().flatten().map(real_path)).collect();
        let place = Confinement {
            confined: options.confined,
            hidden,
            ..Confinement::within(options.root.clone())
        };
        let mut setup = Self {
            enforcement: Enforcement::of(&options),
            options,
            secrets: Secrets::default(),
            place,
            home,
            _temporary_home: temporary_home,
        };
        let variables = std::mem::take(&mut setup.options.environment);
        setup.add_variables(variables);
        Ok(setup)
    }

    /// Adds to the tools' environment. A key among the variables becomes a secret instead.
    pub(crate) fn add_variables(&mut self, variables: Variables) {
        let WorkspaceOptions { environment, secrets, .. } = &mut self.options;
        secrets.extend(secret_values(&variables));
        self.secrets = Secrets::new(&*secrets);
        environment.extend(variables);
        scrub(environment, &self.secrets);
    }

    /// The folder that `~` stands for.
    pub(crate) fn tilde(&self) -> Option<&Path> {
        let variable = self.options.environment.get("HOME").map(Path::new);
        variable.filter(|home| home.is_absolute()).or(self.options.user_home.as_deref())
    }

    pub(crate) fn count(&self, update: impl FnOnce(&WorkspaceMetrics)) {
        self.options.metrics.as_ref().map(update);
    }
}
