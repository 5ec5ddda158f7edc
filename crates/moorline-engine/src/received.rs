//! What people and programs have said to a task, in the order of its inbox.

use std::collections::{HashSet, VecDeque};

use moorline_backend::Approval;
use moorline_store::{Position, TaskId};
use serde_json::Value;

use crate::{
    Engine, EngineError, MessageId, damage,
    mailbox::{self, Mail},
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
    pub async fn received(&self, task: TaskId) -> Result<Vec<Received>, EngineError> {
        let (mut messages, mut calls) = (HashSet::new(), HashSet::new());
        let (mut kept, mut bytes, mut from) = (VecDeque::new(), 0, Position::START);
        loop {
            let page = match self.store.read_inbox(task, from).await {
                Ok(page) if !page.records.is_empty() => page,
                Ok(_) => break,
                Err(error) => {
                    damage::unless_given_up(&*self.store, task, error.into()).await?;
                    break;
                }
            };
            for record in &page.records {
                let (id, text, annotations) = match Mail::read(task, record)? {
                    Some(Mail::Message(letter)) if messages.insert(letter.id.clone()) => {
                        (Some(letter.id), Some(letter.message.text), letter.annotations)
                    }
                    Some(Mail::Approval { call, approval, annotations, .. })
                        if calls.insert(mailbox::digest(&call)) =>
                    {
                        match approval {
                            Approval::Answer { text } => (None, Some(text), annotations),
                            _ => (None, None, annotations),
                        }
                    }
                    _ => continue,
                };
                bytes += record.json().len();
                kept.push_back((record.json().len(), Received { id, text, annotations }));
                while kept.len() > MAX_KEPT || (kept.len() > 1 && bytes > MAX_KEPT_BYTES) {
                    bytes -= kept.pop_front().map_or(0, |(size, _)| size);
                }
            }
            from = page.next;
        }
        Ok(kept.into_iter().map(|(_, received)| received).collect())
    }
}
