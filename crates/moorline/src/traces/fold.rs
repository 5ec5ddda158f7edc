//! From a task's records to its spans, by the GenAI conventions.
//!
//! A span is made once it has ended, and from nothing but what is stored, so every process makes the same one.

use std::collections::BTreeMap;

use moorline_backend::{CallId, EventKind, Outcome, ToolOutput};
use moorline_engine::{Ending, Entry, Record, Settlement, Task, TaskOptions};
use moorline_store::TaskId;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    otlp::{self, CLIENT, INTERNAL, Span},
    requests::{Request, Requests},
};
use crate::task_settings;

const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_NAME_BYTES: usize = 256;

/// Tells a span from the others of its task. The numbers are those of records.
pub(super) enum SpanKey<'a> {
    Task,
    Step(&'a str),
    /// With its first start, or if it never started with what asked for it.
    Call(&'a CallId, u64),
    Request(u64),
    Check(u64),
}

pub(super) fn digest(value: &Value) -> u128 {
    Sha256::digest(value.to_string())
        .iter()
        .take(16)
        .fold(0, |number, &byte| number << 8 | u128::from(byte))
}

pub(super) fn span_id(task: TaskId, mark: SpanKey<'_>) -> u64 {
    let named = match mark {
        SpanKey::Task => json!([task]),
        SpanKey::Step(name) => json!([task, "step", name]),
        SpanKey::Call(call, seq) => json!([task, "call", call, seq]),
        SpanKey::Request(seq) => json!([task, "request", seq]),
        SpanKey::Check(seq) => json!([task, "check", seq]),
    };
    (digest(&named) as u64).max(1)
}

fn start_of(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

pub(super) fn excerpt(text: &str) -> String {
    [start_of(text, MAX_TEXT_BYTES), if text.len() > MAX_TEXT_BYTES { "…" } else { "" }].concat()
}

pub(super) fn text_part(text: &str) -> Value {
    json!({"type": "text", "content": excerpt(text)})
}

struct OpenCall {
    name: String,
    arguments: Option<String>,
    /// Of its first start, or until then of the record that asked for it.
    seq: u64,
    start_ms: u64,
    has_started: bool,
    /// False while its reply may still be abandoned.
    counts: bool,
}

pub(super) struct SpanFold {
    pub(super) task: Task,
    pub(super) trace_id: u128,
    has_content: bool,
    provider: String,
    model: Option<String>,
    last_ms: u64,
    requests: Requests,
    calls: BTreeMap<CallId, OpenCall>,
    /// When each open step of a flow first began.
    steps: BTreeMap<String, u64>,
}

impl SpanFold {
    pub(super) fn new(task: Task, trace_id: u128, has_content: bool) -> Self {
        Self {
            trace_id,
            has_content,
            provider: provider_of(&task.options),
            model: task.options.model.clone(),
            last_ms: task.created_ms,
            requests: Requests::new(has_content),
            calls: BTreeMap::new(),
            steps: BTreeMap::new(),
            task,
        }
    }

    /// Gives the spans that this record ends.
    pub(super) fn apply(&mut self, entry: &Entry) -> Vec<Span> {
        let before_ms = std::mem::replace(&mut self.last_ms, entry.at_ms);
        let requests = self.requests.apply(entry);
        let mut spans = Vec::from_iter(requests.into_iter().map(|request| self.chat(request)));
        match &entry.record {
            Record::AgentChosen { options, .. } => {
                (self.provider, self.model) = (provider_of(options), options.model.clone());
            }
            Record::ReplyAbandoned => self.calls.retain(|_, call| call.counts),
            Record::TurnEnded { .. } => spans.extend(self.cut_off_calls()),
            Record::StepStarted(start) => {
                self.steps.entry(start.step.clone()).or_insert(entry.at_ms);
            }
            Record::StepEnded(end) => {
                let start_ms = self.steps.remove(&end.step).unwrap_or(entry.at_ms);
                let mut span = self.span(SpanKey::Step(&end.step), "step", &end.step, start_ms);
                if let Some(error) = &end.error {
                    span.fail("failed", self.content(error));
                }
                spans.push(span);
            }
            Record::Checked { passed, output, .. } => {
                let mut span = self.span(SpanKey::Check(entry.seq()), "check", "", before_ms);
                if !passed {
                    span.fail("failed", self.content(output));
                }
                spans.push(span);
            }
            Record::Agent(event) => spans.extend(self.apply_event(entry, event)),
            _ => {}
        }
        spans
    }

    fn apply_event(&mut self, entry: &Entry, event: &EventKind) -> Option<Span> {
        let (seq, start_ms) = (entry.seq(), entry.at_ms);
        match event {
            EventKind::Init { model: Some(model), .. } => self.model = Some(model.clone()),
            EventKind::ToolUse { call } | EventKind::ApprovalRequest { call, .. } => {
                let arguments = self.has_content.then(|| excerpt(&call.arguments.to_string()));
                let name = start_of(&call.name, MAX_NAME_BYTES).into();
                let new = OpenCall {
                    name,
                    arguments: None,
                    seq,
                    start_ms,
                    has_started: false,
                    counts: false,
                };
                self.calls.entry(call.id.clone()).or_insert(new).arguments = arguments;
            }
            EventKind::ToolStarted { call_id, .. } => {
                if let Some(call) = self.calls.get_mut(call_id).filter(|call| !call.has_started) {
                    (call.seq, call.start_ms, call.has_started) = (seq, start_ms, true);
                }
            }
            _ => {}
        }
        if matches!(
            event,
            EventKind::ReplyComplete(_)
                | EventKind::ApprovalRequest { .. }
                | EventKind::ToolStarted { .. }
                | EventKind::ToolResult { .. }
        ) {
            self.calls.values_mut().for_each(|call| call.counts = true);
        }
        let EventKind::ToolResult { call_id, output } = event else { return None };
        let call = self.calls.remove(call_id)?;
        Some(self.tool(call_id, call, output))
    }

    /// Gives what is still open, and last the task's own span.
    pub(super) fn finish(
        &mut self,
        end: &Settlement,
        above: Option<u64>,
        conversation: &str,
    ) -> Vec<Span> {
        self.last_ms = self.last_ms.max(end.ended_ms);
        let requests = self.requests.drain();
        let mut spans = Vec::from_iter(requests.into_iter().map(|request| self.chat(request)));
        spans.extend(self.cut_off_calls());
        for (step, start_ms) in &self.steps {
            let mut span = self.span(SpanKey::Step(step), "step", step, *start_ms);
            span.fail("interrupted", None);
            spans.push(span);
        }

        let Task { id, flow, options, prompt, created_ms, .. } = &self.task;
        let named =
            flow.as_ref().map(|flow| &flow.name).or(end.agent.as_ref()).or(end.backend.as_ref());
        let name =
            named.map(String::as_str).or(task_settings::backend_of(options)).unwrap_or("moorline");
        let mut span = self.operation(SpanKey::Task, "invoke_agent", name, *created_ms);
        span.parent_span_id = above.map(|id| id.to_be_bytes().into()).unwrap_or_default();
        span.set("gen_ai.agent.name", name);
        span.set("gen_ai.conversation.id", conversation);
        span.set("moorline.task", id.to_string());
        if flow.is_none() {
            span.set("gen_ai.provider.name", &*self.provider);
        }
        if let Some(usd) = end.total_cost_usd {
            span.set("moorline.total_cost_usd", otlp::Value::Double(usd));
        }
        if self.has_content {
            let answer = end.result.iter().map(|text| text_part(text)).collect();
            set_messages(
                &mut span,
                vec![json!({"role": "user", "parts": [text_part(prompt)]})],
                answer,
                "stop",
            );
        }
        if end.state != Ending::Succeeded {
            let kind = end.stopped_by.map_or(end.state.to_string(), |bound| bound.to_string());
            span.fail(&kind, end.error.as_ref().and_then(|error| self.content(error)));
        }
        spans.push(span);
        spans
    }

    fn cut_off_calls(&mut self) -> Vec<Span> {
        let calls = std::mem::take(&mut self.calls).into_iter().filter(|(_, call)| call.counts);
        calls.map(|(id, call)| self.tool(&id, call, &ToolOutput::interrupted())).collect()
    }

    fn tool(&self, id: &CallId, call: OpenCall, output: &ToolOutput) -> Span {
        let mut span =
            self.operation(SpanKey::Call(id, call.seq), "execute_tool", &call.name, call.start_ms);
        span.set("gen_ai.tool.name", call.name);
        span.set("gen_ai.tool.call.id", start_of(id.as_str(), MAX_NAME_BYTES));
        if let Some(arguments) = call.arguments {
            span.set("gen_ai.tool.call.arguments", arguments);
            span.set("gen_ai.tool.call.result", excerpt(&output.text));
        }
        match output.outcome() {
            Outcome::Done => {}
            Outcome::Denied => span.fail("denied", None),
            Outcome::Interrupted => span.fail("interrupted", None),
            _ => span.fail("failed", None),
        }
        span
    }

    fn chat(&self, request: Request) -> Span {
        let Request { seq, start_ms, end_ms, usage, .. } = request;
        let model = request.model.as_ref().or(self.model.as_ref());
        let mut span = self.operation(
            SpanKey::Request(seq),
            "chat",
            model.map_or("", String::as_str),
            start_ms,
        );
        (span.kind, span.end_time_unix_nano) = (CLIENT, nanoseconds(end_ms));
        span.set("gen_ai.provider.name", &*self.provider);
        if let Some(model) = model {
            span.set("gen_ai.request.model", model.as_str());
        }
        if usage.total() > 0 {
            // Our counts do not overlap, but the conventions' input includes what was cached.
            span.set("gen_ai.usage.input_tokens", usage.total() - usage.output_tokens);
            span.set("gen_ai.usage.output_tokens", usage.output_tokens);
            span.set("gen_ai.usage.cache_read.input_tokens", usage.cache_read_tokens);
            span.set("gen_ai.usage.cache_write.input_tokens", usage.cache_write_tokens);
        }
        if let Some(usd) = request.cost_usd {
            span.set("moorline.cost_usd", otlp::Value::Double(usd));
        }
        if let Some(reason) = request.finish_reason {
            span.set("gen_ai.response.finish_reasons", otlp::Value::list_of(reason));
            set_messages(&mut span, request.input, request.output, reason);
        }
        if let Some((kind, message)) = &request.error {
            span.fail(kind, self.content(message));
        }
        span
    }

    fn operation(&self, mark: SpanKey<'_>, operation: &str, subject: &str, start_ms: u64) -> Span {
        let mut span = self.span(mark, operation, subject, start_ms);
        span.set("gen_ai.operation.name", operation);
        span
    }

    /// One that is under the task's own, and ends at the latest record.
    fn span(&self, mark: SpanKey<'_>, kind: &str, subject: &str, start_ms: u64) -> Span {
        Span {
            trace_id: self.trace_id.to_be_bytes().into(),
            span_id: span_id(self.task.id, mark).to_be_bytes().into(),
            parent_span_id: span_id(self.task.id, SpanKey::Task).to_be_bytes().into(),
            name: format!("{kind} {}", start_of(subject, MAX_NAME_BYTES)).trim_end().into(),
            kind: INTERNAL,
            // Another tool's task may have no time of its spawn.
            start_time_unix_nano: nanoseconds(if start_ms == 0 { self.last_ms } else { start_ms }),
            end_time_unix_nano: nanoseconds(self.last_ms.max(start_ms)),
            ..Span::default()
        }
    }

    /// An error's words may quote a prompt or a file.
    fn content(&self, text: &str) -> Option<String> {
        self.has_content.then(|| excerpt(text))
    }
}

fn set_messages(span: &mut Span, input: Vec<Value>, output: Vec<Value>, finish_reason: &str) {
    if !input.is_empty() {
        span.set("gen_ai.input.messages", Value::from(input).to_string());
    }
    if !output.is_empty() {
        let messages =
            json!([{"role": "assistant", "parts": output, "finish_reason": finish_reason}]);
        span.set("gen_ai.output.messages", messages.to_string());
    }
}

fn nanoseconds(milliseconds: u64) -> u64 {
    milliseconds.saturating_mul(1_000_000)
}

/// The conventions name the API that is spoken, whoever serves it.
fn provider_of(options: &TaskOptions) -> String {
    let provider = options.provisioner.get("provider").and_then(Value::as_str);
    let name = match (task_settings::backend_of(options), provider) {
        (Some("claude"), _) | (Some("http"), Some("anthropic")) => "anthropic",
        (Some("http" | "codex"), _) => "openai",
        (Some("gemini"), _) => "gcp.gemini",
        (backend, _) => backend.unwrap_or("unknown"),
    };
    name.into()
}
