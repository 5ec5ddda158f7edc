//! Gemini `generateContent`.

use serde_json::{Value, json};

use super::{Turn, content, list, require, text};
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
                let said = response["output"].as_str().or(response["error"].as_str());
                let said = said.map_or_else(|| response.to_string(), String::from);
                let failed = response.get("error").is_some();
                seen.add_result(text(&result["id"]), (vec![&said], Vec::new()), failed);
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
    for turn in contents.chunk_by(|a, b| a["role"] == b["role"]) {
        let parts = || turn.iter().flat_map(|message| list(&message["parts"]));
        let count = |kind| parts().filter(|part| part.get(kind).is_some()).count();
        require(count("functionResponse") == due, "contents", unpaired)?;
        due = count("functionCall");
        let mut signatures = parts().filter_map(|part| part["thoughtSignature"].as_str());
        let known = signatures.all(|s| s == SIGNATURE_WAIVER || seals.issued(s));
        require(known, "contents", "Corrupted thought signature.")?;
    }
    require(due == 0, "contents", unpaired)
}

fn thought(turn: &Turn) -> Option<Value> {
    turn.reply.reasoning.as_ref().map(|text| json!({"text": text, "thought": true}))
}

fn calls(turn: &Turn) -> Vec<Value> {
    let calls = turn.reply.tool_calls.iter().enumerate().map(|(index, call)| {
        let (id, args) = (turn.call_id("call", index), call.arguments_value());
        let mut part = json!({"functionCall": {"id": id, "name": call.name, "args": args}});
        if index == 0 && turn.reply.reasoning.is_some() {
            part["thoughtSignature"] = turn.seals.token(&id).into();
        }
        part
    });
    calls.collect()
}

fn finished(turn: &Turn, parts: Vec<Value>) -> Value {
    let usage = turn.usage();
    json!({
        "candidates": [{
            "content": {"role": "model", "parts": parts},
            "index": 0,
            "finishReason": match turn.reply {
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
        "modelVersion": turn.request.model(),
        "responseId": turn.tag,
    })
}

pub(super) fn plain(turn: &Turn) -> Value {
    let pieces = turn.reply.pieces();
    let text = (!pieces.is_empty()).then(|| json!({"text": pieces.concat()}));
    finished(turn, thought(turn).into_iter().chain(text).chain(calls(turn)).collect())
}

pub(super) fn stream(turn: &Turn, events: &mut Events) {
    let (model, tag) = (Quoted(turn.request.model()), &turn.tag);
    let identity = format!(r#""modelVersion":{model},"responseId":"{tag}""#);
    let mut part = |part: &dyn std::fmt::Display| {
        let candidate =
            format_args!(r#"{{"content":{{"role":"model","parts":[{part}]}},"index":0}}"#);
        events.push("", format_args!(r#"{{"candidates":[{candidate}],{identity}}}"#));
    };
    thought(turn).iter().for_each(|thought| part(thought));
    for piece in turn.reply.pieces() {
        part(&format_args!(r#"{{"text":{}}}"#, Quoted(piece)));
    }
    if let Some(error) = turn.late_error() {
        events.push("", error.envelope(turn.wire));
    } else if !turn.reply.has(Fault::Truncate) {
        let mut parts = calls(turn);
        if parts.is_empty() {
            parts.push(json!({"text": ""}));
        }
        events.push("", finished(turn, parts));
    }
}
