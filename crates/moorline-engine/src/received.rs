//! What people and programs have said to a task, in the order of its inbox.

use std::collections::{HashSet, VecDeque};

use moorline_backend::Approval;
use moorline_store::{Position, TaskId};
use serde_json::Value;

use crate::{
    Engine, EngineError, MessageId, damage,
    inbox::{self, InboxRecord},
};

const MAX_KEPT: usize = 1000;
const MAX_KEPT_BYTES: usize = 16 << 20;

/// A message, or the answer to a call that waited.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Received {
    /// Set for a message.
    pub id: Option<MessageId>,
    /// The words of a message, or of the answer to a question.
    pub text: Option<String>,
    /// What its sender stored with it.
    pub annotations: Value,
}

impl Engine {
    /// A task's latest messages and answers, oldest first: up to 1,000 and 16 MiB. Copies are left out, and so are
    /// answers that came too late. It reads no journal.
    ///
    /// # Errors
    /// If the task does not exist or its inbox cannot be read.
    pub async fn received(&self, task: TaskId) -> Result<Vec<Received>, EngineError> {
        let (mut kept, mut bytes) = (VecDeque::new(), 0);
        let keep_latest = |received, size| {
            bytes += size;
            kept.push_back((size, received));
            while kept.len() > MAX_KEPT || (kept.len() > 1 && bytes > MAX_KEPT_BYTES) {
                bytes -= kept.pop_front().map_or(0, |(size, _)| size);
            }
        };
        self.read_received(task, keep_latest).await?;
        Ok(kept.into_iter().map(|(_, received)| received).collect())
    }

    /// The [annotations](Received::annotations) of all of a task's messages and answers that have any, oldest first.
    /// Unlike [`received`](Self::received), this goes back to the start of the inbox.
    ///
    /// # Errors
    /// As [`received`](Self::received).
    pub async fn received_annotations(&self, task: TaskId) -> Result<Vec<Value>, EngineError> {
        let mut all = Vec::new();
        let keep_annotations = |received: Received, _size| {
            if !received.annotations.is_null() {
                all.push(received.annotations);
            }
        };
        self.read_received(task, keep_annotations).await?;
        Ok(all)
    }

    /// Gives `visit` each message and answer that counts, with the size of its record in bytes.
    async fn read_received(
        &self,
        task: TaskId,
        mut visit: impl FnMut(Received, usize),
    ) -> Result<(), EngineError> {
        let (mut messages, mut calls) = (HashSet::new(), HashSet::new());
        let mut from = Position::START;
        loop {
            let page = match self.store.read_inbox(task, from).await {
                Ok(page) if page.records.is_empty() => return Ok(()),
                Ok(page) => page,
                Err(error) => {
                    return damage::unless_given_up(&*self.store, task, error.into()).await;
                }
            };
            for record in &page.records {
                let (id, text, annotations) = match InboxRecord::read(task, record)? {
                    Some(InboxRecord::Message(sent)) if messages.insert(sent.id.clone()) => {
                        (Some(sent.id), Some(sent.message.text), sent.annotations)
                    }
                    Some(InboxRecord::Approval { call, approval, annotations, .. })
                        if calls.insert(inbox::digest(&call)) =>
                    {
                        match approval {
                            Approval::Answer { text } => (None, Some(text), annotations),
                            _ => (None, None, annotations),
                        }
                    }
                    _ => continue,
                };
                visit(Received { id, text, annotations }, record.json().len());
            }
            from = page.next;
        }
    }
}
