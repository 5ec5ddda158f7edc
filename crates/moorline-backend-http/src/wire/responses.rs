//! OpenAI Responses, and its Codex variant. Nothing is stored at the provider.

use moorline_backend::{Image, ToolOutput, Usage, UserMessage};
use serde_json::{Map, Value, json};

use super::decoder::{Decoded, Decoder};
use super::{
    EncodedMessages, RequestOptions, WireVariant, arguments_text, data_url, list, openai_usage,
    text, tools,
};
use super::{valid_arguments, valid_name};
use crate::failure::Failure;
use crate::reply::{Block, ModelReply, Part, Stop};

const SUMMARY_SEPARATOR: &str = "\n\n";
/// Stands in a seal for the summary, whose text is already in the reasoning event.
const SUMMARY_LENGTHS: &str = "summary_lengths";

pub(super) fn members(
    variant: WireVariant,
    options: RequestOptions,
    opening: &mut EncodedMessages,
) -> Value {
    let mut members = json!({"store": false, "include": ["reasoning.encrypted_content"]});
    if variant.lite {
        if let Some(tools) = tools::encode(variant.wire, options.tools) {
            let group = format!(
                r#"{{"type":"namespace","name":"functions","description":"","tools":{tools}}}"#
            );
            opening.push(format_args!(
                r#"{{"type":"additional_tools","role":"developer","tools":[{group}]}}"#
            ));
        }
        if !options.system.trim().is_empty() {
            let content = [json!({"type": "input_text", "text": options.system})];
            opening.push(json!({"type": "message", "role": "developer", "content": content}));
        }
        members["parallel_tool_calls"] = false.into();
        members["reasoning"] = json!({"context": "all_turns"});
    } else {
        members["instructions"] = options.system.into();
    }
    if let Some(effort) = options.effort {
        members["reasoning"]["effort"] = effort.into();
        if options.reasoning_summary {
            members["reasoning"]["summary"] = "auto".into();
        }
    }
    if let Some(schema) = options.schema.filter(|schema| schema["type"] == "object") {
        let format =
            json!({"type": "json_schema", "name": "answer", "schema": schema, "strict": false});
        members["text"] = json!({"format": format});
    }
    if let Some(limit) = variant.wire.output_limit(options.max_output_tokens, options.effort) {
        members["max_output_tokens"] = limit.into();
    }
    members
}

fn content(variant: WireVariant, images: &[Image], text: &str) -> Value {
    let images = images.iter().map(|image| {
        let mut part = json!({"type": "input_image", "image_url": data_url(image)});
        if !variant.lite {
            part["detail"] = "auto".into();
        }
        part
    });
    images.chain([json!({"type": "input_text", "text": text})]).collect()
}

pub(super) fn encode_user(
    variant: WireVariant,
    message: &UserMessage,
    items: &mut EncodedMessages,
) {
    let content = content(variant, &message.images, &message.text);
    items.push(json!({"type": "message", "role": "user", "content": content}));
}

pub(super) fn encode_step(
    variant: WireVariant,
    reply: &ModelReply,
    outputs: &[ToolOutput],
    items: &mut EncodedMessages,
) {
    // A reasoning item is refused unless the item that it led to follows it.
    let last = reply.blocks.iter().rposition(|block| !matches!(block.part, Part::Reasoning(_)));
    for Block { part, seal } in &reply.blocks[..last.map_or(0, |last| last + 1)] {
        let mut seal = seal.as_object().cloned().unwrap_or_default();
        let mut item = match part {
            Part::Reasoning(_) if seal.is_empty() => continue,
            Part::Reasoning(summary) => {
                let lengths = seal.remove(SUMMARY_LENGTHS).unwrap_or_default();
                json!({"type": "reasoning", "summary": summary_parts(summary, list(&lengths))})
            }
            Part::Text(text) => json!({
                "type": "message",
                "role": "assistant",
                "status": "completed",
                "content": [{"type": "output_text", "text": text, "annotations": []}],
            }),
            Part::Call(call) => json!({
                "type": "function_call",
                "call_id": call.id,
                "name": valid_name(call),
                "arguments": valid_arguments(call).to_string(),
            }),
        };
        for (name, value) in seal {
            item[name] = value;
        }
        items.push(item);
    }
    for (call, output) in reply.calls().zip(outputs) {
        let output = match output.images.is_empty() {
            true => output.text.as_str().into(),
            false => content(variant, &output.images, &output.text),
        };
        items.push(json!({"type": "function_call_output", "call_id": call.id, "output": output}));
    }
}

fn summary_parts(mut summary: &str, lengths: &[Value]) -> Value {
    let parts = lengths.iter().map(|length| {
        let length =
            length.as_u64().and_then(|length| length.try_into().ok()).unwrap_or(usize::MAX);
        let (part, rest) = summary.split_at(summary.floor_char_boundary(length));
        summary = rest.strip_prefix(SUMMARY_SEPARATOR).unwrap_or(rest);
        json!({"type": "summary_text", "text": part})
    });
    parts.collect()
}

/// A reply as far as it has been read.
#[derive(Default)]
pub(super) struct PartialReply {
    items: Vec<Item>,
    usage: Usage,
    stop: Option<Stop>,
}

/// An output item: its latest form, and its deltas, for servers that never send it whole.
#[derive(Default)]
struct Item {
    index: Option<u64>,
    json: Value,
    streamed: String,
    done: bool,
}

impl PartialReply {
    /// The unfinished item of this kind that an event is about, or a new one.
    fn open(&mut self, kind: &str, event: &Value) -> &mut Item {
        let index = event["output_index"].as_u64();
        let id = event["item_id"].as_str().or(event["item"]["id"].as_str());
        let candidates = || {
            let items = self.items.iter().enumerate().rev();
            items.filter(|(_, item)| !item.done && item.json["type"] == kind)
        };
        let found = candidates()
            .find(|(_, item)| id.is_some() && item.json["id"].as_str() == id)
            .or_else(|| candidates().find(|(_, item)| index.is_none() || item.index == index));
        let at = found.map_or(self.items.len(), |(at, _)| at);
        if at == self.items.len() {
            self.items.push(Item {
                index,
                json: json!({"type": kind, "id": id}),
                ..Item::default()
            });
        }
        &mut self.items[at]
    }

    fn complete(&mut self, kind: &str, response: &Value) -> Result<(), Failure> {
        let status = response["status"].as_str().or(kind.strip_prefix("response."));
        self.stop = Some(match (status, text(&response["incomplete_details"]["reason"])) {
            (Some("incomplete"), "max_output_tokens" | "max_tokens") => Stop::OutOfTokens,
            (Some("incomplete"), "content_filter") => Stop::Refused,
            _ if response["error"].is_object() => return Err(Failure::from_event(response)),
            (
                Some(status @ ("incomplete" | "failed" | "cancelled" | "in_progress" | "queued")),
                _,
            ) => {
                return Err(Failure::transient(format!("the response ended as {status}")));
            }
            _ => Stop::Finished,
        });
        let usage = &response["usage"];
        let details = &usage["input_tokens_details"];
        self.usage = openai_usage(&usage["input_tokens"], details, &usage["output_tokens"]);
        // Codex leaves the final output empty; other servers send nothing but that.
        let output = list(&response["output"]);
        if output.len() > self.items.iter().filter(|item| item.done).count() {
            let whole = |json: &Value| Item { json: json.clone(), done: true, ..Item::default() };
            self.items = output.iter().map(whole).collect();
        }
        Ok(())
    }
}

impl Decoder for PartialReply {
    fn event(
        &mut self,
        kind: &str,
        event: &Value,
        deltas: &mut Vec<String>,
    ) -> Result<bool, Failure> {
        let (item, piece) = (&event["item"], text(&event["delta"]));
        match kind {
            "response.output_item.added" => {
                let index = event["output_index"].as_u64();
                self.items.push(Item { index, json: item.clone(), ..Item::default() });
            }
            "response.output_item.done" => {
                let open = self.open(text(&item["type"]), event);
                (open.json, open.done) = (item.clone(), true);
            }
            "response.output_text.delta" | "response.refusal.delta" if !piece.is_empty() => {
                self.open("message", event).streamed.push_str(piece);
                deltas.push(piece.to_owned());
            }
            "response.function_call_arguments.delta" => {
                self.open("function_call", event).streamed.push_str(piece);
            }
            "response.function_call_arguments.done" if event["arguments"].is_string() => {
                self.open("function_call", event).streamed = text(&event["arguments"]).to_owned();
            }
            "response.completed" | "response.done" | "response.incomplete" | "response.failed" => {
                self.complete(kind, &event["response"])?;
            }
            _ if event["output"].is_array() => self.complete(kind, event)?,
            _ => {}
        }
        Ok(self.stop.is_some())
    }

    fn blocks(&self) -> usize {
        self.items.len()
    }

    fn finish(self: Box<Self>) -> Option<Decoded> {
        let mut parts = self.items.iter().flat_map(|item| list(&item.json["content"]));
        let refused = parts.any(|part| part["type"] == "refusal");
        let stop = self.stop.map(|stop| if refused { Stop::Refused } else { stop })?;
        let reasoned = self.items.iter().any(Item::is_encrypted);
        let blocks = self.items.into_iter().filter_map(|item| item.into_block(stop, reasoned));
        Some(Decoded { reply: ModelReply::new(blocks, stop), usage: self.usage })
    }
}

impl Item {
    /// Until an item is done, its encrypted content may be partial.
    fn is_encrypted(&self) -> bool {
        self.done && !text(&self.json["encrypted_content"]).is_empty()
    }

    fn into_block(self, stop: Stop, reasoned: bool) -> Option<Block> {
        let json = &self.json;
        let texts = |member: &str| -> Vec<&str> {
            let parts = list(&json[member]).iter();
            parts.filter_map(|part| part["text"].as_str().or(part["refusal"].as_str())).collect()
        };
        let or_streamed =
            |whole: String| if whole.is_empty() { self.streamed.clone() } else { whole };
        // Ids matter only as what a reasoning item is tied to.
        let mut seal: Map<_, _> = ["phase", "encrypted_content"]
            .into_iter()
            .chain(reasoned.then_some("id"))
            .filter(|name| json[name].is_string())
            .map(|name| (name.to_owned(), json[name].clone()))
            .collect();
        let part = match text(&json["type"]) {
            "message" => Part::Text(or_streamed(texts("content").concat())),
            "function_call" => {
                let id = json["call_id"].as_str().unwrap_or(text(&json["id"]));
                let arguments = or_streamed(arguments_text(&json["arguments"]));
                Part::call(id, text(&json["name"]), &arguments, stop)
            }
            "reasoning" if self.is_encrypted() => {
                let summary = texts("summary");
                seal.insert(
                    SUMMARY_LENGTHS.into(),
                    summary.iter().map(|part| part.len()).collect(),
                );
                Part::Reasoning(summary.join(SUMMARY_SEPARATOR))
            }
            "reasoning" => {
                let all = [texts("summary"), texts("content")].concat().join(SUMMARY_SEPARATOR);
                return Some(Part::Reasoning(all).plain());
            }
            _ => return None,
        };
        Some(if seal.is_empty() { part.plain() } else { part.sealed(seal.into()) })
    }
}
