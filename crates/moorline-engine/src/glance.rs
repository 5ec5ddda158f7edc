//! Reads the little that a list needs of a task, at a cost that does not grow with its journal.
//!
//! Every so often the driver adds a [`Recap`] to a record. A reader starts at one near the journal's end. Where it finds
//! none, it reads the journal from its start, with the same result.

use moorline_backend::ToolCall;
use moorline_store::{Position, TaskId};

use crate::{Engine, EngineError, Entry, inbox::InboxState, ledger::Ledger, recap::Recap};

/// What a task has cost and what it waits for. [`TaskView`](crate::TaskView) has much more.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Glance {
    /// The backend that it has now, such as `http` or `claude`. A flow has none.
    pub backend: Option<String>,
    /// The price of its own tokens so far in US dollars, where known.
    pub cost_usd: Option<f64>,
    /// The calls that wait for approval, and then those that wait for an answer.
    pub waiting_calls: Vec<ToolCall>,
    /// When the limit ends that it waits out or has paused for, in Unix milliseconds.
    pub limit_ends_at_ms: Option<u64>,
    /// Whether it has been asked to stop.
    pub cancel_requested: bool,
    /// Its children.
    pub children: Vec<TaskId>,
}

impl Engine {
    /// Much cheaper than [`inspect`](Self::inspect) for a long task, since it reads only the journal's end. Earlier damage
    /// shows when the task is next read whole.
    ///
    /// # Errors
    /// If the task does not exist or cannot be read.
    pub async fn glance(&self, id: TaskId) -> Result<Glance, EngineError> {
        let task = self.task(id).await?;
        let is_settled = self.settlement(id).await?.is_some();
        let (ledger, backend) = match self.ledger_from_recap(id).await? {
            Some((ledger, recap)) => (ledger, recap.backend),
            None => (self.ledger(id).await?, self.backend_name(&task, None)),
        };
        let inbox = InboxState::new(id).read(&*self.store).await?;
        let mut glance = Glance {
            backend: match ledger.agents.current() {
                Some(agent) => self.backend_name(&task, Some(agent)),
                None => backend,
            },
            cost_usd: ledger.spend().cost_usd,
            waiting_calls: Vec::new(),
            limit_ends_at_ms: None,
            cancel_requested: inbox.cancelled,
            children: self.children(&task, &inbox).await?,
        };
        if !is_settled {
            glance.waiting_calls.extend(ledger.unanswered_calls(&inbox).cloned());
            glance.waiting_calls.sort_by_key(|call| call.action.is_question());
            let resets_at_ms = ledger.pause.and_then(|pause| pause.resets_at_ms);
            glance.limit_ends_at_ms = ledger.agents.wakes_at_ms.or(resets_at_ms);
        }
        Ok(glance)
    }

    /// A ledger that is good only for a glance, and the recap that it began with.
    async fn ledger_from_recap(&self, id: TaskId) -> Result<Option<(Ledger, Recap)>, EngineError> {
        let tail = self.store.journal_tail(id).await?;
        if tail == Position::START {
            return Ok(None);
        }
        let mut found = None;
        let fold = |entry: Entry| {
            if found.is_none() {
                found = Recap::carried_by(entry.json()).map(|recap| (Ledger::after(&recap), recap));
            }
            if let Some((ledger, _)) = &mut found {
                ledger.apply(&entry);
            }
        };
        self.follower_from(id, tail).drain(fold).await?;
        Ok(found)
    }
}
