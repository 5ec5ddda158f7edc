//! The server, its builder and its routes.

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    middleware,
    response::IntoResponse,
    routing::{any, get, post},
};
use moorline_engine::{Engine, TaskOptions};
use moorline_store::WorkspaceKey;
use prometheus::Registry;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    Review, a2a, access, mcp,
    service::{Config, Service},
};

/// Why a server could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ServerError {
    /// The registry already has metrics of these names.
    #[error("cannot register the server's metrics: {0}")]
    Metrics(#[from] prometheus::Error),
    /// The MCP peer broke the protocol.
    #[error("the MCP connection failed: {0}")]
    Mcp(String),
}

/// Settings for a [`Server`].
#[must_use]
pub struct ServerBuilder {
    engine: Engine,
    config: Config,
}

impl ServerBuilder {
    /// The name on the agent card.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.config.name = name.into();
        self
    }

    /// Where clients reach the routes, if that is not what their `Host` header says.
    pub fn public_url(mut self, url: impl Into<String>) -> Self {
        self.config.public_url = Some(url.into());
        self
    }

    /// Requires this bearer token on all routes but the card and the health check.
    pub fn token(mut self, token: &str) -> Self {
        self.config.token_hash = Some(access::hash(token));
        self
    }

    /// Accepts this name, on any port, in `Host` and `Origin`. Loopback names are always accepted.
    pub fn allow_host(mut self, name: &str) -> Self {
        self.config.hosts.push(access::host_name(name));
        self
    }

    /// Where the server's metrics go, and what `/metrics` shows.
    pub fn registry(mut self, registry: Registry) -> Self {
        self.config.registry = registry;
        self
    }

    /// How many tasks run at once (by default 1,024), and how many more may wait (4,096) before new ones are refused.
    pub fn capacity(mut self, running: u32, queued: u32) -> Self {
        (self.config.max_running, self.config.max_queued) = (running, queued);
        self
    }

    /// Makes this one of the replicas that use this name on a shared store. They serve the same contexts and memory,
    /// each in its own folder, and finish each other's abandoned tasks.
    pub fn replica_of(mut self, pool: &str) -> Self {
        self.config.key = WorkspaceKey::of(format!("pool:{pool}").as_ref());
        self.config.is_replica = true;
        self
    }

    /// Offers the MCP tools that list, show, diff, rewind and land, which a server without this does not have.
    pub fn review(mut self, review: Arc<dyn Review>) -> Self {
        self.config.review = Some(review);
        self
    }

    /// Starts the server's work, beginning with the tasks that an earlier one left unsettled.
    ///
    /// # Errors
    /// [`ServerError::Metrics`] if the registry already has metrics of these names, as another server's.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn start(self) -> Result<Server, ServerError> {
        let service = Service::start(self.engine, self.config)?;
        Ok(Server { _stop_on_drop: StopOnDrop(Arc::clone(&service)), service })
    }
}

/// A served agent. Dropping it stops its tasks, which stay resumable; [`drain`](Self::drain) also waits for that.
pub struct Server {
    service: Arc<Service>,
    _stop_on_drop: StopOnDrop,
}

/// The routers share the service, and may outlive the server.
struct StopOnDrop(Arc<Service>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.runner.stop();
        self.0.stopped.cancel();
    }
}

impl Server {
    /// Serves tasks with these `options` in `workspace`, which should be given in canonical form.
    pub fn builder(
        engine: Engine,
        workspace: impl Into<PathBuf>,
        options: TaskOptions,
    ) -> ServerBuilder {
        let workspace = workspace.into();
        let config = Config {
            name: "moorline".into(),
            public_url: None,
            token_hash: None,
            hosts: Vec::new(),
            registry: Registry::new(),
            max_running: 1024,
            max_queued: 4096,
            key: WorkspaceKey::of(&workspace),
            is_replica: false,
            workspace,
            options,
            review: None,
        };
        ServerBuilder { engine, config }
    }

    /// The routes. [`Connections`](crate::Connections) serves them with limits.
    pub fn router(&self) -> Router {
        let service = || Arc::clone(&self.service);
        let mcp = mcp::http(service());
        Router::new()
            .route("/a2a", post(a2a::handle))
            .route("/a2a/", post(a2a::handle))
            .route("/mcp", any(mcp.clone()))
            .route("/mcp/", any(mcp))
            .route("/metrics", get(metrics))
            .route_layer(middleware::from_fn_with_state(service(), access::require_token))
            .route("/.well-known/agent-card.json", get(a2a::card))
            .route("/agent-card", get(a2a::card))
            .route("/healthz", get(health))
            .route_layer(middleware::from_fn_with_state(service(), access::require_known_host))
            .with_state(service())
    }

    /// Offers the MCP tools over a pair of streams, such as stdin and stdout, until the peer leaves.
    ///
    /// # Errors
    /// [`ServerError::Mcp`] if the peer does not complete the handshake, or the connection fails.
    pub async fn serve_mcp(
        &self,
        input: impl AsyncRead + Send + Unpin + 'static,
        output: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<(), ServerError> {
        mcp::over_streams(Arc::clone(&self.service), input, output).await.map_err(ServerError::Mcp)
    }

    /// Refuses new work, gives running tasks `grace` to finish, and stops the rest, which stay resumable.
    pub async fn drain(&self, grace: Duration) {
        self.service.runner.drain(grace).await;
        self.service.stopped.cancel();
    }
}

async fn health(State(service): State<Arc<Service>>) -> impl IntoResponse {
    if service.runner.is_draining() {
        (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
    } else {
        (StatusCode::OK, "ok\n")
    }
}

async fn metrics(State(service): State<Arc<Service>>) -> impl IntoResponse {
    let text = prometheus::TextEncoder::new().encode_to_string(&service.config.registry.gather());
    text.map(|text| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("workspace", &self.config.workspace)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("workspace", &self.service.config.workspace)
            .finish_non_exhaustive()
    }
}
