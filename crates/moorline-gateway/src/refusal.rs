//! The errors that the gateway itself answers with, in each vendor's shape.

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::json;

use crate::Api;
use crate::network::NetworkError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("WebSocket is not relayed; use HTTP")]
    WebSocket,
    #[error("only the model routes of this session's provider are relayed")]
    NoRoute,
    #[error("the request does not carry this session's token")]
    WrongToken,
    #[error("the request is larger than the limit of {0} MiB")]
    TooLarge(usize),
    #[error("the request did not arrive in time")]
    TooSlow,
    #[error("the request could not be read: {0}")]
    Unreadable(#[source] hyper::Error),
    #[error("this session may make no more model requests")]
    NotAdmitted,
    #[error("cannot reach {origin}: {source}")]
    Unreachable { origin: String, source: NetworkError },
    #[error(
        "the provider answered {0} in a compressed body, which is withheld as it may hold the key"
    )]
    CompressedError(StatusCode),
}

impl Refusal {
    fn status(&self, api: Api) -> StatusCode {
        match self {
            // Codex falls back to HTTP at once on this status, and retries on others.
            Self::WebSocket => StatusCode::UPGRADE_REQUIRED,
            Self::NoRoute => StatusCode::NOT_FOUND,
            Self::WrongToken => StatusCode::UNAUTHORIZED,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            // After a 400, at which Codex stops, Claude Code tries again and changes its model.
            Self::NotAdmitted if api == Api::Anthropic => StatusCode::PAYMENT_REQUIRED,
            Self::NotAdmitted | Self::Unreadable(_) => StatusCode::BAD_REQUEST,
            Self::Unreachable { .. } => StatusCode::BAD_GATEWAY,
            Self::CompressedError(status) => *status,
        }
    }

    pub(crate) fn response(&self, api: Api) -> Response<Full<Bytes>> {
        let status = self.status(api);
        let message = format!("Moorline's gateway: {self}");
        let (anthropic, openai, gemini) = match status.as_u16() {
            401 => ("authentication_error", "invalid_request_error", "UNAUTHENTICATED"),
            402 => ("billing_error", "invalid_request_error", "FAILED_PRECONDITION"),
            404 => ("not_found_error", "invalid_request_error", "NOT_FOUND"),
            413 => ("request_too_large", "invalid_request_error", "INVALID_ARGUMENT"),
            429 => ("rate_limit_error", "rate_limit_error", "RESOURCE_EXHAUSTED"),
            500.. => ("api_error", "server_error", "UNAVAILABLE"),
            _ => ("invalid_request_error", "invalid_request_error", "INVALID_ARGUMENT"),
        };
        let body = match api {
            Api::Anthropic => {
                json!({"type": "error", "error": {"type": anthropic, "message": message}})
            }
            Api::OpenAi => {
                json!({"error": {"message": message, "type": openai, "param": null, "code": null}})
            }
            Api::Gemini => {
                json!({"error": {"code": status.as_u16(), "message": message, "status": gemini}})
            }
        };
        let mut response = Response::new(Full::from(body.to_string()));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if !matches!(self, Self::TooSlow | Self::Unreachable { .. } | Self::CompressedError(_)) {
            // Anthropic's and OpenAI's clients put this header before their own rules.
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}
