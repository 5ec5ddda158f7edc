//! The settings, prices and connections that all sessions of one backend share.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use moorline_backend::{Price, PriceList, Usage};
use serde::{Deserialize, Serialize};

use crate::catalog::CatalogCache;
use crate::endpoint::Endpoint;
use crate::network::is_local;
use crate::provider::Provider;
use crate::retry::RetryPolicy;

const IDLE_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// A model on a CPU may read a long prompt for many minutes before it sends anything.
const LOCAL_IDLE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) retry: RetryPolicy,
    pub(crate) idle_timeout: Duration,
    pub(crate) max_output_tokens: Option<u32>,
    pub(crate) context_window: Option<u32>,
    pub(crate) catalog: Arc<CatalogCache>,
    pub(crate) prices: Option<Prices>,
    client: Arc<LazyClient>,
}

#[derive(Default)]
struct LazyClient(OnceLock<reqwest::Client>);

impl std::fmt::Debug for LazyClient {
    /// The client's own output names the proxy, which may hold a password.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}

impl Config {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        Self {
            idle_timeout: if is_local(&endpoint.url) { LOCAL_IDLE_TIMEOUT } else { IDLE_TIMEOUT },
            endpoint: Arc::new(endpoint),
            retry: RetryPolicy::default(),
            max_output_tokens: None,
            context_window: None,
            catalog: Arc::default(),
            prices: None,
            client: Arc::default(),
        }
    }

    pub(crate) fn client(&self) -> Result<&reqwest::Client, String> {
        if let Some(client) = self.client.0.get() {
            return Ok(client);
        }
        let client = self.endpoint.proxies.client(&self.endpoint.url)?;
        Ok(self.client.0.get_or_init(|| client))
    }

    /// The price of one request in US dollars, if it is known. A Codex sign-in pays by subscription, so no vendor's
    /// price applies to it.
    pub(crate) fn cost(&self, model: &str, usage: Usage) -> Option<f64> {
        let price = match self.prices {
            Some(own) => Price::from(own),
            None if self.endpoint.provider() == Provider::Codex => return None,
            None => PriceList::vendors().get(model)?,
        };
        Some(price.cost_of_request(usage, 0))
    }
}

/// US dollars for a million tokens. Cache tokens cost as much as other input unless priced.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
#[must_use]
pub struct Prices {
    input: f64,
    output: f64,
    #[serde(default, skip_serializing_if = "Option::is_none", alias = "cache_read")]
    cache_read: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none", alias = "cache_write")]
    cache_write: Option<f64>,
}

impl Prices {
    /// The prices of input and output.
    pub fn new(input: f64, output: f64) -> Self {
        Self { input, output, cache_read: None, cache_write: None }
    }

    /// Sets the prices of input read from, and written to, the prompt cache.
    pub fn with_cache(self, read: f64, write: f64) -> Self {
        Self { cache_read: Some(read), cache_write: Some(write), ..self }
    }

    /// Whether each is a number, and none is below zero.
    pub fn are_valid(self) -> bool {
        let rates = [Some(self.input), Some(self.output), self.cache_read, self.cache_write];
        rates.into_iter().flatten().all(|rate| rate.is_finite() && rate >= 0.0)
    }
}

impl From<Prices> for Price {
    fn from(Prices { input, output, cache_read, cache_write }: Prices) -> Self {
        Self::new(input, output)
            .with_cache(cache_read.unwrap_or(input), cache_write.unwrap_or(input))
    }
}
