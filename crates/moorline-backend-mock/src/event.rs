//! Builds each kind of event, with raw JSON in the shape that an agent CLI prints.

use moorline_backend::{
    Action, Event, EventKind, Reply, ToolCall, ToolOutput, Trouble, TurnResult, Usage,
};
use serde_json::{Value, json};

/// The model that [`init`] names.
pub const MODEL: &str = "mock-model";

/// What each result built here cost, in US dollars.
pub const COST_USD: f64 = 0.01;

/// What each result built here used: 100 tokens in and 20 out.
pub fn usage() -> Usage {
    Usage::new(100, 20)
}

/// The session is up. The session that plays it fills in its own id.
pub fn init() -> Event {
    let kind = EventKind::init("".into(), Some(MODEL.into()), None);
    let raw = json!({"type": "system", "subtype": "init", "session_id": "", "model": MODEL});
    Event::from(kind).with_raw(raw)
}

/// A block of the reply's text.
pub fn text(text: impl Into<String>) -> Event {
    let text = text.into();
    let raw = message("assistant", json!({"type": "text", "text": text}));
    Event::from(EventKind::Text { text }).with_raw(raw)
}

/// The model asks for a call. One to an [added tool](moorline_backend::SessionSpec::added_tools) or to `ask_user` is
/// judged and run for real at the end of its reply or turn, so the script need not go on with it.
pub fn tool_use(id: &str, name: &str, arguments: Value) -> Event {
    let raw = message(
        "assistant",
        json!({"type": "tool_use", "id": id, "name": name, "input": arguments}),
    );
    Event::from(EventKind::ToolUse { call: ToolCall::new(id, name, arguments) }).with_raw(raw)
}

/// The model asks for a call that does `action`. The session holds it to the spec's capability, approval mode and
/// guard: a call that may not run gets a denial in place of its scripted start and result.
pub fn tool_use_doing(id: &str, name: &str, arguments: Value, action: Action) -> Event {
    let mut event = tool_use(id, name, arguments);
    if let EventKind::ToolUse { call } = &mut event.kind {
        call.action = action;
    }
    event
}

/// Commits the text and calls before it.
pub fn reply_complete() -> Event {
    EventKind::ReplyComplete(Reply::default()).into()
}

/// A call asks for approval. The session then waits for the answer, and plays on whichever it is.
pub fn approval_request(id: &str, name: &str, arguments: Value) -> Event {
    let request = json!({"subtype": "can_use_tool", "tool_use_id": id, "tool_name": name, "input": arguments});
    Event::from(EventKind::approval_request(ToolCall::new(id, name, arguments)))
        .with_raw(json!({"type": "control_request", "request": request}))
}

/// A call with effects begins.
pub fn tool_started(id: &str) -> Event {
    EventKind::tool_started(id.into(), false).into()
}

/// A call worked.
pub fn tool_result(id: &str, output: impl Into<String>) -> Event {
    call_ended(id, ToolOutput::ok(output))
}

/// A call was not allowed to run.
pub fn denial(id: &str, reason: impl Into<String>) -> Event {
    call_ended(id, ToolOutput::denied(reason))
}

/// The turn ends in an answer.
pub fn text_result(text: impl Into<String>) -> Event {
    result(TurnResult::answer(text))
}

/// The turn ends in a structured answer.
pub fn json_result(value: Value) -> Event {
    result(TurnResult::answer(value.to_string()).with_structured(value))
}

/// The turn fails on its own account.
pub fn error_result(message: impl Into<String>) -> Event {
    result(TurnResult::error(message))
}

/// The turn is stopped by its surroundings, which pauses a task.
pub fn troubled_result(trouble: Trouble, message: impl Into<String>) -> Event {
    result(TurnResult::troubled(trouble, message))
}

fn message(role: &str, block: Value) -> Value {
    json!({"type": role, "message": {"role": role, "content": [block]}})
}

pub(crate) fn call_ended(id: &str, output: ToolOutput) -> Event {
    let block = json!({
        "type": "tool_result", "tool_use_id": id, "content": output.text, "is_error": output.is_error,
    });
    Event::from(EventKind::ToolResult { call_id: id.into(), output })
        .with_raw(message("user", block))
}

fn result(result: TurnResult) -> Event {
    let usage = usage();
    let raw = json!({
        "type": "result",
        "subtype": if result.is_error { "error_during_execution" } else { "success" },
        "is_error": result.is_error,
        "result": result.text,
        "num_turns": 1,
        "total_cost_usd": COST_USD,
        "usage": {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens},
    });
    Event::from(EventKind::Result(result.with_usage(usage, Some(COST_USD), 1))).with_raw(raw)
}
