//! From a task's options to the backend that runs it.

use std::{collections::HashMap, path::Path, sync::Arc};

use moorline_backend::{AgentBackend, SessionSpec};
use moorline_backend_http::{Endpoint, HttpBackend, Provider, RetryPolicy, SelectError};
use moorline_backend_subprocess::{Acp, Claude, Codex, Gemini, Probe, SubprocessBackend};
use moorline_engine::TaskOptions;
use moorline_workspace::SandboxMode;
use parking_lot::Mutex;

use crate::{BackendKind, Error, Moorline, stack::Places, stored::Wiring};

/// Past this many endpoints, the idle connections of all are let go.
const MAX_CACHED: usize = 64;

type EndpointKey = (Provider, Option<String>, String);

pub(crate) struct Backends {
    places: Arc<Places>,
    configured_base_url: Option<String>,
    /// So that the tasks of one process share connections.
    http: Mutex<HashMap<EndpointKey, HttpBackend>>,
}

impl Backends {
    pub(crate) fn new(places: Arc<Places>, configured_base_url: Option<String>) -> Self {
        Self { places, configured_base_url, http: Mutex::default() }
    }

    pub(crate) fn build(
        &self,
        options: &TaskOptions,
        wiring: &Wiring,
    ) -> Result<Arc<dyn AgentBackend>, Error> {
        Ok(match self.subprocess(wiring)? {
            Some(backend) => Arc::new(backend),
            None => Arc::new(self.http(options, wiring)?),
        })
    }

    /// Refuses, before a task is stored, settings that its backend would ignore or reject.
    pub(crate) fn check(
        &self,
        workspace: &Path,
        options: &TaskOptions,
        wiring: &Wiring,
    ) -> Result<(), Error> {
        if wiring.backend == BackendKind::Http && wiring.agent_command.is_some() {
            return Err(Error::Invalid(
                "--agent-command needs --backend claude, codex, gemini or acp".into(),
            ));
        }
        let backend = self.build(options, wiring)?;
        if wiring.backend != BackendKind::Http {
            check_agent_flags(backend.name(), wiring)?;
        }
        let mut spec = SessionSpec::new("check", workspace).with_prompt("check");
        spec.model = options.model.clone();
        spec.effort = options.effort.clone();
        spec.system_prompt = options.system_prompt.clone();
        spec.capability = options.capability.unwrap_or_default();
        spec.approval = options.approve;
        spec.output_schema = options.output_schema.clone();
        spec.check(&*backend).map_err(|error| Error::Invalid(error.to_string()))
    }

    /// `None` for the http backend.
    fn subprocess(&self, wiring: &Wiring) -> Result<Option<SubprocessBackend>, Error> {
        let environment = &self.places.environment;
        let backend = match wiring.backend {
            BackendKind::Http => return Ok(None),
            BackendKind::Claude => SubprocessBackend::new(Claude),
            BackendKind::Codex => SubprocessBackend::new(Codex),
            BackendKind::Gemini => SubprocessBackend::new(Gemini),
            BackendKind::Acp => SubprocessBackend::new(Acp),
        };
        let mut backend = backend
            .with_environment(environment.iter())
            .with_shell(!wiring.no_shell)
            .with_agent_sandbox(wiring.sandbox != SandboxMode::Off);
        if let Some(line) = &wiring.agent_command {
            let words = shlex::split(line).filter(|words| !words.is_empty()).ok_or_else(|| {
                Error::Invalid("--agent-command is empty or has an unclosed quote".into())
            })?;
            backend = backend.with_command(words);
        }
        if let Some(url) = self.agent_base_url(wiring) {
            // Agents take a bad address for an outage, and retry it for minutes.
            Endpoint::new(Provider::Chat, &url)?;
            backend = backend.with_base_url(url.trim());
        }
        if let Some(key) = environment.get("MOORLINE_API_KEY") {
            backend = backend.with_api_key(key.trim());
        }
        if let Some(retries) = wiring.max_retries {
            backend = backend.with_max_retries(retries);
        }
        Ok(Some(backend))
    }

    pub(crate) fn endpoint(
        &self,
        model: Option<&str>,
        wiring: &Wiring,
    ) -> Result<Endpoint, SelectError> {
        let mut settings = moorline_backend_http::EndpointSettings::default();
        settings.provider = wiring.provider;
        settings.base_url = wiring.base_url.clone().filter(|_| !wiring.base_url_yields);
        settings.configured_base_url = wiring.base_url.clone().or(self.configured_base_url.clone());
        settings.model = model.map(str::to_owned);
        settings.codex_token_file = Some(self.places.codex_token_file());
        Endpoint::select(&settings, |name| self.places.environment.get(name))
    }

    /// Where a subprocess agent is pointed, if anywhere.
    pub(crate) fn agent_base_url(&self, wiring: &Wiring) -> Option<String> {
        let from_environment = self.places.environment.get("MOORLINE_BASE_URL");
        let flag = wiring.base_url.clone().filter(|_| !wiring.base_url_yields);
        flag.or(from_environment).or(wiring.base_url.clone())
    }

    fn http(&self, options: &TaskOptions, wiring: &Wiring) -> Result<HttpBackend, SelectError> {
        let endpoint = self.endpoint(options.model.as_deref(), wiring)?;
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
        if let Some(retries) = wiring.max_retries {
            backend = backend.with_retry(RetryPolicy::default().with_max_retries(retries));
        }
        if let Some(prices) = wiring.prices {
            backend = backend.with_prices(prices);
        }
        Ok(backend)
    }
}

/// An agent runs its own tools, out of reach of our sandbox, and chooses its own wire.
fn check_agent_flags(backend: &str, wiring: &Wiring) -> Result<(), Error> {
    if wiring.backend == BackendKind::Acp && wiring.agent_command.is_none() {
        let advice = "--backend acp needs --agent-command, such as --agent-command 'gemini --acp'";
        return Err(Error::Invalid(advice.into()));
    }
    let flags = [
        ("--provider", wiring.provider.is_some()),
        ("--sandbox required", wiring.sandbox == SandboxMode::Required),
        ("--allow-write", !wiring.allow_write.is_empty()),
        ("--no-network", wiring.no_network),
    ];
    match flags.into_iter().find(|(_, is_set)| *is_set) {
        Some((flag, _)) => {
            Err(Error::Invalid(format!("the {backend} backend does not support {flag}")))
        }
        None => Ok(()),
    }
}

impl Moorline {
    /// The endpoint that the http backend uses when no flag says otherwise. Nothing is sent to it.
    #[doc(hidden)]
    pub fn default_endpoint(&self) -> Result<Endpoint, Error> {
        let wiring = Wiring { provider: self.user_settings.provider, ..Wiring::default() };
        Ok(self.backends.endpoint(self.user_settings.model.as_deref(), &wiring)?)
    }

    /// Looks for a subprocess backend's program, under the user's `agent-command` if that is their backend.
    #[doc(hidden)]
    pub async fn probe_agent(&self, backend: BackendKind) -> Result<Probe, Error> {
        let settings = &self.user_settings;
        let agent_command =
            settings.agent_command.clone().filter(|_| settings.backend == Some(backend));
        let agent =
            self.backends.subprocess(&Wiring { backend, agent_command, ..Wiring::default() })?;
        let agent = agent.ok_or(Error::Invalid("the http backend runs no program".into()))?;
        Ok(agent.probe().await)
    }
}
