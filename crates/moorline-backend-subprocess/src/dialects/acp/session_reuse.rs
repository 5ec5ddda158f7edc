//! Lets a kept agent use its ACP session for the next task, while a later fork of the earlier task stays correct.
//!
//! The protocol forks a session only at its end. So a result notes the session's last message, and a fork is used only
//! if a replay of the original still ends with that. Otherwise the conversation is rebuilt from the journal.

use agent_client_protocol_schema::v1 as acp;
use serde_json::{Value, json};

use crate::{
    AgentPool,
    dialect::{Launch, Outbox, Reuse},
    dialects::Fields,
};

/// In a result's `provider_state`, if another task may go on in its session.
const LAST_MESSAGE: &str = "last_message";

#[derive(Default)]
pub(super) struct SessionReuse {
    /// The pool keeps agents for other tasks.
    is_wanted: bool,
    can_fork: bool,
    can_replay: bool,
    can_close: bool,
    /// The id of the latest message, if that is the agent's and has one.
    last_message: Option<String>,
    /// The session to be forked and the message that it must end with, if it may have grown.
    original: Option<(String, String)>,
    /// The reply that opened the fork, while the original is being replayed.
    pub(super) fork: Option<Value>,
}

impl SessionReuse {
    pub(super) fn of(launch: &Launch<'_>) -> Self {
        let original = launch.resume().filter(|resume| resume.has_grown).and_then(|resume| {
            Some((resume.transcript.clone(), resume.state[LAST_MESSAGE].owned()?))
        });
        let is_wanted = launch.backend.pool.as_ref().is_some_and(AgentPool::spans_sessions);
        Self { is_wanted, original, ..Self::default() }
    }

    pub(super) fn note_agent(&mut self, agent: &acp::AgentCapabilities) {
        let sessions = &agent.session_capabilities;
        (self.can_fork, self.can_close) = (sessions.fork.is_some(), sessions.close.is_some());
        self.can_replay = agent.load_session;
    }

    pub(super) fn on_update(&mut self, update: &Value) {
        match update["sessionUpdate"].text() {
            "agent_message_chunk" => self.last_message = update["messageId"].owned(),
            "user_message_chunk" | "tool_call" => self.last_message = None,
            _ => {}
        }
    }

    /// What a later fork can be checked against.
    fn end(&self) -> Option<&str> {
        self.last_message.as_deref().filter(|_| self.is_wanted && self.can_replay)
    }

    /// The conversation of an agent that cannot fork is rebuilt in any case.
    pub(super) fn reuse(&self) -> Reuse {
        if !self.can_fork || self.end().is_some() { Reuse::AnySession } else { Reuse::SameSession }
    }

    pub(super) fn mark_end(&self, state: &mut Value) {
        if let Some(end) = self.end() {
            state[LAST_MESSAGE] = end.into();
        }
    }

    /// The session that must be replayed before its fork is used.
    pub(super) fn original(&self) -> Option<&str> {
        self.original.as_ref().map(|(session, _)| session.as_str())
    }

    /// The fork is made first, so that the original cannot grow unseen in between.
    pub(super) fn await_replay(&mut self, fork: &Value) {
        (self.fork, self.last_message) = (Some(fork.clone()), None);
    }

    /// Returns whether the fork ends where it should.
    pub(super) fn end_replay(&mut self, out: &mut Outbox) -> bool {
        let Some((session, end)) = self.original.take() else { return false };
        if self.can_close {
            let params = acp::CloseSessionRequest::new(session);
            out.send(json!({"jsonrpc": "2.0", "id": "close", "method": "session/close", "params": params}));
        }
        self.last_message.take() == Some(end)
    }
}
