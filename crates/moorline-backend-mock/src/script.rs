//! What one session does.

use std::{collections::VecDeque, path::PathBuf};

use moorline_backend::{CallId, Event, EventKind, ExitStatus, SessionId, ToolCall};
use serde_json::Value;

use crate::{calls::Call, effects::Effects, event};

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Emit(Box<Event>),
    /// Emits the message that opened the turn, if there is one.
    Echo,
    Stall,
    /// Runs a call to one of the host's tools.
    Run(Box<ToolCall>),
}

impl Step {
    pub(crate) fn emit(event: impl Into<Event>) -> Self {
        Self::Emit(Box::new(event.into()))
    }

    pub(crate) fn kind(&self) -> Option<&EventKind> {
        match self {
            Self::Emit(event) => Some(&event.kind),
            Self::Echo | Self::Stall | Self::Run(_) => None,
        }
    }
}

/// The call that an event takes a step further.
pub(crate) fn call_in(event: &EventKind) -> Option<&CallId> {
    match event {
        EventKind::ApprovalRequest { call, .. } => Some(&call.id),
        EventKind::ToolStarted { call_id, .. } | EventKind::ToolResult { call_id, .. } => {
            Some(call_id)
        }
        _ => None,
    }
}

/// What one session does: its effects at start, then its events.
///
/// Effects run in a fixed order, whatever the order of the calls: [`write`](Self::write), `commit`,
/// [`remove`](Self::remove), [`connect`](Self::connect). One that fails makes `start` fail.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Script {
    pub(crate) opening: VecDeque<Step>,
    pub(crate) batches: VecDeque<VecDeque<Step>>,
    pub(crate) calls: Vec<Call>,
    pub(crate) exit: Option<ExitStatus>,
    pub(crate) session_id: Option<SessionId>,
    pub(crate) rendezvous: usize,
    pub(crate) effects: Effects,
}

impl Script {
    /// A whole turn that ends in this answer.
    pub fn text(answer: impl Into<String>) -> Self {
        Self::turn(answering(answer.into()))
    }

    /// A whole turn that ends in this structured answer.
    pub fn json(value: Value) -> Self {
        let text = event::text(value.to_string());
        Self::turn([text, event::reply_complete(), event::json_result(value)])
    }

    /// A whole turn that fails with this message.
    pub fn error(message: impl Into<String>) -> Self {
        Self::turn([event::error_result(message)])
    }

    /// Init, the spec's prompt, and then these events.
    pub fn turn(events: impl IntoIterator<Item = impl Into<Event>>) -> Self {
        let mut script = Self::events([event::init()]);
        script.opening.push_back(Step::Echo);
        script.opening.extend(steps(events));
        script
    }

    /// Exactly these events, in order or not.
    pub fn events(events: impl IntoIterator<Item = impl Into<Event>>) -> Self {
        Self { opening: steps(events), ..Self::default() }
    }

    /// Calls an [added tool](moorline_backend::SessionSpec::added_tools) or `ask_user` before the first answer, in a
    /// reply of its own. The call is judged and run for real; one to a tool that is not offered fails.
    pub fn calling(mut self, tool: impl Into<String>, arguments: Value) -> Self {
        self.calls.push(Call::Tool(tool.into(), arguments));
        self
    }

    /// Calls `shell` with this command before the first answer, in a reply of its own. The call is held to the guard
    /// and the capability, but nothing runs and its output is empty.
    pub fn running(mut self, command: impl Into<String>) -> Self {
        self.calls.push(Call::Command(command.into()));
        self
    }

    /// Adds a batch that the next message to a streaming session releases.
    pub fn on_message(mut self, events: impl IntoIterator<Item = impl Into<Event>>) -> Self {
        self.batches.push_back(steps(events));
        self
    }

    /// Adds a batch that is a whole turn with this answer.
    pub fn on_message_text(mut self, answer: impl Into<String>) -> Self {
        let mut batch = steps(answering(answer.into()));
        batch.push_front(Step::Echo);
        self.batches.push_back(batch);
        self
    }

    /// Goes silent after the events so far, until the session is aborted.
    pub fn stall(mut self) -> Self {
        self.batches.back_mut().unwrap_or(&mut self.opening).push_back(Step::Stall);
        self
    }

    /// Ends the session this way once the script has run out, in either mode. Otherwise a single-shot session is
    /// `Completed` if its last result was an answer and `Failed` if not, and a streaming one waits for an abort.
    pub fn exit(self, status: ExitStatus) -> Self {
        Self { exit: Some(status), ..self }
    }

    /// Gives the session an id other than the spec's.
    pub fn session_id(self, id: impl Into<SessionId>) -> Self {
        Self { session_id: Some(id.into()), ..self }
    }

    /// Holds the script's last event until the backend has started `sessions` sessions in all. The read fails if
    /// the backend is dropped first.
    pub fn rendezvous(self, sessions: usize) -> Self {
        Self { rendezvous: sessions, ..self }
    }

    /// Writes a file under the session's folder, making its parents.
    pub fn write(mut self, path: impl Into<PathBuf>, content: impl Into<Vec<u8>>) -> Self {
        self.effects.writes.push((path.into(), content.into()));
        self
    }

    /// Stages everything in the session's folder and commits it, making the repository if the folder is not one.
    /// No identity need be configured.
    #[cfg(feature = "git")]
    pub fn commit(mut self, message: impl Into<String>) -> Self {
        self.effects.commit = Some(message.into());
        self
    }

    /// Removes a file or a tree under the session's folder, `.git` too.
    pub fn remove(mut self, path: impl Into<PathBuf>) -> Self {
        self.effects.removals.push(path.into());
        self
    }

    /// Sends `CONNECT` for `HOST` or `HOST:PORT` to the spec's `HTTPS_PROXY`, and reads the head of the reply.
    /// A refusal is recorded; a spec with no proxy is an error.
    pub fn connect(mut self, target: impl Into<String>) -> Self {
        self.effects.targets.push(target.into());
        self
    }
}

fn steps(events: impl IntoIterator<Item = impl Into<Event>>) -> VecDeque<Step> {
    events.into_iter().map(Step::emit).collect()
}

fn answering(answer: String) -> [Event; 3] {
    [event::text(&answer), event::reply_complete(), event::text_result(answer)]
}
