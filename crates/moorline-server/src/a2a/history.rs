//! All that clients have said to a task: its prompt, its later turns, and the replies to what it asked.

use moorline_engine::{Engine, EngineError, Received, Task};
use moorline_store::Position;

use crate::service::ServerNote;

pub(super) struct PastMessage {
    pub(super) id: String,
    pub(super) text: String,
}

/// The last `length` messages, oldest first. What cannot be read is left out.
pub(super) async fn history(engine: &Engine, task: &Task, length: usize) -> Vec<PastMessage> {
    if length == 0 {
        return Vec::new();
    }
    let id = ServerNote::of(task).map(|note| note.message_id).filter(|id| !id.is_empty());
    let mut history =
        vec![PastMessage { id: id.unwrap_or(task.id.to_string()), text: task.prompt.clone() }];
    match later_messages(engine, task).await {
        Ok(later) => history.extend(later),
        Err(error) => tracing::warn!(%error, "a task's history has only its prompt"),
    }
    history.split_off(history.len().saturating_sub(length))
}

/// A reply to a child's request is in the child's inbox, so the inboxes are merged by time.
async fn later_messages(engine: &Engine, task: &Task) -> Result<Vec<PastMessage>, EngineError> {
    if has_only_its_prompt(engine, task).await {
        return Ok(Vec::new());
    }
    let mut timed = Vec::new();
    for member in engine.family(task.id).await? {
        let mut at_ms = 0;
        for Received { id, text, annotations, .. } in engine.received(member).await? {
            let note = ServerNote::in_annotations(&annotations).unwrap_or_default();
            // Never backwards, so that one inbox keeps its order whatever the replicas' clocks say.
            at_ms = note.received_ms.unwrap_or_default().max(at_ms);
            if id.is_some() && member != task.id {
                continue;
            }
            let clients_id = Some(note.message_id).filter(|id| !id.is_empty());
            let message = clients_id.or(id.map(|id| id.to_string())).zip(text.or(note.reply));
            timed.extend(message.map(|(id, text)| (at_ms, PastMessage { id, text })));
        }
    }
    timed.sort_by_key(|(at_ms, _)| *at_ms);
    Ok(timed.into_iter().map(|(_, message)| message).collect())
}

/// One read that spares most tasks three. A task that a server made has its messages and its children in its inbox.
async fn has_only_its_prompt(engine: &Engine, task: &Task) -> bool {
    let inbox = engine.store().read_inbox(task.id, Position::START);
    ServerNote::of(task).is_some() && inbox.await.is_ok_and(|page| page.records.is_empty())
}
