//! What an open conversation keeps running between its tasks.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use moorline_backend::ToolProvider;
use moorline_engine::{Engine, Task};
use moorline_workspace::{LastingShell, WorkspaceHandle};
use parking_lot::Mutex;

use crate::{isolation::PrivateFolder, workspaces};

/// Ends the search for a task's topmost ancestor, even if damaged records make a loop of parents.
const MAX_GENERATIONS: usize = 64;

pub(crate) struct KeptResources {
    pub(crate) shell: LastingShell,
    #[cfg(feature = "subprocess")]
    pub(crate) agents: moorline_backend_subprocess::AgentPool,
    pub(crate) tools: Mutex<Option<Arc<dyn ToolProvider>>>,
    /// The open workspace, with its MCP servers and indexes.
    workspace: Mutex<Option<Arc<WorkspaceHandle>>>,
    /// The private folder and its ports, which a background job may be using.
    pub(crate) private_folder: Mutex<Option<PrivateFolder>>,
}

impl KeptResources {
    fn new() -> Self {
        Self {
            shell: LastingShell::new(),
            #[cfg(feature = "subprocess")]
            agents: moorline_backend_subprocess::AgentPool::new()
                .with_capacity(1)
                .with_idle_timeout(std::time::Duration::from_hours(24))
                .across_sessions()
                .with_jobs(),
            tools: Mutex::default(),
            workspace: Mutex::default(),
            private_folder: Mutex::default(),
        }
    }

    pub(crate) async fn hold(&self, workspace: Option<Arc<WorkspaceHandle>>) {
        let earlier = std::mem::replace(&mut *self.workspace.lock(), workspace);
        if let Some(earlier) = earlier {
            workspaces::release(earlier).await;
        }
    }

    pub(crate) async fn close(&self) {
        #[cfg(feature = "subprocess")]
        self.agents.close().await;
        self.shell.close().await;
        self.hold(None).await;
        self.private_folder.lock().take();
    }
}

impl std::fmt::Debug for KeptResources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Kept").field("shell", &self.shell).finish_non_exhaustive()
    }
}

/// The conversations that are open in this process, by their ids.
#[derive(Default)]
pub(crate) struct OpenConversations(Mutex<HashMap<String, Weak<KeptResources>>>);

impl OpenConversations {
    pub(super) fn enter(&self, id: &str) -> Arc<KeptResources> {
        let mut open = self.0.lock();
        open.retain(|_, kept| kept.strong_count() > 0);
        let kept =
            open.get(id).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(KeptResources::new()));
        open.insert(id.into(), Arc::downgrade(&kept));
        kept
    }

    /// The resources of the open conversation that `task` is a prompt of.
    pub(crate) fn of(&self, task: &Task) -> Option<Arc<KeptResources>> {
        self.0.lock().get(task.context.as_ref()?)?.upgrade()
    }

    /// The tools of the conversation that the task belongs to, or descends from.
    pub(crate) async fn tools_for(
        &self,
        engine: &Engine,
        task: &Task,
    ) -> Option<Arc<dyn ToolProvider>> {
        if self.0.lock().is_empty() {
            return None;
        }
        let mut top = task.clone();
        for _ in 0..MAX_GENERATIONS {
            let Some(parent) = top.parent else { break };
            top = engine.task(parent).await.ok()?;
        }
        self.of(&top)?.tools.lock().clone()
    }
}
