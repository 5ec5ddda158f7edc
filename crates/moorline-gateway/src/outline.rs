//! Finds the JSON values in a reply, and keeps only their outlines.
//!
//! An outline is a value with its long strings emptied and its deep parts replaced by `null`. That
//! leaves usage and the model's name, in little memory however much the model wrote. A value is
//! handed over at its closing bracket, since a client may act on it without waiting for a line end.

pub(crate) const MAX_STRING_BYTES: usize = 256;
/// The deepest count is `response.usage.input_tokens_details.cached_tokens`.
const MAX_DEPTH: usize = 4;
const MAX_OUTLINE_BYTES: usize = 4 << 20;
const DATA_FIELD: &[u8] = b"data:";

/// Reads server-sent events, one JSON object, or a JSON array of objects.
#[derive(Default)]
pub(crate) struct Outliner {
    framing: Framing,
    after_cr: bool,
    value: Outline,
}

/// The first byte tells the framing better than the content type does.
#[derive(Clone, Copy, Default, PartialEq)]
enum Framing {
    #[default]
    Unknown,
    Object,
    Array,
    /// At the start of an event's line, with this much of `data:` seen.
    Field(usize),
    Data,
    OtherField,
}

impl Outliner {
    /// The outline that `byte` completes, if any.
    pub(crate) fn push(&mut self, byte: u8) -> Option<&[u8]> {
        let after_cr = std::mem::replace(&mut self.after_cr, byte == b'\r');
        self.framing = match (self.framing, byte) {
            // White space, and the bytes of a byte-order mark.
            (Framing::Unknown, ..=b' ' | 0xef | 0xbb | 0xbf) => Framing::Unknown,
            (Framing::Unknown, b'[') => Framing::Array,
            (Framing::Unknown, b'{') => {
                self.framing = Framing::Object;
                return self.value.push(byte);
            }
            (Framing::Unknown, b'd') => Framing::Field(1),
            (Framing::Unknown, _) => Framing::OtherField,
            (Framing::Object | Framing::Array, _) => return self.value.push(byte),
            (_, b'\n') if after_cr => self.framing,
            (Framing::Field(0), b'\r' | b'\n') => {
                // The event is over, so a broken value cannot swallow the next one.
                self.value = Outline::default();
                Framing::Field(0)
            }
            (_, b'\r' | b'\n') => Framing::Field(0),
            (Framing::Field(0), b' ' | b'\t') => Framing::Field(0),
            (Framing::Field(seen), _) => match DATA_FIELD.get(seen..) {
                Some([last]) if *last == byte => Framing::Data,
                Some([next, ..]) if *next == byte => Framing::Field(seen + 1),
                _ => Framing::OtherField,
            },
            (Framing::Data, _) => return self.value.push(byte),
            (Framing::OtherField, _) => Framing::OtherField,
        };
        None
    }

    /// Whether the body is one JSON object, which is then the whole reply.
    pub(crate) fn is_one_object(&self) -> bool {
        self.framing == Framing::Object
    }
}

#[derive(Default)]
struct Outline {
    kept: Vec<u8>,
    depth: usize,
    string: Option<OpenString>,
    overflowed: bool,
}

struct OpenString {
    /// Where its content starts in the outline.
    start: usize,
    length: usize,
    after_backslash: bool,
}

impl Outline {
    fn push(&mut self, byte: u8) -> Option<&[u8]> {
        if let Some(string) = &mut self.string {
            let is_escaped = string.after_backslash;
            string.after_backslash = !is_escaped && byte == b'\\';
            if byte == b'"' && !is_escaped {
                self.string = None;
            } else {
                string.length = string.length.saturating_add(1);
                if string.length > MAX_STRING_BYTES {
                    self.kept.truncate(string.start);
                    return None;
                }
            }
            self.keep(&[byte]);
            return None;
        }
        match byte {
            b'{' | b'[' => {
                if self.depth == 0 {
                    self.kept.clear();
                    self.overflowed = false;
                } else if self.depth == MAX_DEPTH {
                    self.keep(b"null");
                }
                self.depth = self.depth.saturating_add(1);
                self.keep(&[byte]);
            }
            _ if self.depth == 0 || byte.is_ascii_whitespace() => {}
            b'}' | b']' => {
                self.keep(&[byte]);
                self.depth -= 1;
                if self.depth == 0 && self.overflowed {
                    tracing::warn!("part of a reply is too large to be searched for usage");
                } else if self.depth == 0 {
                    return Some(&self.kept);
                }
            }
            b'"' => {
                self.keep(&[byte]);
                let start = self.kept.len();
                self.string = Some(OpenString { start, length: 0, after_backslash: false });
            }
            _ => self.keep(&[byte]),
        }
        None
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.overflowed |= self.kept.len() >= MAX_OUTLINE_BYTES;
        if self.depth <= MAX_DEPTH && !self.overflowed {
            self.kept.extend_from_slice(bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outlines(body: &str) -> Vec<String> {
        let mut outliner = Outliner::default();
        let found = body.bytes().filter_map(|byte| outliner.push(byte).map(<[u8]>::to_vec));
        found.map(|outline| String::from_utf8(outline).unwrap()).collect()
    }

    #[test]
    fn every_framing_gives_the_same_values() {
        for body in [
            "event: {}\ndata: {\"a\": 1}\n\n: {}\ndata:{\"b\":\"}\\\"\\\\\"}",
            "\u{feff}data: {\"a\":\r\ndata: 1}\r\n\r\ndata: {\"b\":\"}\\\"\\\\\"}\r\n\r\n",
            "data: {\"broken\r\rdata: {\"a\":1}\r\rdatum: {}\rdata: {\"b\":\"}\\\"\\\\\"}\r",
            "\n[{\n  \"a\": 1\n}\n,\r\n\r\n{\"b\": \"}\\\"\\\\\"}]",
        ] {
            assert_eq!(outlines(body), [r#"{"a":1}"#, r#"{"b":"}\"\\"}"#], "{body:?}");
        }
    }

    #[test]
    fn long_strings_and_deep_parts_are_left_out() {
        let long = "\\\"é".repeat(MAX_STRING_BYTES);
        let deep = format!("{}\"]{long}\"{}", "[".repeat(500), "]".repeat(500));
        assert_eq!(
            outlines(&format!(r#"{{"long": "{long}", "deep": {deep}, "n": 1}}"#)),
            [r#"{"long":"","deep":[[[null]]],"n":1}"#]
        );
    }

    #[test]
    fn a_value_past_the_limit_is_skipped_and_the_next_is_read() {
        let wide = "1,".repeat(MAX_OUTLINE_BYTES / 2);
        assert_eq!(outlines(&format!("[{{\"a\":[{wide}1]}}, {{}}]")), ["{}"]);
    }
}
