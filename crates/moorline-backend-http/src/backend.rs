//! The backend and its builder methods.

use std::time::Duration;

use moorline_backend::{
    AgentBackend, AgentSession, BackendError, Feature, Features, History, SessionSpec, async_trait,
};

use crate::config::{Config, Prices};
use crate::endpoint::Endpoint;
use crate::retry::RetryPolicy;
use crate::{session, transcript};

/// Runs the tool loop against a model provider. Clones share one connection pool.
#[derive(Clone, Debug)]
pub struct HttpBackend {
    config: Config,
}

impl HttpBackend {
    /// A backend for this endpoint. Nothing is opened or loaded until the first request.
    pub fn new(endpoint: Endpoint) -> Self {
        Self { config: Config::new(endpoint) }
    }

    /// Sets how failed requests are repeated.
    #[must_use]
    pub fn with_retry(mut self, retry: RetryPolicy) -> Self {
        self.config.retry = retry;
        self
    }

    /// Sets how long the provider may send nothing before the request is retried. The default is
    /// five minutes, or thirty for a server on this machine or a private network.
    #[must_use]
    pub fn with_idle_timeout(mut self, idle_timeout: Duration) -> Self {
        self.config.idle_timeout = idle_timeout;
        self
    }

    /// Limits the length of each reply. By default the provider decides, or on Anthropic, where a
    /// limit is required, it is 32,000, and 64,000 at high efforts. Codex takes no limit.
    #[must_use]
    pub fn with_max_output_tokens(mut self, limit: u32) -> Self {
        self.config.max_output_tokens = Some(limit);
        self
    }

    /// Says how many tokens the model's context holds, so that a conversation is compacted before
    /// it overflows and not after. Codex reports this itself.
    #[must_use]
    pub fn with_context_window(mut self, tokens: u32) -> Self {
        self.config.context_window = Some(tokens);
        self
    }

    /// Sets what tokens cost, in place of the [vendors' prices](moorline_backend::PriceList::vendors).
    #[must_use]
    pub fn with_prices(mut self, prices: Prices) -> Self {
        self.config.prices = Some(prices);
        self
    }

    /// Where requests go.
    pub fn endpoint(&self) -> &Endpoint {
        &self.config.endpoint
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
        Ok(Box::new(session::HttpSession::new(self.config.clone(), spec)?))
    }

    fn shorten(&self, history: &mut History) {
        transcript::shorten(history);
    }
}
