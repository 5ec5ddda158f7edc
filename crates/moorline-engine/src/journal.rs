//! The driver's side of the journal: each record goes to the store, the folds and the observer together.

use moorline_backend::History;
use moorline_store::{Attachment, TaskId};

use crate::{
    EngineError, Entry, Record,
    error::encode,
    ledger::{Ledger, extend_history},
    record::Body,
    wait::Waiter,
};

/// A stream that never pauses is still written out in pieces of about this size.
const MAX_UNFLUSHED_BYTES: usize = 64 << 10;

pub(crate) struct Journal {
    task: TaskId,
    waiter: Waiter,
    pub(crate) attachment: Box<dyn Attachment>,
    pub(crate) ledger: Ledger,
    /// This task's part of the conversation, until the earlier parts are put before it.
    pub(crate) history: History,
    unflushed: usize,
}

impl Journal {
    pub(crate) async fn load(
        waiter: &Waiter,
        task: TaskId,
        attachment: Box<dyn Attachment>,
    ) -> Result<Self, EngineError> {
        let (mut ledger, mut history) = (Ledger::default(), History::new());
        let fold = |entry: Entry| {
            ledger.apply(&entry);
            extend_history(&mut history, entry.record);
        };
        waiter.engine.follower(task).drain(fold).await?;
        Ok(Self { task, waiter: waiter.clone(), attachment, ledger, history, unflushed: 0 })
    }

    /// Buffers a record. Records that are appended together reach the store together.
    pub(crate) fn append(&mut self, record: Record) -> Result<(), EngineError> {
        let at_ms = self.waiter.engine.now_ms();
        let stored = self.attachment.append(&encode(&Body { record: &record, at_ms })?)?;
        self.unflushed += stored.json().len();
        let entry = Entry::new(at_ms, record, stored);
        self.ledger.apply(&entry);
        if let Some(observer) = &self.waiter.observer {
            observer(self.task, &entry);
        }
        extend_history(&mut self.history, entry.record);
        Ok(())
    }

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

    pub(crate) async fn flush(&mut self) -> Result<(), EngineError> {
        self.unflushed = 0;
        Ok(self.attachment.flush().await?)
    }

    pub(crate) async fn commit(&mut self) -> Result<(), EngineError> {
        self.unflushed = 0;
        Ok(self.attachment.commit().await?)
    }
}
