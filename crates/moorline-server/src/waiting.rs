//! The calls that wait for a client.

use std::time::Duration;

use moorline_backend::{ApprovalMode, EventKind, ToolCall};
use moorline_engine::{Follower, Record, Task};
use moorline_store::TaskId;

use crate::service::{Refusal, Service};

/// A child's request for approval is in the child's journal, which nothing here follows.
pub(crate) const POLL: Duration = Duration::from_secs(1);

/// A call that a task cannot go on without.
pub(crate) struct Holdup {
    /// The task that made it.
    pub(crate) task: TaskId,
    pub(crate) call: ToolCall,
    /// The earlier task of the conversation, if the call is of that one or below it.
    pub(crate) behind: Option<TaskId>,
}

impl Service {
    /// The calls that wait for approval or for an answer, in a task and then below it.
    pub(crate) async fn pending_calls(
        &self,
        root: TaskId,
    ) -> Result<Vec<(TaskId, ToolCall)>, Refusal> {
        let mut pending = Vec::new();
        for id in self.engine.family(root).await? {
            if id != root && matches!(self.engine.settlement(id).await, Ok(Some(_))) {
                continue;
            }
            let view = match self.engine.inspect(id).await {
                // A child may have been removed.
                Err(error) if error.is_not_found() && id != root => continue,
                view => view?,
            };
            let calls = view.pending_approvals.into_iter().chain(view.pending_questions);
            pending.extend(calls.map(|call| (id, call)));
        }
        Ok(pending)
    }

    /// The first of those.
    pub(crate) async fn pending_approval(
        &self,
        root: TaskId,
    ) -> Result<Option<(TaskId, ToolCall)>, Refusal> {
        Ok(self.pending_calls(root).await?.into_iter().next())
    }

    pub(crate) async fn holdup(&self, task: &Task) -> Result<Option<Holdup>, Refusal> {
        if let Some((task, call)) = self.pending_approval(task.id).await? {
            return Ok(Some(Holdup { task, call, behind: None }));
        }
        for earlier in self.engine.unsettled_predecessors(task).await? {
            if let Some((task, call)) = self.pending_approval(earlier).await? {
                return Ok(Some(Holdup { task, call, behind: Some(earlier) }));
            }
        }
        Ok(None)
    }

    /// Waits until there is one.
    pub(crate) async fn next_holdup(&self, task: &Task) -> Holdup {
        // Any task may ask, by a rule or a guard. One that seldom does is not read unless it takes a while.
        if task.options.approve != ApprovalMode::Prompt && !task.options.questions {
            tokio::time::sleep(POLL).await;
        }
        let mut follower = self.engine.follower(task.id);
        loop {
            let looking = async {
                while follower.try_next().await?.is_some() {}
                let holdup = self.holdup(task).await?;
                if holdup.is_none() {
                    next_look(&mut follower).await?;
                }
                Ok::<_, Refusal>(holdup)
            };
            match looking.await {
                Ok(Some(holdup)) => return holdup,
                Ok(None) => {}
                // The runner meets whatever lasts, and says so.
                Err(error) => {
                    tracing::warn!(%error, "cannot look for a request for approval");
                    tokio::time::sleep(POLL).await;
                }
            }
        }
    }
}

/// Returns when a call may have begun or ceased to wait.
pub(crate) async fn next_look(follower: &mut Follower) -> Result<(), Refusal> {
    let changed = async {
        while let Some(entry) = follower.next().await? {
            if matches!(
                entry.record,
                Record::Approval { .. } | Record::Agent(EventKind::ApprovalRequest { .. })
            ) {
                return Ok(());
            }
        }
        std::future::pending().await
    };
    tokio::time::timeout(POLL, changed).await.unwrap_or(Ok(()))
}
