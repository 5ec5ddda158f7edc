//! Provider errors, and the envelope that each wire puts them in.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::Wire;

/// An error as a provider would report it. Each wire supplies its own envelope, status and codes.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct ApiError {
    status: Option<u16>,
    kind: Option<Kind>,
    message: Option<String>,
    code: Option<String>,
    param: Option<String>,
    pub(crate) retry_after: Option<f64>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Auth,
    RateLimit,
    Quota,
    ContextOverflow,
    Overloaded,
}

impl ApiError {
    /// The error that providers usually send with this HTTP status.
    pub fn status(status: u16) -> Self {
        Self { status: Some(status), ..Self::default() }
    }

    /// The key is wrong.
    pub fn auth() -> Self {
        Self::of(Kind::Auth)
    }

    /// Too many requests; a retry helps.
    pub fn rate_limit() -> Self {
        Self::of(Kind::RateLimit)
    }

    /// The account has no credit left; a retry does not help.
    pub fn quota() -> Self {
        Self::of(Kind::Quota)
    }

    /// The request does not fit the model's context window.
    pub fn context_overflow() -> Self {
        Self::of(Kind::ContextOverflow)
    }

    /// The provider is overloaded.
    pub fn overloaded() -> Self {
        Self::of(Kind::Overloaded)
    }

    /// Replaces the usual message.
    #[must_use]
    pub fn message(mut self, message: impl Into<String>) -> Self {
        self.message = Some(message.into());
        self
    }

    /// Replaces the usual `code`, on the wires that have one.
    #[must_use]
    pub fn code(mut self, code: impl Into<String>) -> Self {
        self.code = Some(code.into());
        self
    }

    /// Adds a `retry-after` header.
    #[must_use]
    pub fn retry_after(mut self, delay: Duration) -> Self {
        self.retry_after = Some(delay.as_secs_f64());
        self
    }

    fn of(kind: Kind) -> Self {
        Self { kind: Some(kind), ..Self::default() }
    }

    pub(crate) fn invalid(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..Self::status(400).message(message) }
    }

    pub(crate) fn given_status(&self) -> Option<u16> {
        self.status
    }

    fn kind(&self) -> Option<Kind> {
        self.kind.or(match self.status {
            Some(401) => Some(Kind::Auth),
            Some(402) => Some(Kind::Quota),
            Some(429) => Some(Kind::RateLimit),
            Some(503 | 529) => Some(Kind::Overloaded),
            _ => None,
        })
    }

    pub(crate) fn status_on(&self, wire: Wire) -> u16 {
        self.status.unwrap_or(match (self.kind, wire) {
            (Some(Kind::Auth), _) => 401,
            (Some(Kind::Quota), Wire::Anthropic) => 402,
            (Some(Kind::RateLimit | Kind::Quota), _) => 429,
            (Some(Kind::ContextOverflow), _) => 400,
            (Some(Kind::Overloaded), Wire::Anthropic) => 529,
            (Some(Kind::Overloaded), _) => 503,
            (None, _) => 500,
        })
    }

    pub(crate) fn message_on(&self, wire: Wire) -> &str {
        self.message.as_deref().unwrap_or(match (self.kind(), wire) {
            (Some(Kind::Auth), _) => "The API key is not valid.",
            (Some(Kind::RateLimit), _) => "Rate limit reached.",
            (Some(Kind::Quota), _) => "The account has used up its quota.",
            (Some(Kind::ContextOverflow), Wire::Anthropic) => {
                "prompt is too long: 250000 tokens > 200000 maximum"
            }
            (Some(Kind::ContextOverflow), _) => "The input exceeds the context window.",
            (Some(Kind::Overloaded), _) => "Overloaded",
            (None, _) => "The request failed.",
        })
    }

    pub(crate) fn envelope(&self, wire: Wire) -> Value {
        let (status, message) = (self.status_on(wire), self.message_on(wire));
        match wire {
            Wire::Anthropic => json!({
                "type": "error",
                "error": {"type": anthropic_type(status), "message": message},
                "request_id": "req_fake",
            }),
            Wire::Gemini => json!({
                "error": {"code": status, "message": message, "status": gemini_status(status)},
            }),
            Wire::Codex if self.kind() == Some(Kind::Quota) => json!({"error": {
                "type": "usage_limit_reached",
                "message": message,
                "plan_type": "plus",
                "resets_at": crate::sign_in::now() + 3600,
            }}),
            Wire::Chat | Wire::Responses | Wire::Codex => self.openai_envelope(wire),
        }
    }

    fn openai_envelope(&self, wire: Wire) -> Value {
        let (kind, code) = match self.kind() {
            Some(Kind::Auth) => ("invalid_request_error", Some("invalid_api_key")),
            Some(Kind::RateLimit) => ("rate_limit_error", Some("rate_limit_exceeded")),
            Some(Kind::Quota) => ("insufficient_quota", Some("insufficient_quota")),
            Some(Kind::ContextOverflow) => {
                ("invalid_request_error", Some("context_length_exceeded"))
            }
            Some(Kind::Overloaded) => ("server_error", Some("server_is_overloaded")),
            None if self.status_on(wire) >= 500 => ("server_error", Some("server_error")),
            None => ("invalid_request_error", None),
        };
        let overflowed = (self.kind == Some(Kind::ContextOverflow))
            .then_some(if wire == Wire::Chat { "messages" } else { "input" });
        json!({"error": {
            "message": self.message_on(wire),
            "type": kind,
            "param": self.param.as_deref().or(overflowed),
            "code": self.code.as_deref().or(code),
        }})
    }
}

fn anthropic_type(status: u16) -> &'static str {
    match status {
        401 => "authentication_error",
        402 => "billing_error",
        403 => "permission_error",
        404 => "not_found_error",
        409 => "conflict_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 | 529 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    }
}

fn gemini_status(status: u16) -> &'static str {
    match status {
        401 => "UNAUTHENTICATED",
        403 => "PERMISSION_DENIED",
        404 => "NOT_FOUND",
        429 => "RESOURCE_EXHAUSTED",
        503 => "UNAVAILABLE",
        500.. => "INTERNAL",
        _ => "INVALID_ARGUMENT",
    }
}
