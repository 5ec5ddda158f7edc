//! From a task's options to the backend that runs it.

#[cfg(feature = "subprocess")]
mod agent_cli;
#[cfg(feature = "http")]
mod http;
#[cfg(not(all(feature = "http", feature = "subprocess")))]
mod left_out;

use std::{collections::BTreeMap, path::Path, sync::Arc};

use moorline_backend::{AgentBackend, SessionSpec};
use moorline_engine::TaskOptions;

use crate::{BackendKind, Error, Settings, stack::EngineConfig, task_settings::TaskSettings};

pub(crate) struct Backends {
    config: Arc<EngineConfig>,
    /// The backends that the program gave the builder, by the name of their agent.
    own: BTreeMap<String, Arc<dyn AgentBackend>>,
    #[cfg(feature = "http")]
    http: http::Endpoints,
    #[cfg(feature = "subprocess")]
    pub(crate) pool: parking_lot::Mutex<moorline_backend_subprocess::AgentPool>,
}

impl Backends {
    pub(crate) fn new(
        config: Arc<EngineConfig>,
        own: BTreeMap<String, Arc<dyn AgentBackend>>,
    ) -> Self {
        Self {
            config,
            own,
            #[cfg(feature = "http")]
            http: http::Endpoints::default(),
            #[cfg(feature = "subprocess")]
            pool: Default::default(),
        }
    }

    /// The program's own backend for the agent that these settings name.
    pub(crate) fn own(&self, settings: &Settings) -> Option<&Arc<dyn AgentBackend>> {
        self.of_agent(settings.agent.as_ref()?)
    }

    pub(crate) fn of_agent(&self, name: &str) -> Option<&Arc<dyn AgentBackend>> {
        self.own.get(name)
    }

    pub(crate) fn build(&self, task: &TaskSettings) -> Result<Arc<dyn AgentBackend>, Error> {
        match task.settings.backend_kind() {
            _ if task.needs.backend => self.own(&task.settings).cloned().ok_or_else(|| {
                Error::Invalid(
                    "the task's agent is a backend of the program that spawned it".into(),
                )
            }),
            BackendKind::Http => self.build_http(task),
            _ => self.build_agent(task, None),
        }
    }

    /// Refuses, before a task is stored, settings that its backend would ignore or reject.
    pub(crate) fn check(
        &self,
        workspace: &Path,
        options: &TaskOptions,
        task: &TaskSettings,
    ) -> Result<(), Error> {
        let is_agent_cli = task.settings.backend_kind() != BackendKind::Http;
        if !is_agent_cli && task.settings.agent_command.is_some() {
            return Err(Error::Invalid(
                "--agent-command needs --backend claude, codex, gemini or acp".into(),
            ));
        }
        let backend = self.build(task)?;
        if is_agent_cli {
            self.check_agent(backend.name(), task)?;
        }
        if options.cost_budget.is_some() && !task.needs.backend {
            require_price(&task.settings)?;
        }
        let mut spec = SessionSpec::new("check", workspace).with_prompt("check");
        spec.model = options.model.clone();
        spec.effort = options.effort.clone();
        spec.system_prompt = options.system_prompt.clone();
        spec.capability = options.capability.unwrap_or_default();
        spec.approval = options.approve;
        spec.questions = options.questions;
        spec.metered = options.cost_budget.is_some();
        spec.output_schema = options.output_schema.clone();
        spec.guard = self.config.additions.policy.clone();
        spec.check(&*backend).map_err(|error| Error::Invalid(error.to_string()))
    }

    /// Where a subprocess agent is pointed, if anywhere.
    pub(crate) fn agent_base_url(&self, task: &TaskSettings) -> Option<String> {
        let from_environment = self.config.environment.get("MOORLINE_BASE_URL");
        let flag = task.settings.base_url.clone().filter(|_| !task.base_url_yields);
        flag.or(from_environment).or(task.settings.base_url.clone())
    }
}

/// Refuses a budget on a model with no known price. An agent CLI with no model, or an alias such as `sonnet`, passes:
/// only its first request shows the real model, and the task stops there if that has no price.
fn require_price(settings: &Settings) -> Result<(), Error> {
    let (model, prices) = (settings.model.as_deref().unwrap_or_default(), settings.price_list());
    let is_priced = match (settings.backend_kind(), settings.provider) {
        // A ChatGPT subscription pays for these requests, so list prices do not apply.
        (BackendKind::Http, Some(crate::http::Provider::Codex)) => prices.is_own(model),
        (BackendKind::Http, _) => prices.get(model).is_some(),
        _ => prices.get(model).is_some() || !model.contains(|c: char| c.is_ascii_digit()),
    };
    if is_priced {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "a cost budget needs a price, and none is known for `{model}`; put `prices.\"{model}\" = {{ input = 3, output = 15 }}`, in dollars for a million tokens, in config.toml"
    )))
}

/// Whether the agent's program is claude-agent-acp, which runs the hooks in Claude Code's settings itself.
pub(crate) fn is_claude_over_acp(settings: &Settings) -> bool {
    let words = settings.agent_command.as_deref().and_then(shlex::split).unwrap_or_default();
    let names = words.iter().filter(|word| !word.starts_with('-') && !word.contains('='));
    let program = names
        .filter_map(|word| word.rsplit('/').next()?.split('@').next())
        .find(|name| !["env", "npx", "bunx"].contains(name));
    settings.backend_kind() == BackendKind::Acp && program == Some("claude-agent-acp")
}
