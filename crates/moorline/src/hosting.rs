//! Wiring an agent to the server.

use std::{
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
};

use moorline_server::{Server, ServerBuilder};
use moorline_workspace::project_folders;

use crate::{
    Agent, Error, Moorline,
    agent::PROJECT_FILE,
    review::ServedReview,
    task_settings::TaskSettings,
    workspaces::{self, HostedHandle},
};

/// Keeps a served agent's workspace open between its tasks, with its MCP servers and indexes, and the agent CLIs of its
/// latest conversations.
#[derive(Debug)]
#[must_use]
pub struct Hosting {
    workspace: Arc<HostedHandle>,
    #[cfg(feature = "subprocess")]
    agents: moorline_backend_subprocess::AgentPool,
}

impl Hosting {
    /// Call this once the server has drained. It returns when the workspace's processes are gone.
    pub async fn close(self) {
        #[cfg(feature = "subprocess")]
        self.agents.close().await;
        if let Some(workspace) = Arc::into_inner(self.workspace) {
            workspaces::release(workspace.into_inner()).await;
        }
    }
}

impl Moorline {
    /// A server for `agent`, whose `/metrics` includes the workspace's.
    ///
    /// # Errors
    /// If this `Moorline` has a server already, or the workspace cannot be opened or its settings read.
    pub fn server(&self, agent: &Agent) -> Result<(ServerBuilder, Hosting), Error> {
        if self.workspaces.is_served.swap(true, Ordering::Relaxed) {
            return Err(Error::Invalid("each server needs a `Moorline` of its own".into()));
        }
        let home = self.environment().get_os("HOME").map(PathBuf::from);
        for folder in project_folders(agent.workspace(), home.as_deref()) {
            self.config.watched_settings.watch(folder.join(PROJECT_FILE), folder)?;
        }
        let files_stay = !agent.options().isolate;
        let task = TaskSettings { files_stay, ..TaskSettings::of(agent.options())? };
        let handle = self.workspaces.acquire(agent.workspace(), None, &task.settings)?;
        let workspace = Arc::new(HostedHandle::new(handle));
        *self.workspaces.hosted.lock() = Arc::downgrade(&workspace);
        let hosting = Hosting {
            workspace,
            #[cfg(feature = "subprocess")]
            agents: self.backends.pool.lock().clone().across_sessions(),
        };
        #[cfg(feature = "subprocess")]
        self.keep_agents_in(hosting.agents.clone());
        let server = Server::builder(self.engine().clone(), agent.workspace(), task.to_options()?);
        let (workspace, check) = (agent.workspace().into(), agent.options().check.clone());
        let review = Arc::new(ServedReview { moorline: self.clone(), workspace, check });
        Ok((server.registry(self.workspaces.registry.clone()).review(review), hosting))
    }
}
