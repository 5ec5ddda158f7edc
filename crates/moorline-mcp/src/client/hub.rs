//! The hub, which starts and restarts servers and offers their tools as one list.

use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc, time::Duration};

use moorline_backend::{ToolDefinition, ToolOutput};
use parking_lot::Mutex;
use rmcp::{
    Peer, RoleClient,
    model::{CallToolRequestParams, Tool},
};
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, debug, info_span, warn};

use super::{
    connection::{Connection, with_causes, without_query},
    listing::{Listing, list_tools},
    tools,
};
use crate::{HubEvent, ServerConfig};

const MAX_INSTRUCTIONS: usize = 4096;
const MAX_RESTARTS: u32 = 3;

/// Many servers as one tool set. Dropping the hub stops them.
pub struct McpHub {
    shared: Arc<Shared>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

struct Shared {
    env: BTreeMap<String, String>,
    state: Mutex<State>,
    observer: Box<dyn Fn(HubEvent) + Send + Sync>,
}

#[derive(Default)]
struct State {
    servers: BTreeMap<String, Server>,
    offered: Arc<[ToolDefinition]>,
    roots: Vec<PathBuf>,
}

struct Server {
    config: Arc<ServerConfig>,
    /// Cancelled when the server is removed or replaced.
    stop: CancellationToken,
    /// Cancelled once the current start has worked or failed. None while a start is due.
    start_ended: Option<CancellationToken>,
    restarts: u32,
    peer: Option<Peer<RoleClient>>,
    /// Each with the name that the server knows it by.
    tools: Vec<(ToolDefinition, String)>,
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

    /// Starts the servers that are due, together, and waits until each is ready or lost. One that
    /// ran and then died is due again, up to three times.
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
        let info = self.shared.state.lock().servers.get(server)?.peer.as_ref()?.peer_info()?;
        let text = info.instructions.as_deref()?.trim();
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
        let cause = match timeout(config.call_timeout, peer.call_tool(request)).await {
            Ok(Ok(result)) => return tools::output(&result),
            Ok(Err(error)) => without_query(with_causes(&error), &config.transport),
            Err(_) => format!("the call timed out after {:?}", config.call_timeout),
        };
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
    /// Edits the servers, and tells the observer if that changed the tools.
    fn change<T>(&self, edit: impl FnOnce(&mut BTreeMap<String, Server>) -> T) -> T {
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
            (self.observer)(HubEvent::ToolsChanged);
        }
        result
    }
}

/// One run of one server, from its start until it is lost or stopped.
struct ServerRun {
    shared: Arc<Shared>,
    config: Arc<ServerConfig>,
    start_ended: CancellationToken,
}

impl ServerRun {
    async fn run_until(self, stop: CancellationToken) {
        let _settled = self.start_ended.drop_guard_ref();
        let mut connection = Connection::new(self.shared.state.lock().roots.clone());
        let lost = stop.run_until_cancelled(self.serve(&mut connection)).await;
        let stderr = connection.close().await;
        self.update(|server| {
            if server.peer.take().is_some() && server.restarts < MAX_RESTARTS {
                server.restarts += 1;
                server.start_ended = None;
            }
            server.tools.clear();
        });
        if let Some(cause) = lost {
            // The log leaves out the server's stderr, which may hold its tokens.
            warn!(cause, "the server is lost");
            let cause =
                if stderr.is_empty() { cause } else { format!("{cause}; it said: {stderr}") };
            (self.shared.observer)(HubEvent::ServerLost {
                server: self.config.name.clone(),
                cause,
            });
        }
    }

    /// Starts the server and follows changes to its tools. Returns why it was lost.
    async fn serve(&self, connection: &mut Connection) -> String {
        let limit = self.config.start_timeout;
        let start = async {
            let service = connection.open(&self.config, &self.shared.env).await?;
            self.publish(service.peer(), list_tools(service.peer(), &self.config).await?);
            Ok::<_, String>(service)
        };
        let service = match timeout(limit, start).await {
            Ok(Ok(service)) => service,
            Ok(Err(cause)) => return format!("did not start: {cause}"),
            Err(_) => return format!("did not start within {limit:?}"),
        };
        self.start_ended.cancel();

        let peer = service.peer().clone();
        let follow_changes = async {
            loop {
                connection.list_changed.notified().await;
                // On a failure the last list stands.
                match timeout(limit, list_tools(&peer, &self.config)).await {
                    Ok(Ok(listing)) => self.publish(&peer, listing),
                    Ok(Err(cause)) => warn!(cause, "cannot list the server's tools again"),
                    Err(_) => warn!("the server did not list its tools again in time"),
                }
                // A server that announces a change with every list must not keep us spinning.
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            reason = service.waiting() => {
                debug!(?reason, "the connection has closed");
                "has stopped".into()
            }
            never = follow_changes => never,
        }
    }

    fn publish(&self, peer: &Peer<RoleClient>, Listing { tools, left_out }: Listing) {
        debug!(tools = tools.len(), "the server listed its tools");
        for (tool, cause) in left_out {
            let server = self.config.name.clone();
            (self.shared.observer)(HubEvent::ToolLeftOut { server, tool, cause });
        }
        let entry =
            |tool: &Tool| (tools::definition(&self.config.name, tool), tool.name.to_string());
        self.update(|server| {
            server.peer = Some(peer.clone());
            server.tools = tools.iter().map(entry).collect();
        });
    }

    fn update(&self, edit: impl FnOnce(&mut Server)) {
        self.shared.change(|all| {
            let server = all.get_mut(&self.config.name);
            // Its name may have gone to a replacement.
            if let Some(server) = server
                && Arc::ptr_eq(&server.config, &self.config)
            {
                edit(server);
            }
        });
    }
}
