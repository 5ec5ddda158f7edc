//! A message that names a task. It answers the task's question or request for approval, or else becomes its next turn.
//!
//! Which of the two is decided once and stored before it is done. A copy of the message, after a crash or on another
//! replica, does the same thing again, which the engine takes only once. So a "yes" that is sent again never allows the
//! next call, and nothing needs a lock.

use std::time::UNIX_EPOCH;

use moorline_backend::{Approval, CallId};
use moorline_engine::{EngineError, Message, Task};
use moorline_store::{StoreError, TaskId};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::incoming::Content;
use crate::service::{Refusal, ServerNote, Service};

/// A longer reply is cut in the annotations, since the denial holds all of it and both go in one record.
const MAX_REPLY_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Purpose {
    Turn,
    /// To a request for approval.
    Answer {
        task: TaskId,
        call: CallId,
    },
    AnswerToQuestion {
        task: TaskId,
        call: CallId,
    },
}

pub(super) async fn deliver(
    service: &Service,
    task: &Task,
    fingerprint: TaskId,
    mut note: ServerNote,
    content: Content,
) -> Result<(), Refusal> {
    let (engine, receipt) = (&service.engine, format!("received {fingerprint}"));
    // In this order: if a copy has just answered one call and the next is pending, that copy's receipt is there by now.
    let pending = service.first_pending_call(task.id).await?;
    let task = task.id;
    let stored = engine.store().blob(task, &receipt).await?;
    let is_copy = stored.is_some();
    let purpose = match stored {
        // Earlier releases stored an empty receipt, once the message was delivered.
        Some(stored) if stored.is_empty() => return Ok(()),
        Some(stored) => {
            serde_json::from_slice(&stored).map_err(|cause| EngineError::Unreadable {
                task,
                what: "a message's receipt".into(),
                cause: cause.to_string(),
            })?
        }
        None => {
            if engine.settlement(task).await?.is_some() {
                return Err(StoreError::Closed(task).into());
            }
            let purpose = match pending {
                Some((task, call)) if call.action.is_question() => {
                    Purpose::AnswerToQuestion { task, call: call.id }
                }
                Some((task, call)) => Purpose::Answer { task, call: call.id },
                None => Purpose::Turn,
            };
            engine.store().put_blob(task, &receipt, json!(purpose).to_string().into()).await?;
            purpose
        }
    };
    note.received_ms = Some(UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64);
    // Whatever the message is for, its text says where its files are saved.
    if !content.uploads.is_empty() {
        let reader = match purpose {
            Purpose::Turn => task,
            Purpose::Answer { task, .. } | Purpose::AnswerToQuestion { task, .. } => task,
        };
        let is_private = engine.task(reader).await?.private_folder.is_some();
        for upload in service.receive(content.uploads, is_private).await? {
            engine.store().put_blob(reader, &upload.path, upload.bytes).await?;
        }
    }
    match purpose {
        Purpose::Answer { task, call } => {
            let reply = &content.message.text;
            note.reply = Some(reply[..reply.floor_char_boundary(MAX_REPLY_BYTES)].into());
            match engine
                .approve_annotated(task, &call, approval(reply), note.to_annotations())
                .await
            {
                Err(EngineError::NotPending(..)) if is_copy => Ok(()),
                answered => Ok(answered?),
            }
        }
        Purpose::AnswerToQuestion { task, call } => {
            let answer = Approval::Answer { text: content.message.text };
            match engine.approve_annotated(task, &call, answer, note.to_annotations()).await {
                Err(EngineError::NotAsked(..)) if is_copy => Ok(()),
                answered => Ok(answered?),
            }
        }
        Purpose::Turn => {
            let message = Message::new(content.message)
                .with_id(fingerprint.to_string().replace('/', "-").as_str())
                .annotated(note.to_annotations());
            Ok(engine.send_message(task, message).await.map(drop)?)
        }
    }
}

fn approval(reply: &str) -> Approval {
    match &*reply.trim().trim_end_matches(['.', '!']).to_lowercase() {
        "yes" | "y" | "ok" | "allow" | "approve" | "approved" => Approval::Allow,
        _ => Approval::Deny { reason: format!("The user denied this call, saying: {reply}") },
    }
}
