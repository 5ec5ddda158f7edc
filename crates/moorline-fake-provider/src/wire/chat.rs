//! OpenAI Chat Completions.

use std::fmt::Display;

use serde_json::{Value, json};

use super::{Rendering, check_tool_name, content, generation, halves, list, require, text, tools};
use crate::response::{Events, Quoted};
use crate::seal::{MustSendBack, Seals};
use crate::sign_in::now;
use crate::{ApiError, Conversation, Fault};

const REASONING_MODELS: [&str; 5] = ["o1", "o3", "o4", "gpt-5", "gpt-6"];
/// The chat templates of these families want user and assistant to take turns.
const ALTERNATING_MODELS: [&str; 2] = ["gemma", "mistral"];
const MAX_TOOLS: usize = 128;

pub(super) fn read(body: &Value, seen: &mut Conversation) {
    seen.tools.extend(list(&body["tools"]).iter().map(|t| text(&t["function"]["name"]).into()));
    for message in list(&body["messages"]) {
        let (role, (texts, images)) = (text(&message["role"]), content(&message["content"]));
        if role == "tool" {
            seen.add_result(text(&message["tool_call_id"]), (texts, images), false);
            continue;
        }
        seen.add(role, &texts, images);
        if let Some(reasoning) = message["reasoning_content"].as_str() {
            seen.add_reasoning(reasoning);
        }
        for call in list(&message["tool_calls"]) {
            let function = &call["function"];
            seen.add_call(text(&call["id"]), text(&function["name"]), &function["arguments"]);
        }
    }
}

pub(super) fn check(body: &Value, seals: &Seals) -> Result<(), ApiError> {
    let messages = list(&body["messages"]);
    require(!messages.is_empty(), "messages", "messages: expected at least one message.")?;
    require(
        body["stream_options"].is_null() || body["stream"] == true,
        "stream_options",
        "stream_options is only allowed when stream is true.",
    )?;
    let reasons = REASONING_MODELS.iter().any(|family| text(&body["model"]).starts_with(family));
    require(
        !reasons || body["max_tokens"].is_null(),
        "max_tokens",
        "max_tokens is not supported with this model. Use max_completion_tokens.",
    )?;
    for (index, tool) in list(&body["tools"]).iter().enumerate() {
        if tool["type"] != "custom" {
            let param = format_args!("tools[{index}].function.name");
            check_tool_name(&tool["function"]["name"], param)?;
            tools::check_openai(&tool["function"], format!("tools[{index}].function.parameters"))?;
        }
    }
    check_for_model(body)?;

    let mut unanswered = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let refuse = |field: &str, why: &str| {
            Err(ApiError::invalid(format!("messages.[{index}].{field}"), why))
        };
        if message["role"] == "tool" {
            let answered = unanswered.iter().position(|id| *id == text(&message["tool_call_id"]));
            let Some(answered) = answered else {
                return refuse("role", "A tool message must answer a preceding tool call.");
            };
            unanswered.remove(answered);
        } else {
            check_answered(&unanswered)?;
        }
        if !["system", "developer", "user", "assistant", "tool"].contains(&text(&message["role"])) {
            return refuse("role", "This is not a known role.");
        }
        let calls = message["tool_calls"].as_array();
        if calls.is_some_and(Vec::is_empty) {
            return refuse("tool_calls", "tool_calls must not be an empty array.");
        }
        if calls.is_none() && message["content"].is_null() {
            return refuse("content", "A message without tool_calls must have content.");
        }
        for call in calls.into_iter().flatten() {
            let id = text(&call["id"]);
            if id.is_empty() || unanswered.contains(&id) {
                return refuse("tool_calls", "Each tool call needs an id of its own.");
            }
            let param = format_args!("messages.[{index}].tool_calls.function.name");
            check_tool_name(&call["function"]["name"], param)?;
            if !call["function"]["arguments"].is_string() {
                return refuse("tool_calls", "function.arguments must be a string.");
            }
            if let Err(why) = check_returned(message, call, seals) {
                return refuse("tool_calls", why);
            }
            unanswered.push(id);
        }
    }
    check_answered(&unanswered)
}

/// The rules that only some models have.
fn check_for_model(body: &Value) -> Result<(), ApiError> {
    let (model, messages) = (text(&body["model"]), list(&body["messages"]));
    let tools = list(&body["tools"]).len();
    require(tools <= MAX_TOOLS, "tools", "Invalid 'tools': array too long. The maximum is 128.")?;
    require(
        tools == 0 || body["reasoning_effort"] == "none" || generation(model, "gpt") < Some((5, 6)),
        "reasoning_effort",
        "Function tools with reasoning_effort are not supported for this model. Set it to 'none'.",
    )?;
    let repeats = messages.windows(2).any(|pair| pair.iter().all(|m| m["role"] == "user"));
    require(
        !(repeats && ALTERNATING_MODELS.iter().any(|family| model.starts_with(family))),
        "messages",
        "Conversation roles must alternate between user and assistant.",
    )?;
    let replies = || messages.iter().filter(|message| message["role"] == "assistant");
    let has_field = |message: &Value| message["reasoning_content"].is_string();
    require(
        !model.starts_with("deepseek") || !replies().any(has_field) || replies().all(has_field),
        "messages",
        "In thinking mode, every assistant message must have its reasoning_content.",
    )
}

fn check_answered(unanswered: &[&str]) -> Result<(), ApiError> {
    if unanswered.is_empty() {
        return Ok(());
    }
    let ids = unanswered.join(", ");
    let why = format!("Each tool call must be followed by a tool message. Unanswered: {ids}");
    Err(ApiError::invalid("messages", why))
}

/// Checks that the reasoning and the signature that came with a call were sent back with it.
fn check_returned(message: &Value, call: &Value, seals: &Seals) -> Result<(), &'static str> {
    let signature = call["extra_content"]["google"]["thought_signature"].as_str();
    if signature.is_some_and(|signature| !seals.issued(signature)) {
        return Err("The thought_signature is not valid.");
    }
    for detail in
        list(&message["reasoning_details"]).iter().filter(|d| d["type"] == "reasoning.text")
    {
        if !seals.signed(text(&detail["text"]), text(&detail["signature"])) {
            return Err("Invalid `signature` in `thinking` block");
        }
    }
    let Some(owed) = seals.owed(text(&call["id"])) else { return Ok(()) };
    if owed.reasoning.is_some_and(|owed| text(&message["reasoning_content"]) != owed) {
        return Err("In thinking mode, reasoning_content must be sent back with the tool calls.");
    }
    if owed.signature.is_some_and(|owed| signature != Some(&owed)) {
        return Err("The tool call is missing its thought_signature.");
    }
    Ok(())
}

fn call(rendering: &Rendering, index: usize, arguments: &str) -> Value {
    let (reply, id) = (rendering.reply, rendering.call_id("call", index));
    let function = json!({"name": reply.tool_calls[index].name, "arguments": arguments});
    let mut call = json!({"type": "function", "function": function});
    if !reply.has(Fault::CallsWithoutId) {
        call["id"] = id.as_str().into();
    }
    let signed = index == 0 && reply.has(Fault::ThoughtSignature);
    let signature = signed.then(|| rendering.seals.token(&id));
    if let Some(signature) = &signature {
        call["extra_content"] = json!({"google": {"thought_signature": signature}});
    }
    // A scripted id may be used again by a reply that owes nothing.
    let reasoning = reply.reasoning.clone().filter(|_| !reply.has(Fault::ReasoningDetails));
    if reply.tool_calls[index].id.is_none() && (signed || reasoning.is_some()) {
        rendering.seals.owe(id, MustSendBack { reasoning, signature });
    }
    call
}

fn finish_reason(rendering: &Rendering) -> &'static str {
    match rendering.reply {
        reply if reply.refused => "content_filter",
        reply if reply.has(Fault::MalformedFunctionCall) => "MALFORMED_FUNCTION_CALL",
        reply if reply.out_of_tokens => "length",
        reply if reply.tool_calls.is_empty() || reply.has(Fault::StopWithToolCalls) => "stop",
        _ => "tool_calls",
    }
}

fn details(text: &str, signature: Option<String>) -> Value {
    json!([{"type": "reasoning.text", "index": 0, "text": text, "signature": signature}])
}

fn usage(rendering: &Rendering) -> Value {
    let usage = rendering.usage();
    json!({
        "prompt_tokens": usage.all_input(),
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total(),
        "prompt_tokens_details": {
            "cached_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}

pub(super) fn plain(rendering: &Rendering) -> Value {
    let reply = rendering.reply;
    let mut message = json!({"role": "assistant", "content": reply.pieces().concat()});
    match &reply.reasoning {
        Some(reasoning) if reply.has(Fault::ReasoningDetails) => {
            message["reasoning"] = reasoning.as_str().into();
            message["reasoning_details"] =
                details(reasoning, Some(rendering.seals.sign(reasoning)));
        }
        Some(reasoning) => message["reasoning_content"] = reasoning.as_str().into(),
        None => {}
    }
    if !reply.tool_calls.is_empty() {
        let calls = reply.tool_calls.iter().enumerate();
        message["tool_calls"] =
            calls.map(|(i, c)| call(rendering, i, &c.arguments_text())).collect();
        if reply.pieces().is_empty() {
            message["content"] = Value::Null;
        }
    }
    json!({
        "id": format!("chatcmpl-{}", rendering.tag),
        "object": "chat.completion",
        "created": now(),
        "model": rendering.request.model(),
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason(rendering)}],
        "usage": usage(rendering),
    })
}

pub(super) fn stream(rendering: &Rendering, events: &mut Events) {
    let reply = rendering.reply;
    let identity = format!(
        r#""id":"chatcmpl-{}","object":"chat.completion.chunk","created":{},"model":{}"#,
        rendering.tag,
        now(),
        Quoted(rendering.request.model()),
    );
    if reply.has(Fault::EmptyChoices) {
        events.push("", json!({"id": "", "object": "", "created": 0, "model": "", "choices": []}));
    }
    let mut delta = |delta: &dyn Display| {
        let choice = format_args!(r#"{{"index":0,"delta":{delta},"finish_reason":null}}"#);
        events.push("", format_args!(r#"{{{identity},"choices":[{choice}]}}"#));
    };
    delta(&r#"{"role":"assistant","content":""}"#);
    match &reply.reasoning {
        Some(reasoning) if reply.has(Fault::ReasoningDetails) => {
            for piece in halves(reasoning) {
                delta(&json!({"reasoning": piece, "reasoning_details": details(piece, None)}));
            }
            delta(
                &json!({"reasoning_details": details("", Some(rendering.seals.sign(reasoning)))}),
            );
        }
        Some(reasoning) => {
            for piece in halves(reasoning) {
                delta(&json!({"content": null, "reasoning_content": piece}));
            }
        }
        None => {}
    }
    for piece in reply.pieces() {
        delta(&format_args!(r#"{{"content":{}}}"#, Quoted(piece)));
    }
    for (index, scripted) in reply.tool_calls.iter().enumerate() {
        let arguments = scripted.arguments_text();
        let later = halves(&arguments).map(|piece| match reply.has(Fault::BlankIdOnContinuation) {
            true => json!({"id": "", "function": {"name": "", "arguments": piece}}),
            false => json!({"function": {"arguments": piece}}),
        });
        for mut fragment in [call(rendering, index, "")].into_iter().chain(later) {
            if reply.has(Fault::CallsAllIndexZero) {
                fragment["index"] = 0.into();
            } else if !reply.has(Fault::CallsWithoutIndex) {
                fragment["index"] = index.into();
            }
            delta(&json!({"tool_calls": [fragment]}));
        }
    }

    if let Some(error) = rendering.late_error() {
        return events.push("", error.envelope(rendering.wire));
    }
    if reply.has(Fault::Truncate) {
        return;
    }
    if !reply.has(Fault::NoFinishReason) {
        let delta = if reply.has(Fault::NoDelta) { "" } else { r#""delta":{},"# };
        let reason = finish_reason(rendering);
        let choice = format_args!(r#"{{"index":0,{delta}"finish_reason":"{reason}"}}"#);
        events.push("", format_args!(r#"{{{identity},"choices":[{choice}]}}"#));
    }
    if rendering.request.json()["stream_options"]["include_usage"] == true {
        events
            .push("", format_args!(r#"{{{identity},"choices":[],"usage":{}}}"#, usage(rendering)));
    }
    if !reply.has(Fault::NoDone) {
        events.push("", "[DONE]");
    }
}
