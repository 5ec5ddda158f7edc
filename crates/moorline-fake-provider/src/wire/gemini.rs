//! Gemini `generateContent`.

use serde_json::{Value, json};

use super::{Rendering, content, list, require, text};
use crate::response::{Events, Quoted};
use crate::seal::Seals;
use crate::{ApiError, Conversation, Fault};

/// What Gemini CLI sends for a call that has no signature of its own.
const SIGNATURE_WAIVER: &str = "skip_thought_signature_validator";

pub(super) fn read(body: &Value, seen: &mut Conversation) {
    let declared = list(&body["tools"]).iter().flat_map(|t| list(&t["functionDeclarations"]));
    seen.tools.extend(declared.map(|function| text(&function["name"]).into()));
    seen.add("system", &content(&body["systemInstruction"]["parts"]).0, Vec::new());
    for message in list(&body["contents"]) {
        for part in list(&message["parts"]) {
            if let Some(call) = part.get("functionCall") {
                seen.add_call(text(&call["id"]), text(&call["name"]), &call["args"]);
            } else if let Some(result) = part.get("functionResponse") {
                let response = &result["response"];
                let output = response["output"].as_str().or(response["error"].as_str());
                let output = output.map_or_else(|| response.to_string(), String::from);
                let failed = response.get("error").is_some();
                seen.add_result(text(&result["id"]), (vec![&output], Vec::new()), failed);
            } else if part["thought"] == true {
                seen.add_reasoning(text(&part["text"]));
            }
        }
        let (texts, images) = content(&message["parts"]);
        seen.add(text(&message["role"]), &texts, images);
    }
}

pub(super) fn check(body: &Value, seals: &Seals) -> Result<(), ApiError> {
    let contents = list(&body["contents"]);
    require(!contents.is_empty(), "contents", "contents is not specified")?;
    let unpaired = "A turn with function calls must be followed by as many function responses.";
    let mut due = 0;
    for of_one_role in contents.chunk_by(|a, b| a["role"] == b["role"]) {
        let parts = || of_one_role.iter().flat_map(|message| list(&message["parts"]));
        let count = |kind| parts().filter(|part| part.get(kind).is_some()).count();
        require(count("functionResponse") == due, "contents", unpaired)?;
        due = count("functionCall");
        let mut signatures = parts().filter_map(|part| part["thoughtSignature"].as_str());
        let known = signatures.all(|s| s == SIGNATURE_WAIVER || seals.issued(s));
        require(known, "contents", "Corrupted thought signature.")?;
    }
    require(due == 0, "contents", unpaired)
}

fn thought(rendering: &Rendering) -> Option<Value> {
    rendering.reply.reasoning.as_ref().map(|text| json!({"text": text, "thought": true}))
}

fn calls(rendering: &Rendering) -> Vec<Value> {
    let calls = rendering.reply.tool_calls.iter().enumerate().map(|(index, call)| {
        let (id, args) = (rendering.call_id("call", index), call.arguments_value());
        let mut part = json!({"functionCall": {"id": id, "name": call.name, "args": args}});
        if index == 0 && rendering.reply.reasoning.is_some() {
            part["thoughtSignature"] = rendering.seals.token(&id).into();
        }
        part
    });
    calls.collect()
}

fn finished(rendering: &Rendering, parts: Vec<Value>) -> Value {
    let usage = rendering.usage();
    json!({
        "candidates": [{
            "content": {"role": "model", "parts": parts},
            "index": 0,
            "finishReason": match rendering.reply {
                reply if reply.refused => "SAFETY",
                reply if reply.out_of_tokens => "MAX_TOKENS",
                _ => "STOP",
            },
        }],
        "usageMetadata": {
            "promptTokenCount": usage.all_input(),
            "candidatesTokenCount": usage.output_tokens.saturating_sub(usage.reasoning_tokens),
            "thoughtsTokenCount": usage.reasoning_tokens,
            "cachedContentTokenCount": usage.cache_read_tokens,
            "totalTokenCount": usage.total(),
        },
        "modelVersion": rendering.request.model(),
        "responseId": rendering.tag,
    })
}

pub(super) fn plain(rendering: &Rendering) -> Value {
    let pieces = rendering.reply.pieces();
    let text = (!pieces.is_empty()).then(|| json!({"text": pieces.concat()}));
    finished(
        rendering,
        thought(rendering).into_iter().chain(text).chain(calls(rendering)).collect(),
    )
}

pub(super) fn stream(rendering: &Rendering, events: &mut Events) {
    let (model, tag) = (Quoted(rendering.request.model()), &rendering.tag);
    let identity = format!(r#""modelVersion":{model},"responseId":"{tag}""#);
    let mut part = |part: &dyn std::fmt::Display| {
        let candidate =
            format_args!(r#"{{"content":{{"role":"model","parts":[{part}]}},"index":0}}"#);
        events.push("", format_args!(r#"{{"candidates":[{candidate}],{identity}}}"#));
    };
    if let Some(thought) = thought(rendering) {
        part(&thought);
    }
    for piece in rendering.reply.pieces() {
        part(&format_args!(r#"{{"text":{}}}"#, Quoted(piece)));
    }
    if let Some(error) = rendering.late_error() {
        events.push("", error.envelope(rendering.wire));
    } else if !rendering.reply.has(Fault::Truncate) {
        let mut parts = calls(rendering);
        if parts.is_empty() {
            parts.push(json!({"text": ""}));
        }
        events.push("", finished(rendering, parts));
    }
}
