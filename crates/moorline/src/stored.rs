//! This crate's part of a task's `options`, which the engine keeps for it unread.

use std::path::PathBuf;

use moorline_backend::SystemPrompt;
use moorline_backend_http::{Prices, Provider};
use moorline_engine::TaskOptions;
use moorline_workspace::SandboxMode;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{BackendKind, Error, Settings};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Wiring {
    pub(crate) backend: BackendKind,
    pub(crate) agent_command: Option<String>,
    pub(crate) provider: Option<Provider>,
    pub(crate) base_url: Option<String>,
    /// Set when no flag gave the base URL, so that a later process's environment may correct it.
    pub(crate) base_url_yields: bool,
    pub(crate) max_retries: Option<u32>,
    pub(crate) setup: Option<String>,
    pub(crate) prices: Option<Prices>,
    pub(crate) no_shell: bool,
    pub(crate) sandbox: SandboxMode,
    pub(crate) allow_write: Vec<PathBuf>,
    pub(crate) no_network: bool,
    pub(crate) allow_host: Vec<String>,
    /// Set for a served task, whose folder belongs to its server and not to it, so its files do not travel.
    pub(crate) files_stay: bool,
    /// What there was to say about the configuration at the spawn.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) notices: Vec<String>,
}

impl Wiring {
    pub(crate) fn of(options: &TaskOptions) -> Result<Self, Error> {
        let mut stored = options.provisioner.clone();
        stored.retain(|_, value| !value.is_null());
        serde_json::from_value(Value::Object(stored))
            .map_err(|error| Error::Invalid(format!("the task's options: {error}")))
    }

    pub(crate) fn store_in(&self, options: &mut TaskOptions) -> Result<(), Error> {
        let stored = serde_json::to_value(self).and_then(serde_json::from_value);
        options.provisioner = stored
            .map_err(|error| Error::Invalid(format!("the settings cannot be stored: {error}")))?;
        Ok(())
    }

    /// The settings that a task was spawned with, for one that continues it.
    pub(crate) fn into_settings(self, options: &TaskOptions) -> Settings {
        let (system_prompt, append_system_prompt) = match options.system_prompt.clone() {
            Some(SystemPrompt::Replace(text)) => (Some(text), None),
            Some(SystemPrompt::Append(text)) => (None, Some(text)),
            None => (None, None),
        };
        Settings {
            backend: Some(self.backend),
            agent_command: self.agent_command,
            provider: self.provider,
            base_url: self.base_url,
            model: options.model.clone(),
            effort: options.effort.clone(),
            system_prompt,
            append_system_prompt,
            max_retries: self.max_retries,
            setup: self.setup,
            deadline: options.deadline_ms.map(std::time::Duration::from_millis),
            tool_budget: options.tool_budget,
            token_budget: options.token_budget,
            approve: Some(options.approve),
            capability: options.capability,
            no_shell: self.no_shell,
            sandbox: Some(self.sandbox),
            allow_write: self.allow_write,
            no_network: self.no_network,
            allow_host: self.allow_host,
            ..Settings::default()
        }
    }
}
