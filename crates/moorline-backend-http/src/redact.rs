//! Keeps a key out of events, even when a provider or a tool echoes it.

use moorline_backend::Secrets;
use serde_json::Value;

#[derive(Clone, Default)]
pub(crate) struct Redactor {
    key: String,
    secrets: Secrets,
}

impl Redactor {
    pub(crate) fn new(key: &str) -> Self {
        Self { key: key.to_owned(), secrets: Secrets::new([key]) }
    }

    /// For error messages, where masking a placeholder too does no harm.
    pub(crate) fn message(&self, text: &str) -> String {
        if self.key.len() < 4 { text.to_owned() } else { text.replace(&self.key, Secrets::MASK) }
    }

    /// Says whether the text was changed.
    pub(crate) fn text(&self, text: &mut String) -> bool {
        self.secrets.redact(text)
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
        let kept = self.secrets.possible_start(held);
        held.drain(..held.floor_char_boundary(held.len() - kept)).collect()
    }
}
