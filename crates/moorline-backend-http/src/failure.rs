//! Classifies a failed request: whether to retry it, shorten it, pause, or give up.

use std::time::{Duration, SystemTime};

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
const AUTH_CODES: [&str; 4] =
    ["invalid_api_key", "api_key_invalid", "authentication_error", "permission_error"];
const OVERFLOW_CODES: [&str; 3] =
    ["context_length_exceeded", "exceed_context_size_error", "request_too_large"];
/// An error under HTTP 200 whose code holds one of these is about the request, and so is final.
const REFUSAL_CODE_PARTS: [&str; 5] = ["invalid", "policy", "image", "not_found", "content_filter"];
// Many providers have no error code for the causes below, so they can be told only by the message.
const QUOTA_WORDS: [&str; 3] = ["credit balance", "spend limit", "api usage limits"];
const AUTH_WORDS: [&str; 4] =
    ["api key not valid", "invalid api key", "incorrect api key", "api key expired"];
/// These mean an overflow under any status.
const OVERFLOW_WORDS: [&str; 6] = [
    "prompt is too long",
    "context size",
    "context length",
    "context window",
    "context limit",
    "exceeds the maximum number of tokens",
];
/// Some gateways give these under 400 or 403.
const RATE_WORDS: [&str; 3] = ["rate limit", "too many requests", "throttl"];
/// A local server that cannot compile a tool's schema may report that as its own fault.
pub(crate) const GRAMMAR_WORDS: [&str; 3] = ["schema conversion", "grammar", "generate parser"];
// Every vendor has its own sentence for an overflow. What they share is that the input is too much.
const INPUT_WORDS: [&str; 5] = ["context", "prompt", "input", "token", "conversation"];
const EXCESS_WORDS: [&str; 9] = [
    "too long",
    "too large",
    "too many",
    "exceed",
    "maximum",
    "range of",
    "reduce",
    "longer than",
    "must be <=",
];
/// Other things that can be too much, and that a shorter conversation would not mend.
const OTHER_LIMIT_WORDS: [&str; 15] = [
    "call_id",
    "timeout",
    "timed out",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "budget_tokens",
    "image",
    "'tools'",
    "tools[",
    "input_schema",
    "rate limit",
    "quota",
    "deadline",
    "usage limit",
];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum FailureKind {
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
    pub(crate) kind: FailureKind,
    pub(crate) message: String,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) rate_limited: bool,
    /// All that the provider said of the cause, in lower case, to look for a remedy in. Never shown.
    pub(crate) clues: String,
}

impl Failure {
    pub(crate) fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        let (message, clues) = (message.into(), String::new());
        Self { kind, message, retry_after: None, rate_limited: false, clues }
    }

    pub(crate) fn mentions(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.clues.contains(word))
    }

    pub(crate) fn transient(message: impl Into<String>) -> Self {
        Self::new(FailureKind::Transient, message)
    }

    /// Classifies a response with an error status.
    pub(crate) fn from_response(status: u16, body: &[u8]) -> Self {
        let body = json_or_text(&String::from_utf8_lossy(body));
        let failure = Self::classify(Some(status.into()), &body);
        Self { message: format!("HTTP {status}: {}", failure.message), ..failure }
    }

    /// Classifies an error that came under HTTP 200.
    pub(crate) fn from_event(event: &Value) -> Self {
        Self::classify(None, event)
    }

    fn classify(status: Option<u64>, body: &Value) -> Self {
        let relayed = error_in(body);
        let upstream = upstream_body(relayed);
        let error = upstream.as_ref().map_or(relayed, error_in);
        let message = match upstream {
            Some(_) => format!("{}: {}", message_of(relayed), message_of(error)),
            None => message_of(error),
        };
        let reasons = error["details"].as_array().into_iter().flatten().map(|d| &d["reason"]);
        let places =
            [&error["code"], &error["type"], &error["__type"], &error["details"]["error_code"]];
        let codes: Vec<_> = (places.into_iter().chain(reasons))
            .filter_map(|code| Some(code.as_str()?.to_lowercase()))
            .collect();
        let has_code = |list: &[&str]| codes.iter().any(|code| list.contains(&code.as_str()));
        let has_code_containing =
            |parts: &[&str]| codes.iter().any(|c| parts.iter().any(|p| c.contains(p)));
        let lowered = message.to_lowercase();
        let says = |list: &[&str]| list.iter().any(|words| lowered.contains(words));
        let too_much = says(&INPUT_WORDS) && says(&EXCESS_WORDS) && !says(&OTHER_LIMIT_WORDS);
        let numeric = relayed["code"].as_u64().or_else(|| relayed["code"].as_str()?.parse().ok());
        let status = status.or(numeric.filter(|code| (400..600).contains(code)));
        let rate_limited = status == Some(429)
            || has_code_containing(&["rate_limit", "throttl"])
            || (status != Some(401) && says(&RATE_WORDS));

        let kind = match status {
            _ if has_code(&QUOTA_CODES) => FailureKind::Trouble(Trouble::Quota),
            _ if has_code(&AUTH_CODES) => FailureKind::Trouble(Trouble::Auth),
            _ if has_code(&OVERFLOW_CODES) => FailureKind::Overflow,
            Some(401) => FailureKind::Trouble(Trouble::Auth),
            Some(403) if !rate_limited => FailureKind::Trouble(Trouble::Auth),
            Some(402) => FailureKind::Trouble(Trouble::Quota),
            Some(413) => FailureKind::Overflow,
            // No wait helps a request that is larger than a whole minute's allowance.
            _ if rate_limited && says(&["request too large"]) => FailureKind::Overflow,
            _ if rate_limited => FailureKind::Transient,
            Some(408 | 409) => FailureKind::Transient,
            _ if says(&OVERFLOW_WORDS) => FailureKind::Overflow,
            // Local servers report a picture that their model cannot take as their own fault.
            Some(500..) if says(&["image"]) && says(&["support", "decode", "load"]) => {
                FailureKind::Fatal
            }
            Some(500) if says(&GRAMMAR_WORDS) => FailureKind::Fatal,
            Some(500) if too_much => FailureKind::Overflow,
            Some(500..) => FailureKind::Transient,
            _ if says(&QUOTA_WORDS) => FailureKind::Trouble(Trouble::Quota),
            _ if says(&AUTH_WORDS) => FailureKind::Trouble(Trouble::Auth),
            _ if too_much => FailureKind::Overflow,
            Some(_) => FailureKind::Fatal,
            None if has_code_containing(&REFUSAL_CODE_PARTS) => FailureKind::Fatal,
            None => FailureKind::Transient,
        };
        let param = error["param"].as_str().unwrap_or_default().to_lowercase();
        Self {
            kind,
            retry_after: wait_in_error(error, &message),
            rate_limited,
            clues: format!("{param} {lowered} {}", codes.join(" ")),
            message: if message.is_empty() { "no reason was given".into() } else { message },
        }
    }

    pub(crate) fn into_result(self) -> TurnResult {
        let reset = self.retry_after.and_then(|wait| SystemTime::now().checked_add(wait));
        match self.kind {
            FailureKind::Transient => {
                TurnResult::troubled(Trouble::Provider, self.message).with_reset(reset)
            }
            FailureKind::Trouble(trouble) => {
                TurnResult::troubled(trouble, self.message).with_reset(reset)
            }
            FailureKind::Overflow => TurnResult::error(format!(
                "the request does not fit the model's context and cannot be shortened further: {}",
                self.message
            )),
            FailureKind::Fatal => TurnResult::error(self.message),
        }
    }
}

/// The wait that an error asks for in its members, or else in its `message`.
fn wait_in_error(error: &Value, message: &str) -> Option<Duration> {
    let seconds = |value: &Value| Duration::try_from_secs_f64(value.as_f64()?).ok();
    let mut details = error["details"].as_array().into_iter().flatten();
    details
        .find_map(|detail| leading_duration(detail["retryDelay"].as_str()?))
        .or_else(|| seconds(&error["resets_in_seconds"]))
        .or_else(|| seconds(&error["retry_after"]))
        .or_else(|| {
            let end = SystemTime::UNIX_EPOCH.checked_add(seconds(&error["resets_at"])?)?;
            Some(end.duration_since(SystemTime::now()).unwrap_or_default())
        })
        .or_else(|| {
            let message = message.to_lowercase();
            let phrases = ["again in ", "again after ", "retry in ", "retry after "];
            phrases.iter().find_map(|phrase| leading_duration(message.split_once(phrase)?.1))
        })
}

/// Reads `1m30s` or `20 seconds` from the start of a sentence.
fn leading_duration(text: &str) -> Option<Duration> {
    let words: Vec<_> = text.split_whitespace().take(2).collect();
    (1..=words.len()).rev().find_map(|count| {
        humantime::parse_duration(words[..count].join(" ").trim_end_matches(['.', ','])).ok()
    })
}

fn error_in(body: &Value) -> &Value {
    let body = body.get(0).unwrap_or(body);
    body.get("error").filter(|error| !error.is_null()).unwrap_or(body)
}

/// What the provider behind a relay answered: OpenRouter puts it in `metadata.raw`.
fn upstream_body(error: &Value) -> Option<Value> {
    match &error["metadata"]["raw"] {
        Value::Null => None,
        Value::String(raw) => Some(json_or_text(raw)),
        raw => Some(raw.clone()),
    }
}

fn json_or_text(text: &str) -> Value {
    let text = text.trim_start_matches('\u{feff}').trim();
    serde_json::from_str(text).unwrap_or_else(|_| Value::from(text))
}

fn message_of(error: &Value) -> String {
    [&error["message"], &error["detail"], error]
        .into_iter()
        .find_map(Value::as_str)
        .map_or_else(|| error.to_string(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_classified_by_status_and_code_before_wording() {
        let (auth, quota) =
            (FailureKind::Trouble(Trouble::Auth), FailureKind::Trouble(Trouble::Quota));
        let responses = [
            (403, "<html>no</html>", auth),
            (429, r#"{"error":{"type":"insufficient_quota","code":"new"}}"#, quota),
            (429, r#"{"error":{"details":{"error_code":"enforced_spend_limit_reached"}}}"#, quota),
            (429, r#"{"error":{"type":"usage_not_included"}}"#, quota),
            (400, r#"{"error":{"message":"Your credit balance is too low"}}"#, quota),
            (429, r#"{"error":{"message":"reduce the context length"}}"#, FailureKind::Transient),
            (408, "", FailureKind::Transient),
            (502, "Bad Gateway", FailureKind::Transient),
            (
                400,
                r#"{"error":"request exceeds the available context size"}"#,
                FailureKind::Overflow,
            ),
            (
                400,
                r#"[{"error":{"message":"Maximum context length is 8"}}]"#,
                FailureKind::Overflow,
            ),
            (413, "", FailureKind::Overflow),
            (400, r#"{"detail":"Store must be set to false"}"#, FailureKind::Fatal),
            (307, "", FailureKind::Fatal),
            (400, r#"[{"error":{"details":[{"reason":"API_KEY_INVALID"}]}}]"#, auth),
            (400, r#"{"error":"Incorrect API key provided: xa***"}"#, auth),
            (
                429,
                r#"{"error":{"message":"Request too large for gpt-5.5"}}"#,
                FailureKind::Overflow,
            ),
            (500, r#"{"error":{"message":"image input is not supported"}}"#, FailureKind::Fatal),
            (500, "context deadline exceeded", FailureKind::Transient),
            (500, "Input is too long for requested model", FailureKind::Overflow),
            (500, "JSON schema conversion failed", FailureKind::Fatal),
            (400, "Rate limit exceeded, try again in 1s", FailureKind::Transient),
            (403, "Rate limit exceeded, try again in 1s", FailureKind::Transient),
            (
                400,
                r#"{"__type":"ThrottlingException","message":"Too many tokens"}"#,
                FailureKind::Transient,
            ),
            (400, "Invalid 'input[3].call_id': string too long", FailureKind::Fatal),
        ];
        for (status, body, kind) in responses {
            assert_eq!(Failure::from_response(status, body.as_bytes()).kind, kind, "{body}");
        }
        let events = [
            (r#"{"error":{"code":502}}"#, FailureKind::Transient),
            (r#"{"error":{"code":"401"}}"#, auth),
            (r#"{"error":{"code":400}}"#, FailureKind::Fatal),
            (r#"{"type":"error","code":"context_length_exceeded"}"#, FailureKind::Overflow),
            (r#"{"error":{"type":"invalid_request_error"}}"#, FailureKind::Fatal),
            (r#"{"error":"something new"}"#, FailureKind::Transient),
            (r#"{"type":"error","code":"bio_policy"}"#, FailureKind::Fatal),
            (r#"{"error":{"code":"misalignment_policy_violation"}}"#, FailureKind::Fatal),
            (r#"{"error":{"code":"invalid_image"}}"#, FailureKind::Fatal),
            (r#"{"error":{"code":"image_too_large"}}"#, FailureKind::Fatal),
            (
                r#"{"error":{"code":"rate_limit_exceeded","message":"Too many tokens"}}"#,
                FailureKind::Transient,
            ),
        ];
        for (event, kind) in events {
            assert_eq!(
                Failure::from_event(&serde_json::from_str(event).unwrap()).kind,
                kind,
                "{event}"
            );
        }
    }

    #[test]
    fn an_overflow_is_known_in_any_vendor_s_words_and_other_limits_are_not_taken_for_one() {
        let sentences = [
            ("This model's maximum prompt length is 131072 but the request has more", true),
            ("Input is too long for requested model.", true),
            ("Your request exceeded model token limit: 262144", true),
            ("Range of input length should be [1, 129024]", true),
            ("Prompt exceeds max length", true),
            ("`inputs` tokens + `max_new_tokens` must be <= 4096", true),
            ("too many tokens: size limit exceeded by 11 tokens", true),
            ("input length and `max_tokens` exceed context limit: 190000 + 32000", true),
            ("max_tokens: 64000 > 32000, which is the maximum allowed number of tokens", false),
            ("input image exceeds 5 MB maximum", false),
            ("Invalid 'tools': array too long. Expected an array with maximum length 128", false),
        ];
        for (sentence, overflows) in sentences {
            let kind = Failure::from_response(400, sentence.as_bytes()).kind;
            assert_eq!(
                kind,
                if overflows { FailureKind::Overflow } else { FailureKind::Fatal },
                "{sentence}"
            );
        }
    }

    #[test]
    fn a_relay_s_error_is_read_as_its_upstream_s() {
        let raw = r#"{"type":"error","error":{"message":"prompt is too long: 9 > 8"}}"#;
        let error =
            serde_json::json!({"message": "Provider returned error", "metadata": {"raw": raw}});
        let failure = Failure::from_response(400, format!(r#"{{"error":{error}}}"#).as_bytes());
        assert_eq!(failure.message, "HTTP 400: Provider returned error: prompt is too long: 9 > 8");
        assert_eq!(failure.kind, FailureKind::Overflow);
    }
}
