//! Finds and masks keys in text, in JSON and in streamed output.

use std::fmt;

use serde_json::Value;

/// Local servers take placeholder keys such as `anything` or `lm-studio`. Masking such a word would damage the files that
/// the model writes.
const SHORTEST: usize = 12;
const CREDENTIAL_WORDS: [&str; 6] = ["auth", "cookie", "key", "password", "secret", "token"];

/// Keys that must not reach a journal, a tool or a model. Values under 12 bytes are taken for placeholders and left alone.
#[derive(Clone, Default)]
pub struct Secrets(Vec<String>);

impl Secrets {
    /// What stands in a secret's place.
    pub const MASK: &str = "[redacted]";

    /// Keeps those of `values` that are long enough.
    pub fn new(values: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut values: Vec<String> = values.into_iter().map(Into::into).collect();
        values.retain(|value| value.len() >= SHORTEST);
        // Longest first: masking a key that is part of a longer one would leave the rest of the longer one readable.
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        Self(values)
    }

    /// A header's value without a scheme such as `Bearer`, if its name says that it is a credential.
    pub fn in_header<'a>(name: &str, value: &'a str) -> Option<&'a str> {
        let name = name.to_ascii_lowercase();
        let is_credential = CREDENTIAL_WORDS.iter().any(|word| name.contains(word));
        value.split_whitespace().next_back().filter(|_| is_credential)
    }

    /// Whether `text` holds one.
    pub fn occur_in(&self, text: &str) -> bool {
        self.0.iter().any(|secret| text.contains(secret))
    }

    /// Masks each one in `text`, and says whether there was any.
    pub fn redact(&self, text: &mut String) -> bool {
        let found = self.occur_in(text);
        if found {
            for secret in &self.0 {
                *text = text.replace(secret, Self::MASK);
            }
        }
        found
    }

    /// Masks each one in the strings and member names of `value`.
    pub fn redact_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => _ = self.redact(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.redact_json(item)),
            Value::Object(members) => {
                for (mut name, mut member) in std::mem::take(members) {
                    self.redact(&mut name);
                    self.redact_json(&mut member);
                    members.insert(name, member);
                }
            }
            _ => {}
        }
    }

    /// Whether encoded JSON holds one, which may be written there with escapes.
    pub fn occur_in_json(&self, json: &str) -> bool {
        self.0.iter().any(|secret| {
            let quoted = Value::from(secret.as_str()).to_string();
            json.contains(&quoted[1..quoted.len() - 1])
        })
    }

    /// For streamed text, where a secret may be split between two pieces. Add each piece to `held` and call this: it
    /// takes out what can be shown, masked, and leaves an end that may be the start of a secret.
    pub fn release(&self, held: &mut String) -> String {
        self.redact(held);
        let kept = self.possible_start(held);
        held.drain(..held.floor_char_boundary(held.len() - kept)).collect()
    }

    /// How many bytes at the end of streamed text may be the start of one, and so cannot be shown yet.
    pub fn possible_start(&self, text: &str) -> usize {
        let overlap = |secret: &String| {
            (1..=secret.len().min(text.len()))
                .rfind(|&length| text.as_bytes().ends_with(&secret.as_bytes()[..length]))
        };
        self.0.iter().filter_map(overlap).max().unwrap_or(0)
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Secrets({})", self.0.len())
    }
}
