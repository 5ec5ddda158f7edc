//! The conversation that the model is given: what was said in the earlier tasks and in this one, less what the backend
//! no longer needs.
//!
//! So that a long conversation costs no more than a short one, every few tasks the conversation so far is cached in a
//! blob of the task that it reaches to, and the cache before it is emptied. The journals stay the only state: a cache
//! that is missing or spoiled is made again from them.

use std::sync::Arc;

use moorline_backend::{AgentBackend, EventKind, History};
use moorline_store::TaskId;
use serde::{Deserialize, Serialize};

use crate::{
    Engine, EngineError, Record, Task,
    error::{encode, if_found},
};

/// A cache is written once this many tasks, or this much of their journals, had to be read.
const CACHE_AFTER_TASKS: usize = 8;
const CACHE_AFTER_BYTES: usize = 1 << 20;
/// The fewest events between two offers to shorten the history, unless the backend compacts.
const SHORTEN_AFTER_EVENTS: usize = 64;
const GAP_NOTE: &str = "<system-reminder>The record of this conversation is damaged here. More may have been said \
    and done than it shows, so check the state of things before you repeat any action.</system-reminder>";

pub(crate) struct Conversation {
    backend: Arc<dyn AgentBackend>,
    pub(crate) history: History,
    /// The messages and replies that there have been, those no longer in the history too.
    pub(crate) message_count: usize,
    shorten_at: usize,
    has_gap: bool,
}

#[derive(Serialize, Deserialize)]
struct Cache<Events> {
    message_count: usize,
    events: Events,
}

impl Conversation {
    fn new(backend: Arc<dyn AgentBackend>) -> Self {
        let shorten_at = SHORTEN_AFTER_EVENTS;
        Self { backend, history: History::new(), message_count: 0, shorten_at, has_gap: false }
    }

    /// What was said in the tasks before `task`, which must have settled, and a notice if some of that is gone.
    pub(crate) async fn before(
        engine: &Engine,
        task: &Task,
        backend: Arc<dyn AgentBackend>,
    ) -> Result<(Self, Option<String>), EngineError> {
        let mut conversation = Self::new(backend);
        let (mut uncached, mut cached, mut notice) = (Vec::new(), None, None);
        let mut walk = engine.walk(task, Task::previous_in_conversation);
        while let Some((id, earlier)) = walk.next().await? {
            if earlier.is_none() {
                notice = Some(format!(
                    "task {id} has been removed, so this conversation goes on without it and what came before it"
                ));
            } else if conversation.start_from_cache(engine, id).await? {
                cached = Some(id);
                break;
            } else {
                uncached.push(id);
            }
        }
        let mut bytes = 0;
        for &id in uncached.iter().rev() {
            bytes += conversation.read_journal(engine, id).await?;
            conversation.history.abandon_reply();
            if std::mem::take(&mut conversation.has_gap) {
                notice = Some(format!(
                    "the journal of task {id} is damaged, so this conversation lacks what that task did from there on"
                ));
            }
        }
        tracing::debug!(
            journals = uncached.len(),
            bytes,
            cached = cached.is_some(),
            "read the earlier tasks"
        );
        if let Some(&latest) = uncached.first()
            && (uncached.len() >= CACHE_AFTER_TASKS || bytes >= CACHE_AFTER_BYTES)
            && let Err(error) = conversation.move_cache(engine, cached, latest).await
        {
            tracing::warn!(%error, "cannot cache the conversation");
        }
        Ok((conversation, notice))
    }

    /// Adds what a task's journal holds, and returns its size in bytes.
    pub(crate) async fn read_journal(
        &mut self,
        engine: &Engine,
        task: TaskId,
    ) -> Result<usize, EngineError> {
        let (mut follower, mut bytes) = (engine.follower(task), 0);
        let fold = |entry: crate::Entry| {
            bytes += entry.json().len();
            self.apply(entry.record);
        };
        follower.drain(fold).await?;
        if follower.is_at_damage {
            self.mark_gap();
        }
        Ok(bytes)
    }

    /// Tells the model that a journal is damaged here. Its open calls are marked as started, so that the model does not
    /// take them for not done.
    fn mark_gap(&mut self) {
        self.history.abandon_reply();
        let mut open = Vec::new();
        for event in self.history.events() {
            match event {
                EventKind::ToolUse { call, .. } => open.push(call.id.clone()),
                EventKind::ToolResult { call_id, .. } => open.retain(|id| id != call_id),
                EventKind::UserMessage { steer: false, .. } => open.clear(),
                _ => {}
            }
        }
        for call in open {
            self.history.push(EventKind::tool_started(call, false));
        }
        self.history.push(EventKind::user_message(GAP_NOTE.into(), false));
        self.has_gap = true;
    }

    pub(crate) fn apply(&mut self, record: Record) {
        let event = match record {
            Record::TurnStarted { mut message, mut context, blocked: None, .. } => {
                self.history.abandon_reply();
                if !context.is_empty() {
                    context.push(message.text);
                    message.text = context.join("\n\n");
                }
                EventKind::user_message(message, false)
            }
            Record::ReplyAbandoned => return self.history.abandon_reply(),
            Record::Agent(event) => event,
            _ => return,
        };
        if matches!(event, EventKind::UserMessage { .. } | EventKind::ReplyComplete(_)) {
            self.message_count += 1;
        }
        let has_compacted = matches!(event, EventKind::Compaction { .. });
        self.history.push(event);
        if has_compacted || self.history.events().len() >= self.shorten_at {
            self.shorten();
        }
    }

    fn shorten(&mut self) {
        self.backend.shorten(&mut self.history);
        // Doubling keeps the cost of each event constant, even if the backend drops nothing.
        self.shorten_at = 2 * self.history.events().len() + SHORTEN_AFTER_EVENTS;
    }

    /// Each backend has a cache of its own, since what one has dropped from the history another may need.
    fn cache_name(&self) -> String {
        format!("conversation for {}", self.backend.name())
    }

    /// Starts from the cache that `task` holds, and says whether it had a usable one.
    async fn start_from_cache(
        &mut self,
        engine: &Engine,
        task: TaskId,
    ) -> Result<bool, EngineError> {
        let stored = engine.store.blob(task, &self.cache_name()).await?;
        let Some(stored) = stored.filter(|stored| !stored.is_empty()) else { return Ok(false) };
        let whole = moorline_store::Record::verify(&stored);
        match whole.map(|whole| serde_json::from_str::<Cache<Vec<EventKind>>>(whole.json())) {
            Some(Ok(Cache { message_count, events })) => {
                self.shorten_at += 2 * events.len();
                self.history.replace(events);
                self.message_count = message_count;
                return Ok(true);
            }
            Some(Err(error)) => tracing::debug!(%task, %error, "ignoring another version's cache"),
            None => tracing::warn!(%task, "ignoring a damaged cache of the conversation"),
        }
        Ok(false)
    }

    async fn move_cache(
        &mut self,
        engine: &Engine,
        from: Option<TaskId>,
        to: TaskId,
    ) -> Result<(), EngineError> {
        self.shorten();
        let cache = Cache { message_count: self.message_count, events: self.history.events() };
        let sealed = moorline_store::Record::seal(0, &encode(&cache)?)?;
        engine.store.put_blob(to, &self.cache_name(), sealed.json().into()).await?;
        if let Some(earlier) = from {
            if_found(engine.store.put_blob(earlier, &self.cache_name(), Vec::new()).await)?;
        }
        Ok(())
    }
}
