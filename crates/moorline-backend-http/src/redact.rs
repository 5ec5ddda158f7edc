//! Keeps a key out of events, even when a provider or a tool echoes it.

use serde_json::Value;

const MASK: &str = "[redacted]";

#[derive(Clone, Default)]
pub(crate) struct Redactor {
    key: String,
}

impl Redactor {
    pub(crate) fn new(key: &str) -> Self {
        Self { key: key.to_owned() }
    }

    /// Local servers are given keys such as `anything` or `lm-studio`. Masking such a word would
    /// damage the files that the model writes.
    fn is_real(&self) -> bool {
        self.key.len() >= 12
    }

    /// For error messages, where masking too much does no harm.
    pub(crate) fn message(&self, text: &str) -> String {
        if self.key.len() < 4 { text.to_owned() } else { text.replace(&self.key, MASK) }
    }

    /// Says whether the text was changed.
    pub(crate) fn text(&self, text: &mut String) -> bool {
        let found = self.is_real() && text.contains(&self.key);
        if found {
            *text = text.replace(&self.key, MASK);
        }
        found
    }

    pub(crate) fn value(&self, value: &mut Value) {
        match value {
            Value::String(text) => _ = self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.value(item)),
            Value::Object(members) => {
                for (mut name, mut member) in std::mem::take(members) {
                    self.text(&mut name);
                    self.value(&mut member);
                    members.insert(name, member);
                }
            }
            _ => {}
        }
    }

    /// Takes what can be shown of streamed text, leaving an end that may be the start of the key.
    pub(crate) fn release(&self, held: &mut String) -> String {
        self.text(held);
        let longest = if self.is_real() { self.key.len().min(held.len()) } else { 0 };
        let starts_key =
            |length: &usize| held.as_bytes().ends_with(&self.key.as_bytes()[..*length]);
        let kept = (1..=longest).rev().find(starts_key).unwrap_or(0);
        held.drain(..held.floor_char_boundary(held.len() - kept)).collect()
    }
}
