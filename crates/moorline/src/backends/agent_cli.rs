//! The agent CLIs, for a task's settings.

use std::sync::Arc;

use moorline_backend::{Action, AgentBackend};
use moorline_backend_subprocess::{
    Acp, AgentPool, Claude, Codex, Gemini, Probe, SubprocessBackend,
};
use moorline_process::SandboxPolicy;
use moorline_workspace::SandboxMode;

use super::Backends;
use crate::{BackendKind, Error, Moorline, Settings, task_settings::TaskSettings};

impl Backends {
    pub(crate) fn build_agent(
        &self,
        task: &TaskSettings,
        sandbox: Option<SandboxPolicy>,
    ) -> Result<Arc<dyn AgentBackend>, Error> {
        let mut backend = self.subprocess(task)?;
        if let Some(sandbox) = sandbox {
            backend = backend.with_sandbox(sandbox);
        }
        Ok(Arc::new(backend))
    }

    /// The hosts that a confined agent must reach although the task closes the network.
    pub(crate) fn provider_hosts(&self, task: &TaskSettings) -> Result<Vec<String>, Error> {
        if !task.settings.confines_agent() || !task.settings.closes_network() {
            return Ok(Vec::new());
        }
        let hosts = self.subprocess(task)?.provider_hosts();
        if hosts.is_empty() && task.settings.allow_host.is_empty() {
            let advice = "with --no-network this agent cannot reach its model; give --base-url, or name its provider with --allow-host";
            return Err(Error::Invalid(advice.into()));
        }
        Ok(hosts)
    }

    pub(super) fn check_agent(&self, backend: &str, task: &TaskSettings) -> Result<(), Error> {
        check_agent_flags(backend, task)?;
        if task.settings.cost_budget.is_some() && !self.may_have_gateway(task) {
            let why = "a cost budget needs an API key: with the agent's own sign-in its requests cannot be counted";
            return Err(Error::Invalid(why.into()));
        }
        self.provider_hosts(task).map(drop)
    }

    /// Whether there seems to be an API key, without which no gateway can count requests. The backend checks again
    /// when it starts the agent.
    fn may_have_gateway(&self, task: &TaskSettings) -> bool {
        let vendors_keys: &[&str] = match task.settings.backend_kind() {
            BackendKind::Claude => &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"],
            BackendKind::Codex => &["CODEX_API_KEY", "OPENAI_API_KEY"],
            BackendKind::Gemini => &["GEMINI_API_KEY"],
            _ => return true,
        };
        let is_set = |name: &&str| {
            self.config.environment.get_for(task.settings.agent.as_deref(), name).is_some()
        };
        self.agent_base_url(task).is_some()
            || vendors_keys.iter().chain(&["MOORLINE_API_KEY"]).any(is_set)
    }

    fn subprocess(&self, task: &TaskSettings) -> Result<SubprocessBackend, Error> {
        let environment = &self.config.environment;
        let backend = match task.settings.backend_kind() {
            BackendKind::Http => {
                return Err(Error::Invalid("the http backend runs no program".into()));
            }
            BackendKind::Claude => SubprocessBackend::new(Claude),
            BackendKind::Codex => SubprocessBackend::new(Codex),
            BackendKind::Gemini => SubprocessBackend::new(Gemini),
            BackendKind::Acp => SubprocessBackend::new(Acp),
        };
        let mut backend = backend
            .with_environment(environment.iter())
            .with_prices(task.settings.price_list())
            .with_pool(
                task.kept
                    .as_ref()
                    .map_or_else(|| self.pool.lock().clone(), |kept| kept.agents.clone()),
            )
            .with_shell(!task.settings.no_shell)
            .with_agent_sandbox(task.settings.sandbox_mode() != SandboxMode::Off);
        if let Some(line) = &task.settings.agent_command {
            let words = shlex::split(line).filter(|words| !words.is_empty()).ok_or_else(|| {
                Error::Invalid("--agent-command is empty or has an unclosed quote".into())
            })?;
            backend = backend.with_command(words);
        }
        if let Some(url) = self.agent_base_url(task) {
            // Agents take a bad address for an outage, and retry it for minutes.
            #[cfg(feature = "http")]
            crate::http::Endpoint::new(crate::http::Provider::Chat, &url)?;
            backend = backend.with_base_url(url.trim());
        }
        if let Some(key) = environment.get_for(task.settings.agent.as_deref(), "MOORLINE_API_KEY") {
            backend = backend.with_api_key(key.trim());
        }
        if let Some(retries) = task.settings.max_retries {
            backend = backend.with_max_retries(retries);
        }
        Ok(backend)
    }
}

/// Refuses the settings that an agent CLI would ignore, because it runs its own tools and talks to its provider itself.
fn check_agent_flags(backend: &str, task: &TaskSettings) -> Result<(), Error> {
    if task.settings.backend_kind() == BackendKind::Acp && task.settings.agent_command.is_none() {
        let advice = "--backend acp needs --agent-command, such as --agent-command 'gemini --acp'";
        return Err(Error::Invalid(advice.into()));
    }
    // This is only an early refusal. The backend checks again once the agent has said who it is.
    let is_known_to_ask =
        |command: &String| ["opencode", "claude-agent-acp"].iter().any(|it| command.contains(it));
    let reads_unasked = task.settings.backend_kind() == BackendKind::Acp
        && !task.settings.agent_command.as_ref().is_some_and(is_known_to_ask);
    let is_bare = task.settings.sandbox_mode() == SandboxMode::Off;
    let flags = [
        (
            "an ask or deny rule on reading with this agent, which may read without asking",
            reads_unasked && task.settings.rules(&[]).is_aimed_at(&Action::search([""; 0])),
        ),
        ("--provider", task.settings.provider.is_some()),
        ("--context-window", task.settings.context_window.is_some()),
        ("--max-output-tokens", task.settings.max_output_tokens.is_some()),
        ("--allow-write with --sandbox off", is_bare && !task.settings.allow_write.is_empty()),
        ("--no-network with --sandbox off", is_bare && task.settings.no_network),
    ];
    match flags.into_iter().find(|(_, is_set)| *is_set) {
        Some((flag, _)) => {
            Err(Error::Invalid(format!("the {backend} backend does not support {flag}")))
        }
        None => Ok(()),
    }
}

impl Moorline {
    /// Sets the pool that keeps agent CLIs between turns. The default keeps one only while its task is being driven.
    pub fn keep_agents_in(&self, pool: AgentPool) {
        *self.backends.pool.lock() = pool;
    }

    /// Looks for a subprocess backend's program, under the user's `agent-command` if that is their backend.
    ///
    /// # Errors
    /// For [`BackendKind::Http`], or a malformed command or base URL. A missing program is in the [`Probe`].
    pub async fn probe_agent(&self, backend: BackendKind) -> Result<Probe, Error> {
        let user = self.user_settings();
        let agent_command = user.agent_command.clone().filter(|_| user.backend == Some(backend));
        let settings = Settings { backend: Some(backend), agent_command, ..Settings::default() };
        let agent =
            self.backends.subprocess(&TaskSettings { settings, ..TaskSettings::default() })?;
        Ok(agent.probe().await)
    }
}
