//! Chat Completions, as OpenAI and the many servers that imitate it speak it.

use moorline_backend::{ToolOutput, Usage, UserMessage};
use serde_json::{Value, json};

use super::reader::{Decoded, Decoder};
use super::{Items, Options, arguments_text, data_url, list, openai_usage, text};
use super::{valid_arguments, valid_name};
use crate::failure::Failure;
use crate::said::{Block, Part, Said, Stop};

const REASONING_FIELDS: [&str; 2] = ["reasoning_content", "reasoning"];

pub(super) fn members(options: Options) -> Value {
    let mut members = json!({"stream_options": {"include_usage": true}});
    let tools = options.tools.iter().map(|tool| {
        let function =
            json!({"name": tool.name, "description": tool.description, "parameters": tool.parameters});
        json!({"type": "function", "function": function})
    });
    // Beside tools the schema is only in the system prompt: local servers turn a response format
    // into a grammar that forbids every call.
    if !options.tools.is_empty() {
        members["tools"] = tools.collect();
    } else if let Some(schema) = options.schema.filter(|schema| schema["type"] == "object") {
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

pub(super) fn encode_user(message: &UserMessage, items: &mut Items) {
    let images = message.images.iter();
    let images =
        images.map(|image| json!({"type": "image_url", "image_url": {"url": data_url(image)}}));
    let content: Value = match message.images.is_empty() {
        true => message.text.as_str().into(),
        false => images.chain([json!({"type": "text", "text": message.text})]).collect(),
    };
    items.push(json!({"role": "user", "content": content}));
}

pub(super) fn encode_step(said: &Said, outputs: &[ToolOutput], items: &mut Items) {
    let mut message = json!({"role": "assistant", "content": said.text()});
    let mut calls = Vec::new();
    for Block { part, seal } in &said.blocks {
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
            // The seal is the name of the field that the text came in, or encrypted details.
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
    for (call, output) in said.calls().zip(outputs) {
        items.push(json!({"role": "tool", "tool_call_id": call.id, "content": output.text}));
    }
}

#[derive(Default)]
pub(super) struct Incoming {
    text: String,
    reasoning: String,
    reasoning_field: &'static str,
    encrypted: Vec<Value>,
    calls: Vec<Call>,
    usage: Usage,
    saw_choice: bool,
    refused: bool,
    stop: Option<Stop>,
}

#[derive(Default)]
struct Call {
    index: Option<u64>,
    id: String,
    name: String,
    arguments: String,
    extra: Value,
}

impl Call {
    fn has_whole_arguments(&self) -> bool {
        self.arguments.trim_end().ends_with('}')
            && serde_json::from_str::<serde::de::IgnoredAny>(&self.arguments).is_ok()
    }
}

impl Incoming {
    /// The call that a fragment continues. Servers omit or repeat both the index and the id, so
    /// neither decides alone.
    fn continued(&self, index: Option<u64>, id: &str, name: &str, piece: &str) -> Option<usize> {
        let same_index =
            |call: &Call| index.is_none() || call.index.is_none() || call.index == index;
        let same_id = |call: &Call| id.is_empty() || call.id.is_empty() || call.id == id;
        let found = self.calls.iter().rposition(|call| same_index(call) && same_id(call));
        if name.is_empty() {
            // Only a name opens a call, so a fresh id or a wrong index still continues one.
            return found
                .or_else(|| self.calls.iter().rposition(|call| !id.is_empty() && call.id == id))
                .or_else(|| self.calls.iter().rposition(same_index));
        }
        found.filter(|at| {
            let call = &self.calls[*at];
            // Under its own id, a call may replace a placeholder or be said twice.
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
                self.calls.push(Call { index, ..Call::default() });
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
                return self.calls.push(Call { index, name, arguments, ..Call::default() });
            }
            call.arguments.clear();
        }
        call.arguments.push_str(&piece);
        if fragment["extra_content"].is_object() {
            call.extra = fragment["extra_content"].clone();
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
        let details = list(&delta["reasoning_details"]).iter();
        self.encrypted.extend(details.filter(|detail| detail["data"].is_string()).cloned());
        list(&delta["tool_calls"]).iter().for_each(|fragment| self.fragment(fragment, whole));
    }
}

impl Decoder for Incoming {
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
        self.stop = match text(&choice["finish_reason"]) {
            reason if reason == "error" || choice["error"].is_object() => {
                return Err(Failure::from_event(choice));
            }
            "insufficient_system_resource" | "abort" => {
                return Err(Failure::transient("the provider gave up in the middle of its reply"));
            }
            "" if !whole => self.stop,
            "length" => Some(Stop::OutOfTokens),
            "content_filter" => Some(Stop::Refused),
            _ => self.stop.or(Some(Stop::Finished)),
        };
        Ok(false)
    }

    fn done_marker(&mut self) {
        self.stop = self.stop.or(self.saw_choice.then_some(Stop::Finished));
    }

    fn blocks(&self) -> usize {
        self.calls.len()
    }

    fn finish(self: Box<Self>) -> Option<Decoded> {
        let stop = self.stop.map(|stop| if self.refused { Stop::Refused } else { stop })?;
        // Reasoning goes back only with tool calls.
        let owed = !self.calls.is_empty();
        let field = (owed && !self.reasoning.is_empty()).then_some(self.reasoning_field);
        let encrypted = (owed && !self.encrypted.is_empty()).then_some(self.encrypted);
        let opening = [
            Part::Reasoning(self.reasoning).sealed(field.into()),
            Part::Reasoning(String::new()).sealed(encrypted.into()),
            Part::Text(self.text).plain(),
        ];
        let calls = self.calls.into_iter();
        let calls = calls.map(|c| Part::call(&c.id, &c.name, &c.arguments, stop).sealed(c.extra));
        Some(Decoded { said: Said::new(opening.into_iter().chain(calls), stop), usage: self.usage })
    }
}
