//! This build has no `http` feature. These are the few of that backend's types that settings hold.

use moorline_backend::Price;
use serde::{Deserialize, Serialize};

/// A provider's API.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Provider {
    /// Any server that speaks Chat Completions.
    Chat,
    /// OpenAI, over Responses.
    OpenAi,
    /// Anthropic, over Messages.
    Anthropic,
    /// The Codex backend, with a ChatGPT sign-in.
    Codex,
}

/// US dollars for a million tokens.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
#[must_use]
pub struct Prices {
    input: f64,
    output: f64,
    #[serde(default, skip_serializing_if = "Option::is_none", alias = "cache_read")]
    cache_read: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none", alias = "cache_write")]
    cache_write: Option<f64>,
}

impl Prices {
    /// Cached input costs as much as any other.
    pub fn new(input: f64, output: f64) -> Self {
        Self { input, output, cache_read: None, cache_write: None }
    }

    /// Sets the prices of input that is read from a cache, and written to one.
    pub fn with_cache(self, read: f64, write: f64) -> Self {
        Self { cache_read: Some(read), cache_write: Some(write), ..self }
    }

    /// Whether each is a number of 0 or more.
    pub fn are_valid(self) -> bool {
        let mut rates =
            [self.input, self.output].into_iter().chain(self.cache_read).chain(self.cache_write);
        rates.all(|rate| rate.is_finite() && rate >= 0.0)
    }
}

impl From<Prices> for Price {
    fn from(prices: Prices) -> Self {
        let [read, write] =
            [prices.cache_read, prices.cache_write].map(|it| it.unwrap_or(prices.input));
        Self::new(prices.input, prices.output).with_cache(read, write)
    }
}

/// Why no provider can be chosen. Without the backend, none is ever looked for.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SelectError {}
