//! Tells faults in the surroundings from faults in the work.

use moorline_backend::{Trouble, TurnResult};

#[rustfmt::skip]
const NO_CREDIT: &[&str] = &[
    "credit balance", "insufficient_quota", "exceeded your current quota", "quota exceeded", "usage limit", "billing",
];
const BAD_KEY: &[&str] = &["api key", "api-key", "not logged in", "authenticat", "unauthorized"];
#[rustfmt::skip]
const DOWN: &[&str] = &[
    "overloaded", "high demand", "rate limit", "fetch failed", "econnre", "enotfound", "timed out", "connection",
    "unable to connect", "stream disconnected", "stream ended", "error sending request", "incomplete json segment",
];

/// The result of a turn that failed, with its trouble judged from the provider's HTTP status and the message.
pub fn failure(status: Option<u64>, message: &str) -> TurnResult {
    let lower = message.to_lowercase();
    let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| lower.contains(phrase));
    let trouble = match status {
        Some(401) => Trouble::Auth,
        _ if mentions(NO_CREDIT) => Trouble::Quota,
        Some(402) => Trouble::Quota,
        Some(403) => Trouble::Auth,
        Some(408 | 429 | 500..) => Trouble::Provider,
        // Gemini refuses a bad key with 400.
        _ if mentions(BAD_KEY) => Trouble::Auth,
        None if mentions(DOWN) => Trouble::Provider,
        _ => return TurnResult::error(message),
    };
    TurnResult::troubled(trouble, message)
}
