//! OpenAI Responses, and its Codex variant.

use std::collections::BTreeSet;
use std::fmt::Display;

use serde_json::{Value, json};

use super::{Rendering, check_tool_name, content, halves, list, require, text, tools};
use crate::response::{Events, Quoted};
use crate::seal::Seals;
use crate::sign_in::now;
use crate::{ApiError, Conversation, Fault, Request, Wire};

/// The model that Codex's list marks `use_responses_lite`.
pub(crate) const LITE_MODEL: &str = "fake-lite-model";

pub(super) fn read(body: &Value, seen: &mut Conversation) {
    read_tools(&body["tools"], seen);
    seen.add("system", &content(&body["instructions"]).0, Vec::new());
    if let Some(prompt) = body["input"].as_str() {
        seen.add("user", &[prompt], Vec::new());
    }
    for item in list(&body["input"]) {
        let (id, name) = (text(&item["call_id"]), text(&item["name"]));
        match text(&item["type"]) {
            "" | "message" => {
                let (texts, images) = content(&item["content"]);
                seen.add(text(&item["role"]), &texts, images);
            }
            "reasoning" => seen.add_reasoning(&content(&item["summary"]).0.join("\n")),
            "function_call" => seen.add_call(id, name, &item["arguments"]),
            "custom_tool_call" => seen.add_call(id, name, &item["input"]),
            "function_call_output" | "custom_tool_call_output" => {
                seen.add_result(id, content(&item["output"]), false);
            }
            "additional_tools" => read_tools(&item["tools"], seen),
            _ => {}
        }
    }
}

fn read_tools(tools: &Value, seen: &mut Conversation) {
    for tool in list(tools) {
        match &tool["tools"] {
            namespace @ Value::Array(_) => read_tools(namespace, seen),
            _ => seen.tools.push(tool["name"].as_str().unwrap_or(text(&tool["type"])).into()),
        }
    }
}

/// What Codex refuses on top of Responses. It says so as `{"detail": …}`.
pub(crate) fn codex_objection(request: &Request) -> Option<&'static str> {
    let body = request.json();
    let is_lite = || {
        request.header("x-openai-internal-codex-responses-lite") == Some("true")
            && body["parallel_tool_calls"] == false
            && body["reasoning"]["context"] == "all_turns"
            && list(&body["tools"]).is_empty()
            && text(&body["instructions"]).is_empty()
    };
    if body["stream"] != true {
        Some("Stream must be set to true")
    } else if body["store"] != false {
        Some("Store must be set to false")
    } else if request.model() == LITE_MODEL && !is_lite() {
        Some("This model takes only Responses Lite requests")
    } else {
        body.get("max_output_tokens").map(|_| "Unsupported parameter: max_output_tokens")
    }
}

pub(super) fn check(body: &Value, seals: &Seals) -> Result<(), ApiError> {
    for (index, tool) in list(&body["tools"]).iter().enumerate() {
        if tool["type"] == "function" {
            check_tool_name(&tool["name"], format_args!("tools[{index}].name"))?;
            tools::check_openai(tool, format!("tools[{index}].parameters"))?;
        }
    }
    let items = list(&body["input"]);
    // The calls that such a request answers are in a response that it only names.
    let continues = body["previous_response_id"].is_string();
    let has_input = continues || body["input"].is_string() || !items.is_empty();
    require(has_input, "input", "input: this field is required.")?;

    let refuse = |why: String| Err(ApiError::invalid("input", why));
    let (mut called, mut unanswered) = (BTreeSet::new(), BTreeSet::new());
    for (index, item) in items.iter().enumerate() {
        let id = text(&item["call_id"]);
        match text(&item["type"]) {
            "function_call" | "custom_tool_call" => {
                check_tool_name(&item["name"], format_args!("input[{index}].name"))?;
                if id.is_empty() {
                    return refuse(format!("input[{index}].call_id: this field is required."));
                }
                called.insert(id);
                unanswered.insert(id);
            }
            "function_call_output" | "custom_tool_call_output" => {
                if !called.contains(id) && !continues {
                    return refuse(format!("No tool call found for the output with call_id {id}."));
                }
                unanswered.remove(id);
            }
            "reasoning" => check_reasoning(body, &items[index..], seals)?,
            _ => {}
        }
    }
    unanswered.first().map_or(Ok(()), |id| refuse(format!("No tool output found for call {id}.")))
}

/// Checks the reasoning item that `items` starts with.
fn check_reasoning(body: &Value, items: &[Value], seals: &Seals) -> Result<(), ApiError> {
    let id = text(&items[0]["id"]);
    match items[0]["encrypted_content"].as_str() {
        Some(token) if !seals.issued(token) => {
            let why = format!("The encrypted content of item '{id}' could not be verified.");
            return Err(ApiError::invalid("input", why).code("invalid_encrypted_content"));
        }
        None if body["store"] == false && !id.is_empty() => {
            let why = format!("Item '{id}' not found. Items are not kept when `store` is false.");
            return Err(ApiError::status(404).message(why));
        }
        _ => {}
    }
    let next = items.iter().find(|item| item["type"] != "reasoning");
    let followed = next
        .is_some_and(|next| next["role"] == "assistant" || text(&next["type"]).ends_with("_call"));
    let why = format!("Reasoning item '{id}' was provided without its required following item.");
    require(followed, "input", &why)
}

fn output(rendering: &Rendering) -> Vec<Value> {
    let (reply, tag) = (rendering.reply, &rendering.tag);
    let mut items = Vec::new();
    if let Some(reasoning) = &reply.reasoning {
        let id = format!("rs_{tag}");
        items.push(json!({
            "type": "reasoning",
            "id": id,
            "summary": [{"type": "summary_text", "text": reasoning}],
            "encrypted_content": rendering.seals.token(&id),
        }));
    }
    if !reply.pieces().is_empty() {
        items.push(json!({
            "type": "message",
            "id": format!("msg_{tag}"),
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": reply.pieces().concat(), "annotations": []}],
        }));
    }
    for (index, call) in reply.tool_calls.iter().enumerate() {
        let (mut item, prefix) = match &call.input {
            Some(input) => (json!({"type": "custom_tool_call", "input": input}), "ctc"),
            None => (json!({"type": "function_call", "arguments": call.arguments_text()}), "fc"),
        };
        item["id"] = format!("{prefix}_{tag}_{index}").into();
        item["call_id"] = rendering.call_id("call", index).into();
        item["name"] = call.name.as_str().into();
        if let Some(namespace) = &call.namespace {
            item["namespace"] = namespace.as_str().into();
        }
        item["status"] = "completed".into();
        items.push(item);
    }
    items
}

fn opening(rendering: &Rendering) -> Value {
    json!({
        "id": format!("resp_{}", rendering.tag),
        "object": "response",
        "created_at": now(),
        "model": rendering.request.model(),
        "status": "in_progress",
        "output": [],
        "parallel_tool_calls": true,
        "tool_choice": "auto",
        "tools": [],
    })
}

fn finished(rendering: &Rendering, mut response: Value, output: Vec<Value>) -> Value {
    let usage = rendering.usage();
    response["output"] = output.into();
    response["status"] = "completed".into();
    response["usage"] = json!({
        "input_tokens": usage.all_input(),
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.total(),
        "input_tokens_details": {
            "cached_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    });
    if rendering.reply.out_of_tokens || rendering.reply.refused {
        let reason = if rendering.reply.refused { "content_filter" } else { "max_output_tokens" };
        response["status"] = "incomplete".into();
        response["incomplete_details"] = json!({"reason": reason});
    }
    response
}

pub(super) fn plain(rendering: &Rendering) -> Value {
    finished(rendering, opening(rendering), output(rendering))
}

/// Numbers the events, and says in each which item it belongs to.
struct Stream<'a> {
    events: &'a mut Events,
    indexed: bool,
    /// The members that locate the current item, each followed by a comma.
    place: String,
}

impl Stream<'_> {
    fn emit(&mut self, kind: &str, members: impl Display) {
        let (place, number) = (&self.place, self.events.count());
        let start = format_args!(r#"{{"type":"{kind}",{place}{members}"#);
        match self.indexed {
            true => self.events.push(kind, format_args!(r#"{start},"sequence_number":{number}}}"#)),
            false => self.events.push(kind, format_args!("{start}}}")),
        }
    }

    fn enter(&mut self, index: &str, value: usize) {
        if self.indexed {
            self.place.push_str(&format!(r#""{index}":{value},"#));
        }
    }

    fn item(&mut self, rendering: &Rendering, index: usize, item: &Value) {
        let mut empty = item.clone();
        for (name, value) in empty.as_object_mut().into_iter().flatten() {
            match name.as_str() {
                "summary" | "content" => *value = json!([]),
                "arguments" | "input" => *value = "".into(),
                "encrypted_content" => *value = Value::Null,
                "status" => *value = "in_progress".into(),
                _ => {}
            }
        }
        self.enter("output_index", index);
        self.emit("response.output_item.added", format_args!(r#""item":{empty}"#));
        let outer = self.place.len();
        self.place.push_str(&format!(r#""item_id":{},"#, item["id"]));
        match text(&item["type"]) {
            "reasoning" => self.summary(&item["summary"][0]),
            "message" => self.message(&item["content"][0], rendering.reply.pieces()),
            "function_call" => self.call("response.function_call_arguments", "arguments", item),
            _ => self.call("response.custom_tool_call_input", "input", item),
        }
        self.place.truncate(outer);
        self.emit("response.output_item.done", format_args!(r#""item":{item}"#));
        self.place.clear();
    }

    fn summary(&mut self, part: &Value) {
        self.enter("summary_index", 0);
        let empty = r#""part":{"type":"summary_text","text":""}"#;
        self.emit("response.reasoning_summary_part.added", empty);
        for piece in halves(text(&part["text"])).map(Quoted) {
            self.emit("response.reasoning_summary_text.delta", format_args!(r#""delta":{piece}"#));
        }
        let whole = &part["text"];
        self.emit("response.reasoning_summary_text.done", format_args!(r#""text":{whole}"#));
        self.emit("response.reasoning_summary_part.done", format_args!(r#""part":{part}"#));
    }

    fn message(&mut self, part: &Value, pieces: &[String]) {
        self.enter("content_index", 0);
        let empty = r#""part":{"type":"output_text","text":"","annotations":[]}"#;
        self.emit("response.content_part.added", empty);
        for piece in pieces {
            let members = format_args!(r#""delta":{},"logprobs":[]"#, Quoted(piece));
            self.emit("response.output_text.delta", members);
        }
        let whole = &part["text"];
        self.emit("response.output_text.done", format_args!(r#""text":{whole},"logprobs":[]"#));
        self.emit("response.content_part.done", format_args!(r#""part":{part}"#));
    }

    fn call(&mut self, family: &str, member: &str, item: &Value) {
        for piece in halves(text(&item[member])).map(Quoted) {
            self.emit(&format!("{family}.delta"), format_args!(r#""delta":{piece}"#));
        }
        let (name, whole) = (&item["name"], &item[member]);
        self.emit(&format!("{family}.done"), format_args!(r#""name":{name},"{member}":{whole}"#));
    }
}

pub(super) fn stream(rendering: &Rendering, events: &mut Events) {
    let reply = rendering.reply;
    let mut stream = Stream { events, indexed: !reply.has(Fault::NoIndexes), place: String::new() };
    let (response, mut items) = (opening(rendering), output(rendering));
    let opened = format!(r#""response":{response}"#);
    stream.emit("response.created", &opened);
    stream.emit("response.in_progress", &opened);
    for (index, item) in items.iter().enumerate() {
        stream.item(rendering, index, item);
    }

    if let Some(error) = rendering.late_error() {
        let error = &error.envelope(rendering.wire)["error"];
        let (code, message, param) = (&error["code"], &error["message"], &error["param"]);
        let members = match reply.has(Fault::NestedError) || code.is_null() {
            true => format!(r#""error":{error}"#),
            false => format!(r#""code":{code},"message":{message},"param":{param}"#),
        };
        stream.emit("error", members);
    } else if !reply.has(Fault::Truncate) {
        if rendering.wire == Wire::Codex || reply.has(Fault::EmptyFinalOutput) {
            items.clear();
        }
        let stopped = reply.out_of_tokens || reply.refused;
        let kind = if stopped { "response.incomplete" } else { "response.completed" };
        stream.emit(kind, format_args!(r#""response":{}"#, finished(rendering, response, items)));
    }
}
