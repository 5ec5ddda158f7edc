//! When a task's state last changed, from its journal, so that every replica and every restart gives the same time.

use std::collections::HashMap;

use moorline_backend::{CallId, EventKind};
use moorline_engine::{Engine, EngineError, Record, Task};
use moorline_store::TaskId;

use super::task_status::TaskStatus;

/// In Unix milliseconds; 0 for never.
#[derive(Default)]
struct ChangeTimes {
    /// It began, or went on after a pause.
    started_ms: u64,
    paused_ms: u64,
    answered_ms: u64,
    /// When each call that waits was first asked about. A resumed task asks again, which changes nothing.
    asked_ms: HashMap<CallId, u64>,
}

impl ChangeTimes {
    async fn of(engine: &Engine, task: TaskId) -> Result<Self, EngineError> {
        let (mut changes, mut follower, mut is_stopped) =
            (Self::default(), engine.follower(task), true);
        while let Some(entry) = follower.try_next().await? {
            if std::mem::take(&mut is_stopped) {
                changes.started_ms = entry.at_ms;
            }
            match entry.record {
                Record::Paused(_) => (changes.paused_ms, is_stopped) = (entry.at_ms, true),
                Record::Agent(EventKind::ApprovalRequest { call, .. }) => {
                    changes.asked_ms.entry(call.id).or_insert(entry.at_ms);
                }
                Record::Approval { call_id, .. }
                | Record::Agent(EventKind::ToolResult { call_id, .. })
                    if changes.asked_ms.remove(&call_id).is_some() =>
                {
                    changes.answered_ms = entry.at_ms;
                }
                _ => {}
            }
        }
        Ok(changes)
    }
}

/// In Unix milliseconds. A task that cannot be read is as of its spawn.
pub(super) async fn since_ms(engine: &Engine, task: &Task, task_status: &TaskStatus) -> u64 {
    let reading = async {
        Ok::<_, EngineError>(match task_status {
            TaskStatus::Submitted | TaskStatus::Behind(_) => 0,
            TaskStatus::Settled(settlement) => settlement.ended_ms,
            TaskStatus::Paused(_) => ChangeTimes::of(engine, task.id).await?.paused_ms,
            TaskStatus::Asking(asker, call) => {
                let changes = ChangeTimes::of(engine, *asker).await?;
                changes.asked_ms.get(&call.id).map_or(changes.answered_ms, |asked_ms| *asked_ms)
            }
            TaskStatus::Working => {
                let mut latest_ms = 0;
                for member in engine.family(task.id).await? {
                    let changes = ChangeTimes::of(engine, member).await?;
                    let started_ms = if member == task.id { changes.started_ms } else { 0 };
                    // An answer is in the inbox a moment before it is in the journal.
                    let times =
                        changes.asked_ms.into_values().chain([started_ms, changes.answered_ms]);
                    latest_ms = times.fold(latest_ms, u64::max);
                }
                latest_ms
            }
        })
    };
    let changed_ms =
        reading.await.inspect_err(|error| tracing::debug!(%error, "cannot date a status"));
    changed_ms.unwrap_or_default().max(task.created_ms)
}
