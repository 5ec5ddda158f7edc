//! Finds the files that tell git what to run, which a strict sandbox write-protects.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::writable;
use crate::{confine::real_path, environment::Variables, error::Optional};

/// Bounds the search, since a sandboxed process can add folders to git's.
const MAX_GIT_FOLDERS: usize = 1024;

/// The hooks and configuration of the user, of the repository around `root`, and of its worktrees and submodules. What git
/// would read if it were there is made, empty, so that it can be protected.
pub(crate) fn git_settings(root: &Path, environment: &Variables) -> Vec<PathBuf> {
    let folder = |name| environment.get(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let top = root.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(root);
    let mut found = SettingsFiles { home: folder("HOME"), paths: vec![top.join(".git")] };
    // In a worktree or a submodule it is a file, which says where the rest is.
    found.paths.retain(|path| path.is_file());
    let in_home = |name| Some(folder("HOME")?.join(name));
    let xdg = folder("XDG_CONFIG_HOME").or(in_home(".config")).map(|it| it.join("git/config"));
    for file in [in_home(".gitconfig"), xdg, folder("GIT_CONFIG_GLOBAL")].into_iter().flatten() {
        found.add_config(&file, top);
    }

    let mut folders = Vec::from_iter(writable::git_folder(root).map(|folder| (folder, false)));
    for _ in 0..MAX_GIT_FOLDERS {
        let Some((folder, mut has_own_config)) = folders.pop() else { break };
        if !folder.join("HEAD").is_file() {
            // A submodule's name may have slashes.
            folders.extend(subfolders(&folder).map(|it| (it, false)));
            continue;
        }
        has_own_config |= found.add_config(&folder.join("config"), top);
        let own = folder.join("config.worktree");
        if has_own_config && !own.exists() {
            fs::File::create_new(&own).or_log("make git's configuration", &own);
        }
        found.add_config(&own, top);
        // A worktree's folder has neither objects nor hooks of its own.
        if folder.join("objects").is_dir() {
            let hooks = folder.join("hooks");
            fs::create_dir_all(&hooks).or_log("make git's folder for hooks", &hooks);
            found.paths.push(hooks);
        }
        folders.extend(subfolders(&folder.join("modules")).map(|it| (it, false)));
        folders.extend(subfolders(&folder.join("worktrees")).map(|it| (it, has_own_config)));
    }
    // With hooks at its very top, the whole workspace would be read-only.
    let paths = found.paths.iter().map(|path| real_path(path));
    paths.filter(|path| path.exists() && !root.starts_with(path)).collect()
}

struct SettingsFiles {
    home: Option<PathBuf>,
    paths: Vec<PathBuf>,
}

impl SettingsFiles {
    /// Adds a configuration file and what it points to. Returns whether it gives each worktree a file of its own.
    fn add_config(&mut self, file: &Path, top: &Path) -> bool {
        let (Some(folder), true) = (file.parent(), file.is_file()) else { return false };
        self.paths.push(file.into());
        let config = git2::Config::open(file).map_err(std::io::Error::other);
        let Some(config) = config.or_log("read git's configuration", file) else { return false };
        let values = |pattern| {
            let mut values = Vec::new();
            let listed = config.entries(Some(pattern)).and_then(|entries| {
                entries.for_each(|entry| {
                    let value =
                        entry.has_value().then(|| String::from_utf8_lossy(entry.value_bytes()));
                    values.extend(value.map(|value| PathBuf::from(&*value)));
                })
            });
            listed.map_err(std::io::Error::other).or_log("read git's configuration", file);
            values.into_iter().map(|path| {
                match path.strip_prefix("~").ok().zip(self.home.as_ref()) {
                    Some((rest, home)) => home.join(rest),
                    None => path,
                }
            })
        };
        // A submodule's configuration says where its files are.
        let own_top = values(r"^core\.worktree$").next().map(|path| folder.join(path));
        let mut paths =
            Vec::from_iter(own_top.iter().map(|top| top.join(".git")).filter(|it| it.is_file()));
        let top = own_top.as_deref().unwrap_or(top);
        paths.extend(values(r"^core\.hookspath$").map(|path| top.join(path)));
        paths.extend(values(r"^include(if\..*)?\.path$").map(|path| folder.join(path)));
        self.paths.append(&mut paths);
        config.get_bool("extensions.worktreeConfig").unwrap_or(false)
    }
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.is_dir().then(|| fs::read_dir(folder).or_log("list git's folder", folder));
    let entries = entries.flatten().into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path())
}
