//! What a strict sandbox keeps from a process.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::writable;
use crate::{WorkspaceOptions, error::Optional};

/// The variable that moves a folder, that folder's usual place in the home, and the credentials in it.
const CREDENTIALS: &[(Option<&str>, &str, &[&str])] = &[
    (None, "", &[".ssh", ".gnupg", ".password-store", ".netrc", ".git-credentials"]),
    (None, "", &[".aws", ".azure", ".kube", ".oci", ".vault-token", ".pgpass", ".my.cnf"]),
    (None, "", &[".npmrc", ".pypirc", ".gem/credentials", ".terraform.d/credentials.tfrc.json"]),
    (Some("XDG_CONFIG_HOME"), ".config", &["git/credentials", "gh", "glab-cli", "gcloud"]),
    (Some("XDG_CONFIG_HOME"), ".config", &["github-copilot", "containers/auth.json"]),
    (Some("XDG_DATA_HOME"), ".local/share", &["keyrings", "opencode/auth.json"]),
    (Some("XDG_CACHE_HOME"), ".cache", &["huggingface/token", "huggingface/stored_tokens"]),
    (Some("CARGO_HOME"), ".cargo", &["credentials", "credentials.toml"]),
    (Some("DOCKER_CONFIG"), ".docker", &["config.json"]),
    (Some("CLAUDE_CONFIG_DIR"), ".claude", &[".credentials.json"]),
    (Some("CODEX_HOME"), ".codex", &["auth.json"]),
    (None, ".gemini", &["oauth_creds.json", "mcp-oauth-tokens.json", ".env"]),
];

/// Bounds the search, since a sandboxed process can add folders to git's.
const MAX_GIT_FOLDERS: usize = 1024;

/// Where credentials usually are, whether or not they are there now.
pub(crate) fn credentials(options: &WorkspaceOptions) -> Vec<PathBuf> {
    let folder = |name: &str| {
        options.environment.get(name).map(PathBuf::from).filter(|path| path.is_absolute())
    };
    let homes: Vec<_> = folder("HOME").into_iter().chain(options.user_home.clone()).collect();
    let mut paths = Vec::new();
    for &(variable, usual, names) in CREDENTIALS {
        for base in homes.iter().map(|home| home.join(usual)).chain(variable.and_then(folder)) {
            paths.extend(names.iter().map(|name| base.join(name)));
        }
    }
    paths.sort();
    paths.dedup();
    paths
}

/// The files that tell git what to run, for the repository of `root`, its worktrees and its submodules.
/// A missing folder for hooks is made, so that it can be protected.
pub(super) fn git_configuration(root: &Path) -> Vec<PathBuf> {
    // In a worktree or a submodule, this file says where the rest is.
    let mut paths = Vec::from_iter(Some(root.join(".git")).filter(|path| path.is_file()));
    let mut folders = Vec::from_iter(writable::git_folder(root));
    for _ in 0..MAX_GIT_FOLDERS {
        let Some(folder) = folders.pop() else { break };
        if !folder.join("HEAD").is_file() {
            // A submodule's name may have slashes.
            folders.extend(subfolders(&folder));
            continue;
        }
        let files = ["config", "config.worktree"].map(|name| folder.join(name));
        paths.extend(files.into_iter().filter(|file| file.is_file()));
        // A worktree's folder has neither objects nor hooks of its own.
        if folder.join("objects").is_dir() {
            let hooks = folder.join("hooks");
            fs::create_dir_all(&hooks).or_log("make git's folder for hooks", &hooks);
            paths.push(hooks);
        }
        folders.extend(["modules", "worktrees"].iter().flat_map(|it| subfolders(&folder.join(it))));
    }
    paths
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.is_dir().then(|| fs::read_dir(folder).or_log("list git's folder", folder));
    let entries = entries.flatten().into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path())
}
