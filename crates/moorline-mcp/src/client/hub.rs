//! The hub, which starts and restarts servers and offers their tools as one list.

use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc};

use moorline_backend::{ToolDefinition, ToolOutput};
use parking_lot::Mutex;
use rmcp::{Peer, RoleClient, ServiceError, model::CallToolRequestParams};
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, debug, info_span};

use super::{
    connection::{with_causes, without_query},
    server_run::ServerRun,
    tools,
};
use crate::{HubEvent, ServerConfig};

const MAX_INSTRUCTIONS: usize = 4096;

/// Many servers as one tool set. Dropping the hub stops them.
pub struct McpHub {
    shared: Arc<Shared>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

pub(super) struct Shared {
    pub(super) env: BTreeMap<String, String>,
    state: Mutex<State>,
    observer: Box<dyn Fn(HubEvent) + Send + Sync>,
}

#[derive(Default)]
struct State {
    servers: BTreeMap<String, Server>,
    offered: Arc<[ToolDefinition]>,
    roots: Vec<PathBuf>,
}

pub(super) struct Server {
    pub(super) config: Arc<ServerConfig>,
    /// Cancelled when the server is removed or replaced.
    stop: CancellationToken,
    /// Cancelled once the current start has worked or failed. None while a start is due.
    pub(super) start_ended: Option<CancellationToken>,
    pub(super) restarts: u32,
    /// Whether it has been reported as lost, and has not run since.
    pub(super) is_down: bool,
    pub(super) peer: Option<Peer<RoleClient>>,
    /// Each with the name that the server knows it by.
    pub(super) tools: Vec<(ToolDefinition, String)>,
}

impl McpHub {
    /// A hub with no servers. `env` is the whole base environment of stdio servers.
    pub fn new(
        env: BTreeMap<String, String>,
        observer: impl Fn(HubEvent) + Send + Sync + 'static,
    ) -> Self {
        let shared = Shared { env, state: Mutex::default(), observer: Box::new(observer) };
        Self { shared: Arc::new(shared), stop: CancellationToken::new(), tasks: TaskTracker::new() }
    }

    /// Names an absolute folder as one of the `roots` that the servers should work in. Those that
    /// have started already are not told.
    pub fn add_root(&self, folder: impl Into<PathBuf>) {
        self.shared.state.lock().roots.push(folder.into());
    }

    /// Adds a server, in place of any of the same name. It starts at the next [`connect`](Self::connect).
    pub fn add(&self, config: ServerConfig) {
        let server = Server {
            config: Arc::new(config),
            stop: self.stop.child_token(),
            start_ended: None,
            restarts: 0,
            is_down: false,
            peer: None,
            tools: Vec::new(),
        };
        let old = self.shared.change(|all| all.insert(server.config.name.clone(), server));
        if let Some(old) = old {
            old.stop.cancel();
        }
    }

    /// Stops a server and withdraws its tools. Returns whether there was one of that name.
    pub fn remove(&self, name: &str) -> bool {
        let Some(old) = self.shared.change(|all| all.remove(name)) else { return false };
        old.stop.cancel();
        true
    }

    /// The names of the servers, running or not.
    pub fn servers(&self) -> Vec<String> {
        self.shared.state.lock().servers.keys().cloned().collect()
    }

    /// Starts the servers that are due, together, and waits until each is ready or lost. A program
    /// that ran and then died is due again, up to three times. A remote server that is down is always due.
    pub async fn connect(&self) {
        let start = |server: &mut Server| {
            let start_ended = server.start_ended.get_or_insert_with(|| {
                let run = ServerRun {
                    shared: Arc::clone(&self.shared),
                    config: Arc::clone(&server.config),
                    start_ended: CancellationToken::new(),
                };
                let start_ended = run.start_ended.clone();
                let span = info_span!("mcp_server", name = server.config.name);
                self.tasks.spawn(run.run_until(server.stop.clone()).instrument(span));
                start_ended
            });
            start_ended.clone()
        };
        let starts: Vec<_> = self.shared.state.lock().servers.values_mut().map(start).collect();
        for start_ended in starts {
            start_ended.cancelled().await;
        }
    }

    /// The tools on offer, named `mcp__SERVER__TOOL`. The allocation changes only with the list.
    pub fn tools(&self) -> Arc<[ToolDefinition]> {
        Arc::clone(&self.shared.state.lock().offered)
    }

    /// What a running server wants a model to know about using it, up to 4 KiB.
    pub fn instructions(&self, server: &str) -> Option<String> {
        let state = self.shared.state.lock();
        let server = state.servers.get(server)?;
        let mut text =
            server.peer.as_ref()?.peer_info()?.instructions.as_deref()?.trim().to_owned();
        server.config.secrets().redact(&mut text);
        (!text.is_empty()).then(|| text[..text.floor_char_boundary(MAX_INSTRUCTIONS)].to_owned())
    }

    /// The server behind an offered tool, and its own name for it.
    pub fn origin(&self, tool: &str) -> Option<(String, String)> {
        self.route(tool).map(|(config, _, name)| (config.name.clone(), name))
    }

    fn route(&self, tool: &str) -> Option<(Arc<ServerConfig>, Peer<RoleClient>, String)> {
        self.shared.state.lock().servers.values().find_map(|server| {
            let (_, name) = server.tools.iter().find(|(offered, _)| offered.name == tool)?;
            Some((Arc::clone(&server.config), server.peer.clone()?, name.clone()))
        })
    }

    /// Calls an offered tool. A timeout, or dropping the future, tells the server to stop.
    pub async fn call(&self, tool: &str, arguments: &Value) -> ToolOutput {
        let Some((config, peer, name)) = self.route(tool) else {
            return ToolOutput::error(format!("no running MCP server offers `{tool}`"));
        };
        let mut request = CallToolRequestParams::new(name);
        request.arguments = match arguments {
            Value::Object(arguments) => Some(arguments.clone()),
            Value::Null => None,
            _ => return ToolOutput::error("the arguments must be a JSON object"),
        };
        let mut cause = match timeout(config.call_timeout, peer.call_tool(request)).await {
            Ok(Ok(result)) => {
                let mut output = tools::output(&result);
                config.secrets().redact(&mut output.text);
                return output;
            }
            Ok(Err(ServiceError::TransportClosed)) => "it has stopped".into(),
            Ok(Err(error)) => without_query(with_causes(&error), &config.transport),
            Err(_) => format!("the call timed out after {:?}", config.call_timeout),
        };
        config.secrets().redact(&mut cause);
        debug!(server = config.name, tool, cause, "an MCP call failed");
        ToolOutput::error(format!("MCP server `{}`: {cause}", config.name))
    }

    /// Stops every server for good, and waits until their processes are gone.
    pub async fn shutdown(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

impl Drop for McpHub {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

impl fmt::Debug for McpHub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("McpHub").field("servers", &self.servers()).finish_non_exhaustive()
    }
}

impl Shared {
    pub(super) fn roots(&self) -> Vec<PathBuf> {
        self.state.lock().roots.clone()
    }

    pub(super) fn tell(&self, event: HubEvent) {
        (self.observer)(event);
    }

    /// Edits the servers, and tells the observer if that changed the tools.
    pub(super) fn change<T>(&self, edit: impl FnOnce(&mut BTreeMap<String, Server>) -> T) -> T {
        let mut state = self.state.lock();
        let result = edit(&mut state.servers);
        let all = state.servers.values().flat_map(|server| &server.tools);
        let mut offered: Vec<_> = all.map(|(definition, _)| definition.clone()).collect();
        // Sorted, since a list in another order would miss the providers' prompt caches.
        offered.sort_by(|a, b| a.name.cmp(&b.name));
        offered.dedup_by(|a, b| a.name == b.name);
        if *state.offered != offered {
            state.offered = offered.into();
            drop(state);
            self.tell(HubEvent::ToolsChanged);
        }
        result
    }
}
