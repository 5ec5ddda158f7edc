//! Cuts a response body into events.
//!
//! eventsource-stream parses the fields. On its own it panics on a byte-order mark, is quadratic
//! on a long line, stalls on an invalid byte and drops an unterminated last event, so it is only
//! ever handed whole, valid lines of one bounded event.

use std::convert::Infallible;

use eventsource_stream::Eventsource;
use futures_util::{FutureExt, StreamExt, stream};

use crate::failure::{Failure, FailureKind};

/// The most that one event, or a plain JSON body, may take.
pub(crate) const MAX_EVENT_BYTES: usize = 32 << 20;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Event {
    pub(crate) name: String,
    pub(crate) data: String,
}

#[derive(Default)]
pub(crate) struct Framer {
    line: Vec<u8>,
    /// The finished lines of the current event, each ended by LF.
    lines: String,
    after_cr: bool,
    /// Whether the body is plain JSON, which its first line tells better than its content type.
    is_json: Option<bool>,
}

impl Framer {
    /// Consumes `bytes` up to the end of the next event, or wholly if none ends in them.
    pub(crate) fn next(&mut self, bytes: &mut &[u8]) -> Result<Option<Event>, Failure> {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.after_cr) && bytes[0] == b'\n' {
                *bytes = &bytes[1..];
            }
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            let (piece, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
            if self.lines.len() + self.line.len() + piece.len() > MAX_EVENT_BYTES {
                let why = "the provider sent an event larger than the limit of 32 MiB";
                return Err(Failure::new(FailureKind::Fatal, why));
            }
            self.line.extend_from_slice(piece);
            *bytes = rest;
            if let Some((ending, rest)) = rest.split_first() {
                (self.after_cr, *bytes) = (*ending == b'\r', rest);
                if self.end_line()
                    && let Some(event) = self.dispatch()
                {
                    return Ok(Some(event));
                }
            }
        }
        Ok(None)
    }

    /// The event that the body ended in, if any.
    pub(crate) fn finish(&mut self) -> Option<Event> {
        self.end_line();
        match self.is_json {
            Some(true) => Some(Event { data: std::mem::take(&mut self.lines), ..Event::default() }),
            _ => self.dispatch(),
        }
    }

    /// Says whether the line ended an event.
    fn end_line(&mut self) -> bool {
        let text = String::from_utf8_lossy(&self.line);
        let line = text.trim_start_matches(['\u{feff}', ' ', '\t']);
        let blank = line.is_empty();
        if !blank && !line.starts_with(':') {
            self.is_json.get_or_insert(line.starts_with(['{', '[']));
            self.lines.extend([line, "\n"]);
        }
        self.line.clear();
        blank && self.is_json == Some(false)
    }

    fn dispatch(&mut self) -> Option<Event> {
        let lines = self.lines.split_inclusive('\n').chain(["\n"]).map(Ok::<_, Infallible>);
        let parsed = stream::iter(lines).eventsource().next().now_or_never();
        self.lines.clear();
        let event =
            parsed??.inspect_err(|error| tracing::debug!(%error, "skipped an event")).ok()?;
        Some(Event { name: event.event, data: event.data })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(body: &[u8], chunk: usize) -> Result<Vec<String>, Failure> {
        let (mut framer, mut events) = (Framer::default(), Vec::new());
        for mut bytes in body.chunks(chunk) {
            while let Some(event) = framer.next(&mut bytes)? {
                events.push(event.data);
            }
        }
        events.extend(framer.finish().map(|event| event.data));
        Ok(events)
    }

    #[test]
    fn every_framing_gives_the_same_events() {
        let bodies: [&[u8]; 5] = [
            b"data: a\ndata: b\n\ndata: c\n\n",
            b"\xef\xbb\xbf\xef\xbb\xbfdata:a\r\ndata:b\r\n\r\ndata:c",
            b"data: a\rdata: b\r\rdata: c\r",
            b"\n\n: hi\n\nid: 1\nretry: x\ndata: a\n: \xff\ndata: b\n \nevent: e\n\ndata: c\n",
            b"data: a\r\ndata: b\n\rdata: c\r\n\n\n",
        ];
        for body in bodies {
            for chunk in [1, 2, 1000] {
                assert_eq!(frame(body, chunk).unwrap(), ["a\nb", "c"], "{}", body.escape_ascii());
            }
        }
        assert_eq!(frame(b"data: \xff\n\n", 1).unwrap(), ["\u{fffd}"]);
    }

    /// Rescanning the line at each of these reads would touch two terabytes.
    #[test]
    fn a_16_mib_line_in_small_reads_is_linear() {
        let text = "x".repeat(16 << 20);
        assert!(frame(format!("data: {text}\n\n").as_bytes(), 64).unwrap() == [text]);
    }

    #[test]
    fn one_byte_past_the_limit_is_refused() {
        let mut framer = Framer::default();
        assert_eq!(framer.next(&mut &vec![b'x'; MAX_EVENT_BYTES][..]), Ok(None));
        let refusal = framer.next(&mut &b"x"[..]).unwrap_err();
        assert!(refusal.kind == FailureKind::Fatal && refusal.message.contains("32 MiB"));
    }
}
