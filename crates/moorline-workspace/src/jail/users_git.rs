//! Gives git the settings of the user's repository, for a guard that runs in a private copy of it.
//!
//! The copy has none of the user's remotes, so that the agent cannot push. A guard that goes by a remote or a setting would
//! then let everything through. Where it has a mount namespace, a file with the settings covers the copy's own. Elsewhere
//! they are in its environment, which `git remote get-url` and `git config --local` pass over.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use git2::{Config, ConfigLevel, Repository, RepositoryOpenFlags};
use parking_lot::Mutex;

use super::writable;
use crate::{WorkspaceError, error::Optional, scratch::Scratch, setup::Setup};

/// Keeps well within the room that a process has for its environment.
const MAX_SETTINGS: usize = 1024;
const MAX_VALUE_BYTES: usize = 4096;
/// Credentials, and what says how a repository is laid out, which is otherwise in the copy. Included files are read here.
const LEFT_OUT: [&str; 9] = [
    "core.bare",
    "core.fsmonitor",
    "core.repositoryformatversion",
    "core.splitindex",
    "core.worktree",
    "credential.",
    "extensions.",
    "http.",
    "include",
];
/// No value matches it, so that each value of a name is added to those before.
const NO_VALUE: &str = "a^";

/// Names and values.
type Settings = Vec<(String, String)>;

/// The settings as a file of git's. It is not in the session's temp folder, where the agent could change it.
pub(super) struct SettingsFile {
    setup: Arc<Setup>,
    folder: Scratch,
    written: Mutex<Settings>,
}

impl SettingsFile {
    pub(super) fn new(setup: Arc<Setup>) -> Self {
        Self { folder: Scratch::new(Arc::clone(&setup)), setup, written: Mutex::default() }
    }

    /// The file, as the repository at `project` is set up now. `None` if there is no repository. Blocks.
    pub(super) fn refresh(&self, project: &Path) -> Result<Option<PathBuf>, WorkspaceError> {
        let Some(settings) = settings_of(&self.setup, project) else { return Ok(None) };
        let (mut written, file) = (self.written.lock(), self.folder.path()?.join("config"));
        if *written != settings || !file.exists() {
            replace(&file, &settings).map_err(WorkspaceError::io(&file))?;
            *written = settings;
        }
        Ok(Some(file))
    }

    pub(super) fn remove(&self) {
        self.folder.remove();
    }
}

/// In one step, since another guard may be starting.
fn replace(file: &Path, settings: &Settings) -> io::Result<()> {
    let draft = file.with_extension("new");
    fs::write(&draft, "[core]\n\trepositoryformatversion = 0\n")?;
    let mut config = Config::open(&draft).map_err(io::Error::other)?;
    for (name, value) in settings {
        config.set_multivar(name, NO_VALUE, value).map_err(io::Error::other)?;
    }
    fs::rename(draft, file)
}

/// The `GIT_CONFIG_*` variables for the repository at `project`. None if there is no repository. Blocks.
pub(crate) fn git_variables(setup: &Setup, project: &Path) -> Vec<(String, String)> {
    let Some(settings) = settings_of(setup, project) else { return Vec::new() };
    let mut variables = vec![("GIT_CONFIG_COUNT".into(), settings.len().to_string())];
    for (number, (name, value)) in settings.into_iter().enumerate() {
        variables.push((format!("GIT_CONFIG_KEY_{number}"), name));
        variables.push((format!("GIT_CONFIG_VALUE_{number}"), value));
    }
    variables
}

fn settings_of(setup: &Setup, project: &Path) -> Option<Settings> {
    let file = writable::git_folder(project)?.join("config");
    let read = settings_in(project, &file).map_err(io::Error::other);
    let mut settings = read.or_log("read git's configuration", &file)?;
    let mut included = included_for(setup, project).unwrap_or_default();
    included.retain(|(name, _)| settings.iter().all(|(own, _)| own != name));
    settings.extend(included);
    settings.retain(|(name, value)| {
        value.len() <= MAX_VALUE_BYTES && !LEFT_OUT.iter().any(|start| name.starts_with(start))
    });
    // Only branches come in great numbers, so those are what the limit cuts.
    settings.sort_by_key(|(name, _)| name.starts_with("branch."));
    settings.truncate(MAX_SETTINGS);
    Some(settings)
}

/// The settings that differ in this repository from the user's elsewhere. An `includeIf` in the user's files may go by
/// where git's folder lies, and for a linked worktree that is not where the copy's is shown.
fn included_for(setup: &Setup, project: &Path) -> Option<Settings> {
    let trees = setup.options.checkpoints.as_ref()?.trees().map_err(io::Error::other);
    let trees = trees.or_log("read git's configuration", project)?;
    // Of two with one name, the later wins.
    let here = BTreeMap::from_iter(trees.git_settings(Some(project))?);
    let elsewhere = BTreeMap::from_iter(trees.git_settings(None)?);
    Some(here.into_iter().filter(|(name, value)| elsewhere.get(name) != Some(value)).collect())
}

/// The repository's own settings. `file` is its main file of them.
fn settings_in(project: &Path, file: &Path) -> Result<Settings, git2::Error> {
    // Only through the repository does libgit2 follow `includeIf`, and find a worktree's own settings.
    let repository =
        match Repository::open_ext(project, RepositoryOpenFlags::CROSS_FS, [] as [&Path; 0]) {
            Ok(repository) => repository,
            Err(error) => {
                tracing::warn!(%error, "a guard gets no settings that git includes on a condition");
                return entries_of(&Config::open(file)?);
            }
        };
    let config = repository.config()?;
    let mut settings = entries_of(&config.open_level(ConfigLevel::Local)?)?;
    if let Ok(of_worktree) = config.open_level(ConfigLevel::Worktree) {
        settings.extend(entries_of(&of_worktree)?);
    }
    Ok(settings)
}

fn entries_of(config: &Config) -> Result<Settings, git2::Error> {
    let mut settings = Vec::new();
    config.entries(None)?.for_each(|entry| {
        let name = String::from_utf8_lossy(entry.name_bytes());
        // To git, a name with no value is a switch that is on.
        let value = if entry.has_value() { entry.value_bytes() } else { b"true" };
        settings.push((name.into_owned(), String::from_utf8_lossy(value).into_owned()));
    })?;
    Ok(settings)
}
