//! Reads the user's git configuration, above all for its rules on ignoring files.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use git2::{Config, ConfigEntry};

use super::{Patterns, Repo};
use crate::error::Optional;

const MAX_CONFIG_BYTES: u64 = 16 << 20;
/// Git passes over a larger file of patterns too.
const MAX_IGNORE_MIB: u64 = 100;
/// For files that include each other.
const MAX_FILES: usize = 32;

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
pub(crate) struct IgnoreSettings {
    /// The text of the global ignore file.
    pub(crate) patterns: Vec<u8>,
    pub(crate) ignores_case: bool,
}

/// What the files have said so far.
struct Settings {
    /// Names and values. One with no value is `true`.
    entries: Vec<(String, String)>,
    files_left: usize,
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

    /// All that the user's files and the repository's say, in order. Of two with one name, the later wins.
    pub(crate) fn entries(&self, repo: Option<&Repo>) -> Vec<(String, String)> {
        let own = repo.map(|repo| repo.git.commondir().join("config"));
        let mut settings = Settings { entries: Vec::new(), files_left: MAX_FILES };
        for file in self.files.iter().chain(&own) {
            self.read(file, repo, &mut settings);
        }
        settings.entries
    }

    pub(crate) fn ignoring(&self, repo: Option<&Repo>) -> IgnoreSettings {
        let (mut ignore_file, mut ignores_case) = (self.default_ignore_file.clone(), false);
        for (name, value) in self.entries(repo) {
            if name == "core.excludesfile" {
                ignore_file = Some(self.expand(&value, repo.map_or(Path::new(""), |it| &it.top)));
            } else if name == "core.ignorecase" {
                ignores_case = Config::parse_bool(value).unwrap_or(ignores_case);
            }
        }
        let patterns = ignore_file.and_then(|file| read_ignore_file(&file));
        IgnoreSettings { patterns: patterns.unwrap_or_default(), ignores_case }
    }

    /// Takes a file's entries in order, since the last one wins, even over a file that was included before it.
    fn read(&self, file: &Path, repo: Option<&Repo>, settings: &mut Settings) {
        if settings.files_left == 0 || !is_small_file(file) {
            return;
        }
        settings.files_left -= 1;
        let beside = file.parent().unwrap_or(file);
        let take = |entry: &ConfigEntry<'_>| {
            let name = String::from_utf8_lossy(entry.name_bytes());
            let value = entry.has_value().then(|| String::from_utf8_lossy(entry.value_bytes()));
            match (&*name, value.as_deref()) {
                (name, Some(path))
                    if repo.is_some_and(|repo| self.includes(name, beside, repo)) =>
                {
                    self.read(&self.expand(path, beside), repo, settings);
                }
                (name, value) => {
                    settings.entries.push((name.into(), value.unwrap_or("true").into()))
                }
            }
        };
        let read = Config::open(file).and_then(|config| config.entries(None)?.for_each(take));
        read.or_log("read git's configuration");
    }

    /// Whether an entry is an `[includeIf "gitdir:…"]` that holds for `repo`. libgit2 follows those only where it finds
    /// the configuration by itself.
    fn includes(&self, name: &str, beside: &Path, repo: &Repo) -> bool {
        let condition = name.strip_prefix("includeif.").and_then(|rest| rest.strip_suffix(".path"));
        let Some((kind @ ("gitdir" | "gitdir/i"), pattern)) =
            condition.and_then(|condition| condition.split_once(':'))
        else {
            return false;
        };
        let pattern = match pattern.starts_with(['~', '/']) || pattern.starts_with("./") {
            true => self.expand(pattern.trim_start_matches("./"), beside).to_string_lossy().into(),
            false => format!("**/{pattern}"),
        };
        is_match(&pattern, kind == "gitdir/i", repo.git.path())
    }

    fn expand(&self, path: &str, base: &Path) -> PathBuf {
        match (path.strip_prefix("~/"), &self.home) {
            (Some(below), Some(home)) => home.join(below),
            _ => base.join(path),
        }
    }
}

/// `None` where git would do without it.
pub(crate) fn read_ignore_file(file: &Path) -> Option<Vec<u8>> {
    let read = || moorline_disk::read_small(file, MAX_IGNORE_MIB).or_log("read an ignore file");
    file.is_file().then(read).flatten()
}

fn is_match(pattern: &str, ignores_case: bool, git_folder: &Path) -> bool {
    let patterns = Patterns::parse(pattern.as_bytes());
    // Only with a slash at its end does a pattern also stand for all below it.
    let levels = if pattern.ends_with('/') { usize::MAX } else { 1 };
    let mut folders =
        git_folder.ancestors().take(levels).filter_map(|folder| folder.strip_prefix("/").ok());
    folders.any(|folder| patterns.ignores(folder, true, ignores_case) == Some(true))
}

/// Whether a file is safe to read whole. A pipe would block, and a device never end.
fn is_small_file(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() <= MAX_CONFIG_BYTES)
}

#[test]
fn a_condition_covers_the_folders_below_only_if_it_says_so() {
    for (pattern, holds) in [
        ("/work/", true),
        ("/work/**", true),
        ("**/app/", true),
        ("/work/app/.git", true),
        ("/work/app", false),
        ("/work/*", false),
    ] {
        assert_eq!(is_match(pattern, false, Path::new("/work/app/.git/")), holds, "{pattern}");
    }
}
