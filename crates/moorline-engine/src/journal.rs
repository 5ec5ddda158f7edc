//! Writes a task's journal for its driver. Each record goes to the store, the ledger, the conversation and the
//! observer.

use moorline_backend::{EventKind, Secrets};
use moorline_store::{Attachment, TaskId};

use crate::{
    EngineError, Entry, Record, Task,
    conversation::Conversation,
    error::{decode, encode},
    ledger::Ledger,
    recap::Recap,
    record::{TimedRecord, for_format_1},
    wait::Waiter,
};

/// A stream that never pauses is still written out in pieces of about this size.
const MAX_UNFLUSHED_BYTES: usize = 64 << 10;
/// A recap is due at whichever comes first, so that one lies in what each store gives as the journal's tail.
const RECORDS_PER_RECAP: u64 = 32;
const BYTES_PER_RECAP: usize = 64 << 10;

pub(crate) struct Journal {
    task: TaskId,
    is_format_1: bool,
    waiter: Waiter,
    pub(crate) attachment: Box<dyn Attachment>,
    pub(crate) ledger: Ledger,
    /// `None` until there is a turn to run, and a backend that says how much of it to keep.
    pub(crate) conversation: Option<Conversation>,
    pub(crate) secrets: Secrets,
    /// The number of the record that was appended last.
    pub(crate) last_seq: u64,
    unflushed: usize,
    /// The backend that the task was spawned with.
    first_backend: Option<String>,
    is_recap_due: bool,
    bytes_since_recap: usize,
    /// A request for approval and what has followed it. An observer may answer at once, so the store must have it first.
    unobserved: Vec<Entry>,
}

impl Journal {
    pub(crate) fn new(
        waiter: &Waiter,
        task: &Task,
        attachment: Box<dyn Attachment>,
        ledger: Ledger,
    ) -> Self {
        let (waiter, secrets) = (waiter.clone(), Secrets::default());
        let first_backend = waiter.engine.backend_name(task, None);
        let (task, is_format_1) = (task.id, task.format < Some(2));
        Self {
            task,
            is_format_1,
            waiter,
            attachment,
            ledger,
            conversation: None,
            secrets,
            unflushed: 0,
            first_backend,
            is_recap_due: false,
            bytes_since_recap: 0,
            last_seq: 0,
            unobserved: Vec::new(),
        }
    }

    /// Buffers a record. Records that are appended together reach the store together.
    pub(crate) fn append(&mut self, record: Record) -> Result<(), EngineError> {
        let recap = self.take_due_recap();
        let mut body = TimedRecord { record, at_ms: self.waiter.engine.now_ms(), recap };
        let mut json = match body.record {
            Record::Agent(EventKind::Spent { .. }) if self.is_format_1 => {
                encode(&for_format_1(&body))?
            }
            _ => encode(&body)?,
        };
        if may_leak(&body.record) && self.secrets.occur_in_json(&String::from_utf8_lossy(&json)) {
            let mut value = decode(self.task, "a new record", &json)?;
            self.secrets.redact_json(&mut value);
            json = encode(&value)?;
            body = decode(self.task, "a new record", &json)?;
        }
        let stored = self.attachment.append(&json)?;
        self.unflushed += stored.json().len();
        self.bytes_since_recap += stored.json().len();
        self.is_recap_due |= stored.seq().is_multiple_of(RECORDS_PER_RECAP)
            || self.bytes_since_recap > BYTES_PER_RECAP;
        let entry = Entry::new(body.at_ms, body.record, stored);
        self.ledger.apply(&entry);
        self.last_seq = entry.seq();
        if let Some(observer) = &self.waiter.observer {
            let is_request =
                matches!(entry.record, Record::Agent(EventKind::ApprovalRequest { .. }));
            if is_request || !self.unobserved.is_empty() {
                self.unobserved.push(entry.clone());
            } else {
                observer(self.task, &entry);
            }
        }
        if let Some(conversation) = &mut self.conversation {
            conversation.apply(entry.record);
        }
        Ok(())
    }

    fn take_due_recap(&mut self) -> Option<Recap> {
        if !self.is_recap_due {
            return None;
        }
        let backend = match self.ledger.agents.current() {
            Some(agent) => self.waiter.engine.provisioner.backend_name(agent),
            None => self.first_backend.clone(),
        };
        let recap = self.ledger.recap(backend)?;
        (self.is_recap_due, self.bytes_since_recap) = (false, 0);
        Some(recap)
    }

    /// Appends those of these notices that the task does not have yet.
    pub(crate) fn note(&mut self, notices: &[String]) -> Result<(), EngineError> {
        for text in notices {
            if !self.ledger.notices.contains(text) {
                self.append(Record::Notice { text: text.clone() })?;
            }
        }
        Ok(())
    }

    pub(crate) fn abandon_partial_reply(&mut self) -> Result<(), EngineError> {
        let partial = self.ledger.open_turn.as_ref().is_some_and(|turn| turn.partial_reply);
        if partial { self.append(Record::ReplyAbandoned) } else { Ok(()) }
    }

    pub(crate) fn has_unflushed(&self) -> bool {
        self.unflushed > 0
    }

    pub(crate) fn is_full(&self) -> bool {
        self.unflushed > MAX_UNFLUSHED_BYTES
    }

    /// Makes the buffered records visible to readers. A power loss may still take them.
    pub(crate) async fn flush(&mut self) -> Result<(), EngineError> {
        self.unflushed = 0;
        self.attachment.flush().await?;
        self.show_unobserved();
        Ok(())
    }

    /// Makes the buffered records durable.
    pub(crate) async fn commit(&mut self) -> Result<(), EngineError> {
        self.unflushed = 0;
        self.attachment.commit().await?;
        self.show_unobserved();
        Ok(())
    }

    fn show_unobserved(&mut self) {
        if let Some(observer) = &self.waiter.observer {
            for entry in self.unobserved.drain(..) {
                observer(self.task, &entry);
            }
        }
    }
}

/// Whether a record holds what an agent or a tool said. The user's own words and settings must stay as they are.
fn may_leak(record: &Record) -> bool {
    !matches!(
        record,
        Record::Pinned { .. }
            | Record::Moved { .. }
            | Record::Isolated { .. }
            | Record::AgentChosen { .. }
            | Record::Snapshot { .. }
            | Record::TurnStarted { .. }
            | Record::Agent(EventKind::UserMessage { .. } | EventKind::Spent { .. })
    )
}
