use std::sync::{Arc, OnceLock};
use std::time::Duration;

use moorline_backend::{
    AgentBackend, AgentSession, BackendError, Feature, Features, History, Price, PriceList,
    SessionSpec, Usage, async_trait,
};
use serde::{Deserialize, Serialize};

use crate::catalog::CatalogCache;
use crate::network::is_local;
use crate::{Endpoint, RetryPolicy, session, transcript};

const IDLE_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// A model on a CPU may read a long prompt for many minutes before it sends anything.
const LOCAL_IDLE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Runs the tool loop against a model provider. Clones share one connection pool.
#[derive(Clone, Debug)]
pub struct HttpBackend {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) retry: RetryPolicy,
    pub(crate) idle_timeout: Duration,
    pub(crate) max_output_tokens: Option<u32>,
    pub(crate) context_window: Option<u32>,
    pub(crate) catalog: Arc<CatalogCache>,
    prices: Option<Prices>,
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

impl HttpBackend {
    /// A backend for this endpoint. Nothing is opened or loaded until the first request.
    pub fn new(endpoint: Endpoint) -> Self {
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

    /// Sets how failed requests are repeated.
    #[must_use]
    pub fn with_retry(self, retry: RetryPolicy) -> Self {
        Self { retry, ..self }
    }

    /// Sets how long the provider may send nothing before the request is retried. The default is
    /// five minutes, or thirty for a server on this machine or a private network.
    #[must_use]
    pub fn with_idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// Limits the length of each reply. By default the provider decides, or on Anthropic, where a
    /// limit is required, it is 32,000, and 64,000 at high efforts. Codex takes no limit.
    #[must_use]
    pub fn with_max_output_tokens(self, limit: u32) -> Self {
        Self { max_output_tokens: Some(limit), ..self }
    }

    /// Says how many tokens the model's context holds, so that a conversation is compacted before
    /// it overflows and not after. Codex reports this itself.
    #[must_use]
    pub fn with_context_window(self, tokens: u32) -> Self {
        Self { context_window: Some(tokens), ..self }
    }

    /// Sets what tokens cost, in place of the [vendors' prices](PriceList::vendors).
    #[must_use]
    pub fn with_prices(self, prices: Prices) -> Self {
        Self { prices: Some(prices), ..self }
    }

    /// Where requests go.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub(crate) fn client(&self) -> Result<&reqwest::Client, String> {
        if let Some(client) = self.client.0.get() {
            return Ok(client);
        }
        let client = self.endpoint.proxies.client(&self.endpoint.url)?;
        Ok(self.client.0.get_or_init(|| client))
    }

    /// Of one request. A Codex sign-in pays by subscription, so no vendor's price applies to it.
    pub(crate) fn cost(&self, model: &str, usage: Usage) -> Option<f64> {
        let is_paid_by_token = self.endpoint().provider() != crate::Provider::Codex;
        let listed = || PriceList::vendors().get(model).filter(|_| is_paid_by_token);
        Some(self.prices.map(Price::from).or_else(listed)?.cost_of_request(usage, 0))
    }
}

#[async_trait]
impl AgentBackend for HttpBackend {
    fn name(&self) -> &str {
        "http"
    }

    fn features(&self) -> Features {
        Features::of([
            Feature::Streaming,
            Feature::Resume,
            Feature::Steering,
            Feature::Approvals,
            Feature::HostTools,
            Feature::AddedTools,
            Feature::Questions,
            Feature::Metering,
            Feature::Guard,
            Feature::Model,
            Feature::Effort,
            Feature::AppendSystemPrompt,
            Feature::ReplaceSystemPrompt,
            Feature::Capability,
            Feature::OutputSchema,
            Feature::Images,
        ])
    }

    async fn start(&self, spec: SessionSpec) -> Result<Box<dyn AgentSession>, BackendError> {
        spec.check(self)?;
        Ok(Box::new(session::Session::new(self.clone(), spec)?))
    }

    fn shorten(&self, history: &mut History) {
        transcript::shorten(history);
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
