//! From the bytes of a response to a reply. It does no I/O.

use std::borrow::Cow;

use moorline_backend::Usage;
use serde_json::Value;

use super::decoder::{Decoded, Decoder};
use super::{anthropic, chat, responses};
use crate::failure::{Failure, FailureKind};
use crate::provider::Wire;

use crate::sse::{Event, Framer};

const MAX_BODY_BYTES: usize = 256 << 20;
/// With more blocks than this in a reply, finding the one that a fragment belongs to gets slow.
const MAX_BLOCKS: usize = 4096;

/// Cuts a response body into events and feeds them to its wire's decoder.
pub(crate) struct Reader {
    framer: Framer,
    decoder: Box<dyn Decoder>,
    bytes_read: usize,
    saw_event: bool,
    over: bool,
    /// Answer text that the caller has not taken yet.
    pub(crate) deltas: Vec<String>,
}

impl Reader {
    pub(crate) fn new(wire: Wire) -> Self {
        let decoder: Box<dyn Decoder> = match wire {
            Wire::Chat => Box::<chat::PartialReply>::default(),
            Wire::Responses | Wire::Codex => Box::<responses::PartialReply>::default(),
            Wire::Anthropic => Box::<anthropic::PartialReply>::default(),
        };
        let framer = Framer::default();
        Self { framer, decoder, bytes_read: 0, saw_event: false, over: false, deltas: Vec::new() }
    }

    /// Whether the terminal event has come.
    pub(crate) fn is_over(&self) -> bool {
        self.over
    }

    pub(crate) fn push(&mut self, mut bytes: &[u8]) -> Result<(), Failure> {
        self.bytes_read += bytes.len();
        if self.bytes_read > MAX_BODY_BYTES {
            return Err(Failure::new(
                FailureKind::Fatal,
                "the reply is larger than the limit of 256 MiB",
            ));
        }
        while !self.over
            && let Some(event) = self.framer.next(&mut bytes)?
        {
            if !self.take(&event)? {
                return Err(Failure::transient(
                    "the provider sent an event that is not valid JSON",
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn usage_so_far(&self) -> Usage {
        self.decoder.usage_so_far()
    }

    /// Ends the body. Only the decoder can say whether an unreadable last event mattered.
    pub(crate) fn finish(mut self) -> Result<Decoded, Failure> {
        if !self.over
            && let Some(event) = self.framer.finish()
        {
            self.take(&event)?;
        }
        let why = match self.saw_event {
            true => "the stream ended before the reply was complete",
            false => "the response held no reply, as a stream or as JSON",
        };
        self.decoder.finish().ok_or_else(|| Failure::transient(why))
    }

    /// Says whether the event could be read.
    fn take(&mut self, event: &Event) -> Result<bool, Failure> {
        // Where a server leaves out the blank lines, one event holds several payloads.
        let repaired = without_lone_surrogates(&event.data);
        let mut data = repaired.trim();
        while !self.over && !data.is_empty() {
            if data.starts_with("[DONE]") {
                self.decoder.done_marker();
                self.over = true;
            } else if data.starts_with(['{', '[']) {
                let mut values = serde_json::Deserializer::from_str(data).into_iter::<Value>();
                let Some(Ok(value)) = values.next() else { return Ok(false) };
                data = data[values.byte_offset()..].trim_start();
                let several = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
                several.iter().try_for_each(|value| self.decode(&event.name, value))?;
            } else if event.name == "error" {
                return Err(Failure::from_event(&data.into()));
            } else {
                // A keep-alive, such as `ping`.
                data = data.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
            }
        }
        Ok(true)
    }

    fn decode(&mut self, name: &str, event: &Value) -> Result<(), Failure> {
        let kind = event["type"].as_str().unwrap_or(name);
        let error = &event["error"];
        if kind == "error"
            || event["object"] == "error"
            || error.as_object().is_some_and(|error| !error.is_empty())
            || error.as_str().is_some_and(|error| !error.is_empty())
        {
            return Err(Failure::from_event(event));
        }
        self.saw_event = true;
        self.over |= self.decoder.event(kind, event, &mut self.deltas)?;
        if self.decoder.blocks() > MAX_BLOCKS {
            return Err(Failure::new(
                FailureKind::Fatal,
                "the reply has more than 4096 blocks or calls",
            ));
        }
        Ok(())
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub(crate) fn read_all<'a>(
        wire: Wire,
        chunks: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<Decoded, Failure> {
        let mut reader = Self::new(wire);
        chunks.into_iter().try_for_each(|chunk| reader.push(chunk))?;
        reader.finish()
    }
}

/// Servers that count in UTF-16 may split an emoji between two events. The JSON parser refuses
/// such a half, which would fail the whole reply, so it becomes U+FFFD.
fn without_lone_surrogates(json: &str) -> Cow<'_, str> {
    const ESCAPE: usize = r"\ud800".len();
    let unit =
        |at: usize| u16::from_str_radix(json.get(at..at + ESCAPE)?.strip_prefix(r"\u")?, 16).ok();
    let (mut repaired, mut next) = (Cow::Borrowed(json), 0);
    for at in memchr::memchr_iter(b'\\', json.as_bytes()) {
        if at < next {
            continue;
        }
        next = at + 2;
        match unit(at) {
            Some(0xD800..0xDC00) if matches!(unit(at + ESCAPE), Some(0xDC00..0xE000)) => {
                next = at + 2 * ESCAPE;
            }
            Some(0xD800..0xE000) => repaired.to_mut().replace_range(at..at + ESCAPE, r"\ufffd"),
            _ => {}
        }
    }
    repaired
}
