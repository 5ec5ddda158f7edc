//! Chat Completions, as OpenAI and the many servers that imitate it speak it.

use moorline_backend::{Image, ToolOutput, Usage, UserMessage};
use serde_json::{Value, json};

use super::decoder::{Decoded, Decoder};
use super::{
    EncodedMessages, RequestOptions, WireVariant, arguments_text, cache_marker, data_url, list,
    openai_usage, text,
};
use super::{valid_arguments, valid_name};
use crate::failure::Failure;
use crate::provider::Wire;
use crate::reply::{Block, ModelReply, Part, Stop};

const REASONING_CONTENT: &str = "reasoning_content";
const REASONING_FIELDS: [&str; 2] = [REASONING_CONTENT, "reasoning"];
/// Goes between two messages of the user, which some models' templates refuse to see in a row.
const ACKNOWLEDGEMENT: &str = "Understood.";
/// A tool's message holds only text, so its pictures follow in one from the user.
const IMAGE_CAPTION: &str =
    "<system-reminder>These pictures belong to the tool results above, in order.</system-reminder>";

/// Whether the reply came with the field that DeepSeek then wants back on every reply.
pub(crate) fn uses_reasoning_content(reply: &ModelReply) -> bool {
    reply.wire == Some(Wire::Chat) && reply.blocks.iter().any(|b| b.seal == REASONING_CONTENT)
}

pub(super) fn members(
    variant: WireVariant,
    options: RequestOptions,
    opening: &mut EncodedMessages,
) -> Value {
    if !options.system.trim().is_empty() {
        let mut content = content(variant, &[], options.system);
        if variant.cache_markers {
            content[0]["cache_control"] = cache_marker();
        }
        opening.push(json!({"role": "system", "content": content}));
    }
    let mut members = json!({"stream_options": {"include_usage": true}});
    // Beside tools the schema is only in the system prompt: local servers turn a response format
    // into a grammar that forbids every call.
    if options.tools.is_empty()
        && let Some(schema) = options.schema.filter(|schema| schema["type"] == "object")
    {
        members["response_format"] =
            json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
    }
    if let Some(effort) = options.effort {
        members["reasoning_effort"] = effort.into();
    }
    if let Some(limit) = options.max_output_tokens {
        members["max_completion_tokens"] = limit.into();
    }
    members
}

/// Plain text where that will do, since not every server takes a list of parts.
fn content(variant: WireVariant, images: &[Image], text: &str) -> Value {
    if images.is_empty() && !variant.cache_markers {
        return text.into();
    }
    let text = if variant.cache_markers && text.trim().is_empty() { "(no text)" } else { text };
    let images = images.iter();
    let images =
        images.map(|image| json!({"type": "image_url", "image_url": {"url": data_url(image)}}));
    images.chain([json!({"type": "text", "text": text})]).collect()
}

fn assistant(variant: WireVariant, text: &str) -> Value {
    let mut message = json!({"role": "assistant", "content": text});
    if variant.reasoning_content {
        message[REASONING_CONTENT] = "".into();
    }
    message
}

// Here and for a tool's message the content is written last, where a cache marker can be added.
pub(super) fn encode_user(
    variant: WireVariant,
    message: &UserMessage,
    items: &mut EncodedMessages,
) {
    if items.ends_with_user {
        items.push(assistant(variant, ACKNOWLEDGEMENT));
    }
    let content = content(variant, &message.images, &message.text);
    items.push(format_args!(r#"{{"role":"user","content":{content}}}"#));
    items.ends_with_user = true;
}

pub(super) fn encode_step(
    variant: WireVariant,
    reply: &ModelReply,
    outputs: &[ToolOutput],
    items: &mut EncodedMessages,
) {
    let mut message = assistant(variant, &reply.text());
    let mut calls = Vec::new();
    for Block { part, seal } in &reply.blocks {
        match part {
            Part::Call(call) => {
                let arguments = valid_arguments(call).to_string();
                let function = json!({"name": valid_name(call), "arguments": arguments});
                let mut call = json!({"id": call.id, "type": "function", "function": function});
                if !seal.is_null() {
                    call["extra_content"] = seal.clone();
                }
                calls.push(call);
            }
            // The seal is the name of the field that the text came in, or the list of details.
            Part::Reasoning(reasoning) => match seal {
                Value::String(field) => message[field] = reasoning.as_str().into(),
                Value::Array(_) => message["reasoning_details"] = seal.clone(),
                _ => {}
            },
            Part::Text(_) => {}
        }
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
        if message["content"] == "" {
            message["content"] = Value::Null;
        }
    }
    items.push(message);
    for (call, output) in reply.calls().zip(outputs) {
        let (id, content) = (json!(call.id), content(variant, &[], &output.text));
        items.push(format_args!(r#"{{"role":"tool","tool_call_id":{id},"content":{content}}}"#));
    }
    let mut pictures = UserMessage::new(IMAGE_CAPTION);
    pictures.images.extend(outputs.iter().flat_map(|output| &output.images).cloned());
    if !pictures.images.is_empty() {
        encode_user(variant, &pictures, items);
    }
}

/// A reply as far as it has been read.
#[derive(Default)]
pub(super) struct PartialReply {
    text: String,
    reasoning: String,
    reasoning_field: &'static str,
    /// OpenRouter's `reasoning_details`, with their fragments joined.
    details: Vec<Value>,
    calls: Vec<PartialCall>,
    usage: Usage,
    saw_choice: bool,
    promises_call: bool,
    refused: bool,
    stop: Option<Stop>,
}

#[derive(Default)]
struct PartialCall {
    index: Option<u64>,
    id: String,
    name: String,
    arguments: String,
    extra: Value,
}

impl PartialCall {
    fn has_whole_arguments(&self) -> bool {
        self.arguments.trim_end().ends_with('}')
            && serde_json::from_str::<serde::de::IgnoredAny>(&self.arguments).is_ok()
    }
}

impl PartialReply {
    /// The call that a fragment continues. Servers omit or repeat both the index and the id, so
    /// neither decides alone.
    fn continued(&self, index: Option<u64>, id: &str, name: &str, piece: &str) -> Option<usize> {
        let same_index =
            |call: &PartialCall| index.is_none() || call.index.is_none() || call.index == index;
        let same_id = |call: &PartialCall| id.is_empty() || call.id.is_empty() || call.id == id;
        let found = self.calls.iter().rposition(|call| same_index(call) && same_id(call));
        if name.is_empty() {
            // Only a name opens a call, so a fresh id or a wrong index still continues one.
            return found
                .or_else(|| self.calls.iter().rposition(|call| !id.is_empty() && call.id == id))
                .or_else(|| self.calls.iter().rposition(same_index));
        }
        found.filter(|at| {
            let call = &self.calls[*at];
            // Under its own id, a call may replace its placeholder arguments or be sent twice.
            let restated = !id.is_empty() && (call.arguments == "{}" || call.arguments == piece);
            let starts_over = piece.starts_with('{') || (piece.is_empty() && id.is_empty());
            let is_another = starts_over && !restated && call.has_whole_arguments();
            call.name.is_empty() || (call.name == name && !is_another)
        })
    }

    fn fragment(&mut self, fragment: &Value, whole: bool) {
        let (index, id) = (fragment["index"].as_u64(), text(&fragment["id"]));
        let name = text(&fragment["function"]["name"]);
        let piece = arguments_text(&fragment["function"]["arguments"]);
        let at = match self.continued(index, id, name, &piece).filter(|_| !whole) {
            Some(at) => at,
            None if id.is_empty() && name.is_empty() && piece.is_empty() => return,
            None => {
                self.calls.push(PartialCall { index, ..PartialCall::default() });
                self.calls.len() - 1
            }
        };
        let call = &mut self.calls[at];
        for (known, given) in [(&mut call.id, id), (&mut call.name, name)] {
            if known.is_empty() {
                known.push_str(given);
            }
        }
        if piece.starts_with('{') && call.has_whole_arguments() {
            // A placeholder, or the same arguments again, came first; or a second call did, with
            // nothing to tell it apart but its arguments.
            if call.arguments != "{}" && call.arguments != piece {
                let (name, arguments) = (call.name.clone(), piece);
                return self.calls.push(PartialCall {
                    index,
                    name,
                    arguments,
                    ..PartialCall::default()
                });
            }
            call.arguments.clear();
        }
        call.arguments.push_str(&piece);
        if fragment["extra_content"].is_object() {
            call.extra = fragment["extra_content"].clone();
        }
    }

    /// Adds a fragment of `reasoning_details`. Readable reasoning comes in pieces, and its signature in the last of
    /// them.
    fn detail(&mut self, fragment: &Value) {
        let Some(members) = fragment.as_object() else { return };
        let open = self.details.last_mut().filter(|open| {
            let same = ["type", "index"].iter().all(|name| open[name] == fragment[name]);
            same && open["data"].is_null() && text(&open["signature"]).is_empty()
        });
        let Some(open) = open else { return self.details.push(fragment.clone()) };
        for (name, value) in members.iter().filter(|(_, value)| !value.is_null()) {
            match (name.as_str(), &mut open[name]) {
                ("text" | "summary", Value::String(so_far)) => so_far.push_str(text(value)),
                (_, known) => *known = value.clone(),
            }
        }
    }

    fn delta(&mut self, delta: &Value, whole: bool, deltas: &mut Vec<String>) {
        let parts = list(&delta["content"]).iter().map(|part| &part["text"]);
        for piece in parts.chain([&delta["content"], &delta["refusal"]]).map(text) {
            if !piece.is_empty() {
                self.text.push_str(piece);
                deltas.push(piece.to_owned());
            }
        }
        self.refused |= !text(&delta["refusal"]).is_empty();
        if let Some(field) = REASONING_FIELDS.into_iter().find(|f| !text(&delta[f]).is_empty()) {
            self.reasoning.push_str(text(&delta[field]));
            self.reasoning_field = field;
        }
        for detail in list(&delta["reasoning_details"]) {
            self.detail(detail);
        }
        for fragment in list(&delta["tool_calls"]) {
            self.fragment(fragment, whole);
        }
    }
}

/// Whether a finish reason means that the model ended its reply normally. Servers have many words for that, and any
/// other may mean that it was cut off.
fn is_ordinary_stop(reason: &str) -> bool {
    const WORDS: [&str; 10] =
        ["", "null", "stop", "eos", "end", "tool", "function", "complete", "completed", "finished"];
    let first_word = reason.split(['_', '-', ' ']).next().unwrap_or_default();
    WORDS.iter().any(|word| word.eq_ignore_ascii_case(first_word))
}

/// The abnormal stop that a finish reason names, if any. It is matched anywhere in the text, since relays pass on their
/// upstream's word or put it after their own.
fn unusual_stop(reason: &str) -> Option<Stop> {
    let reason = reason.to_ascii_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| reason.contains(word));
    if says(&["malformed", "unexpected_tool_call"]) {
        Some(Stop::MalformedCall)
    } else if says(&["length", "max_tokens", "max_output_tokens", "context_window"]) {
        Some(Stop::OutOfTokens)
    } else {
        let refusals = [
            "filter",
            "refusal",
            "safety",
            "prohibited",
            "recitation",
            "blocklist",
            "sensitive",
            "spii",
        ];
        says(&refusals).then_some(Stop::Refused)
    }
}

impl Decoder for PartialReply {
    fn event(&mut self, _: &str, chunk: &Value, deltas: &mut Vec<String>) -> Result<bool, Failure> {
        if let Some(usage) = chunk.get("usage").filter(|usage| usage["prompt_tokens"].is_u64()) {
            let details = &usage["prompt_tokens_details"];
            self.usage =
                openai_usage(&usage["prompt_tokens"], details, &usage["completion_tokens"]);
        }
        let Some(choice) = list(&chunk["choices"]).first() else { return Ok(false) };
        // A server that streamed the reply may repeat it whole at the end.
        let whole = !self.saw_choice && choice["delta"].is_null() && choice["message"].is_object();
        self.saw_choice = true;
        self.delta(&choice[if whole { "message" } else { "delta" }], whole, deltas);
        self.promises_call |= choice["finish_reason"] == "tool_calls";
        self.stop = match text(&choice["finish_reason"]) {
            "error" if text(&choice["native_finish_reason"]).contains("MALFORMED") => {
                Some(Stop::MalformedCall)
            }
            reason if reason == "error" || choice["error"].is_object() => {
                return Err(Failure::from_event(choice));
            }
            "insufficient_system_resource" | "abort" => {
                return Err(Failure::transient("the provider gave up in the middle of its reply"));
            }
            "" if !whole => self.stop,
            reason if unusual_stop(reason).is_none() && !is_ordinary_stop(reason) => {
                return Err(Failure::transient(format!("the reply ended as {reason}")));
            }
            reason => unusual_stop(reason)
                .or_else(|| unusual_stop(text(&choice["native_finish_reason"])))
                .or(self.stop)
                .or(Some(Stop::Finished)),
        };
        Ok(false)
    }

    fn done_marker(&mut self) {
        self.stop = self.stop.or(self.saw_choice.then_some(Stop::Finished));
    }

    fn blocks(&self) -> usize {
        self.calls.len() + self.details.len()
    }

    fn finish(self: Box<Self>) -> Option<Decoded> {
        let stop = match self.stop? {
            _ if self.refused => Stop::Refused,
            Stop::Finished if self.promises_call && self.calls.is_empty() => Stop::MalformedCall,
            stop => stop,
        };
        // Servers that use the other field want it back only with calls.
        let owed = !self.calls.is_empty() || self.reasoning_field == REASONING_CONTENT;
        let field = (owed && !self.reasoning.is_empty()).then_some(self.reasoning_field);
        let is_sealed = |d: &Value| d["data"].is_string() || !text(&d["signature"]).is_empty();
        let details = self.details.iter().any(is_sealed).then_some(self.details);
        let opening = [
            Part::Reasoning(self.reasoning).sealed(field.into()),
            Part::Reasoning(String::new()).sealed(details.into()),
            Part::Text(self.text).plain(),
        ];
        let calls = self.calls.into_iter();
        let calls = calls.map(|c| Part::call(&c.id, &c.name, &c.arguments, stop).sealed(c.extra));
        Some(Decoded {
            reply: ModelReply::new(opening.into_iter().chain(calls), stop),
            usage: self.usage,
        })
    }
}
