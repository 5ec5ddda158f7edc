//! Token counts.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// Tokens spent. The four counts do not overlap, whatever the vendor's own convention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// Input that was neither read from nor written to a prompt cache.
    pub input_tokens: u64,
    /// Output, reasoning included.
    pub output_tokens: u64,
    /// Input read from a prompt cache.
    pub cache_read_tokens: u64,
    /// Input written to a prompt cache.
    pub cache_write_tokens: u64,
}

impl Usage {
    /// Usage with no cache tokens.
    pub fn new(input_tokens: u64, output_tokens: u64) -> Self {
        Self { input_tokens, output_tokens, ..Self::default() }
    }

    /// Sets the cache counts.
    #[must_use]
    pub fn with_cache(self, read: u64, write: u64) -> Self {
        Self { cache_read_tokens: read, cache_write_tokens: write, ..self }
    }

    /// All four counts together.
    pub fn total(&self) -> u64 {
        self.input_tokens
            .saturating_add(self.output_tokens)
            .saturating_add(self.cache_read_tokens)
            .saturating_add(self.cache_write_tokens)
    }

    /// What was spent after `earlier`, for agents that report running totals.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    fn combine(self, other: Self, op: fn(u64, u64) -> u64) -> Self {
        Self {
            input_tokens: op(self.input_tokens, other.input_tokens),
            output_tokens: op(self.output_tokens, other.output_tokens),
            cache_read_tokens: op(self.cache_read_tokens, other.cache_read_tokens),
            cache_write_tokens: op(self.cache_write_tokens, other.cache_write_tokens),
        }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(other, u64::saturating_add);
    }
}
