//! Finds the files that a project's guards are made of, so that a private copy of the project can be given them.

use std::path::{Path, PathBuf};

use moorline_hooks::{Hook, HookRegistry, Origin};

use super::{PROJECT_CONFIGURATION, SETTINGS, project_folders};

const PROJECT_VARIABLES: [&str; 4] = [
    "$CLAUDE_PROJECT_DIR/",
    "${CLAUDE_PROJECT_DIR}/",
    "$MOORLINE_PROJECT_DIR/",
    "${MOORLINE_PROJECT_DIR}/",
];

/// The paths in a project that the hooks which can deny depend on: its configuration, and each file that such a hook's
/// command names. Empty if there is no such hook. `folder` must have no links in it. Blocks.
///
/// A hook runs in the copy that a task works in, so a copy that lacks these or has older ones is not guarded as the
/// project is.
pub fn guard_files(
    folder: &Path,
    user_home: Option<&Path>,
    config_dir: Option<&Path>,
) -> Vec<PathBuf> {
    let users = config_dir.into_iter().flat_map(|it| [it.join("hooks.json"), it.join("hooks")]);
    let users = guards_in(users.chain(user_home.map(|home| home.join(SETTINGS[0]))));
    let mut files = Vec::from_iter(users.iter().flat_map(|hook| named_by(hook, folder)));
    for project in project_folders(folder, user_home) {
        let sources = [".moorline/hooks.json", ".moorline/hooks"].into_iter().chain(SETTINGS);
        let guards = guards_in(sources.map(|source| project.join(source)));
        if !guards.is_empty() {
            files.extend(PROJECT_CONFIGURATION.map(|name| project.join(name)));
        }
        files.extend(guards.iter().flat_map(|hook| named_by(hook, &project)));
    }
    files
}

fn guards_in(sources: impl Iterator<Item = PathBuf>) -> Vec<Hook> {
    let mut registry = HookRegistry::new();
    // They are only read, so whose they are makes no difference.
    sources.for_each(|source| registry.load(&source, Origin::Project));
    registry.snapshot().hooks().iter().filter(|hook| hook.event().is_guard()).cloned().collect()
}

/// The files that a hook's command names from `project`, as far as its words show.
fn named_by(hook: &Hook, project: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for argument in hook.command() {
        let unquoted = argument.replace(['"', '\''], "");
        let words = unquoted.split(|c: char| c.is_whitespace() || ";&|()<=".contains(c));
        for word in words.chain([&*unquoted]) {
            let below = PROJECT_VARIABLES.iter().find_map(|variable| word.strip_prefix(variable));
            let name = Path::new(below.unwrap_or(word));
            if name.is_relative() && project.join(name).is_file() {
                files.push(moorline_backend::without_dots(&project.join(name)));
            }
        }
    }
    files
}
