//! Collects a session's events into the history that a later session resumes from.

use std::{collections::HashSet, sync::Arc};

use crate::{CallId, EventKind};

/// The committed events of a conversation, which is all that resuming it takes.
///
/// Push every event as it comes. Text, reasoning and calls are held back until something commits them, and are dropped
/// by a retry or a new session. Events that say nothing about the conversation are dropped. Cloning is cheap.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    committed: Arc<Vec<EventKind>>,
    pending: Vec<EventKind>,
    dropped_calls: Arc<HashSet<CallId>>,
}

impl History {
    /// An empty conversation.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next event.
    pub fn push(&mut self, event: EventKind) {
        match &event {
            EventKind::TextDelta { .. } | EventKind::Requesting | EventKind::Other => {}
            EventKind::Retry { .. } => self.abandon_reply(),
            EventKind::Result(result) if result.trouble.is_some() => self.abandon_reply(),
            EventKind::Text { .. } | EventKind::Reasoning { .. } | EventKind::ToolUse { .. } => {
                self.pending.push(event)
            }
            EventKind::Init { .. } => {
                self.abandon_reply();
                Arc::make_mut(&mut self.committed).push(event);
            }
            EventKind::UserMessage { .. }
            | EventKind::Compaction { .. }
            | EventKind::Spent { .. } => {
                Arc::make_mut(&mut self.committed).push(event);
            }
            EventKind::ReplyComplete(_)
            | EventKind::ApprovalRequest { .. }
            | EventKind::ToolStarted { .. }
            | EventKind::ToolResult { .. }
            | EventKind::Result(_) => {
                let committed = Arc::make_mut(&mut self.committed);
                committed.append(&mut self.pending);
                committed.push(event);
            }
        }
    }

    /// Forgets a reply that was never committed.
    pub fn abandon_reply(&mut self) {
        self.pending.clear();
    }

    /// The committed events, oldest first.
    pub fn events(&self) -> &[EventKind] {
        &self.committed
    }

    /// Puts `events` in the place of the committed ones, for [`AgentBackend::shorten`](crate::AgentBackend::shorten).
    pub fn replace(&mut self, events: Vec<EventKind>) {
        let kept: HashSet<_> = call_ids(&events).collect();
        let dropped = call_ids(&self.committed).filter(|id| !kept.contains(id)).cloned();
        Arc::make_mut(&mut self.dropped_calls).extend(dropped);
        self.committed = Arc::new(events);
    }

    /// The calls that [`replace`](Self::replace) has dropped. Their ids stay taken, because approvals, budgets and
    /// child tasks go by them.
    pub fn dropped_calls(&self) -> impl Iterator<Item = &CallId> {
        self.dropped_calls.iter()
    }

    /// The events of the last turn, from its message on, if it has no result yet.
    pub fn open_turn(&self) -> Option<&[EventKind]> {
        let boundary = self.committed.iter().rposition(|event| {
            matches!(event, EventKind::Result(_) | EventKind::UserMessage { steer: false, .. })
        })?;
        let turn = &self.committed[boundary..];
        matches!(turn.first(), Some(EventKind::UserMessage { .. })).then_some(turn)
    }

    /// The latest token that names an agent's own transcript.
    pub fn resume_token(&self) -> Option<&str> {
        self.committed.iter().rev().find_map(|event| match event {
            EventKind::Init { resume_token, .. } => resume_token.as_deref(),
            _ => None,
        })
    }
}

fn call_ids(events: &[EventKind]) -> impl Iterator<Item = &CallId> {
    events.iter().filter_map(|event| match event {
        EventKind::ToolUse { call } => Some(&call.id),
        _ => None,
    })
}

impl FromIterator<EventKind> for History {
    fn from_iter<I: IntoIterator<Item = EventKind>>(events: I) -> Self {
        let mut history = Self::new();
        for event in events {
            history.push(event);
        }
        history
    }
}
