use std::{fs, io::ErrorKind, path::Path, sync::Arc};

use moorline_config::ConfigError;
use serde::{Deserialize, Serialize};

use crate::{Hook, Origin, file, hook::Dialect};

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

    fn load_source(&mut self, source: &Path, origin: Origin, plugin: Option<&Path>) {
        let mut files: Vec<_> = match fs::read_dir(source) {
            Ok(entries) => entries
                .filter_map(|entry| Some(entry.ok()?.path()))
                .filter(|path| path.extension().is_some_and(|extension| extension == "json"))
                .collect(),
            Err(error) if error.kind() == ErrorKind::NotFound => return,
            Err(error) if error.kind() == ErrorKind::NotADirectory => vec![source.to_owned()],
            Err(error) => return self.errors.push(ConfigError::new(source, error)),
        };
        files.sort();
        for path in files {
            for hook in file::read(&path, &mut self.errors) {
                self.add(Hook { origin, plugin: plugin.map(Path::to_owned), ..hook });
            }
        }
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
}

impl HookSet {
    /// The hooks, in the order that they run.
    pub fn hooks(&self) -> &[Hook] {
        &self.hooks
    }

    /// The set less the hooks written for Claude Code, for an agent that reads those itself.
    #[must_use]
    #[doc(hidden)]
    pub fn without_claude_hooks(mut self) -> Self {
        Arc::make_mut(&mut self.hooks).retain(|hook| hook.dialect == Dialect::Moorline);
        self
    }
}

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
