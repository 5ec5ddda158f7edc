//! Responses as bytes, with the event boundaries that gates and faults need.

use std::fmt::{self, Write as _};
use std::io::Write as _;

use serde_json::Value;

use crate::{ApiError, Fault, Reply, Wire};

pub(crate) struct Response {
    pub(crate) status: u16,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: Vec<u8>,
    /// Where each event ends. With none, the body is sent with a `content-length`.
    pub(crate) event_ends: Vec<usize>,
}

impl Response {
    pub(crate) fn bytes(status: u16, body: Vec<u8>) -> Self {
        Self { status, headers: Vec::new(), body, event_ends: Vec::new() }
    }

    pub(crate) fn json(status: u16, body: &Value) -> Self {
        Self::bytes(status, body.to_string().into()).header("content-type", "application/json")
    }

    pub(crate) fn error(wire: Wire, error: &ApiError) -> Self {
        Self::json(error.status_on(wire), &error.envelope(wire))
    }

    pub(crate) fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self = self.without(name);
        self.headers.push((name.into(), value.into()));
        self
    }

    pub(crate) fn without(mut self, header: &str) -> Self {
        self.headers.retain(|(name, _)| !name.eq_ignore_ascii_case(header));
        self
    }

    pub(crate) fn is_stream(&self) -> bool {
        !self.event_ends.is_empty()
    }

    /// The offset in the body at which `events` events have been sent.
    pub(crate) fn offset_after(&self, events: usize) -> usize {
        let last = events.checked_sub(1);
        last.map_or(0, |last| self.event_ends.get(last).copied().unwrap_or(self.body.len()))
    }

    pub(crate) fn head(&self) -> Vec<u8> {
        let status = http::StatusCode::from_u16(self.status).ok();
        let reason = status.and_then(|status| status.canonical_reason()).unwrap_or("Unknown");
        let mut head = Vec::with_capacity(256);
        // Writing to memory cannot fail.
        let _ = write!(head, "HTTP/1.1 {} {reason}\r\n", self.status);
        for (name, value) in &self.headers {
            let _ = write!(head, "{name}: {value}\r\n");
        }
        let _ = match self.is_stream() {
            true => write!(head, "transfer-encoding: chunked\r\n\r\n"),
            false => write!(head, "content-length: {}\r\n\r\n", self.body.len()),
        };
        head
    }
}

/// Writes server-sent events, with the framing quirks that a reply asks for.
pub(crate) struct Events {
    text: String,
    ends: Vec<usize>,
    newline: &'static str,
    colon: &'static str,
    keep_alives: bool,
}

impl Events {
    pub(crate) fn new(reply: &Reply) -> Self {
        let newline = match (reply.has(Fault::Crlf), reply.has(Fault::BareCr)) {
            (true, _) => "\r\n",
            (_, true) => "\r",
            _ => "\n",
        };
        Self {
            text: String::with_capacity(8192),
            ends: Vec::with_capacity(32),
            newline,
            colon: if reply.has(Fault::NoSpace) { ":" } else { ": " },
            keep_alives: reply.has(Fault::KeepAlives),
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.ends.len()
    }

    /// Adds an event. An empty `name` means no `event:` line.
    pub(crate) fn push(&mut self, name: &str, data: impl fmt::Display) {
        let Self { text, newline, colon, .. } = self;
        if self.keep_alives {
            for line in [": waiting", "data:", "data: : ping"] {
                text.extend([line, newline, newline]);
            }
        }
        if !name.is_empty() {
            text.extend(["event", colon, name, newline]);
        }
        text.extend(["data", colon]);
        let _ = write!(text, "{data}");
        text.extend([*newline, newline]);
        self.ends.push(text.len());
    }

    /// Adds an event that is named after its `type`.
    pub(crate) fn typed(&mut self, event: &Value) {
        self.push(event["type"].as_str().unwrap_or_default(), event);
    }

    pub(crate) fn into_response(self) -> Response {
        Response { event_ends: self.ends, ..Response::bytes(200, self.text.into()) }
            .header("content-type", "text/event-stream")
    }
}

/// Shows text as a JSON string. Deltas are formatted with this, since building a `Value` for each
/// would take most of the server's time.
pub(crate) struct Quoted<'a>(pub(crate) &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.bytes().any(|byte| matches!(byte, ..0x20 | b'"' | b'\\')) {
            return f.write_str(&serde_json::to_string(self.0).map_err(|_| fmt::Error)?);
        }
        f.write_char('"')?;
        f.write_str(self.0)?;
        f.write_char('"')
    }
}
