//! Logs the lines that go to and from an agent, without its keys.
//!
//! A key may be split between the deltas of many lines, so masking whole keys is not enough.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
};

use moorline_backend::Secrets;
use serde_json::Value;
use tracing::{Level, enabled, trace};

/// Shorter values are placeholders.
const SHORTEST_KEY: usize = 8;
/// This much of a key's start, such as `sk-`, is shown. Masking less would mangle ordinary words.
const HARMLESS_START: usize = 3;
const SECRET_NAMES: [&str; 5] = ["KEY", "TOKEN", "SECRET", "PASSWORD", "HEADERS"];

pub(crate) struct WireLog {
    keys: Vec<Key>,
}

struct Key {
    text: String,
    /// The lengths of its starts that a string has ended with. They are never forgotten, since
    /// the pieces of several streams may be interleaved.
    begun: BTreeSet<usize>,
}

impl WireLog {
    /// Takes the keys from the agent's environment, by the names of the variables.
    pub(crate) fn new(environment: &BTreeMap<String, OsString>, api_key: Option<&str>) -> Self {
        let is_secret = |name: &str| SECRET_NAMES.iter().any(|word| name.contains(word));
        let values = environment.iter().filter(|(name, _)| is_secret(&name.to_uppercase()));
        let keys = values.filter_map(|(_, value)| value.to_str()).chain(api_key);
        let keys: BTreeSet<_> = keys.filter(|key| key.len() >= SHORTEST_KEY).collect();
        let key = |text: &str| Key { text: text.into(), begun: BTreeSet::new() };
        Self { keys: keys.into_iter().map(key).collect() }
    }

    pub(crate) fn sent(&self, input: &[u8]) {
        if enabled!(Level::TRACE) {
            for line in String::from_utf8_lossy(input).lines() {
                trace!(line = %self.without_whole_keys(line), "to the agent");
            }
        }
    }

    pub(crate) fn received(&mut self, line: &Value) {
        if enabled!(Level::TRACE) {
            let mut line = line.clone();
            self.mask_strings(&mut line);
            trace!(line = %self.without_whole_keys(&line.to_string()), "from the agent");
        }
    }

    fn without_whole_keys(&self, line: &str) -> String {
        let mut line = line.to_owned();
        for key in &self.keys {
            line = line.replace(&key.text, Secrets::MASK);
        }
        line
    }

    fn mask_strings(&mut self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.mask(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mask_strings(item)),
            Value::Object(members) => members.values_mut().for_each(|item| self.mask_strings(item)),
            _ => {}
        }
    }

    fn mask(&mut self, text: &str) -> String {
        let mut is_secret = vec![false; text.len()];
        for key in &mut self.keys {
            key.mark(text, &mut is_secret);
        }
        let mut masked = String::new();
        for (at, character) in text.char_indices() {
            if !is_secret[at] {
                masked.push(character);
            } else if at == 0 || !is_secret[at - 1] {
                masked.push_str(Secrets::MASK);
            }
        }
        masked
    }
}

impl Key {
    /// Marks the bytes of `text` that are this key, go on from an earlier piece of it, or begin it.
    fn mark(&mut self, text: &str, is_secret: &mut [bool]) {
        for (at, whole) in text.match_indices(&self.text) {
            is_secret[at..at + whole.len()].fill(true);
        }
        let (key, text) = (self.text.as_bytes(), text.as_bytes());
        let mut reached = Vec::new();
        for &before in &self.begun {
            let length = text.len().min(key.len() - before);
            if text[..length] == key[before..before + length] {
                reached.push((before + length, 0..length));
            }
        }
        for length in 1..key.len().min(text.len() + 1) {
            if text.ends_with(&key[..length]) {
                reached.push((length, text.len() - length..text.len()));
            }
        }
        for (total, piece) in reached {
            if total > HARMLESS_START {
                is_secret[piece].fill(true);
            }
            if total < key.len() {
                self.begun.insert(total);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_masked_however_it_is_cut_and_other_words_are_not() {
        let key = "sk-dummy-0123456789";
        let streamed = format!("is {key}!");
        for size in 1..=streamed.len() {
            let mut log = WireLog::new(&BTreeMap::new(), Some(key));
            assert_eq!(log.mask("success"), "success");
            let mut shown = String::new();
            for piece in streamed.as_bytes().chunks(size) {
                shown += &log.mask(str::from_utf8(piece).unwrap());
                log.mask("a piece of another stream");
            }
            let shown = shown.replace(Secrets::MASK, "");
            assert!(["is !", "is s!", "is sk!", "is sk-!"].contains(&&*shown), "{size}: {shown}");
        }
    }
}
