//! Finds the calls that wait for a client's approval or answer.

use std::time::Duration;

use moorline_backend::{ApprovalMode, EventKind, ToolCall};
use moorline_engine::{Follower, Record, Task};
use moorline_store::TaskId;

use crate::service::{Refusal, Service};

/// How often to look again. A child's request for approval is in the child's journal, which nothing here follows.
pub(crate) const POLL: Duration = Duration::from_secs(1);

/// A call that a task cannot go on without.
pub(crate) struct BlockingCall {
    /// The task that made it.
    pub(crate) task: TaskId,
    pub(crate) call: ToolCall,
    /// The earlier task of the conversation, if the call is of that one or below it.
    pub(crate) behind: Option<TaskId>,
}

impl Service {
    /// The first call that waits for approval or for an answer, in a task or below it.
    pub(crate) async fn first_pending_call(
        &self,
        root: TaskId,
    ) -> Result<Option<(TaskId, ToolCall)>, Refusal> {
        Ok(self.engine.waiting_calls(root).await?.into_iter().next())
    }

    /// The first call that blocks the task: its own, a descendant's, or one of an earlier task that it is queued
    /// behind.
    pub(crate) async fn blocking_call(&self, task: &Task) -> Result<Option<BlockingCall>, Refusal> {
        if let Some((task, call)) = self.first_pending_call(task.id).await? {
            return Ok(Some(BlockingCall { task, call, behind: None }));
        }
        for earlier in self.engine.unsettled_predecessors(task).await? {
            if let Some((task, call)) = self.first_pending_call(earlier).await? {
                return Ok(Some(BlockingCall { task, call, behind: Some(earlier) }));
            }
        }
        Ok(None)
    }

    /// Waits until a call blocks the task.
    pub(crate) async fn next_blocking_call(&self, task: &Task) -> BlockingCall {
        // Any task may ask, because of a rule. But one with neither prompts nor questions seldom does, so a short run
        // of it is spared the reading.
        if task.options.approve != ApprovalMode::Prompt && !task.options.questions {
            tokio::time::sleep(POLL).await;
        }
        let mut follower = self.engine.follower(task.id);
        loop {
            let looking = async {
                while follower.try_next().await?.is_some() {}
                let blocking_call = self.blocking_call(task).await?;
                if blocking_call.is_none() {
                    next_look(&mut follower).await?;
                }
                Ok::<_, Refusal>(blocking_call)
            };
            match looking.await {
                Ok(Some(blocking_call)) => return blocking_call,
                Ok(None) => {}
                // If the trouble lasts, the runner meets it too and pauses the task.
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
