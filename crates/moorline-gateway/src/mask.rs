//! Hides the key where an upstream echoes it.

use hyper::header::HeaderValue;

const MASKED: &str = "[redacted]";
/// A shorter key is a placeholder for a local server, and masking it would garble ordinary words.
const MIN_KEY_BYTES: usize = 6;

/// Replaces the key in a body, even where it is split between chunks.
pub(crate) struct Mask {
    /// The key as it is, and as a JSON writer that escapes slashes spells it.
    spellings: [Vec<u8>; 2],
    /// The end of what came so far, if it may be the start of the key.
    held: Vec<u8>,
}

impl Mask {
    pub(crate) fn new(key: &str) -> Option<Self> {
        let spellings = [key.into(), key.replace('/', "\\/").into()];
        (key.len() >= MIN_KEY_BYTES).then_some(Self { spellings, held: Vec::new() })
    }

    /// What can be passed on now.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        let (masked, undecided) = self.split(&self.held);
        self.held = undecided.to_vec();
        masked
    }

    /// What was held back, which the end of the body has shown not to be the key.
    pub(crate) fn finish(self) -> Vec<u8> {
        self.held
    }

    pub(crate) fn header(&self, value: &mut HeaderValue) {
        let (masked, rest) = self.split(value.as_bytes());
        let masked = [&masked, rest].concat();
        if masked != value.as_bytes() {
            *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static(MASKED));
        }
    }

    fn split<'a>(&self, mut rest: &'a [u8]) -> (Vec<u8>, &'a [u8]) {
        let mut masked = Vec::with_capacity(rest.len());
        while let Some((first, others)) = rest.split_first() {
            if let Some(after) = self.spellings.iter().find_map(|key| rest.strip_prefix(&key[..])) {
                masked.extend_from_slice(MASKED.as_bytes());
                rest = after;
            } else if self.spellings.iter().any(|key| key.starts_with(rest)) {
                break;
            } else {
                masked.push(*first);
                rest = others;
            }
        }
        (masked, rest)
    }
}

#[test]
fn the_key_is_masked_wherever_the_body_is_split() {
    let body = br"sk-sk-a/bcd, sk-a\/bcd and sk-a/b";
    for size in 1..=body.len() {
        let mut mask = Mask::new("sk-a/bcd").unwrap();
        let mut masked: Vec<_> = body.chunks(size).flat_map(|chunk| mask.push(chunk)).collect();
        masked.extend(mask.finish());
        assert_eq!(String::from_utf8(masked).unwrap(), "sk-[redacted], [redacted] and sk-a/b");
    }
}
