//! Works out a task's status in A2A's terms.

use moorline_backend::{Action, ToolCall};
use moorline_engine::{Ending, Pause, PauseCode, Settlement, Task};
use moorline_store::TaskId;

use crate::service::{Refusal, Service};

pub(super) enum TaskStatus {
    Submitted,
    /// Queued behind this earlier task of its context, which waits for approval.
    Behind(TaskId),
    Working,
    /// A call of this task, which may be a descendant.
    Asking(TaskId, ToolCall),
    Paused(Pause),
    Settled(Box<Settlement>),
}

impl TaskStatus {
    pub(super) async fn of(service: &Service, task: &Task) -> Result<Self, Refusal> {
        let is_attached = service.engine.store().is_attached(task.id).await?;
        if let Some(settlement) = service.engine.settlement(task.id).await? {
            return Ok(Self::Settled(Box::new(settlement)));
        }
        if let Some(pause) = service.runner.get(task.id).and_then(|run| run.pause()) {
            return Ok(Self::Paused(pause));
        }
        if let Some((asker, call)) = service.first_pending_call(task.id).await? {
            return Ok(Self::Asking(asker, call));
        }
        let has_begun = is_attached || service.engine.follower(task.id).try_next().await?.is_some();
        Ok(if has_begun { Self::Working } else { Self::Submitted })
    }

    /// 0.3's name for it.
    pub(super) fn state(&self) -> &'static str {
        match self {
            Self::Submitted | Self::Behind(_) => "submitted",
            Self::Asking(..) => "input-required",
            Self::Paused(Pause { code: PauseCode::Auth | PauseCode::Quota, .. }) => "auth-required",
            Self::Working | Self::Paused(_) => "working",
            Self::Settled(settlement) => match settlement.state {
                Ending::Succeeded => "completed",
                Ending::Failed => "failed",
                Ending::Cancelled => "canceled",
            },
        }
    }

    /// What the client is told besides the answer, which is only ever in the artifact.
    pub(super) fn explanation(&self) -> Option<String> {
        match self {
            Self::Submitted | Self::Working => None,
            Self::Behind(earlier) => Some(format!(
                "Queued behind task {earlier}, which waits for approval or an answer. Answer it with its taskId."
            )),
            Self::Asking(_, ToolCall { action: Action::Ask { questions, .. }, .. }) => {
                Some(questions.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))
            }
            Self::Asking(_, call) => Some(format!(
                "May I call {} with {}? Reply \"yes\" with this taskId to allow it. Any other reply denies it.",
                call.name, call.arguments
            )),
            Self::Paused(pause) => Some(format!(
                "The task is paused ({}) and will be tried again: {pause}",
                pause.code
            )),
            Self::Settled(settlement) => settlement.error.clone(),
        }
    }

    /// Differs between two statuses if a client should be told of the change.
    pub(super) fn summary(&self) -> String {
        match self {
            Self::Asking(asker, call) => format!("{asker} {}", call.id),
            Self::Paused(pause) => pause.code.to_string(),
            _ => self.state().into(),
        }
    }
}
