//! Tells git the settings of the user's repository, for a guard that runs in a private copy of it.
//!
//! The copy has none of the user's remotes, so that the agent cannot push. A guard that goes by a remote or a setting would
//! then let everything through.

use std::{ffi::OsString, io, os::unix::ffi::OsStringExt, path::Path};

use super::writable;
use crate::error::Optional;

/// Keeps well within the room that a process has for its environment.
const MAX_SETTINGS: usize = 1024;
const MAX_VALUE_BYTES: usize = 4096;
/// Credentials, and what says how a repository is laid out, which is otherwise in the copy. Included files are read here.
const LEFT_OUT: [&str; 11] = [
    "core.bare",
    "core.fsmonitor",
    "core.repositoryformatversion",
    "core.sparse",
    "core.splitindex",
    "core.worktree",
    "credential.",
    "extensions.",
    "http.",
    "include",
    "index.",
];

/// The `GIT_CONFIG_*` variables for the repository at `project`. None if there is no repository. Blocks.
pub(crate) fn git_variables(project: &Path) -> Vec<(String, OsString)> {
    let Some(file) = writable::git_folder(project).map(|folder| folder.join("config")) else {
        return Vec::new();
    };
    let read = settings_in(&file).map_err(io::Error::other);
    let Some(mut settings) = read.or_log("read git's configuration", &file) else {
        return Vec::new();
    };
    // Only branches come in great numbers, so those are what the limit cuts.
    settings.sort_by_key(|(name, _)| name.starts_with("branch."));
    settings.truncate(MAX_SETTINGS);
    let mut variables = vec![("GIT_CONFIG_COUNT".into(), settings.len().to_string().into())];
    for (number, (name, value)) in settings.into_iter().enumerate() {
        variables.push((format!("GIT_CONFIG_KEY_{number}"), name.into()));
        variables.push((format!("GIT_CONFIG_VALUE_{number}"), OsString::from_vec(value)));
    }
    variables
}

fn settings_in(file: &Path) -> Result<Vec<(String, Vec<u8>)>, git2::Error> {
    let mut settings = Vec::new();
    git2::Config::open(file)?.entries(None)?.for_each(|entry| {
        let name = String::from_utf8_lossy(entry.name_bytes());
        // To git, a name with no value is a switch that is on.
        let value = if entry.has_value() { entry.value_bytes() } else { b"true" };
        if value.len() <= MAX_VALUE_BYTES && !LEFT_OUT.iter().any(|start| name.starts_with(start)) {
            settings.push((name.into_owned(), value.to_vec()));
        }
    })?;
    Ok(settings)
}
