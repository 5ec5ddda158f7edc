//! What a failed request means, and so what to do about it.

use std::time::Duration;

use moorline_backend::{Trouble, TurnResult};
use serde_json::Value;

const QUOTA_CODES: [&str; 7] = [
    "insufficient_quota",
    "credit_balance_exhausted",
    "billing_error",
    "billing_hard_limit_reached",
    "usage_limit_reached",
    "usage_not_included",
    "enforced_spend_limit_reached",
];
const AUTH_CODES: [&str; 3] = ["invalid_api_key", "authentication_error", "permission_error"];
const OVERFLOW_CODES: [&str; 3] =
    ["context_length_exceeded", "exceed_context_size_error", "request_too_large"];
const REFUSAL_CODES: [&str; 5] = [
    "invalid_request_error",
    "invalid_prompt",
    "not_found_error",
    "model_not_found",
    "content_filter",
];
// Some providers give these two causes no code, so wording is all that there is.
const QUOTA_WORDS: [&str; 3] = ["credit balance", "spend limit", "api usage limits"];
const OVERFLOW_WORDS: [&str; 6] = [
    "prompt is too long",
    "context size",
    "context length",
    "context window",
    "context limit",
    "exceeds the maximum number of tokens",
];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Kind {
    /// Asking again may work.
    Transient,
    /// Asking again will work only once something outside is mended.
    Trouble(Trouble),
    /// A shorter request may work.
    Overflow,
    /// This request will never work.
    Fatal,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Failure {
    pub(crate) kind: Kind,
    pub(crate) message: String,
    pub(crate) retry_after: Option<Duration>,
}

impl Failure {
    pub(crate) fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), retry_after: None }
    }

    pub(crate) fn transient(message: impl Into<String>) -> Self {
        Self::new(Kind::Transient, message)
    }

    /// Classifies a response with an error status.
    pub(crate) fn from_response(status: u16, body: &[u8]) -> Self {
        let text = String::from_utf8_lossy(body);
        let text = text.trim_start_matches('\u{feff}').trim();
        let body = serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
        let failure = Self::classify(Some(status.into()), &body);
        Self { message: format!("HTTP {status}: {}", failure.message), ..failure }
    }

    /// Classifies an error that came under HTTP 200.
    pub(crate) fn from_event(event: &Value) -> Self {
        Self::classify(None, event)
    }

    fn classify(status: Option<u64>, body: &Value) -> Self {
        let body = body.get(0).unwrap_or(body);
        let error = body.get("error").filter(|error| !error.is_null()).unwrap_or(body);
        let message = [&error["message"], &error["detail"], error]
            .into_iter()
            .find_map(Value::as_str)
            .map_or_else(|| error.to_string(), str::to_owned);
        let codes = [&error["code"], &error["type"], &error["details"]["error_code"]];
        let coded =
            |list: &[&str]| codes.iter().any(|code| list.iter().any(|known| *code == known));
        let lowered = message.to_lowercase();
        let worded = |list: &[&str]| list.iter().any(|words| lowered.contains(words));
        let numeric = codes[0].as_u64().or_else(|| codes[0].as_str()?.parse().ok());

        let kind = match status.or(numeric.filter(|code| (400..600).contains(code))) {
            _ if coded(&QUOTA_CODES) => Kind::Trouble(Trouble::Quota),
            _ if coded(&AUTH_CODES) => Kind::Trouble(Trouble::Auth),
            _ if coded(&OVERFLOW_CODES) => Kind::Overflow,
            Some(401 | 403) => Kind::Trouble(Trouble::Auth),
            Some(402) => Kind::Trouble(Trouble::Quota),
            Some(408 | 409 | 429) => Kind::Transient,
            Some(413) => Kind::Overflow,
            _ if worded(&OVERFLOW_WORDS) => Kind::Overflow,
            Some(500..) => Kind::Transient,
            _ if worded(&QUOTA_WORDS) => Kind::Trouble(Trouble::Quota),
            Some(_) => Kind::Fatal,
            None if coded(&REFUSAL_CODES) => Kind::Fatal,
            None => Kind::Transient,
        };
        Self::new(kind, if message.is_empty() { "no reason was given".into() } else { message })
    }

    pub(crate) fn into_result(self) -> TurnResult {
        match self.kind {
            Kind::Transient => TurnResult::troubled(Trouble::Provider, self.message),
            Kind::Trouble(trouble) => TurnResult::troubled(trouble, self.message),
            Kind::Overflow => TurnResult::error(format!(
                "the request does not fit the model's context and cannot be shortened further: {}",
                self.message
            )),
            Kind::Fatal => TurnResult::error(self.message),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_classified_by_status_and_code_before_wording() {
        let (auth, quota) = (Kind::Trouble(Trouble::Auth), Kind::Trouble(Trouble::Quota));
        let responses = [
            (403, "<html>no</html>", auth),
            (429, r#"{"error":{"type":"insufficient_quota","code":"new"}}"#, quota),
            (429, r#"{"error":{"details":{"error_code":"enforced_spend_limit_reached"}}}"#, quota),
            (429, r#"{"error":{"type":"usage_not_included"}}"#, quota),
            (400, r#"{"error":{"message":"Your credit balance is too low"}}"#, quota),
            (429, r#"{"error":{"message":"reduce the context length"}}"#, Kind::Transient),
            (408, "", Kind::Transient),
            (502, "Bad Gateway", Kind::Transient),
            (400, r#"{"error":"request exceeds the available context size"}"#, Kind::Overflow),
            (400, r#"[{"error":{"message":"Maximum context length is 8"}}]"#, Kind::Overflow),
            (413, "", Kind::Overflow),
            (400, r#"{"detail":"Store must be set to false"}"#, Kind::Fatal),
            (307, "", Kind::Fatal),
        ];
        for (status, body, kind) in responses {
            assert_eq!(Failure::from_response(status, body.as_bytes()).kind, kind, "{body}");
        }
        let events = [
            (r#"{"error":{"code":502}}"#, Kind::Transient),
            (r#"{"error":{"code":"401"}}"#, auth),
            (r#"{"error":{"code":400}}"#, Kind::Fatal),
            (r#"{"type":"error","code":"context_length_exceeded"}"#, Kind::Overflow),
            (r#"{"error":{"type":"invalid_request_error"}}"#, Kind::Fatal),
            (r#"{"error":"something new"}"#, Kind::Transient),
        ];
        for (event, kind) in events {
            assert_eq!(
                Failure::from_event(&serde_json::from_str(event).unwrap()).kind,
                kind,
                "{event}"
            );
        }
    }
}
