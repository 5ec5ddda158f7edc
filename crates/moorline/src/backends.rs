//! From a task's options to the backend that runs it.

use std::{collections::HashMap, path::Path, sync::Arc};

use moorline_backend::{Action, AgentBackend, SessionSpec};
use moorline_backend_http::{Endpoint, HttpBackend, Provider, RetryPolicy, SelectError};
use moorline_backend_subprocess::{
    Acp, AgentPool, Claude, Codex, Gemini, Probe, SubprocessBackend,
};
use moorline_engine::TaskOptions;
use moorline_process::SandboxPolicy;
use moorline_workspace::SandboxMode;
use parking_lot::Mutex;

use crate::{
    BackendKind, Error, Moorline, Settings, settings::Headers, stack::Places, stored::TaskSettings,
};

/// Past this many endpoints, the idle connections of all are let go.
const MAX_CACHED: usize = 64;

type EndpointKey = (Provider, Option<String>, String);

pub(crate) struct Backends {
    places: Arc<Places>,
    configured_base_url: Option<String>,
    headers: Headers,
    /// So that the tasks of one process share connections.
    http: Mutex<HashMap<EndpointKey, HttpBackend>>,
    pub(crate) pool: Mutex<AgentPool>,
}

impl Backends {
    pub(crate) fn new(places: Arc<Places>, user: &Settings) -> Self {
        let (configured_base_url, headers) = (user.base_url.clone(), user.headers.clone());
        Self {
            places,
            configured_base_url,
            headers,
            http: Mutex::default(),
            pool: Mutex::default(),
        }
    }

    pub(crate) fn build(&self, task: &TaskSettings) -> Result<Arc<dyn AgentBackend>, Error> {
        Ok(match self.subprocess(task)? {
            Some(backend) => Arc::new(backend),
            None => Arc::new(self.http(task)?),
        })
    }

    /// As [`build`](Self::build), for an agent CLI in a sandbox.
    pub(crate) fn build_confined(
        &self,
        task: &TaskSettings,
        policy: SandboxPolicy,
    ) -> Result<Arc<dyn AgentBackend>, Error> {
        let backend = self.subprocess(task)?;
        let backend = backend.ok_or(Error::Invalid("the http backend runs no program".into()))?;
        Ok(Arc::new(backend.with_sandbox(policy)))
    }

    /// The hosts that a confined agent must reach although the task closes the network.
    pub(crate) fn provider_hosts(&self, task: &TaskSettings) -> Result<Vec<String>, Error> {
        let is_closed = task.settings.confines_agent() && task.settings.closes_network();
        let Some(backend) = self.subprocess(task)?.filter(|_| is_closed) else {
            return Ok(Vec::new());
        };
        let hosts = backend.provider_hosts();
        if hosts.is_empty() && task.settings.allow_host.is_empty() {
            let advice = "with --no-network this agent cannot reach its model; give --base-url, or name its provider with --allow-host";
            return Err(Error::Invalid(advice.into()));
        }
        Ok(hosts)
    }

    /// Refuses, before a task is stored, settings that its backend would ignore or reject.
    pub(crate) fn check(
        &self,
        workspace: &Path,
        options: &TaskOptions,
        task: &TaskSettings,
    ) -> Result<(), Error> {
        if task.settings.backend_kind() == BackendKind::Http
            && task.settings.agent_command.is_some()
        {
            return Err(Error::Invalid(
                "--agent-command needs --backend claude, codex, gemini or acp".into(),
            ));
        }
        let backend = self.build(task)?;
        if task.settings.backend_kind() != BackendKind::Http {
            check_agent_flags(backend.name(), task)?;
            self.provider_hosts(task)?;
        }
        let mut spec = SessionSpec::new("check", workspace).with_prompt("check");
        spec.model = options.model.clone();
        spec.effort = options.effort.clone();
        spec.system_prompt = options.system_prompt.clone();
        spec.capability = options.capability.unwrap_or_default();
        spec.approval = options.approve;
        spec.questions = options.questions;
        spec.output_schema = options.output_schema.clone();
        spec.check(&*backend).map_err(|error| Error::Invalid(error.to_string()))
    }

    /// `None` for the http backend.
    fn subprocess(&self, task: &TaskSettings) -> Result<Option<SubprocessBackend>, Error> {
        let environment = &self.places.environment;
        let backend = match task.settings.backend_kind() {
            BackendKind::Http => return Ok(None),
            BackendKind::Claude => SubprocessBackend::new(Claude),
            BackendKind::Codex => SubprocessBackend::new(Codex),
            BackendKind::Gemini => SubprocessBackend::new(Gemini),
            BackendKind::Acp => SubprocessBackend::new(Acp),
        };
        let mut backend = backend
            .with_environment(environment.iter())
            .with_prices(task.settings.price_list())
            .with_pool(self.pool.lock().clone())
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
            Endpoint::new(Provider::Chat, &url)?;
            backend = backend.with_base_url(url.trim());
        }
        if let Some(key) = environment.get("MOORLINE_API_KEY") {
            backend = backend.with_api_key(key.trim());
        }
        if let Some(retries) = task.settings.max_retries {
            backend = backend.with_max_retries(retries);
        }
        Ok(Some(backend))
    }

    pub(crate) fn endpoint(&self, task: &TaskSettings) -> Result<Endpoint, SelectError> {
        let mut settings = moorline_backend_http::EndpointSettings::default();
        settings.provider = task.settings.provider;
        settings.base_url = task.settings.base_url.clone().filter(|_| !task.base_url_yields);
        settings.configured_base_url =
            task.settings.base_url.clone().or(self.configured_base_url.clone());
        settings.model = task.settings.model.clone();
        settings.codex_token_file = Some(self.places.codex_token_file());
        let mut endpoint = Endpoint::select(&settings, |name| self.places.environment.get(name))?;
        for (name, value) in &self.headers.0 {
            endpoint = endpoint.with_header(name, value)?;
        }
        Ok(endpoint)
    }

    /// Where a subprocess agent is pointed, if anywhere.
    pub(crate) fn agent_base_url(&self, task: &TaskSettings) -> Option<String> {
        let from_environment = self.places.environment.get("MOORLINE_BASE_URL");
        let flag = task.settings.base_url.clone().filter(|_| !task.base_url_yields);
        flag.or(from_environment).or(task.settings.base_url.clone())
    }

    fn http(&self, task: &TaskSettings) -> Result<HttpBackend, SelectError> {
        let endpoint = self.endpoint(task)?;
        let key = (
            endpoint.provider(),
            endpoint.chosen_base_url().map(str::to_owned),
            endpoint.model().to_owned(),
        );
        let mut cache = self.http.lock();
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        let mut backend = cache.entry(key).or_insert_with(|| HttpBackend::new(endpoint)).clone();
        if let Some(retries) = task.settings.max_retries {
            backend = backend.with_retry(RetryPolicy::default().with_max_retries(retries));
        }
        if let Some(tokens) = task.settings.context_window {
            backend = backend.with_context_window(tokens.get());
        }
        if let Some(tokens) = task.settings.max_output_tokens {
            backend = backend.with_max_output_tokens(tokens.get());
        }
        if let Some(prices) = task.settings.model_prices() {
            backend = backend.with_prices(prices);
        }
        Ok(backend)
    }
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

/// An agent runs its own tools, and chooses its own wire.
fn check_agent_flags(backend: &str, task: &TaskSettings) -> Result<(), Error> {
    if task.settings.backend_kind() == BackendKind::Acp && task.settings.agent_command.is_none() {
        let advice = "--backend acp needs --agent-command, such as --agent-command 'gemini --acp'";
        return Err(Error::Invalid(advice.into()));
    }
    // The backend finds out for itself once the agent has started.
    let is_known_to_ask =
        |command: &String| ["opencode", "claude-agent-acp"].iter().any(|it| command.contains(it));
    let reads_unasked = task.settings.backend_kind() == BackendKind::Acp
        && !task.settings.agent_command.as_ref().is_some_and(is_known_to_ask);
    let is_bare = task.settings.sandbox_mode() == SandboxMode::Off;
    let flags = [
        (
            "an ask or deny rule on reading with this agent, which may read without asking",
            reads_unasked && task.settings.rules().is_aimed_at(&Action::search([""; 0])),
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

    /// The endpoint that the http backend uses when no flag says otherwise. Nothing is sent to it.
    pub fn default_endpoint(&self) -> Result<Endpoint, Error> {
        // The backends know the user's base URL already, as one that the environment may correct.
        let settings = Settings { base_url: None, ..self.user_settings.clone() };
        Ok(self.backends.endpoint(&TaskSettings { settings, ..TaskSettings::default() })?)
    }

    /// Looks for a subprocess backend's program, under the user's `agent-command` if that is their backend.
    pub async fn probe_agent(&self, backend: BackendKind) -> Result<Probe, Error> {
        let user = &self.user_settings;
        let agent_command = user.agent_command.clone().filter(|_| user.backend == Some(backend));
        let settings = Settings { backend: Some(backend), agent_command, ..Settings::default() };
        let agent =
            self.backends.subprocess(&TaskSettings { settings, ..TaskSettings::default() })?;
        let agent = agent.ok_or(Error::Invalid("the http backend runs no program".into()))?;
        Ok(agent.probe().await)
    }
}
