//! Gathers hooks into a set that can be stored and run.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_config::ConfigError;
use moorline_policy::CopiedProject;
use serde::{Deserialize, Serialize};

use crate::{
    Hook, HookEvent, Origin,
    file::{self, Fault, Loss},
    hook::Dialect,
    scripts::copy_has_scripts,
};

/// Gathers hooks from files and from code, in the order that they will run.
#[derive(Clone, Debug, Default)]
pub struct HookRegistry {
    set: HookSet,
    errors: Vec<ConfigError>,
}

impl HookRegistry {
    /// An empty registry.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a hook, unless the very same one is there.
    pub fn add(&mut self, hook: Hook) {
        if !self.set.hooks.contains(&hook) {
            Arc::make_mut(&mut self.set.hooks).push(hook);
        }
    }

    /// Adds the hooks of a file, or of a folder's `.json` files in name order. A missing source is
    /// nothing, and a bad file is listed in [`errors`](Self::errors).
    pub fn load(&mut self, source: &Path, origin: Origin) {
        self.load_source(source, origin, None);
    }

    /// Adds a plugin's `hooks.json` and `hooks/`. They run with `CLAUDE_PLUGIN_ROOT` and
    /// `MOORLINE_PLUGIN_ROOT` set to `folder`.
    pub fn load_plugin(&mut self, folder: &Path, origin: Origin) {
        for source in ["hooks.json", "hooks"] {
            self.load_source(&folder.join(source), origin, Some(folder));
        }
    }

    /// Adds another registry's hooks and errors. `enclosing` says that they were written for a folder
    /// above the project, such as the top of its repository: they run there, and take it for their project.
    pub fn append(&mut self, other: Self, enclosing: Option<&Path>) {
        for hook in other.set.hooks() {
            let project = enclosing.map(Path::to_owned).or_else(|| hook.project.clone());
            self.add(Hook { project, ..hook.clone() });
        }
        self.errors.extend(other.errors);
        self.set.lost_guards.extend(other.set.lost_guards);
    }

    fn load_source(&mut self, source: &Path, origin: Origin, plugin: Option<&Path>) {
        let entries = fs::read_dir(source).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let mut files: Vec<_> = match entries {
            Ok(entries) => entries
                .iter()
                .map(fs::DirEntry::path)
                .filter(|path| path.extension().is_some_and(|extension| extension == "json"))
                .collect(),
            Err(error) if error.kind() == ErrorKind::NotFound => return,
            Err(error) if error.kind() == ErrorKind::NotADirectory => vec![source.to_owned()],
            Err(error) => {
                let fault = Fault { error: ConfigError::new(source, error), loses: Loss::Guard };
                let is_in_claude_settings = false;
                return self.add_fault(fault, is_in_claude_settings);
            }
        };
        files.sort();
        for path in files {
            let is_in_claude_settings = [".claude/settings.json", ".claude/settings.local.json"]
                .iter()
                .any(|name| path.ends_with(name));
            let contents = file::read(&path);
            for hook in contents.hooks {
                self.add(Hook {
                    origin,
                    plugin: plugin.map(Path::to_owned),
                    is_in_claude_settings,
                    ..hook
                });
            }
            for fault in contents.faults {
                self.add_fault(fault, is_in_claude_settings);
            }
        }
    }

    fn add_fault(&mut self, Fault { error, loses }: Fault, is_in_claude_settings: bool) {
        if loses != Loss::NoGuard {
            let claude_runs_it = loses == Loss::ClaudesGuard && is_in_claude_settings;
            self.set.lost_guards.push(LostGuard { why: error.to_string(), claude_runs_it });
        }
        self.errors.push(error);
    }

    /// What could not be loaded.
    pub fn errors(&self) -> &[ConfigError] {
        &self.errors
    }

    /// The hooks as they are now. Later additions do not change it.
    pub fn snapshot(&self) -> HookSet {
        self.set.clone()
    }
}

/// An unchanging list of hooks, cheap to clone. It can be stored, and run by another process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookSet {
    format: Format,
    hooks: Arc<Vec<Hook>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    lost_guards: Vec<LostGuard>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct LostGuard {
    why: String,
    claude_runs_it: bool,
}

impl HookSet {
    /// The hooks, in the order that they run.
    pub fn hooks(&self) -> &[Hook] {
        &self.hooks
    }

    /// The set less the hooks that were written in Claude Code's format. Run this one around an
    /// agent CLI that reads those files itself, or each of them would run twice.
    #[must_use]
    pub fn without_claude_hooks(mut self) -> Self {
        Arc::make_mut(&mut self.hooks).retain(|hook| hook.dialect == Dialect::Moorline);
        self.without_claude_settings()
    }

    /// The set less the hooks in the settings files that Claude Code reads and runs itself.
    #[must_use]
    pub fn without_claude_settings(mut self) -> Self {
        Arc::make_mut(&mut self.hooks).retain(|hook| !hook.is_in_claude_settings);
        self.lost_guards.retain(|guard| !guard.claude_runs_it);
        self
    }

    /// The set less the hooks that these settings files hold now. Give the files that a Claude Code is about to read:
    /// it runs those hooks itself, and knows nothing of the others, such as those of a folder above its own. Blocks.
    #[must_use]
    pub fn without_hooks_in(self, claude_settings: &[PathBuf]) -> Self {
        self.without_claudes(claude_settings, |_| true)
    }

    /// As [`without_hooks_in`](Self::without_hooks_in), for a Claude Code that starts in `folder` of a private copy. It
    /// cannot run a hook whose script the copy lacks, so those stay.
    #[must_use]
    pub fn without_hooks_in_copy(
        self,
        claude_settings: &[PathBuf],
        copy: &CopiedProject,
        folder: &Path,
    ) -> Self {
        let original = copy.in_original(folder);
        self.without_claudes(claude_settings, |hook| {
            copy_has_scripts(&hook.command, &original, folder)
        })
    }

    fn without_claudes(
        mut self,
        claude_settings: &[PathBuf],
        can_run: impl Fn(&Hook) -> bool,
    ) -> Self {
        let mut read_by_claude = HookRegistry::new();
        for file in claude_settings {
            read_by_claude.load(file, Origin::User);
        }
        let read_by_claude = read_by_claude.set;
        Arc::make_mut(&mut self.hooks).retain(|hook| {
            let is_for_its_folder = hook.is_in_claude_settings && hook.project.is_none();
            let is_left_to_claude = is_for_its_folder
                && read_by_claude.hooks.iter().any(|its| its.does_the_same_as(hook))
                && can_run(hook);
            // Claude Code skips a misspelt guard in silence, so it stays here to be reported.
            !is_left_to_claude || misspelling(hook).is_some()
        });
        // Guards that only Claude Code can run are known here by their number alone.
        let only_for_claude =
            |set: &Self| set.lost_guards.iter().filter(|it| it.claude_runs_it).count();
        if only_for_claude(&read_by_claude) >= only_for_claude(&self) {
            self.lost_guards.retain(|guard| !guard.claude_runs_it);
        }
        self
    }

    /// As [`without_claude_settings`](Self::without_claude_settings), but with those that can stop a prompt or a call.
    /// That is for a Claude Code which passes on neither their reasons nor their wish that a person be asked.
    #[must_use]
    pub fn with_only_guards_of_claude_settings(mut self) -> Self {
        Arc::make_mut(&mut self.hooks).retain(|hook| {
            !hook.is_in_claude_settings || (hook.event.is_guard() && !hook.is_in_background())
        });
        self
    }

    /// The hooks that must be waited for, and those that asked to run in the background.
    pub fn split_background(&self) -> (Self, Self) {
        let (background, awaited): (Vec<_>, Vec<_>) =
            self.hooks.iter().cloned().partition(Hook::is_in_background);
        (
            Self { hooks: awaited.into(), ..self.clone() },
            Self { hooks: background.into(), ..Self::default() },
        )
    }

    /// For each guard that could not be loaded, why not. No call should run while there is one.
    pub fn lost_guards(&self) -> impl Iterator<Item = &str> {
        self.lost_guards.iter().map(|guard| &*guard.why)
    }

    /// For each guard whose matcher misspells a built-in tool, and which would so never run, what is wrong.
    pub fn misspelt_guards(&self) -> impl Iterator<Item = String> {
        self.hooks.iter().filter_map(misspelling)
    }
}

/// What is wrong with a guard whose matcher misspells a tool.
fn misspelling(hook: &Hook) -> Option<String> {
    let matcher = hook.matcher.as_ref().filter(|_| hook.event == HookEvent::BeforeTool)?;
    let (typed, meant) = matcher.misspelling(hook.dialect != Dialect::Moorline)?;
    Some(format!(
        "hook `{}` matches `{typed}`, which is no tool; did you mean `{meant}`?",
        hook.name
    ))
}

/// The version of a stored set. Any other than 1 fails to deserialise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
struct Format;

impl TryFrom<u32> for Format {
    type Error = String;

    fn try_from(number: u32) -> Result<Self, String> {
        (number == 1).then_some(Self).ok_or_else(|| format!("hook format {number} is unknown"))
    }
}

impl From<Format> for u32 {
    fn from(_: Format) -> Self {
        1
    }
}
