//! Folds a task's journal into the replies that its model gave.

use std::collections::BTreeSet;

use moorline_backend::{
    Approval, CallId, EventKind, Reply, ToolCall, ToolOutput, TurnResult, Usage,
};
use moorline_engine::{Record, Task};
use serde_json::Value;

use super::{ANY, calls, folders::Folders};

/// Who talked to the model, which decides how its calls and their results looked on the wire.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AgentKind {
    Http,
    Claude,
    Codex,
    Gemini,
    Acp,
    Mock,
}

impl AgentKind {
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "claude" => Self::Claude,
            "codex" => Self::Codex,
            "gemini" => Self::Gemini,
            "acp" => Self::Acp,
            _ => return None,
        })
    }
}

pub(super) struct Call {
    pub(super) stored: ToolCall,
    /// As a script has it.
    pub(super) scripted: Value,
    pub(super) output: Option<ToolOutput>,
}

/// One reply of the model.
#[derive(Default)]
pub(super) struct ModelReply {
    /// The user's text, if this is the first reply to it.
    pub(super) prompt: Option<Prompt>,
    pub(super) text: String,
    pub(super) reasoning: String,
    pub(super) calls: Vec<Call>,
    pub(super) usage: Usage,
    pub(super) structured: Option<Value>,
    /// The key of a script's reply that says why it stopped early.
    pub(super) stop: Option<&'static str>,
    pub(super) error: Option<String>,
}

pub(super) enum Prompt {
    Text(String),
    /// An agent CLI words a steering message in its own way.
    Unknown,
}

pub(super) struct ReplyFold {
    pub(super) agent: AgentKind,
    pub(super) steps: Vec<ModelReply>,
    pub(super) folders: Folders,
    pub(super) notes: BTreeSet<String>,
    /// The reply that is not yet committed.
    draft: ModelReply,
    prompt: Option<Prompt>,
    /// What requests have cost since the last reply; `None` if there was no request.
    spent: Option<Usage>,
    turn_start: usize,
}

impl ReplyFold {
    pub(super) fn new(task: &Task) -> Self {
        let backend = task.options.provisioner.get("backend").and_then(Value::as_str);
        let mut folders = Folders::default();
        folders.add(&task.workspace);
        Self {
            agent: backend.and_then(AgentKind::named).unwrap_or(AgentKind::Http),
            steps: Vec::new(),
            folders,
            notes: BTreeSet::new(),
            draft: ModelReply::default(),
            prompt: None,
            spent: None,
            turn_start: 0,
        }
    }

    pub(super) fn note(&mut self, note: impl Into<String>) {
        self.notes.insert(note.into());
    }

    pub(super) fn apply(&mut self, record: Record) {
        match record {
            Record::Moved { workspace: folder, .. } | Record::Isolated { folder, .. } => {
                self.folders.add(&folder);
            }
            Record::TurnStarted { message, mut context, blocked: None, .. } => {
                context.push(message.text);
                self.prompt = Some(Prompt::Text(context.join("\n\n")));
                (self.draft, self.turn_start) = (ModelReply::default(), self.steps.len());
            }
            Record::ReplyAbandoned => self.draft = ModelReply::default(),
            Record::Approval { approval: Approval::Allow, .. } => {}
            Record::Approval { .. } => {
                self.note(
                    "someone denied a call or answered a question; a replay needs the same answers",
                );
            }
            Record::Unknown { kind, .. } => {
                self.note(format!("a later release's `{kind}` record is left out"));
            }
            Record::Agent(event) => self.apply_event(event),
            _ => {}
        }
    }

    fn apply_event(&mut self, event: EventKind) {
        match event {
            EventKind::Init { model, resume_token, .. } => {
                // An engine with a rig of its own stores no backend among the task's settings.
                let named = resume_token.and_then(|token| AgentKind::named(token.split(':').next()?));
                let mock = (model.as_deref() == Some("mock-model")).then_some(AgentKind::Mock);
                (self.agent, self.draft) = (named.or(mock).unwrap_or(self.agent), ModelReply::default());
            }
            EventKind::Retry { .. } => self.draft = ModelReply::default(),
            EventKind::Result(result) if result.trouble.is_some() => self.draft = ModelReply::default(),
            EventKind::UserMessage { message, steer: true, .. } => {
                self.note("a message steered a turn; a replay must send it at the same step");
                let is_known = self.agent == AgentKind::Http;
                self.prompt = Some(if is_known { Prompt::Text(message.text) } else { Prompt::Unknown });
            }
            EventKind::Text { text } => append(&mut self.draft.text, &text),
            EventKind::Reasoning { text } => append(&mut self.draft.reasoning, &text),
            EventKind::ToolUse { call } => {
                if let Some(scripted) = calls::scripted(self.agent, &call, &mut self.notes) {
                    self.draft.calls.push(Call { stored: call, scripted, output: None });
                }
            }
            EventKind::Spent { usage, .. } => *self.spent.get_or_insert_default() += usage,
            EventKind::ReplyComplete(reply) => self.complete(reply),
            EventKind::ApprovalRequest { .. } | EventKind::ToolStarted { .. } => self.commit(),
            EventKind::ToolResult { call_id, output } => self.end_call(&call_id, output),
            EventKind::Compaction { .. } => self.note(
                "the conversation was compacted, and the script has no reply for the request for its summary",
            ),
            EventKind::Result(result) => self.end_turn(result),
            _ => {}
        }
    }

    fn complete(&mut self, reply: Reply) {
        self.draft.usage = reply.usage;
        if self.agent != AgentKind::Http {
            return self.commit();
        }
        // Moorline's own loop stores every reply as it came, an empty one too.
        let state = reply.provider_state.unwrap_or_default();
        self.draft.stop = ["out_of_tokens", "refused"].into_iter().find(|it| state["stop"] == *it);
        self.push_draft();
        if let Some(correction) = state["correction"]["schema"].as_str() {
            self.prompt = Some(Prompt::Text(correction.into()));
        }
    }

    /// Ends the draft. An agent CLI may report one reply in several pieces, so it may be joined to the last reply.
    fn commit(&mut self) {
        if self.draft.text.is_empty() && self.draft.calls.is_empty() {
            return;
        }
        let may_go_on = self.prompt.is_none() && self.agent != AgentKind::Http;
        let is_open = |step: &&mut ModelReply| {
            step.calls.is_empty()
                || (self.spent.is_none() && step.calls.iter().any(|call| call.output.is_none()))
        };
        match self.steps.last_mut().filter(|_| may_go_on).filter(is_open) {
            Some(step) => {
                let piece = std::mem::take(&mut self.draft);
                append(&mut step.text, &piece.text);
                append(&mut step.reasoning, &piece.reasoning);
                step.calls.extend(piece.calls);
                step.usage += piece.usage;
                step.usage += self.spent.take().unwrap_or_default();
            }
            None => self.push_draft(),
        }
    }

    fn push_draft(&mut self) {
        let mut step = std::mem::take(&mut self.draft);
        step.usage += self.spent.take().unwrap_or_default();
        step.prompt = self.prompt.take();
        self.steps.push(step);
    }

    fn end_call(&mut self, id: &CallId, output: ToolOutput) {
        self.commit();
        let mut calls = self.steps.iter_mut().rev().flat_map(|step| &mut step.calls);
        if let Some(call) = calls.find(|call| call.stored.id == *id) {
            call.output = Some(output);
        }
    }

    fn end_turn(&mut self, result: TurnResult) {
        self.commit();
        let ends_turn =
            |step: &ModelReply| step.calls.iter().all(|it| calls::is_answer(&it.stored));
        if !self.steps[self.turn_start..].last().is_some_and(ends_turn) {
            if result.is_error {
                self.note("a turn failed with no last reply; the script has HTTP 400 in its place");
                self.draft.error = Some(result.text);
            } else {
                self.draft.text = result.text;
            }
            self.push_draft();
        }
        let turn = &mut self.steps[self.turn_start..];
        if result.notices.iter().any(|notice| notice.contains("rebuilt"))
            && let Some(ModelReply { prompt: Some(Prompt::Text(text)), .. }) = turn.first_mut()
        {
            // The agent was given the conversation's record ahead of the message.
            text.insert_str(0, ANY);
        }
        let mut counted = Usage::default();
        turn.iter().for_each(|step| counted += step.usage);
        if let Some(last) = turn.last_mut() {
            last.usage += beyond(result.usage, counted);
            last.structured = result.structured;
        }
        self.spent = None;
    }
}

/// The part of a turn's usage that none of its replies has reported.
fn beyond(all: Usage, counted: Usage) -> Usage {
    let more = |field: fn(&Usage) -> u64| field(&all).saturating_sub(field(&counted));
    Usage::new(more(|it| it.input_tokens), more(|it| it.output_tokens))
        .with_cache(more(|it| it.cache_read_tokens), more(|it| it.cache_write_tokens))
}

fn append(to: &mut String, block: &str) {
    if !to.is_empty() && !block.is_empty() {
        to.push_str("\n\n");
    }
    to.push_str(block);
}
