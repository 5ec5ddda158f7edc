//! A2A's JSON-RPC errors, and which refusal becomes which.

use axum::http::StatusCode;
use moorline_engine::EngineError;
use moorline_store::StoreError;
use serde_json::{Value, json};

use super::wire::Version;
use crate::service::Refusal;

#[derive(Clone, Copy, Debug)]
pub(super) enum Code {
    Parse = -32700,
    InvalidRequest = -32600,
    MethodNotFound = -32601,
    InvalidParams = -32602,
    Internal = -32603,
    TaskNotFound = -32001,
    NotCancelable = -32002,
    NoPush = -32003,
    Unsupported = -32004,
    ContentType = -32005,
    NoExtendedCard = -32007,
    Version = -32009,
}

impl Code {
    /// Only A2A's own errors have one.
    fn reason(self) -> Option<&'static str> {
        Some(match self {
            Self::TaskNotFound => "TASK_NOT_FOUND",
            Self::NotCancelable => "TASK_NOT_CANCELABLE",
            Self::NoPush => "PUSH_NOTIFICATION_NOT_SUPPORTED",
            Self::Unsupported => "UNSUPPORTED_OPERATION",
            Self::ContentType => "CONTENT_TYPE_NOT_SUPPORTED",
            Self::NoExtendedCard => "EXTENDED_AGENT_CARD_NOT_CONFIGURED",
            Self::Version => "VERSION_NOT_SUPPORTED",
            Self::Parse
            | Self::InvalidRequest
            | Self::MethodNotFound
            | Self::InvalidParams
            | Self::Internal => return None,
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct RpcError {
    code: Code,
    message: String,
    /// 200, unless a proxy or a load balancer should notice.
    pub(super) status: StatusCode,
}

impl RpcError {
    pub(super) fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string(), status: StatusCode::OK }
    }

    pub(super) fn invalid(message: impl ToString) -> Self {
        Self::new(Code::InvalidParams, message)
    }

    pub(super) fn finished() -> Self {
        Self::new(
            Code::Unsupported,
            "the task has finished; send its contextId alone to go on with the conversation",
        )
    }

    pub(super) fn no_push() -> Self {
        Self::new(Code::NoPush, "push notifications are not supported")
    }

    pub(super) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub(super) fn render(&self, version: Version) -> Value {
        let mut error = json!({"code": self.code as i32, "message": self.message});
        if let (Version::V1, Some(reason)) = (version, self.code.reason()) {
            error["data"] = json!([{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason, "domain": "a2a-protocol.org"}]);
        }
        error
    }
}

impl From<Refusal> for RpcError {
    fn from(refusal: Refusal) -> Self {
        match &refusal {
            Refusal::NotFound => Self::new(Code::TaskNotFound, refusal),
            Refusal::Draining => {
                Self::new(Code::Internal, refusal).with_status(StatusCode::SERVICE_UNAVAILABLE)
            }
            Refusal::Full(_) | Refusal::Engine(EngineError::InboxFull(_)) => {
                Self::new(Code::Internal, refusal).with_status(StatusCode::TOO_MANY_REQUESTS)
            }
            Refusal::Engine(EngineError::Store(StoreError::Closed(_))) => Self::finished(),
            Refusal::Engine(
                EngineError::EmptyPrompt
                | EngineError::TooLarge { .. }
                | EngineError::NotPending(..)
                | EngineError::NotAsked(..),
            ) => Self::invalid(refusal),
            Refusal::Engine(_) | Refusal::Uploads(_) | Refusal::Runner(_) => {
                tracing::warn!(%refusal, "a request failed");
                Self::new(Code::Internal, refusal)
            }
        }
    }
}

impl From<EngineError> for RpcError {
    fn from(error: EngineError) -> Self {
        Refusal::from(error).into()
    }
}

impl From<StoreError> for RpcError {
    fn from(error: StoreError) -> Self {
        Refusal::from(error).into()
    }
}
