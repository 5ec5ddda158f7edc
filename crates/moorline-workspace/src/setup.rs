//! A workspace's options with their paths resolved and defaults filled in, which is done once when it is opened.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_backend::Secrets;
use tempfile::TempDir;

use crate::{
    SandboxMode, WorkspaceError, WorkspaceMetrics, WorkspaceOptions,
    confine::{Confinement, real_folder, real_path},
    edits::EditNoteFolder,
    environment::{FIXED_PATH, Variables, scrub, secret_values},
    jail::{self, Enforcement},
    scratch::temp_folder,
};

pub(crate) struct Setup {
    /// With its root and folders made real, and its environment scrubbed.
    pub(crate) options: WorkspaceOptions,
    /// The environment before any settings file has added to it, so that reading those again gives the same.
    pub(crate) given_environment: Variables,
    pub(crate) secrets: Secrets,
    pub(crate) place: Confinement,
    /// The part of `place.hidden` that a sandbox always hides.
    pub(crate) private: Vec<PathBuf>,
    /// The part that an agent may need for its sign-in. Empty unless the sandbox is strict.
    pub(crate) credentials: Vec<PathBuf>,
    pub(crate) enforcement: Enforcement,
    pub(crate) home: PathBuf,
    /// For a temporary home, which the next process would not find.
    pub(crate) note_folder: Option<Arc<EditNoteFolder>>,
    /// What the user should hear of these settings.
    pub(crate) notices: Vec<String>,
    _temporary_home: Option<TempDir>,
}

impl Setup {
    pub(crate) fn new(mut options: WorkspaceOptions) -> Result<Self, WorkspaceError> {
        options.root = real_folder(&options.root)?;
        let inherited = options.toolchains.iter().filter(|_| options.inherits_toolchains);
        for (name, value) in inherited {
            options.environment.entry(name.clone()).or_insert_with(|| value.clone());
        }
        options.environment.entry("PATH".into()).or_insert_with(|| FIXED_PATH.into());
        let folders = [&mut options.home, &mut options.config_dir, &mut options.user_home];
        for folder in folders.into_iter().flatten() {
            *folder = real_path(folder);
        }
        let paths = [&mut options.writable, &mut options.hidden, &mut options.hidden_if_present];
        for path in paths.into_iter().flatten() {
            *path = real_path(&options.root.join(&path));
        }
        let (home, temporary_home) = match &options.home {
            Some(home) => (home.clone(), None),
            None => {
                temp_folder(&options.environment).map(|temp| (temp.path().into(), Some(temp)))?
            }
        };

        let mut notices = Vec::new();
        let temp = temporary_home.as_ref().and_then(|home| home.path().parent());
        let note_folder = temp.map(EditNoteFolder::under).transpose().unwrap_or_else(|error| {
            notices
                .push(format!("an edit that a crash cuts short will not be taken back: {error}"));
            None
        });

        let own = [
            note_folder.as_ref().map(EditNoteFolder::path),
            temporary_home.as_ref().map(TempDir::path),
            options.trust.as_ref().map(|grants| &*grants.folder),
        ];
        let hidden = options.hidden.iter().chain(&options.home).chain(&options.config_dir).cloned();
        let private: Vec<_> = hidden.chain(own.into_iter().flatten().map(real_path)).collect();
        let (credentials, protected) = match options.sandbox {
            SandboxMode::Strict => (
                jail::credentials(&options),
                jail::git_settings(&options.root, &options.environment),
            ),
            _ => Default::default(),
        };
        let hidden = private.iter().chain(&options.hidden_if_present).cloned();
        let hidden = hidden.chain(credentials.iter().map(|it| real_path(it)));
        let place = Confinement {
            confined: options.confined,
            hidden: hidden.collect(),
            protected: protected.into(),
            ..Confinement::within(options.root.clone())
        };
        let mut setup = Self {
            enforcement: Enforcement::of(&options),
            options,
            given_environment: Variables::new(),
            secrets: Secrets::default(),
            place,
            private,
            credentials,
            home,
            note_folder: note_folder.map(Arc::new),
            notices,
            _temporary_home: temporary_home,
        };
        let variables = std::mem::take(&mut setup.options.environment);
        setup.add_variables(variables);
        setup.given_environment.clone_from(&setup.options.environment);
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

    /// The user's folder that this one is a copy of, or else itself.
    pub(crate) fn original_of(&self, folder: &Path) -> PathBuf {
        self.options.copy.as_ref().map_or(folder.into(), |copy| copy.in_original(folder))
    }

    /// The folder that `~` stands for.
    pub(crate) fn tilde(&self) -> Option<&Path> {
        let variable = self.options.environment.get("HOME").map(Path::new);
        variable.filter(|home| home.is_absolute()).or(self.options.user_home.as_deref())
    }

    pub(crate) fn count(&self, update: impl FnOnce(&WorkspaceMetrics)) {
        if let Some(metrics) = &self.options.metrics {
            update(metrics);
        }
    }
}
