//! The secret that stands in for the key.

use std::io;

use hyper::header::{AUTHORIZATION, HeaderMap};
use url::form_urlencoded;

use crate::Api;
use crate::headers::{ANTHROPIC_KEY, GEMINI_KEY};

/// The query parameter in which Gemini also takes a key.
pub(crate) const QUERY_KEY: &str = "key";

#[derive(Clone)]
pub(crate) struct Token(String);

impl Token {
    pub(crate) fn random() -> io::Result<Self> {
        let mut bytes = [0; 24];
        getrandom::fill(&mut bytes).map_err(io::Error::other)?;
        let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Self(format!("moorline-{digits}")))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// The API in whose manner a request carries this token; `None` if it does not carry it.
    pub(crate) fn carried_as(&self, headers: &HeaderMap, query: &str) -> Option<Api> {
        let values = |name| headers.get_all(name).into_iter().filter_map(|text| text.to_str().ok());
        let is_bearer = values(AUTHORIZATION)
            .filter_map(|value| value.split_once(' '))
            .any(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && self.is(token.trim()));
        let is_in_query = form_urlencoded::parse(query.as_bytes())
            .any(|(name, value)| name == QUERY_KEY && self.is(&value));

        if values(ANTHROPIC_KEY).any(|value| self.is(value)) {
            Some(Api::Anthropic)
        } else if is_in_query || values(GEMINI_KEY).any(|value| self.is(value)) {
            Some(Api::Gemini)
        } else if headers.contains_key("anthropic-version") {
            is_bearer.then_some(Api::Anthropic)
        } else {
            is_bearer.then_some(Api::OpenAi)
        }
    }

    /// Looks at every byte, so that the time taken does not tell how much of a guess was right.
    fn is(&self, guess: &str) -> bool {
        let pairs = self.0.bytes().zip(guess.bytes());
        let difference = pairs.fold(0, |sum, (ours, theirs)| sum | (ours ^ theirs));
        std::hint::black_box(difference) == 0 && guess.len() == self.0.len()
    }
}
