//! The owner's handle, and how it is made.

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::network::Network;
use crate::relay::{Destination, Relay};
use crate::server::{self, MAX_CONNECTIONS};
use crate::token::Token;
use crate::{Error, Traffic, Upstream};

/// Each connection can take two places: one for its pass, and one reserved for its usage.
const MAX_QUEUED: usize = 2 * MAX_CONNECTIONS;

/// Sets up a [`Gateway`].
#[derive(Default)]
#[must_use]
pub struct GatewayBuilder {
    upstreams: Vec<Upstream>,
    network: Network,
}

impl GatewayBuilder {
    /// Admits the routes of this upstream's API, in place of any earlier upstream for that API.
    pub fn upstream(mut self, upstream: Upstream) -> Self {
        self.upstreams.retain(|earlier| earlier.api != upstream.api);
        self.upstreams.push(upstream);
        self
    }

    /// Takes proxies and certificates from the variables that `env` returns. Without this there is
    /// no proxy, and the system's certificates are trusted.
    ///
    /// | Variable | Does |
    /// |---|---|
    /// | `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY`, `NO_PROXY`, also in lower case | choose a proxy; a loopback upstream never has one |
    /// | `SSL_CERT_FILE`, `SSL_CERT_DIR` | replace the system's certificates |
    /// | `NODE_EXTRA_CA_CERTS` | adds a file of certificates |
    pub fn environment(self, env: impl Fn(&str) -> Option<String>) -> Self {
        Self { network: Network::from_env(env), ..self }
    }

    /// Opens the port and serves it on the current Tokio runtime, which must have I/O and time
    /// enabled. It may be called on a blocking thread. It reads no file and contacts no server.
    ///
    /// # Errors
    /// If there is no upstream or no runtime, a key or a proxy variable is malformed, or no port can be opened.
    pub fn start(self) -> Result<Gateway, Error> {
        if self.upstreams.is_empty() {
            return Err(Error::NoUpstream);
        }
        let destinations = (self.upstreams.into_iter())
            .map(|upstream| Destination::new(upstream, &self.network))
            .collect::<Result<_, _>>()?;
        let runtime = Handle::try_current().map_err(Error::NoRuntime)?;
        let token = Token::random().map_err(Error::Token)?;
        let listener = Arc::new(listen().map_err(Error::Listen)?);
        let port = listener.local_addr().map_err(Error::Listen)?.port();

        let (sender, traffic) = mpsc::channel(MAX_QUEUED);
        let relay = Relay { token: token.clone(), destinations, traffic: sender };
        let server = runtime.spawn(server::serve(Arc::downgrade(&listener), Arc::new(relay)));
        let url = format!("http://127.0.0.1:{port}");
        tracing::debug!(port, "opened a gateway");
        Ok(Gateway { url, port, token, traffic, server, _listener: listener })
    }
}

fn listen() -> std::io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

impl fmt::Debug for GatewayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GatewayBuilder").field("upstreams", &self.upstreams).finish_non_exhaustive()
    }
}

/// A loopback relay for one agent process. Dropping it closes the port and cuts every request.
pub struct Gateway {
    url: String,
    port: u16,
    token: Token,
    traffic: mpsc::Receiver<Traffic>,
    server: JoinHandle<()>,
    /// Owned here, so that the port closes with the drop and not when the runtime next runs.
    _listener: Arc<TcpListener>,
}

impl Gateway {
    /// A builder with no upstream.
    pub fn builder() -> GatewayBuilder {
        GatewayBuilder::default()
    }

    /// `http://127.0.0.1:PORT`: the base URL for Anthropic and Gemini. For OpenAI, add `/v1`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The port on `127.0.0.1`.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// What the agent sends in place of a key. It is good for this gateway alone.
    pub fn token(&self) -> &str {
        self.token.as_str()
    }

    /// Waits for the next thing to happen. Cancelling the wait loses nothing.
    pub async fn next(&mut self) -> Traffic {
        match self.traffic.recv().await {
            Some(traffic) => traffic,
            // The gateway's runtime has shut down, so nothing more will happen.
            None => std::future::pending().await,
        }
    }

    /// The next thing that has already happened, if any.
    pub fn try_next(&mut self) -> Option<Traffic> {
        self.traffic.try_recv().ok()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.server.abort();
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway").field("url", &self.url).finish_non_exhaustive()
    }
}
