//! What the user's git configuration says about ignoring files.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use git2::Config;
use ignore::gitignore::GitignoreBuilder;

use super::Repo;
use crate::error::Optional;

const MAX_BYTES: u64 = 1 << 20;

/// Where that configuration is. By default, nowhere.
#[derive(Clone, Debug, Default)]
pub(crate) struct UserConfig {
    home: Option<PathBuf>,
    /// A later one overrides an earlier.
    files: Vec<PathBuf>,
    /// The ignore file for when none of them names one.
    default_ignore_file: Option<PathBuf>,
}

#[derive(Clone, Default)]
pub(crate) struct Ignoring {
    /// The text of the global ignore file.
    pub(crate) patterns: Vec<u8>,
    pub(crate) ignores_case: bool,
}

impl UserConfig {
    pub(crate) fn new(variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let home = path("HOME");
        let xdg = path("XDG_CONFIG_HOME").or_else(|| Some(home.as_ref()?.join(".config")));
        let mut files = Vec::new();
        if path("GIT_CONFIG_NOSYSTEM").is_none() {
            files.push(path("GIT_CONFIG_SYSTEM").unwrap_or("/etc/gitconfig".into()));
        }
        match path("GIT_CONFIG_GLOBAL") {
            Some(file) => files.push(file),
            None => {
                files.extend(xdg.iter().map(|xdg| xdg.join("git/config")));
                files.extend(home.iter().map(|home| home.join(".gitconfig")));
            }
        }
        Self { home, files, default_ignore_file: xdg.map(|xdg| xdg.join("git/ignore")) }
    }

    pub(crate) fn ignoring(&self, repo: Option<&Repo>) -> Ignoring {
        let own = repo.map(|repo| repo.git.commondir().join("config"));
        let mut pending: Vec<_> = self.files.iter().cloned().chain(own).rev().collect();
        let (mut file, mut ignores_case) = (self.default_ignore_file.clone(), false);
        // The bound is for files that include each other.
        for _ in 0..32 {
            let Some(path) = pending.pop() else { break };
            let Some(config) = is_small_file(&path)
                .then(|| Config::open(&path).or_log("read git's configuration"))
                .flatten()
            else {
                continue;
            };
            if let Ok(named) = config.get_string("core.excludesFile") {
                file = Some(self.expand(&named, repo.map_or(Path::new(""), |repo| &repo.top)));
            }
            ignores_case = config.get_bool("core.ignoreCase").unwrap_or(ignores_case);
            pending.extend(
                repo.into_iter().flat_map(|repo| self.included_for(repo, &config, &path)).rev(),
            );
        }
        let patterns = file
            .filter(|file| is_small_file(file))
            .and_then(|file| fs::read(file).or_log("read an ignore file"));
        Ignoring { patterns: patterns.unwrap_or_default(), ignores_case }
    }

    /// The files of `[includeIf "gitdir:…"]`, which libgit2 follows only where it finds the configuration by itself.
    fn included_for(&self, repo: &Repo, config: &Config, file: &Path) -> Vec<PathBuf> {
        let (mut included, beside) = (Vec::new(), file.parent().unwrap_or(file));
        let found =
            config.entries(Some(r"^includeif\.gitdir(/i)?:.*\.path$")).and_then(|entries| {
                entries.for_each(|entry| {
                    let name = String::from_utf8_lossy(entry.name_bytes());
                    let (kind, pattern) =
                        name.trim_end_matches(".path").split_once(':').unwrap_or_default();
                    let pattern = match pattern.starts_with(['~', '/']) || pattern.starts_with("./")
                    {
                        true => self
                            .expand(pattern.trim_start_matches("./"), beside)
                            .to_string_lossy()
                            .into_owned(),
                        false => format!("**/{pattern}"),
                    };
                    if entry.has_value()
                        && is_match(&pattern, kind.ends_with("/i"), repo.git.path())
                    {
                        included.push(
                            self.expand(&String::from_utf8_lossy(entry.value_bytes()), beside),
                        );
                    }
                })
            });
        found.or_log("follow git's includes");
        included
    }

    fn expand(&self, path: &str, base: &Path) -> PathBuf {
        match (path.strip_prefix("~/"), &self.home) {
            (Some(below), Some(home)) => home.join(below),
            _ => base.join(path),
        }
    }
}

fn is_match(pattern: &str, ignores_case: bool, git_folder: &Path) -> bool {
    let mut builder = GitignoreBuilder::new("/");
    let built =
        builder.case_insensitive(ignores_case).and_then(|b| b.add_line(None, pattern)?.build());
    let matcher = built.or_log("use a pattern of git's configuration");
    matcher.is_some_and(|matcher| matcher.matched_path_or_any_parents(git_folder, true).is_ignore())
}

/// A pipe would block, and a device never end.
fn is_small_file(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() <= MAX_BYTES)
}
