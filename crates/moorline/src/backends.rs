//! From a task's options to the backend that runs it.

use std::{collections::HashMap, path::Path, sync::Arc};

use moorline_backend::AgentBackend;
use moorline_backend_http::{Endpoint, HttpBackend, Prices, Provider, RetryPolicy, SelectError};
use moorline_engine::TaskOptions;
use parking_lot::Mutex;

use crate::{BackendKind, Error, stack::Places, stored::Wiring};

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
        match wiring.backend {
            BackendKind::Http => Ok(Arc::new(self.http(options, wiring)?)),
            other => Err(Error::Invalid(format!("this build has no {other:?} backend"))),
        }
    }

    /// Refuses, before a task is stored, settings that its backend would ignore or reject.
    pub(crate) fn check(
        &self,
        _workspace: &Path,
        options: &TaskOptions,
        wiring: &Wiring,
    ) -> Result<(), Error> {
        if wiring.backend == BackendKind::Http && wiring.agent_command.is_some() {
            return Err(Error::Invalid(
                "--agent-command needs --backend claude, codex, gemini or acp".into(),
            ));
        }
        self.build(options, wiring).map(drop)
    }

    pub(crate) fn endpoint(
        &self,
        model: Option<&str>,
        wiring: &Wiring,
    ) -> Result<Endpoint, SelectError> {
        let mut settings = moorline_backend_http::Settings::default();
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
            let (read, write) = (
                prices.cache_read.unwrap_or(prices.input),
                prices.cache_write.unwrap_or(prices.input),
            );
            backend = backend
                .with_prices(Prices::new(prices.input, prices.output).with_cache(read, write));
        }
        Ok(backend)
    }
}
