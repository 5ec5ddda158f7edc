//! Starts or reaches one server, and agrees on a revision of the protocol with it.

use std::{collections::BTreeMap, error::Error, path::PathBuf, sync::Arc, time::Duration};

use moorline_process::{Child, Command};
use rmcp::{
    ClientHandler, ErrorData, RoleClient,
    model::{ClientConfig, Implementation, ProtocolVersion, SubscriptionFilter},
    service::{
        ClientInitializeError, ClientLifecycleMode, NotificationContext, RequestContext,
        RunningService, serve_client_with_lifecycle as serve,
    },
    transport::{
        StreamableHttpClientTransport, streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, debug, warn};

use super::{http, watched_http::WatchedHttp};
use crate::{ServerConfig, config::Transport};

/// How long a server has to exit before it is killed.
const GRACE: Duration = Duration::from_millis(300);

pub(crate) type Service = RunningService<RoleClient, Handler>;

/// Answers the server's own requests and notifications.
pub(crate) struct Handler {
    list_changed: Arc<Notify>,
    roots: Vec<PathBuf>,
}

#[allow(deprecated, reason = "roots are leaving the protocol, but today's servers ask for them")]
impl ClientHandler for Handler {
    fn get_info(&self) -> ClientConfig {
        let mut info = ClientConfig::default();
        info.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
        info.client_info = Implementation::new("moorline", env!("CARGO_PKG_VERSION"));
        if !self.roots.is_empty() {
            info.capabilities.roots = Some(rmcp::model::RootsCapabilities::default());
        }
        info
    }

    async fn list_roots(
        &self,
        _context: RequestContext<RoleClient>,
    ) -> Result<rmcp::model::ListRootsResult, ErrorData> {
        let urls = self.roots.iter().flat_map(reqwest::Url::from_file_path);
        Ok(rmcp::model::ListRootsResult::new(urls.map(rmcp::model::Root::new).collect()))
    }

    async fn on_tool_list_changed(&self, _context: NotificationContext<RoleClient>) {
        self.list_changed.notify_one();
    }
}

/// What a link to a server holds besides the protocol's own state.
pub(crate) struct Connection {
    roots: Vec<PathBuf>,
    pub(crate) list_changed: Arc<Notify>,
    /// Told of a failure that may mean that a remote server is gone.
    pub(crate) may_be_gone: Arc<Notify>,
    child: Option<Child>,
    helper: Option<AbortOnDropHandle<()>>,
}

enum Failure {
    /// The server answered the handshake with an error.
    Rejected(String),
    Other(String),
}

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self::Other(cause)
    }
}

impl Connection {
    pub(crate) fn new(roots: Vec<PathBuf>) -> Self {
        Self {
            roots,
            list_changed: Arc::default(),
            may_be_gone: Arc::default(),
            child: None,
            helper: None,
        }
    }

    /// Tries the handshake first, since some older servers die on any other first message. A server
    /// that rejects it is tried again with the revision that has none.
    pub(crate) async fn open(
        &mut self,
        config: &ServerConfig,
        env: &BTreeMap<String, String>,
    ) -> Result<Service, String> {
        let cause = match self.attempt(config, env, ClientLifecycleMode::Initialize).await {
            Ok(service) => return Ok(service),
            Err(Failure::Other(cause)) => return Err(cause),
            Err(Failure::Rejected(cause)) => cause,
        };
        let mode =
            ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] };
        let service = match self.attempt(config, env, mode).await {
            Ok(service) => service,
            Err(Failure::Rejected(second) | Failure::Other(second)) => {
                debug!(cause = second, "the revision with no handshake failed too");
                return Err(cause);
            }
        };
        let transport = config.transport.clone();
        let (peer, changed) = (service.peer().clone(), Arc::clone(&self.list_changed));
        // That revision sends list changes only to those who ask.
        let follow = async move {
            let mut filter = SubscriptionFilter::default();
            filter.tools_list_changed = Some(true);
            let mut changes = peer.listen(filter).await.map_err(|error| with_causes(&error))?;
            while changes.next().await.map_err(|error| with_causes(&error))?.is_some() {
                changed.notify_one();
            }
            Ok(())
        };
        let helper = async move {
            if let Err(cause) = follow.await {
                let cause = without_query(cause, &transport);
                debug!(cause, "cannot follow changes to the server's tools");
            }
        };
        self.helper = Some(AbortOnDropHandle::new(tokio::spawn(helper.in_current_span())));
        Ok(service)
    }

    async fn attempt(
        &mut self,
        config: &ServerConfig,
        env: &BTreeMap<String, String>,
        mode: ClientLifecycleMode,
    ) -> Result<Service, Failure> {
        let handler =
            Handler { list_changed: Arc::clone(&self.list_changed), roots: self.roots.clone() };
        let started = match &config.transport {
            Transport::Stdio { program, args } => {
                let mut command = Command::new(program).args(args).envs(env).envs(&config.env);
                if let Some(folder) = &config.folder {
                    command = command.current_dir(folder);
                }
                let child = self.child.insert(command.spawn().map_err(|error| error.to_string())?);
                let pipes = child.take_stdout().zip(child.take_stdin());
                serve(handler, pipes.ok_or("it has no pipes".to_owned())?, mode).await
            }
            Transport::Http(url) => {
                let settings = StreamableHttpClientTransportConfig::with_uri(url.as_str());
                let client = http::client(config, url, env).await?;
                let client = WatchedHttp { client, may_be_gone: Arc::clone(&self.may_be_gone) };
                serve(handler, StreamableHttpClientTransport::with_client(client, settings), mode)
                    .await
            }
            Transport::Sse(url) => {
                let (stream, bridge) =
                    http::bridge_sse(http::client(config, url, env).await?, url).await?;
                self.helper = Some(bridge);
                serve(handler, tokio::io::split(stream), mode).await
            }
        };
        started.map_err(|error| {
            let cause = without_query(with_causes(&error), &config.transport);
            match (&error, &config.transport) {
                (ClientInitializeError::JsonRpcError(_), _) | (_, Transport::Http(_)) => {
                    Failure::Rejected(cause)
                }
                _ => Failure::Other(cause),
            }
        })
    }

    /// Stops the server's processes, and returns the last lines of its stderr.
    pub(crate) async fn close(self) -> String {
        let Some(mut child) = self.child else { return String::new() };
        if let Err(error) = child.shutdown(GRACE).await {
            warn!(%error, "cannot stop the server");
        }
        let stderr = child.stderr_tail();
        stderr[stderr.ceil_char_boundary(stderr.len().saturating_sub(600))..].trim().to_owned()
    }
}

/// An error's text, followed by that of each cause.
pub(crate) fn with_causes(error: &dyn Error) -> String {
    let mut text = error.to_string();
    // rmcp prefixes a transport's error with that transport's whole type name.
    if let Some((_, cause)) = text.split_once(">] error: ") {
        text = cause.to_owned();
    }
    for cause in std::iter::successors(error.source(), |&error| error.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) && !cause.contains(">] error: ") {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Takes the URL's query out of an error's message, since it may hold a token.
pub(crate) fn without_query(message: String, transport: &Transport) -> String {
    let Transport::Http(url) = transport else { return message };
    match reqwest::Url::parse(url).ok().as_ref().and_then(reqwest::Url::query) {
        Some(query) if !query.is_empty() => message.replace(query, "…"),
        _ => message,
    }
}
