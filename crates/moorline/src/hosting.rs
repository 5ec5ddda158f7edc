//! Wiring an agent to the server.

use std::sync::Arc;

use moorline_server::{Server, ServerBuilder};
use moorline_workspace::{WorkspaceHandle, WorkspaceMetrics};

use crate::{Agent, Error, Moorline, stored::Wiring, workspaces};

/// Keeps a served agent's workspace open between its tasks, with its MCP servers and indexes.
#[derive(Debug)]
#[must_use]
pub struct Hosting(Arc<WorkspaceHandle>);

impl Hosting {
    /// Call this once the server has drained. It returns when the workspace's processes are gone.
    pub async fn close(self) {
        workspaces::release(self.0).await;
    }
}

impl Moorline {
    /// A server for `agent`, whose `/metrics` includes the workspace's.
    pub fn server(&self, agent: &Agent) -> Result<(ServerBuilder, Hosting), Error> {
        let registry = prometheus::Registry::new();
        let metrics = WorkspaceMetrics::register(&registry)
            .map_err(|error| Error::Invalid(error.to_string()))?;
        if self.workspaces.metrics.set(metrics).is_err() {
            return Err(Error::Invalid("each server needs a `Moorline` of its own".into()));
        }
        let mut options = agent.options().clone();
        let wiring = Wiring { files_stay: true, ..Wiring::of(&options)? };
        wiring.store_in(&mut options)?;
        let hosting = Hosting(self.workspaces.acquire(agent.workspace(), &wiring)?);
        Ok((
            Server::builder(self.engine().clone(), agent.workspace(), options).registry(registry),
            hosting,
        ))
    }
}
