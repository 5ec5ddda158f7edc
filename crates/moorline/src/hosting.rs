//! Wiring an agent to the server.

use std::sync::{Arc, atomic::Ordering};

use moorline_backend_subprocess::AgentPool;
use moorline_server::{Server, ServerBuilder};
use moorline_workspace::WorkspaceHandle;

use crate::{Agent, Error, Moorline, stored::TaskSettings, workspaces};

/// Keeps a served agent's workspace open between its tasks, with its MCP servers and indexes, and the agent CLIs of its
/// latest conversations.
#[derive(Debug)]
#[must_use]
pub struct Hosting(Arc<WorkspaceHandle>, AgentPool);

impl Hosting {
    /// Call this once the server has drained. It returns when the workspace's processes are gone.
    pub async fn close(self) {
        self.1.close().await;
        workspaces::release(self.0).await;
    }
}

impl Moorline {
    /// A server for `agent`, whose `/metrics` includes the workspace's.
    pub fn server(&self, agent: &Agent) -> Result<(ServerBuilder, Hosting), Error> {
        if self.workspaces.is_served.swap(true, Ordering::Relaxed) {
            return Err(Error::Invalid("each server needs a `Moorline` of its own".into()));
        }
        let files_stay = !agent.options().isolate;
        let task = TaskSettings { files_stay, ..TaskSettings::of(agent.options())? };
        let pool = self.backends.pool.lock().clone().across_sessions();
        self.keep_agents_in(pool.clone());
        let hosting =
            Hosting(self.workspaces.acquire(agent.workspace(), None, &task.settings)?, pool);
        let server = Server::builder(self.engine().clone(), agent.workspace(), task.to_options()?);
        Ok((server.registry(self.workspaces.registry.clone()), hosting))
    }
}
