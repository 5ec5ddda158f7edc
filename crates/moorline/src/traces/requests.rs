//! The requests to a model, which the journal tells of in three ways.
//!
//! Our own loop puts a request's tokens in its `reply_complete`. Under the gateway they are in a `spent` record, just
//! before or after that, and a sub-agent's request has only this. Some agents tell them only in the turn's `result`.

use std::mem;

use moorline_backend::{EventKind, ToolCall, Usage};
use moorline_engine::{Entry, PauseCode, Record};
use serde_json::{Value, json};

use super::fold::{excerpt, text_part};

/// Of the messages before a request, and of the parts of its reply.
const MAX_PARTS: usize = 32;

#[derive(Default)]
pub(super) struct Request {
    /// The record that first told of it.
    pub(super) seq: u64,
    pub(super) start_ms: u64,
    pub(super) end_ms: u64,
    pub(super) model: Option<String>,
    pub(super) usage: Usage,
    pub(super) cost_usd: Option<f64>,
    pub(super) finish_reason: Option<&'static str>,
    /// Its kind, and its words.
    pub(super) error: Option<(String, String)>,
    /// What was new to the model, and what it said. Both are empty unless content is asked for.
    pub(super) input: Vec<Value>,
    pub(super) output: Vec<Value>,
}

#[derive(Default)]
pub(super) struct Requests {
    has_content: bool,
    /// When the next request can have begun.
    ready_ms: u64,
    /// A count that waits for its reply, or a reply that waits for its count.
    count: Option<Request>,
    reply: Option<Request>,
    /// Whether this session has `spent` records, and so one for each request.
    is_counted: bool,
    is_answered: bool,
    has_call: bool,
    input: Vec<Value>,
    output: Vec<Value>,
    of_turn: Usage,
    cost_of_turn: f64,
}

impl Requests {
    pub(super) fn new(has_content: bool) -> Self {
        Self { has_content, ..Self::default() }
    }

    /// Gives the requests of which all is now known.
    pub(super) fn apply(&mut self, entry: &Entry) -> Vec<Request> {
        let mut ended = Vec::new();
        match &entry.record {
            Record::TurnStarted { message, .. } => {
                ended = self.drain();
                *self = Self { ready_ms: entry.at_ms, ..Self::new(self.has_content) };
                self.add_input("user", || text_part(&message.text));
            }
            Record::ReplyAbandoned => (self.has_call, self.output) = (false, Vec::new()),
            Record::TurnEnded { .. } | Record::TurnStopped { .. } => ended = self.drain(),
            Record::Agent(event) => ended = self.apply_event(entry, event),
            _ => {}
        }
        ended
    }

    fn apply_event(&mut self, entry: &Entry, event: &EventKind) -> Vec<Request> {
        let mut ended = Vec::new();
        match event {
            EventKind::Init { .. } => {
                ended = self.drain();
                (self.is_counted, self.ready_ms) = (false, entry.at_ms);
            }
            EventKind::UserMessage { message, .. } => {
                self.add_input("user", || text_part(&message.text))
            }
            EventKind::ToolResult { call_id, output } => {
                self.ready_ms = entry.at_ms;
                let response = || excerpt(&output.text);
                self.add_input(
                    "tool",
                    || json!({"type": "tool_call_response", "id": call_id, "response": response()}),
                );
            }
            EventKind::Compaction { .. } => self.ready_ms = entry.at_ms,
            EventKind::Text { text } => {
                ended.extend(self.reply_without_count());
                self.add_output(|| text_part(text));
            }
            EventKind::ToolUse { call: ToolCall { id, name, arguments, .. } } => {
                ended.extend(self.reply_without_count());
                self.has_call = true;
                let arguments = || excerpt(&arguments.to_string());
                self.add_output(|| json!({"type": "tool_call", "id": id, "name": name, "arguments": arguments()}));
            }
            EventKind::Spent { model, usage, cost_usd, .. } => {
                self.is_counted = true;
                let mut request = self.reply.take().unwrap_or_else(|| self.begin(entry));
                request.model.clone_from(model);
                self.charge(&mut request, *usage, *cost_usd);
                match request.finish_reason {
                    Some(_) => ended.push(request),
                    None => ended.extend(self.count.replace(request)),
                }
            }
            EventKind::ReplyComplete(reply) => {
                ended.extend(self.reply_without_count());
                ended.extend(self.count.take_if(|_| reply.usage.total() > 0));
                let has_count = self.count.is_some() || reply.usage.total() > 0;
                let mut request = self.count.take().unwrap_or_else(|| self.begin(entry));
                self.is_answered = !mem::take(&mut self.has_call);
                request.finish_reason = Some(if self.is_answered { "stop" } else { "tool_call" });
                (request.input, request.output) =
                    (mem::take(&mut self.input), mem::take(&mut self.output));
                self.charge(&mut request, reply.usage, reply.cost_usd);
                if has_count { ended.push(request) } else { self.reply = Some(request) }
            }
            EventKind::Retry { delay_ms, reason, .. } => {
                ended.extend(self.reply_without_count());
                let request = self.count.take().unwrap_or_else(|| self.begin(entry));
                ended.push(Request { error: Some(("retried".into(), reason.clone())), ..request });
                self.ready_ms = entry.at_ms.saturating_add(*delay_ms);
            }
            EventKind::Result(result) => {
                let has_failed = result.is_error && !result.misfit && !self.is_answered;
                let has_untold = result.usage.total() > self.of_turn.total();
                if has_failed || has_untold {
                    let last = if has_failed { self.count.take() } else { self.reply.take() };
                    let mut request = last.unwrap_or_else(|| self.begin(entry));
                    if has_untold {
                        let cost_usd =
                            result.cost_usd.map(|usd| (usd - self.cost_of_turn).max(0.0));
                        self.charge(&mut request, result.usage.since(self.of_turn), cost_usd);
                    }
                    let kind = result.trouble.map(|trouble| PauseCode::from(trouble).to_string());
                    request.error =
                        has_failed.then(|| (kind.unwrap_or("failed".into()), result.text.clone()));
                    ended.push(request);
                }
                ended.extend(self.drain());
            }
            _ => {}
        }
        ended
    }

    /// Gives those that still wait for their other half.
    pub(super) fn drain(&mut self) -> Vec<Request> {
        self.reply_without_count().into_iter().chain(self.count.take()).collect()
    }

    /// Where every request is counted, such a reply is part of one that has been given.
    fn reply_without_count(&mut self) -> Option<Request> {
        self.reply.take().filter(|_| !self.is_counted)
    }

    fn begin(&mut self, entry: &Entry) -> Request {
        let start_ms = mem::replace(&mut self.ready_ms, entry.at_ms).min(entry.at_ms);
        Request { seq: entry.seq(), start_ms, end_ms: entry.at_ms, ..Request::default() }
    }

    fn charge(&mut self, request: &mut Request, usage: Usage, cost_usd: Option<f64>) {
        request.usage += usage;
        request.cost_usd = request.cost_usd.or(cost_usd);
        self.of_turn += usage;
        self.cost_of_turn += cost_usd.unwrap_or_default();
    }

    fn add_input(&mut self, role: &str, part: impl FnOnce() -> Value) {
        self.is_answered = false;
        if self.has_content && self.input.len() < MAX_PARTS {
            self.input.push(json!({"role": role, "parts": [part()]}));
        }
    }

    fn add_output(&mut self, part: impl FnOnce() -> Value) {
        if self.has_content && self.output.len() < MAX_PARTS {
            self.output.push(part());
        }
    }
}
