//! The providers' wire formats. Each has a module that encodes messages, builds a request and decodes a reply.

mod anthropic;
mod chat;
mod decoder;
#[cfg(test)]
mod properties;
mod reader;
mod responses;
mod tools;

use moorline_backend::{Image, ToolCall, ToolDefinition, ToolOutput, Usage, UserMessage};
use serde_json::{Value, json};

use crate::provider::Wire;
use crate::reply::ModelReply;

pub(crate) use chat::uses_reasoning_content;
pub(crate) use decoder::Decoded;
pub(crate) use reader::Reader;

pub(crate) const MAX_NAME_BYTES: usize = 64;
/// How a message that can take a cache marker ends: its last block, its content, itself.
const MESSAGE_END: &str = "}]}";

/// The members of a JSON array of messages, already serialised.
#[derive(Default)]
pub(crate) struct EncodedMessages {
    json: String,
    ends_with_user: bool,
}

impl EncodedMessages {
    fn push(&mut self, item: impl ToString) {
        if !self.json.is_empty() {
            self.json.push(',');
        }
        self.json.push_str(&item.to_string());
        self.ends_with_user = false;
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.json
    }
}

/// A wire, and the variations on it that change how a message is written.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct WireVariant {
    pub(crate) wire: Wire,
    /// Codex: the model takes its tools and instructions as the first items of its input.
    pub(crate) lite: bool,
    /// Chat: every reply must carry `reasoning_content`, even an empty one.
    pub(crate) reasoning_content: bool,
    /// The provider caches only up to a marker.
    cache_markers: bool,
}

/// Everything in a request but its messages.
#[derive(Clone, Copy)]
pub(crate) struct RequestOptions<'a> {
    pub(crate) model: &'a str,
    pub(crate) system: &'a str,
    pub(crate) tools: &'a [ToolDefinition],
    pub(crate) effort: Option<&'a str>,
    pub(crate) reasoning_summary: bool,
    pub(crate) schema: Option<&'a Value>,
    pub(crate) max_output_tokens: Option<u32>,
}

/// A request body up to where its messages go.
pub(crate) struct Preamble {
    variant: WireVariant,
    json: String,
}

impl Preamble {
    pub(crate) fn new(variant: WireVariant, options: RequestOptions) -> Self {
        let mut opening = EncodedMessages::default();
        let (mut members, list) = match variant.wire {
            Wire::Chat => (chat::members(variant, options, &mut opening), "messages"),
            Wire::Responses | Wire::Codex => {
                (responses::members(variant, options, &mut opening), "input")
            }
            Wire::Anthropic => (anthropic::members(options), "messages"),
        };
        members["model"] = options.model.into();
        members["stream"] = true.into();
        let mut json = members.to_string();
        json.pop();
        if !variant.lite
            && let Some(tools) = tools::encode(variant.wire, options.tools)
        {
            json.extend([r#","tools":"#, &tools]);
        }
        json.push_str(&format!(r#","{list}":["#));
        if !opening.json.is_empty() {
            json.extend([&opening.json, ","]);
        }
        Self { variant, json }
    }

    pub(crate) fn len(&self) -> usize {
        self.json.len()
    }

    /// `cache_key` steers the requests of one conversation to the same cache.
    pub(crate) fn body(&self, messages: &EncodedMessages, cache_key: Option<u64>) -> String {
        let mut body = String::with_capacity(self.json.len() + messages.json.len() + 64);
        body.extend([self.json.as_str(), &messages.json]);
        // The marker moves with each request, so it cannot be part of what is encoded once.
        if self.variant.cache_markers && body.ends_with(MESSAGE_END) {
            let marker = format!(r#","cache_control":{}"#, cache_marker());
            body.insert_str(body.len() - MESSAGE_END.len(), &marker);
        }
        match (self.variant.wire, cache_key) {
            (Wire::Responses | Wire::Codex, Some(key)) => {
                body + &format!(r#"],"prompt_cache_key":"{key:016x}"}}"#)
            }
            _ => body + "]}",
        }
    }
}

impl Wire {
    /// The limit on output that a request names, if any.
    pub(crate) fn output_limit(self, chosen: Option<u32>, effort: Option<&str>) -> Option<u32> {
        match self {
            Self::Anthropic => Some(anthropic::max_tokens(chosen, effort)),
            Self::Codex => None,
            Self::Chat | Self::Responses => chosen,
        }
    }
}

impl WireVariant {
    pub(crate) fn new(wire: Wire, model: &str) -> Self {
        // This is how OpenRouter and gateways like it name Anthropic's models.
        let relayed = wire == Wire::Chat && model.starts_with("anthropic/");
        let cache_markers = wire == Wire::Anthropic || relayed;
        Self { wire, lite: false, reasoning_content: false, cache_markers }
    }

    pub(crate) fn encode_user(self, message: &UserMessage, items: &mut EncodedMessages) {
        match self.wire {
            Wire::Chat => chat::encode_user(self, message, items),
            Wire::Responses | Wire::Codex => responses::encode_user(self, message, items),
            Wire::Anthropic => anthropic::encode_user(message, items),
        }
    }

    /// The seals of `reply` must be of this wire.
    pub(crate) fn encode_step(
        self,
        reply: &ModelReply,
        outputs: &[ToolOutput],
        items: &mut EncodedMessages,
    ) {
        match self.wire {
            _ if !reply.goes_back() => {}
            Wire::Chat => chat::encode_step(self, reply, outputs, items),
            Wire::Responses | Wire::Codex => responses::encode_step(self, reply, outputs, items),
            Wire::Anthropic => anthropic::encode_step(reply, outputs, items),
        }
        if let Some(correction) = &reply.correction {
            self.encode_user(&UserMessage::new(correction.text()), items);
        }
    }
}

/// Whether this is one of Anthropic's models, on whichever wire it is reached.
pub(crate) fn is_claude(model: &str) -> bool {
    model.to_ascii_lowercase().contains("claude")
}

fn cache_marker() -> Value {
    json!({"type": "ephemeral"})
}

pub(crate) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-'
}

/// The call's name in a form that providers accept back, whatever the model made up.
fn valid_name(call: &ToolCall) -> String {
    let bytes = call.name.bytes().take(MAX_NAME_BYTES);
    let name: String =
        bytes.map(|byte| if is_name_byte(byte) { byte.into() } else { '_' }).collect();
    if name.is_empty() { "unnamed".into() } else { name }
}

/// The call's arguments as an object, since providers refuse anything else in the history.
fn valid_arguments(call: &ToolCall) -> Value {
    match &call.arguments {
        Value::Object(_) => call.arguments.clone(),
        other => json!({"invalid_arguments": other}),
    }
}

fn data_url(image: &Image) -> String {
    format!("data:{};base64,{}", image.media_type, image.base64)
}

/// Usage from the OpenAI wires, whose input count includes the cached tokens.
fn openai_usage(input: &Value, details: &Value, output: &Value) -> Usage {
    let (read, written) = (count(&details["cached_tokens"]), count(&details["cache_write_tokens"]));
    let uncached = count(input).saturating_sub(read).saturating_sub(written);
    Usage::new(uncached, count(output)).with_cache(read, written)
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Arguments should be JSON text, but some servers send the object itself.
fn arguments_text(arguments: &Value) -> String {
    match arguments {
        Value::Null | Value::String(_) => text(arguments).to_owned(),
        other => other.to_string(),
    }
}
