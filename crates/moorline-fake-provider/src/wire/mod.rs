//! The wires. Each module reads requests into the neutral view, checks them, and renders replies.

mod anthropic;
mod binding;
mod chat;
mod gemini;
mod responses;
mod tools;

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::response::{Events, Response};
use crate::seal::Seals;
use crate::{ApiError, Conversation, Fault, Image, Reply, Request, Usage};

pub(crate) use anthropic::check_version as check_anthropic_version;
pub(crate) use responses::{LITE_MODEL, codex_objection};

/// A provider's HTTP protocol.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Wire {
    /// OpenAI Chat Completions.
    Chat,
    /// OpenAI Responses.
    Responses,
    /// Anthropic Messages.
    Anthropic,
    /// The variant of Responses behind a ChatGPT sign-in.
    Codex,
    /// Gemini `generateContent`.
    Gemini,
}

impl Wire {
    pub(crate) fn read(self, request: &Request) -> Conversation {
        let mut seen = Conversation { model: request.model().into(), ..Conversation::default() };
        match self {
            Self::Chat => chat::read(request.json(), &mut seen),
            Self::Responses | Self::Codex => responses::read(request.json(), &mut seen),
            Self::Anthropic => anthropic::read(request.json(), &mut seen),
            Self::Gemini => gemini::read(request.json(), &mut seen),
        }
        seen
    }

    /// Refuses what the real provider would.
    pub(crate) fn check(self, request: &Request, seals: &Seals) -> Result<(), ApiError> {
        let body = request.json();
        require(body.is_object(), "body", "The request body is not a JSON object.")?;
        require(!request.model().is_empty(), "model", "model: this field is required.")?;
        match self {
            Self::Chat => chat::check(body, seals),
            Self::Responses | Self::Codex => responses::check(body, seals),
            Self::Anthropic => anthropic::check(request, seals),
            Self::Gemini => gemini::check(body, seals),
        }
    }
}

/// Everything that goes into rendering one reply.
pub(crate) struct Rendering<'a> {
    pub(crate) wire: Wire,
    pub(crate) request: &'a Request,
    pub(crate) reply: &'a Reply,
    pub(crate) seals: &'a Seals,
    /// Makes this reply's ids unique.
    pub(crate) tag: String,
}

impl Rendering<'_> {
    pub(crate) fn render(&self) -> Response {
        let reply = self.reply;
        let mut response = match self.raw() {
            Some(raw) => {
                self.seals.note_raw(&raw.body);
                raw
            }
            None => {
                let name = if self.wire == Wire::Anthropic { "request-id" } else { "x-request-id" };
                let response = self.failure().unwrap_or_else(|| self.success());
                response.header(name, format!("req_{}", self.tag))
            }
        };
        for (name, value) in &reply.headers {
            response = response.header(name, value);
        }
        if reply.has(Fault::NoContentType) {
            response = response.without("content-type");
        }
        if reply.has(Fault::ByteOrderMark) {
            response.body.splice(..0, "\u{feff}".bytes());
            for end in &mut response.event_ends {
                *end += '\u{feff}'.len_utf8();
            }
        }
        let mut length = response.body.len();
        for fault in &reply.faults {
            length = length.min(match fault {
                Fault::EndAfter(events) => response.offset_after(*events),
                Fault::NoFinalBlankLine => response.body.trim_ascii_end().len(),
                _ => length,
            });
        }
        response.body.truncate(length);
        for end in &mut response.event_ends {
            *end = length.min(*end);
        }
        response
    }

    fn raw(&self) -> Option<Response> {
        let Reply { events, status, json, body, .. } = self.reply;
        let code = status.unwrap_or(200);
        if let Some(list) = events {
            let mut events = Events::new(self.reply);
            for event in list {
                match event {
                    Value::String(verbatim) => events.push("", verbatim),
                    event => events.typed(event),
                }
            }
            Some(Response { status: code, ..events.into_response() })
        } else if let Some(json) = json {
            Some(Response::json(code, json))
        } else {
            (body.is_some() || status.is_some())
                .then(|| Response::bytes(code, body.clone().unwrap_or_default()))
        }
    }

    /// The response for an error that takes the place of the content.
    fn failure(&self) -> Option<Response> {
        let reply = self.reply;
        let form = [Fault::RetryAfterSeconds, Fault::RetryAfterMs, Fault::RetryAfterDate]
            .into_iter()
            .find(|form| reply.has(*form));
        let error = reply.error.clone().or_else(|| form.map(|_| ApiError::rate_limit()))?;
        if reply.has(Fault::ErrorAfter200) {
            return None;
        }
        let response = Response::error(self.wire, &error);
        let Some(seconds) = error.retry_after.or(form.map(|_| 1.0)) else { return Some(response) };
        Some(match form {
            Some(Fault::RetryAfterMs) => {
                response.header("retry-after-ms", (seconds * 1000.0).round().to_string())
            }
            Some(Fault::RetryAfterDate) => {
                let then = SystemTime::now() + Duration::from_secs_f64(seconds.clamp(0.0, 1e9));
                response.header("retry-after", httpdate::fmt_http_date(then))
            }
            _ => response.header("retry-after", seconds.to_string()),
        })
    }

    fn success(&self) -> Response {
        if !self.request.wants_stream() || self.reply.has(Fault::JsonBody) {
            let body = match (self.late_error(), self.wire) {
                (Some(error), wire) => error.envelope(wire),
                (None, Wire::Chat) => chat::plain(self),
                (None, Wire::Responses | Wire::Codex) => responses::plain(self),
                (None, Wire::Anthropic) => anthropic::plain(self),
                (None, Wire::Gemini) => gemini::plain(self),
            };
            return Response::json(200, &body);
        }
        let mut events = Events::new(self.reply);
        match self.wire {
            Wire::Chat => chat::stream(self, &mut events),
            Wire::Responses | Wire::Codex => responses::stream(self, &mut events),
            Wire::Anthropic => anthropic::stream(self, &mut events),
            Wire::Gemini => gemini::stream(self, &mut events),
        }
        let response = events.into_response();
        if self.wire == Wire::Codex { response.without("content-type") } else { response }
    }

    fn late_error(&self) -> Option<ApiError> {
        let error = || self.reply.error.clone().unwrap_or_else(ApiError::overloaded);
        self.reply.has(Fault::ErrorAfter200).then(error)
    }

    fn call_id(&self, prefix: &str, index: usize) -> String {
        let given = self.reply.tool_calls[index].id.clone();
        given.unwrap_or_else(|| format!("{prefix}_{}_{index}", self.tag))
    }

    fn usage(&self) -> Usage {
        let reply = self.reply;
        reply.usage.unwrap_or_else(|| {
            let text = reply.pieces().iter().chain(&reply.reasoning).map(String::len);
            let calls = reply.tool_calls.iter().map(|call| call.arguments_text().len());
            Usage::new(tokens(self.request.body().len()), tokens(text.chain(calls).sum()))
        })
    }
}

pub(crate) fn tokens(bytes: usize) -> u32 {
    u32::try_from(bytes.div_ceil(4).max(1)).unwrap_or(u32::MAX)
}

/// Splits text in two, so that no client can take one fragment for the whole.
fn halves(text: &str) -> [&str; 2] {
    text.split_at(text.floor_char_boundary(text.len() / 2)).into()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The text and images of content that is a string or a list of blocks, on any wire.
fn content(content: &Value) -> (Vec<&str>, Vec<Image>) {
    let (mut texts, mut images) = (Vec::from_iter(content.as_str()), Vec::new());
    for block in list(content) {
        let (source, inline) = (&block["source"], &block["inlineData"]);
        let url = block["image_url"].as_str().or(block["image_url"]["url"].as_str());
        if let Some(text) = block["text"].as_str().filter(|_| block["thought"] != true) {
            texts.push(text);
        } else if let Some(url) = url.or(source["url"].as_str()) {
            images.push(Image::from_url(url));
        } else if block["type"] == "image" {
            images.push(Image::new(text(&source["media_type"]), text(&source["data"])));
        } else if inline.is_object() {
            images.push(Image::new(text(&inline["mimeType"]), text(&inline["data"])));
        }
    }
    (texts, images)
}

/// The version in a model's name: (4, 5) in `claude-haiku-4-5-20251001`, (5, 6) in `gpt-5.6-sol`.
fn generation(model: &str, family: &str) -> Option<(u32, u32)> {
    let words = model.strip_prefix(family)?.split(['-', '.']);
    let mut numbers = words.filter(|word| word.len() <= 2).filter_map(|word| word.parse().ok());
    Some((numbers.next()?, numbers.next().unwrap_or(0)))
}

fn is_identifier(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_' || b == b'-')
}

fn check_tool_name(name: &Value, param: impl std::fmt::Display) -> Result<(), ApiError> {
    if is_identifier(text(name)) && text(name).len() <= 64 {
        return Ok(());
    }
    let message = format!("{param}: {name} does not match ^[A-Za-z0-9_-]{{1,64}}$.");
    Err(ApiError::invalid(param.to_string(), message))
}

fn require(holds: bool, param: &str, message: &str) -> Result<(), ApiError> {
    if holds { Ok(()) } else { Err(ApiError::invalid(param, message)) }
}
