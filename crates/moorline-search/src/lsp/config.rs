//! The settings of one language server, as `lsp.json` gives them.

use std::{collections::BTreeMap, fmt, path::Path, time::Duration};

use moorline_config::ConfigError;
use serde::Deserialize;
use serde_json::Value;

use crate::SearchError;

/// Those that are read, and then those of Claude Code's plugins that make no difference here.
const KNOWN_KEYS: [&str; 13] = [
    "command",
    "args",
    "env",
    "extensionToLanguage",
    "initializationOptions",
    "settings",
    "timeout_s",
    "transport",
    "workspaceFolder",
    "startupTimeout",
    "shutdownTimeout",
    "restartOnCrash",
    "maxRestarts",
];

/// How to start one language server, and which files it serves.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
#[must_use]
pub struct LanguageServerConfig {
    #[serde(skip)]
    pub(super) name: String,
    pub(super) command: String,
    #[serde(default)]
    pub(super) args: Vec<String>,
    #[serde(default)]
    pub(super) env: BTreeMap<String, String>,
    extension_to_language: BTreeMap<String, String>,
    #[serde(default)]
    pub(super) initialization_options: Value,
    #[serde(default)]
    pub(super) settings: Value,
    #[serde(rename = "timeout_s")]
    timeout_s: Option<u32>,
}

impl LanguageServerConfig {
    /// Reads a JSON object of servers by name, as in the `.lsp.json` of a Claude Code plugin. A
    /// missing file has none. A bad entry is an error of its own, and spoils no other. So is a key that is
    /// not known, and its entry is still used.
    pub fn load(path: &Path) -> Vec<Result<Self, ConfigError>> {
        let entries: BTreeMap<String, Value> = match moorline_config::read_json(path) {
            Ok(entries) => entries.unwrap_or_default(),
            Err(error) => return vec![Err(error)],
        };
        let mut unknown_keys = Vec::new();
        let parse = |(name, entry): (String, Value)| {
            let bad = |why: &dyn fmt::Display| {
                ConfigError::new(path, format!("language server `{name}`: {why}"))
            };
            let config = Self::deserialize(&entry).map_err(|error| bad(&error))?;
            if config.command.trim().is_empty() || config.extension_to_language.is_empty() {
                return Err(bad(&"`command` and `extensionToLanguage` cannot be empty"));
            }
            let keys = entry.as_object().into_iter().flat_map(|members| members.keys());
            let unknown = keys.filter(|key| !KNOWN_KEYS.contains(&key.as_str()));
            unknown_keys.extend(unknown.map(|key| Err(bad(&format_args!("unknown key `{key}`")))));
            Ok(Self { name, ..config })
        };
        let mut loaded =
            Vec::from_iter(entries.into_iter().filter(|(name, _)| name != "$schema").map(parse));
        loaded.append(&mut unknown_keys);
        loaded
    }

    /// Its name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn extensions(&self) -> impl Iterator<Item = &str> {
        self.extension_to_language.keys().map(|key| key.trim_start_matches(['*', '.']))
    }

    pub(super) fn language_of(&self, path: &Path) -> Option<&str> {
        let mut languages = self.extensions().zip(self.extension_to_language.values());
        let extension = path.extension()?;
        languages.find(|(served, _)| extension == *served).map(|(_, language)| &**language)
    }

    pub(super) fn error(&self, problem: impl Into<String>) -> SearchError {
        SearchError::Server { name: self.name.clone(), problem: problem.into() }
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_s.unwrap_or(60).into())
    }
}

impl fmt::Debug for LanguageServerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The rest may hold keys.
        f.debug_struct("LanguageServerConfig").field("name", &self.name).finish_non_exhaustive()
    }
}

#[test]
fn a_mistyped_key_is_named_and_its_server_is_still_used() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let entry = r#"{"command": "ty", "arg": ["server"], "extensionToLanguage": {".py": "python"}, "maxRestarts": 2}"#;
    std::fs::write(&file, format!(r#"{{"python": {entry}}}"#)).unwrap();
    let [Ok(server), Err(error)] = &LanguageServerConfig::load(file.path())[..] else {
        panic!("not one of each")
    };
    assert_eq!(server.name(), "python");
    assert!(error.to_string().contains("unknown key `arg`"), "{error}");
}
