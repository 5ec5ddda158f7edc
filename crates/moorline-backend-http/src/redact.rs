//! Keeps keys and header values out of events and logs, even when a provider or a tool echoes them.

use moorline_backend::Secrets;

use crate::endpoint::Endpoint;

/// Masking a shorter value would garble the message and hide nothing.
const SHORTEST_IN_MESSAGES: usize = 4;

#[derive(Clone)]
pub(crate) struct Redactor {
    /// Masked everywhere. A header that is no credential is not among them, because its value, such
    /// as a project's name, may well be in the files that the model reads and writes.
    pub(crate) secrets: Secrets,
    /// Masked in errors and logs: placeholder keys too, and every header value. Longest first.
    private: Vec<String>,
}

impl Redactor {
    pub(crate) fn new(endpoint: &Endpoint, key: Option<&str>) -> Self {
        let credentials = endpoint.headers.iter().filter_map(|header| header.credential());
        let secrets: Vec<_> = key.into_iter().chain(credentials).collect();
        let values = endpoint.headers.iter().map(|header| header.value());
        let mut private: Vec<_> = values.chain(secrets.iter().copied()).map(String::from).collect();
        private.retain(|value| value.len() >= SHORTEST_IN_MESSAGES);
        private.sort_by_key(|value| std::cmp::Reverse(value.len()));
        Self { secrets: Secrets::new(secrets), private }
    }

    /// Masks text that goes into an error or a log.
    pub(crate) fn message(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for value in &self.private {
            text = text.replace(value, Secrets::MASK);
        }
        text
    }
}
