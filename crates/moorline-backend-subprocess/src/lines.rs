//! From the agent's bytes to JSON values.

use serde_json::Value;

pub(crate) const MAX_LINE_BYTES: usize = 64 << 20;

/// Splits at `\n` alone: agents print U+2028 and the like raw.
#[derive(Default)]
pub(crate) struct Lines {
    pub(crate) buffer: Vec<u8>,
    /// Where the next line begins.
    start: usize,
    /// No newline lies between `start` and here, which keeps a long line linear.
    searched: usize,
}

impl Lines {
    /// The next whole line. One that is not JSON comes as a string.
    pub(crate) fn next(&mut self) -> Option<Value> {
        while let Some(offset) = memchr::memchr(b'\n', &self.buffer[self.searched..]) {
            let line = self.buffer[self.start..self.searched + offset].trim_ascii();
            self.searched += offset + 1;
            self.start = self.searched;
            if !line.is_empty() {
                return Some(parse(line));
            }
        }
        self.buffer.drain(..self.start);
        (self.start, self.searched) = (0, self.buffer.len());
        None
    }

    /// Lets a last line count without its newline.
    pub(crate) fn finish(&mut self) {
        self.buffer.push(b'\n');
    }
}

fn parse(line: &[u8]) -> Value {
    serde_json::from_slice(line).unwrap_or_else(|_| {
        let text = String::from_utf8_lossy(line);
        let mended = mend_surrogates(text.trim_start_matches('\u{feff}'));
        serde_json::from_str(&mended).unwrap_or_else(|_| text.into())
    })
}

/// JavaScript programs cut strings between the halves of a surrogate pair, and print the half that is left.
fn mend_surrogates(mut rest: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut mended = String::with_capacity(rest.len());
    while let Some(place) = rest.find('\\') {
        let (plain, escape) = rest.split_at(place);
        let (length, is_whole) = match (unit(escape), escape.get(6..).and_then(unit)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => (12, true),
            (Some(0xD800..=0xDFFF), _) => (6, false),
            _ if escape.starts_with("\\\\") => (2, true),
            _ => (1, true),
        };
        mended.push_str(plain);
        mended.push_str(if is_whole { &escape[..length] } else { "\u{fffd}" });
        rest = &escape[length..];
    }
    mended + rest
}
