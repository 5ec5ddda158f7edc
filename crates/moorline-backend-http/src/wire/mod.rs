//! The wires. Each module encodes messages, builds a request and decodes a reply.

mod anthropic;
mod chat;
#[cfg(test)]
mod properties;
mod reader;
mod responses;

use moorline_backend::{Image, ToolCall, ToolDefinition, ToolOutput, Usage, UserMessage};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Provider;
use crate::said::Said;

pub(crate) use reader::{Decoded, Reader};

const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wire {
    Chat,
    Responses,
    Anthropic,
    Codex,
}

/// The members of a JSON array, already serialised.
#[derive(Default)]
pub(crate) struct Items(String);

impl Items {
    fn push(&mut self, item: impl ToString) {
        if !self.0.is_empty() {
            self.0.push(',');
        }
        self.0.push_str(&item.to_string());
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}

/// Everything in a request but its messages.
#[derive(Clone, Copy)]
pub(crate) struct Options<'a> {
    pub(crate) model: &'a str,
    pub(crate) system: &'a str,
    pub(crate) tools: &'a [ToolDefinition],
    pub(crate) effort: Option<&'a str>,
    pub(crate) schema: Option<&'a Value>,
    pub(crate) max_output_tokens: Option<u32>,
}

/// A request body up to where its messages go. It changes only when the tools do.
pub(crate) struct Preamble {
    wire: Wire,
    json: String,
}

impl Preamble {
    pub(crate) fn new(wire: Wire, options: Options) -> Self {
        let (mut members, list) = match wire {
            Wire::Chat => (chat::members(options), "messages"),
            Wire::Responses | Wire::Codex => (responses::members(wire, options), "input"),
            Wire::Anthropic => (anthropic::members(options), "messages"),
        };
        members["model"] = options.model.into();
        members["stream"] = true.into();
        let mut json = members.to_string();
        json.pop();
        json.push_str(&format!(r#","{list}":["#));
        if wire == Wire::Chat && !options.system.trim().is_empty() {
            json.push_str(&format!("{},", json!({"role": "system", "content": options.system})));
        }
        Self { wire, json }
    }

    pub(crate) fn body(&self, messages: &Items) -> String {
        let mut body = String::with_capacity(self.json.len() + messages.len() + 64);
        body.extend([self.json.as_str(), &messages.0]);
        if self.wire == Wire::Anthropic {
            anthropic::mark_for_caching(&mut body);
        }
        body + "]}"
    }
}

impl Wire {
    pub(crate) fn of(provider: Provider) -> Self {
        match provider {
            Provider::Chat => Self::Chat,
            Provider::OpenAi => Self::Responses,
            Provider::Anthropic => Self::Anthropic,
            Provider::Codex => Self::Codex,
        }
    }

    pub(crate) fn encode_user(self, message: &UserMessage, items: &mut Items) {
        match self {
            Self::Chat => chat::encode_user(message, items),
            Self::Responses | Self::Codex => responses::encode_user(message, items),
            Self::Anthropic => anthropic::encode_user(message, items),
        }
    }

    pub(crate) fn encode_step(self, said: &Said, outputs: &[ToolOutput], items: &mut Items) {
        // Providers refuse a reply that is blank or holds reasoning alone.
        if outputs.is_empty() && said.text().trim().is_empty() {
            return;
        }
        match self {
            Self::Chat => chat::encode_step(said, outputs, items),
            Self::Responses | Self::Codex => responses::encode_step(said, outputs, items),
            Self::Anthropic => anthropic::encode_step(said, outputs, items),
        }
    }
}

fn is_name_byte(byte: u8) -> bool {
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

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Arguments should be JSON text, but some servers send the object itself.
fn arguments_text(arguments: &Value) -> String {
    match arguments {
        Value::Null | Value::String(_) => text(arguments).to_owned(),
        other => other.to_string(),
    }
}
