//! Counts the messages that wait for a task, so that a full inbox can refuse more.
//!
//! The count is what was posted less what the agent has taken. Senders cache it in a blob, with the positions in the
//! inbox and the journal that it reaches to, so each reads only what is new. Without the blob the count starts again
//! from the beginning.

use moorline_backend::{EventKind, UserMessage};
use moorline_store::{Position, StoreError, TaskId};
use serde::{Deserialize, Serialize};

use crate::{Engine, EngineError, Entry, Record, error::encode, inbox::InboxRecord};

/// A driver holds the messages that wait in memory. There is no limit on those that have been answered.
pub(crate) const MAX_WAITING_MESSAGES: usize = 10_000;
pub(crate) const MAX_WAITING_BYTES: usize = 256 << 20;

const BLOB: &str = "backlog";
/// The count is saved once this much had to be read for it.
const SAVE_AFTER: Amount = Amount { count: 32, bytes: 256 << 10 };

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Amount {
    count: usize,
    bytes: usize,
}

impl Amount {
    fn add(&mut self, bytes: usize) {
        (self.count, self.bytes) = (self.count.saturating_add(1), self.bytes.saturating_add(bytes));
    }

    fn reaches(self, limit: Self) -> bool {
        self.count >= limit.count || self.bytes >= limit.bytes
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Backlog {
    inbox_read_to: Position,
    posted: Amount,
    journal_read_to: Position,
    taken: Amount,
    is_completed: bool,
}

impl Backlog {
    const EMPTY: Self = Self {
        inbox_read_to: Position::START,
        posted: Amount { count: 0, bytes: 0 },
        journal_read_to: Position::START,
        taken: Amount { count: 0, bytes: 0 },
        is_completed: false,
    };

    pub(crate) async fn count(engine: &Engine, task: TaskId) -> Result<Self, EngineError> {
        if let Some(saved) = engine.store.blob(task, BLOB).await? {
            match crate::error::decode::<Self>(task, "the count of messages", &saved) {
                Ok(saved) => match saved.catch_up(engine, task).await {
                    // A power loss can leave a saved place in the middle of a later record.
                    Err(error) if error.is_damage() => tracing::debug!(%error, "counting again"),
                    counted => return counted,
                },
                Err(error) => tracing::debug!(%error, "counting again"),
            }
        }
        Self::EMPTY.catch_up(engine, task).await
    }

    pub(crate) fn inbox_end(&self) -> Position {
        self.inbox_read_to
    }

    /// Fails if the task takes no more messages. Senders that race may overshoot the limit by one each.
    pub(crate) fn require_room(&self, task: TaskId) -> Result<(), EngineError> {
        if self.is_completed {
            Err(StoreError::Closed(task).into())
        } else if self.is_full() {
            Err(EngineError::InboxFull(task))
        } else {
            Ok(())
        }
    }

    fn is_full(&self) -> bool {
        let waiting = Amount {
            count: self.posted.count.saturating_sub(self.taken.count),
            bytes: self.posted.bytes.saturating_sub(self.taken.bytes),
        };
        waiting.reaches(Amount { count: MAX_WAITING_MESSAGES, bytes: MAX_WAITING_BYTES })
    }

    async fn catch_up(mut self, engine: &Engine, task: TaskId) -> Result<Self, EngineError> {
        let mut read = Amount::default();
        loop {
            let page = engine.store.read_inbox(task, self.inbox_read_to).await?;
            if page.records.is_empty() {
                break;
            }
            for record in &page.records {
                read.add(record.json().len());
                if let Some(InboxRecord::Message(sent)) = InboxRecord::read(task, record)? {
                    self.posted.add(sent.message.size_in_bytes());
                }
            }
            self.inbox_read_to = page.next;
        }
        // The journal is read only if the inbox would be full without what the agent has taken.
        while self.is_full() {
            let page = engine.store.read_journal(task, self.journal_read_to).await?;
            if page.records.is_empty() {
                break;
            }
            for record in page.records {
                read.add(record.json().len());
                self.apply(&Entry::decode(task, record)?.record);
            }
            self.journal_read_to = page.next;
        }
        if read.reaches(SAVE_AFTER)
            && let Err(error) = engine.store.put_blob(task, BLOB, encode(&self)?).await
        {
            tracing::warn!(%task, %error, "cannot save the count of waiting messages");
        }
        Ok(self)
    }

    fn apply(&mut self, record: &Record) {
        match record {
            Record::TurnStarted { message, .. }
            | Record::Agent(EventKind::UserMessage { message, .. }) => {
                // The task's prompt has no id, and was never in the inbox.
                if let UserMessage { id: Some(_), .. } = message {
                    self.taken.add(message.size_in_bytes());
                }
            }
            Record::Completed(_) => self.is_completed = true,
            _ => {}
        }
    }
}
