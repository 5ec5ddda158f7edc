//! The http backend, for a task's settings.

use std::{collections::HashMap, sync::Arc};

use moorline_backend::AgentBackend;
use moorline_backend_http::{
    CodexAuth, Endpoint, EndpointSettings, HttpBackend, Provider, RetryPolicy, SelectError,
};
use parking_lot::Mutex;

use super::Backends;
use crate::{Error, Moorline, Settings, task_settings::TaskSettings};

/// Past this many endpoints, the idle connections of all are let go.
const MAX_CACHED: usize = 64;
const CODEX_TOKEN_FILE: &str = "codex-auth.json";

/// The backends built so far, kept so that the tasks of one process share connections.
pub(super) type Endpoints = Mutex<HashMap<EndpointKey, HttpBackend>>;

#[derive(PartialEq, Eq, Hash)]
pub(super) struct EndpointKey {
    provider: Provider,
    base_url: Option<String>,
    model: String,
    /// The named agent, which may have a key and headers of its own.
    agent: Option<String>,
}

impl Backends {
    pub(super) fn build_http(&self, task: &TaskSettings) -> Result<Arc<dyn AgentBackend>, Error> {
        let endpoint = self.endpoint(task)?;
        let key = EndpointKey {
            provider: endpoint.provider(),
            base_url: endpoint.chosen_base_url().map(str::to_owned),
            model: endpoint.model().to_owned(),
            agent: task.settings.agent.clone(),
        };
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
        Ok(Arc::new(backend))
    }

    /// Puts what the environment has chosen into the settings. Gives the error if this process has no provider or key.
    pub(crate) fn pin_http(&self, task: &mut TaskSettings) -> Result<Option<SelectError>, Error> {
        match self.endpoint(task) {
            Ok(endpoint) => {
                task.settings.provider = Some(endpoint.provider());
                task.settings.base_url = endpoint.chosen_base_url().map(str::to_owned);
                task.settings.model = Some(endpoint.model().to_owned());
                Ok(None)
            }
            Err(
                missing @ (SelectError::NoProvider
                | SelectError::NoBaseUrl
                | SelectError::NoKey { .. }),
            ) => Ok(Some(missing)),
            Err(error) => Err(error.into()),
        }
    }

    fn endpoint(&self, task: &TaskSettings) -> Result<Endpoint, SelectError> {
        let (user, agent) = (&self.config.user_settings, task.settings.agent.as_deref());
        let table = agent.and_then(|name| user.agents.get(name));
        // The user's own address and headers are not for a provider that an agent has in their place.
        let own_provider = table.filter(|table| table.names_another_provider_than(user));
        let mut settings = EndpointSettings::default();
        settings.provider = task.settings.provider;
        settings.base_url = task.settings.base_url.clone().filter(|_| !task.base_url_yields);
        settings.configured_base_url =
            task.settings.base_url.clone().or(own_provider.unwrap_or(user).base_url.clone());
        settings.model = task.settings.model.clone();
        settings.codex_token_file = Some(self.config.data_dir.join(CODEX_TOKEN_FILE));
        let mut endpoint =
            Endpoint::select(&settings, |name| self.config.environment.get_for(agent, name))?;
        let mut headers = own_provider.unwrap_or(user).headers.0.clone();
        headers.extend(table.into_iter().flat_map(|table| table.headers.0.clone()));
        for (name, value) in &headers {
            endpoint = endpoint.with_header(name, value)?;
        }
        Ok(endpoint)
    }
}

impl Moorline {
    /// The endpoint that the http backend uses when no flag says otherwise. Nothing is sent to it.
    ///
    /// # Errors
    /// If no provider or key is set, or the base URL or a header is malformed.
    pub fn default_endpoint(&self) -> Result<Endpoint, Error> {
        // The backends know the user's base URL already, as one that the environment may correct.
        let settings = Settings { base_url: None, ..self.user_settings().clone() };
        Ok(self.backends.endpoint(&TaskSettings { settings, ..TaskSettings::default() })?)
    }

    /// The sign-in that `--provider codex` uses.
    ///
    /// # Errors
    /// If a variable that names the sign-in's server or a proxy is malformed.
    pub fn codex_auth(&self) -> Result<CodexAuth, Error> {
        Ok(CodexAuth::from_env(self.data_dir().join(CODEX_TOKEN_FILE), |name| {
            self.environment().get(name)
        })?)
    }
}
