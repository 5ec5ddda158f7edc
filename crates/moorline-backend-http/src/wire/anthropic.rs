//! Anthropic Messages.

use moorline_backend::{CallId, Image, ToolOutput, Usage, UserMessage};
use serde_json::{Value, json};

use super::decoder::{Decoded, Decoder};
use super::{
    EncodedMessages, RequestOptions, arguments_text, cache_marker, is_name_byte, list, text,
    valid_arguments, valid_name,
};
use crate::failure::{Failure, FailureKind};
use crate::reply::{Block, ModelReply, Part, Stop};

const DEFAULT_MAX_TOKENS: u32 = 32_000;
/// Thinking counts against the limit, and at these efforts there is much of it.
const HIGH_EFFORTS: [&str; 3] = ["high", "xhigh", "max"];
const HIGH_EFFORT_MAX_TOKENS: u32 = 64_000;

pub(super) fn max_tokens(chosen: Option<u32>, effort: Option<&str>) -> u32 {
    let thinks_hard = effort.is_some_and(|effort| HIGH_EFFORTS.contains(&effort));
    let limit =
        chosen.unwrap_or(if thinks_hard { HIGH_EFFORT_MAX_TOKENS } else { DEFAULT_MAX_TOKENS });
    match effort.map(str::parse::<u32>) {
        // A thinking budget must leave room for an answer.
        Some(Ok(budget)) if limit <= budget => budget.saturating_add(limit),
        _ => limit,
    }
}

pub(super) fn members(options: RequestOptions) -> Value {
    let mut members = json!({"max_tokens": max_tokens(options.max_output_tokens, options.effort)});
    if !options.system.trim().is_empty() {
        // Tools come before the system prompt, so this marker caches both.
        members["system"] =
            json!([{"type": "text", "text": options.system, "cache_control": cache_marker()}]);
    }
    match options.effort.map(|effort| (effort, effort.parse::<u32>())) {
        None | Some(("none", _)) => {}
        Some((_, Ok(budget))) => {
            members["thinking"] = json!({"type": "enabled", "budget_tokens": budget});
        }
        Some((level, Err(_))) => {
            members["thinking"] = json!({"type": "adaptive"});
            members["output_config"] = json!({"effort": level});
        }
    }
    members
}

fn push_message(role: &str, blocks: Value, items: &mut EncodedMessages) {
    items.push(format_args!(r#"{{"role":"{role}","content":{blocks}}}"#));
}

fn image_block(image: &Image) -> Value {
    let source = json!({"type": "base64", "media_type": image.media_type, "data": image.base64});
    json!({"type": "image", "source": source})
}

pub(super) fn encode_user(message: &UserMessage, items: &mut EncodedMessages) {
    let images = message.images.iter().map(image_block);
    let text = if message.text.trim().is_empty() { "(no text)" } else { &message.text };
    push_message("user", images.chain([json!({"type": "text", "text": text})]).collect(), items);
}

/// Escapes what this wire does not allow in an id, which one from another provider may hold.
fn valid_id(id: &CallId) -> String {
    let escape = |b: u8| if is_name_byte(b) { char::from(b).into() } else { format!("_{b:02x}") };
    id.as_str().bytes().map(escape).collect()
}

pub(super) fn encode_step(reply: &ModelReply, outputs: &[ToolOutput], items: &mut EncodedMessages) {
    let blocks = reply.blocks.iter().filter_map(|Block { part, seal }| match part {
        Part::Text(text) => {
            (!text.trim().is_empty()).then(|| json!({"type": "text", "text": text}))
        }
        Part::Reasoning(text) => match (seal.get("signature"), seal.get("data")) {
            (Some(signature), _) => {
                Some(json!({"type": "thinking", "thinking": text, "signature": signature}))
            }
            (None, data) => data.map(|data| json!({"type": "redacted_thinking", "data": data})),
        },
        Part::Call(call) => Some(json!({
            "type": "tool_use",
            "id": valid_id(&call.id),
            "name": valid_name(call),
            "input": valid_arguments(call),
        })),
    });
    push_message("assistant", blocks.collect(), items);
    let results = reply.calls().zip(outputs).map(|(call, output)| {
        let text = if output.text.trim().is_empty() { "(no output)" } else { &output.text };
        let images = output.images.iter().map(image_block);
        let content: Value = match output.images.is_empty() {
            true => text.into(),
            false => [json!({"type": "text", "text": text})].into_iter().chain(images).collect(),
        };
        json!({
            "type": "tool_result",
            "tool_use_id": valid_id(&call.id),
            "content": content,
            "is_error": output.is_error,
        })
    });
    if !outputs.is_empty() {
        push_message("user", results.collect(), items);
    }
}

/// A reply as far as it has been read.
#[derive(Default)]
pub(super) struct PartialReply {
    blocks: Vec<OpenBlock>,
    usage: Usage,
    stop: Stop,
    promises_call: bool,
    complete: bool,
}

/// A content block: how it started, and what its deltas have added.
struct OpenBlock {
    index: Option<u64>,
    start: Value,
    streamed: String,
    signature: String,
}

impl PartialReply {
    fn start(&mut self, index: Option<u64>, block: &Value, deltas: &mut Vec<String>) {
        if !text(&block["text"]).is_empty() {
            deltas.push(text(&block["text"]).to_owned());
        }
        let streamed = [text(&block["text"]), text(&block["thinking"])].concat();
        let signature = text(&block["signature"]).to_owned();
        self.blocks.push(OpenBlock { index, start: block.clone(), streamed, signature });
    }

    fn delta(&mut self, index: Option<u64>, delta: &Value, deltas: &mut Vec<String>) {
        let members = [
            ("text", "text"),
            ("thinking", "thinking"),
            ("signature", "thinking"),
            ("partial_json", "tool_use"),
        ];
        let Some((member, kind)) = members.into_iter().find(|(m, _)| delta[m].is_string()) else {
            return;
        };
        let owns = |block: &OpenBlock| {
            block.start["type"] == kind
                && (index.is_none() || block.index.is_none_or(|i| Some(i) == index))
        };
        let at = match self.blocks.iter().rposition(owns) {
            Some(at) => at,
            // These are the arguments of a block that is not ours to run.
            None if kind == "tool_use" => return,
            None => {
                self.start(index, &json!({"type": kind}), deltas);
                self.blocks.len() - 1
            }
        };
        let (block, piece) = (&mut self.blocks[at], text(&delta[member]));
        if member == "signature" {
            block.signature.push_str(piece);
        } else {
            block.streamed.push_str(piece);
        }
        if member == "text" && !piece.is_empty() {
            deltas.push(piece.to_owned());
        }
    }

    /// Later events repeat some of the counts, as running totals.
    fn note(&mut self, usage: &Value, stop_reason: &Value) -> Result<(), Failure> {
        for (total, name) in [
            (&mut self.usage.input_tokens, "input_tokens"),
            (&mut self.usage.output_tokens, "output_tokens"),
            (&mut self.usage.cache_read_tokens, "cache_read_input_tokens"),
            (&mut self.usage.cache_write_tokens, "cache_creation_input_tokens"),
        ] {
            *total = usage[name].as_u64().filter(|count| *count > 0).unwrap_or(*total);
        }
        match text(stop_reason) {
            "max_tokens" => self.stop = Stop::OutOfTokens,
            "refusal" | "schema_enforcement_failed" => self.stop = Stop::Refused,
            "model_context_window_exceeded" => {
                return Err(Failure::new(
                    FailureKind::Overflow,
                    "the reply filled the context window",
                ));
            }
            "tool_use" => self.promises_call = true,
            "" | "end_turn" | "stop_sequence" | "stop" => {}
            other => return Err(Failure::transient(format!("the reply ended as {other}"))),
        }
        Ok(())
    }
}

impl Decoder for PartialReply {
    fn usage_so_far(&self) -> Usage {
        self.usage
    }

    fn event(
        &mut self,
        kind: &str,
        event: &Value,
        deltas: &mut Vec<String>,
    ) -> Result<bool, Failure> {
        let index = event["index"].as_u64();
        match kind {
            "message_start" => {
                // A gateway that fails over starts again in the same stream.
                if !self.blocks.is_empty() {
                    return Err(Failure::transient(
                        "the reply started again before it was complete",
                    ));
                }
                self.note(&event["message"]["usage"], &Value::Null)?;
            }
            "content_block_start" => self.start(index, &event["content_block"], deltas),
            "content_block_delta" => self.delta(index, &event["delta"], deltas),
            "message_delta" => self.note(&event["usage"], &event["delta"]["stop_reason"])?,
            "message_stop" => self.complete = true,
            _ if event["role"] == "assistant" && event["content"].is_array() => {
                for block in list(&event["content"]) {
                    self.start(None, block, deltas);
                }
                self.note(&event["usage"], &event["stop_reason"])?;
                self.complete = true;
            }
            _ => {}
        }
        Ok(self.complete)
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn finish(self: Box<Self>) -> Option<Decoded> {
        let has_call = self.blocks.iter().any(|block| block.start["type"] == "tool_use");
        let stop = if self.promises_call && !has_call { Stop::MalformedCall } else { self.stop };
        let blocks = self.blocks.into_iter().filter_map(
            |OpenBlock { start, mut streamed, signature, .. }| {
                Some(match text(&start["type"]) {
                    "text" => Part::Text(streamed).plain(),
                    "thinking" if signature.is_empty() => Part::Reasoning(streamed).plain(),
                    "thinking" => Part::Reasoning(streamed).sealed(json!({"signature": signature})),
                    "redacted_thinking" => {
                        Part::Reasoning(streamed).sealed(json!({"data": start["data"]}))
                    }
                    "tool_use" => {
                        if streamed.is_empty() && start["input"] != json!({}) {
                            streamed = arguments_text(&start["input"]);
                        }
                        Part::call(text(&start["id"]), text(&start["name"]), &streamed, stop)
                            .plain()
                    }
                    _ => return None,
                })
            },
        );
        self.complete.then(|| Decoded { reply: ModelReply::new(blocks, stop), usage: self.usage })
    }
}
