//! The engine's [`ToolHost`]: lets a task's tools spawn children and use the workspace's memory.

use std::{collections::HashSet, path::PathBuf};

use moorline_backend::{CallId, Capability, HostError, SessionId, ToolHost, async_trait};
use moorline_store::{StoreError, TaskId};
use tokio::sync::mpsc;

use crate::{Engine, EngineError, Outcome, Pause, TaskOptions, TaskRequest, wait::Waiter};

pub(crate) struct TaskToolHost {
    pub(crate) waiter: Waiter,
    pub(crate) task: TaskId,
    pub(crate) options: TaskOptions,
    pub(crate) workspace: PathBuf,
    /// The children that had registered when this attach began.
    pub(crate) earlier_children: HashSet<TaskId>,
    pub(crate) pauses: mpsc::Sender<Pause>,
}

#[derive(Clone, Copy, PartialEq)]
enum ChildFolder {
    Parents,
    Private,
}

impl TaskToolHost {
    fn engine(&self) -> &Engine {
        &self.waiter.engine
    }

    /// Trouble that stops a child stops its parent too. The call is left open, so the next attach joins the same child.
    async fn pause_parent<T>(&self, pause: Pause) -> T {
        // A full queue means that the driver is about to pause anyway.
        if let Err(unsent) = self.pauses.try_send(pause) {
            tracing::debug!(pause = %unsent.into_inner(), "the parent is already stopping");
        }
        std::future::pending().await
    }

    async fn run_child(
        &self,
        call: &CallId,
        prompt: &str,
        capability: Option<Capability>,
        folder: ChildFolder,
    ) -> Result<String, HostError> {
        let id = child_of_call(self.task, call);
        // A child that has been removed is not made again, since that would repeat its effects.
        if self.earlier_children.contains(&id)
            && self.engine().task(id).await.is_err_and(|error| error.is_not_found())
        {
            return Err(removed(id));
        }
        let options = TaskOptions {
            capability,
            isolate: folder == ChildFolder::Private,
            from: None,
            output_schema: None,
            deadline_ms: None,
            // It shares the budget, and its work is checked with its parent's.
            cost_budget: None,
            check: None,
            attempts: None,
            ..self.options.clone()
        };
        let request = TaskRequest::new(&self.workspace, prompt)
            .options(options)
            .child_of(self.task)
            .with_id(id);
        match self.engine().spawn(request).await {
            Ok(_) => {}
            Err(EngineError::Store(
                error @ (StoreError::Io { .. } | StoreError::Unavailable(_)),
            )) => {
                return self.pause_parent(error.into()).await;
            }
            Err(refusal) => return Err(HostError::Refused(refusal.to_string())),
        }
        match self.waiter.wait_in(id, Some(self.workspace.clone())).await {
            Ok(Outcome::Settled(child)) => child.result.ok_or_else(|| {
                HostError::Failed(format!(
                    "child task {id} {}: {}",
                    child.state,
                    child.error.unwrap_or_default()
                ))
            }),
            Ok(Outcome::Paused(pause)) => self.pause_parent(pause.passed_up_from(id)).await,
            Err(error) if error.is_not_found() => Err(removed(id)),
            Err(error) => self.pause_parent(error.into()).await,
            // The same signal is stopping the parent's driver.
            Ok(Outcome::Unfinished(_)) => std::future::pending().await,
        }
    }
}

#[async_trait]
impl ToolHost for TaskToolHost {
    async fn spawn_child(
        &self,
        call: &CallId,
        prompt: &str,
        capability: Option<Capability>,
    ) -> Result<String, HostError> {
        self.run_child(call, prompt, capability, ChildFolder::Parents).await
    }

    async fn spawn_isolated_child(
        &self,
        call: &CallId,
        prompt: &str,
        capability: Option<Capability>,
    ) -> Result<String, HostError> {
        if !self.engine().provisioner.isolates() {
            return Err(HostError::Refused("this engine cannot isolate a child".into()));
        }
        let answer = self.run_child(call, prompt, capability, ChildFolder::Private).await;
        if let Err(HostError::Failed(why)) = answer {
            // A failed child's changes are not merged, but this call lets its folder be removed.
            let told = self.land_child(call).await.unwrap_or_else(|error| error.to_string());
            return Err(HostError::Failed(format!("{why}\n\n{told}")));
        }
        answer
    }

    async fn land_child(&self, call: &CallId) -> Result<String, HostError> {
        let (engine, child) = (self.engine(), child_of_call(self.task, call));
        match engine.provisioner.land_child(engine, child, &self.workspace).await {
            Ok(told) => told,
            Err(pause) => self.pause_parent(pause).await,
        }
    }

    fn child_session(&self, call: &CallId) -> Option<SessionId> {
        Some(child_of_call(self.task, call).to_string().into())
    }

    async fn commit_memory(&self, key: &str, value: &str) -> Result<(), HostError> {
        let committed = self.engine().commit_memory(self.task.workspace(), key, value).await;
        committed.map_err(|error| HostError::Failed(error.to_string()))
    }

    async fn recall_memory(&self, key: &str) -> Result<Option<String>, HostError> {
        let recalled = self.engine().recall_memory(self.task.workspace(), key).await;
        recalled.map_err(|error| HostError::Failed(error.to_string()))
    }

    async fn list_memory(&self) -> Result<(Vec<String>, usize), HostError> {
        let listed = self.engine().store.memory_keys(self.task.workspace()).await;
        let listed = listed.map_err(|error| HostError::Failed(error.to_string()))?;
        Ok((listed.keys, listed.unlisted))
    }
}

fn removed(child: TaskId) -> HostError {
    HostError::Failed(format!(
        "child task {child} was removed before it answered. It may have taken effect, wholly or in part."
    ))
}

/// The handle of the child that a call spawns. It is derived, so that the call finds the same child after a crash.
pub(crate) fn child_of_call(parent: TaskId, call: &CallId) -> TaskId {
    TaskId::derived(parent.workspace(), &[parent.to_string().as_bytes(), call.as_str().as_bytes()])
}
