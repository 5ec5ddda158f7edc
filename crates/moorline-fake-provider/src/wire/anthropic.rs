//! Anthropic Messages.

use std::collections::{BTreeSet, HashSet};

use serde_json::{Value, json};

use super::{
    Rendering, binding, content, generation, halves, is_identifier, list, require, text, tools,
};
use crate::response::{Events, Quoted};
use crate::seal::Seals;
use crate::{ApiError, Conversation, Fault, Request};

const FIRST_VERSION: &str = "2023-06-01";
const SECOND_VERSION: &str = "2026-10-21";
const MAX_CACHE_MARKERS: usize = 4;
const MAX_BODY_BYTES: usize = 32_000_000;

pub(super) fn read(body: &Value, seen: &mut Conversation) {
    seen.tools.extend(list(&body["tools"]).iter().map(|tool| text(&tool["name"]).into()));
    seen.add("system", &content(&body["system"]).0, Vec::new());
    for message in list(&body["messages"]) {
        for block in list(&message["content"]) {
            match text(&block["type"]) {
                "thinking" => seen.add_reasoning(text(&block["thinking"])),
                "tool_use" => {
                    seen.add_call(text(&block["id"]), text(&block["name"]), &block["input"]);
                }
                "tool_result" => {
                    let (id, failed) = (text(&block["tool_use_id"]), block["is_error"] == true);
                    seen.add_result(id, content(&block["content"]), failed);
                }
                _ => {}
            }
        }
        let (texts, images) = content(&message["content"]);
        seen.add(text(&message["role"]), &texts, images);
    }
}

pub(crate) fn check_version(request: &Request) -> Result<(), ApiError> {
    let known = matches!(request.header("anthropic-version"), Some(FIRST_VERSION | SECOND_VERSION));
    let why = "anthropic-version: this header must be 2023-06-01 or 2026-10-21";
    require(known, "anthropic-version", why)
}

pub(super) fn check(request: &Request, seals: &Seals) -> Result<(), ApiError> {
    check_version(request)?;
    if request.body().len() > MAX_BODY_BYTES {
        return Err(ApiError::status(413).message("The request is larger than 32 MB."));
    }
    let body = request.json();
    let messages = list(&body["messages"]);
    require(!messages.is_empty(), "messages", "messages: at least one message is required")?;
    let max_tokens = body["max_tokens"].as_u64();
    require(max_tokens.is_some(), "max_tokens", "max_tokens: this field is required")?;
    if let Some(budget) = body["thinking"]["budget_tokens"].as_u64() {
        let why = "thinking.budget_tokens: must be at least 1024 and less than max_tokens";
        require(budget >= 1024 && Some(budget) < max_tokens, "thinking", why)?;
    }
    check_thinking_type(body)?;
    let named = |tool: &Value| is_identifier(text(&tool["name"]));
    let why = "tools: a name must match ^[A-Za-z0-9_-]+$";
    require(list(&body["tools"]).iter().all(named), "tools", why)?;
    tools::check_anthropic(list(&body["tools"]))?;

    let system = list(&body["system"]);
    require(!system.iter().any(is_blank_text), "system", "system: text blocks must be non-empty")?;
    let blocks = messages.iter().flat_map(|message| list(&message["content"]));
    let markable = blocks.chain(system).chain(list(&body["tools"]));
    let markers = markable.filter(|block| block["cache_control"].is_object()).count();
    let why = "A maximum of 4 blocks with cache_control may be provided";
    require(markers <= MAX_CACHE_MARKERS, "cache_control", why)?;

    let second_version = request.header("anthropic-version") == Some(SECOND_VERSION);
    let sampling = ["temperature", "top_p", "top_k"].into_iter().find(|p| body.get(p).is_some());
    if let Some(param) = sampling.filter(|_| second_version) {
        return Err(ApiError::invalid(param, format!("{param}: not accepted in this API version")));
    }
    let mut checker = Checker { seals, second_version, ids: HashSet::new(), due: BTreeSet::new() };
    // Claude Code puts system entries among the messages. Turns of one role count as one.
    let spoken: Vec<_> = messages.iter().filter(|message| message["role"] != "system").collect();
    let refuse = |why| ApiError::invalid("messages", why);
    for (index, messages) in spoken.chunk_by(|a, b| a["role"] == b["role"]).enumerate() {
        checker
            .messages_of_one_role(messages)
            .map_err(|why| refuse(format!("messages.{index}: {why}")))?;
    }
    checker.all_answered().map_err(refuse)?;
    binding::check(body).map_err(refuse)
}

fn check_thinking_type(body: &Value) -> Result<(), ApiError> {
    let Some(generation) = generation(text(&body["model"]), "claude") else { return Ok(()) };
    let kind = text(&body["thinking"]["type"]);
    let why = "thinking.type.enabled is not supported for this model. Use thinking.type.adaptive.";
    require(kind != "enabled" || generation < (4, 7), "thinking", why)?;
    let why = "adaptive thinking is not supported on this model";
    require(kind != "adaptive" || generation >= (4, 6), "thinking", why)
}

fn is_blank_text(block: &Value) -> bool {
    block["type"] == "text" && text(&block["text"]).trim().is_empty()
}

struct Checker<'a> {
    seals: &'a Seals,
    second_version: bool,
    ids: HashSet<&'a str>,
    /// The calls that the next user turn must answer.
    due: BTreeSet<&'a str>,
}

impl<'a> Checker<'a> {
    fn messages_of_one_role(&mut self, messages: &[&'a Value]) -> Result<(), String> {
        let role = text(&messages[0]["role"]);
        if role != "user" && role != "assistant" {
            return Err(format!("unexpected role {role:?}"));
        }
        for message in messages {
            let content = &message["content"];
            if list(content).is_empty() && text(content).trim().is_empty() {
                return Err("content must be non-empty".into());
            }
            if content.is_string() && role == "user" {
                self.all_answered()?;
            }
            list(content).iter().try_for_each(|block| self.block(role, block))?;
        }
        if role == "user" { self.all_answered() } else { Ok(()) }
    }

    fn block(&mut self, role: &str, block: &'a Value) -> Result<(), String> {
        let kind = text(&block["type"]);
        if role == "user" && kind != "tool_result" {
            self.all_answered()?;
        }
        let (id, answers) = (text(&block["id"]), text(&block["tool_use_id"]));
        // What follows a dot ties the block to its conversation, which is checked apart.
        let signature = text(&block["signature"]);
        let own = signature.split('.').next().unwrap_or_default();
        let signed =
            || [own, signature].iter().any(|s| self.seals.signed(text(&block["thinking"]), s));
        let problem = match kind {
            "text" if is_blank_text(block) => "text content blocks must be non-empty",
            "text" if self.second_version && role == "user" => match list(&block["citations"]) {
                [] => return Ok(()),
                _ => "citations are not accepted on user text",
            },
            "document" if self.second_version && role == "assistant" => {
                "a document is not accepted in an assistant message"
            }
            "thinking" if !signed() => "Invalid `signature` in `thinking` block",
            "redacted_thinking" if !self.seals.issued(text(&block["data"])) => {
                "Invalid `data` in `redacted_thinking` block"
            }
            "tool_use" if !is_identifier(id) => "tool_use.id must match ^[A-Za-z0-9_-]+$",
            "tool_use" if !block["input"].is_object() => "tool_use.input must be an object",
            "tool_use" if !self.ids.insert(id) => "`tool_use` ids must be unique",
            "tool_use" => {
                self.due.insert(id);
                return Ok(());
            }
            "tool_result" if !self.due.remove(answers) => {
                return Err(format!("`tool_result` {answers} has no `tool_use` just before it"));
            }
            "tool_result" if list(&block["content"]).iter().any(is_blank_text) => {
                "text content blocks must be non-empty"
            }
            _ => return Ok(()),
        };
        Err(problem.into())
    }

    fn all_answered(&self) -> Result<(), String> {
        let why = |id| format!("`tool_use` {id} has no `tool_result` immediately after it");
        self.due.first().map_or(Ok(()), |id| Err(why(id)))
    }
}

fn tool_use(rendering: &Rendering, index: usize, input: Value) -> Value {
    let name = &rendering.reply.tool_calls[index].name;
    json!({"type": "tool_use", "id": rendering.call_id("toolu", index), "name": name, "input": input})
}

fn sign(rendering: &Rendering, thinking: &str) -> String {
    binding::sign(rendering.request.json(), thinking, rendering.seals)
}

fn stop_reason(rendering: &Rendering) -> &'static str {
    match rendering.reply {
        reply if reply.refused => "refusal",
        reply if reply.out_of_tokens => "max_tokens",
        reply if reply.tool_calls.is_empty() => "end_turn",
        _ => "tool_use",
    }
}

fn opening(rendering: &Rendering) -> Value {
    let usage = rendering.usage();
    json!({
        "id": format!("msg_{}", rendering.tag),
        "type": "message",
        "role": "assistant",
        "model": rendering.request.model(),
        "content": [],
        "stop_reason": null,
        "stop_sequence": null,
        "usage": {
            "input_tokens": usage.input_tokens,
            "output_tokens": 1,
            "cache_read_input_tokens": usage.cache_read_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
        },
    })
}

pub(super) fn plain(rendering: &Rendering) -> Value {
    let reply = rendering.reply;
    let thinking = reply.reasoning.iter().map(
        |text| json!({"type": "thinking", "thinking": text, "signature": sign(rendering, text)}),
    );
    let text = (!reply.pieces().is_empty())
        .then(|| json!({"type": "text", "text": reply.pieces().concat()}));
    let calls = reply.tool_calls.iter().enumerate();
    let calls = calls.map(|(index, call)| tool_use(rendering, index, call.arguments_value()));
    let mut message = opening(rendering);
    message["content"] = thinking.chain(text).chain(calls).collect();
    message["stop_reason"] = stop_reason(rendering).into();
    message["usage"]["output_tokens"] = rendering.usage().output_tokens.into();
    message
}

pub(super) fn stream(rendering: &Rendering, events: &mut Events) {
    let reply = rendering.reply;
    events.typed(&json!({"type": "message_start", "message": opening(rendering)}));
    events.push("ping", r#"{"type":"ping"}"#);

    let mut index = 0;
    // Each delta is its type, the name of its one member, and that member's text.
    let mut block = |start: Value, deltas: &[(&str, &str, &str)]| {
        events
            .typed(&json!({"type": "content_block_start", "index": index, "content_block": start}));
        for (kind, member, piece) in deltas {
            let delta = format_args!(r#"{{"type":"{kind}","{member}":{}}}"#, Quoted(piece));
            let event =
                format_args!(r#"{{"type":"content_block_delta","index":{index},"delta":{delta}}}"#);
            events.push("content_block_delta", event);
        }
        events.typed(&json!({"type": "content_block_stop", "index": index}));
        index += 1;
    };
    if let Some(reasoning) = &reply.reasoning {
        let signature = sign(rendering, reasoning);
        let [first, second] = halves(reasoning).map(|piece| ("thinking_delta", "thinking", piece));
        let start = json!({"type": "thinking", "thinking": "", "signature": ""});
        block(start, &[first, second, ("signature_delta", "signature", &signature)]);
    }
    if !reply.pieces().is_empty() {
        let deltas = reply.pieces().iter().map(|piece| ("text_delta", "text", piece.as_str()));
        block(json!({"type": "text", "text": ""}), &deltas.collect::<Vec<_>>());
    }
    for (number, call) in reply.tool_calls.iter().enumerate() {
        let arguments = call.arguments_text();
        let [first, second] = halves(&arguments);
        let deltas = ["", first, second].map(|piece| ("input_json_delta", "partial_json", piece));
        block(tool_use(rendering, number, json!({})), &deltas);
    }

    if let Some(error) = rendering.late_error() {
        events.typed(&error.envelope(rendering.wire));
    } else if !reply.has(Fault::Truncate) {
        events.typed(&json!({
            "type": "message_delta",
            "delta": {"stop_reason": stop_reason(rendering), "stop_sequence": null},
            "usage": {"output_tokens": rendering.usage().output_tokens},
        }));
        events.push("message_stop", r#"{"type":"message_stop"}"#);
    }
}
