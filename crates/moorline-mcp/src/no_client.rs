//! Stands in for the hub in a build without the feature `client`.

use std::{collections::BTreeMap, fmt, mem, path::PathBuf, sync::Arc};

use moorline_backend::{ToolDefinition, ToolOutput};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{HubEvent, ServerConfig};

const NO_CLIENT: &str = "this build has no MCP client";

/// Many servers as one tool set. This build has no client, so none of them starts.
pub struct McpHub {
    /// Each name, and whether the observer has yet to hear of it.
    servers: Mutex<BTreeMap<String, bool>>,
    no_tools: Arc<[ToolDefinition]>,
    observer: Box<dyn Fn(HubEvent) + Send + Sync>,
}

impl McpHub {
    /// A hub with no servers.
    pub fn new(
        _env: BTreeMap<String, String>,
        observer: impl Fn(HubEvent) + Send + Sync + 'static,
    ) -> Self {
        Self { servers: Mutex::default(), no_tools: Arc::default(), observer: Box::new(observer) }
    }

    /// Has no effect, since no server runs.
    pub fn add_root(&self, _folder: impl Into<PathBuf>) {}

    /// Adds a server, in place of any of the same name. The next [`connect`](Self::connect) reports it.
    pub fn add(&self, config: ServerConfig) {
        self.servers.lock().insert(config.name, true);
    }

    /// Removes a server. Returns whether there was one of that name.
    pub fn remove(&self, name: &str) -> bool {
        self.servers.lock().remove(name).is_some()
    }

    /// The names of the servers.
    pub fn servers(&self) -> Vec<String> {
        self.servers.lock().keys().cloned().collect()
    }

    /// Reports each server that was added since the last call as [lost](HubEvent::ServerLost).
    pub async fn connect(&self) {
        let take_due =
            |(name, is_due): (&String, &mut bool)| mem::take(is_due).then(|| name.clone());
        // Collected first, since the observer may use the hub.
        let due: Vec<_> = self.servers.lock().iter_mut().filter_map(take_due).collect();
        for server in due {
            let cause = format!("did not start: {NO_CLIENT}");
            (self.observer)(HubEvent::ServerLost { server, cause });
        }
    }

    /// Always empty.
    pub fn tools(&self) -> Arc<[ToolDefinition]> {
        Arc::clone(&self.no_tools)
    }

    /// Always `None`.
    pub fn instructions(&self, _server: &str) -> Option<String> {
        None
    }

    /// Always `None`.
    pub fn origin(&self, _tool: &str) -> Option<(String, String)> {
        None
    }

    /// Always an error.
    pub async fn call(&self, tool: &str, _arguments: &Value) -> ToolOutput {
        ToolOutput::error(format!("no running MCP server offers `{tool}`: {NO_CLIENT}"))
    }

    /// Has no effect, since no server runs.
    pub async fn shutdown(&self) {}
}

impl fmt::Debug for McpHub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("McpHub").field("servers", &self.servers()).finish_non_exhaustive()
    }
}
