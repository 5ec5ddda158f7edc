//! Moorline's errors and pauses as the protocol's.

use agent_client_protocol_schema::v1::{Error, ErrorCode};
use moorline_backend_http::SelectError;
use moorline_engine::{EngineError, Pause, PauseCode};
use moorline_store::TaskId;
use serde_json::json;

pub(super) fn error(code: ErrorCode, message: impl ToString) -> Error {
    Error::new(code.into(), message.to_string())
}

pub(super) fn invalid_request(message: impl ToString) -> Error {
    error(ErrorCode::InvalidRequest, message)
}

pub(super) fn invalid_params(message: impl ToString) -> Error {
    error(ErrorCode::InvalidParams, message)
}

pub(super) fn failed(message: impl ToString) -> Error {
    error(ErrorCode::InternalError, message)
}

pub(super) fn stopping() -> Error {
    error(ErrorCode::RequestCancelled, "Moorline is stopping; the session can be loaded again")
}

pub(super) fn paused(task: TaskId, pause: &Pause) -> Error {
    let is_auth = pause.code == PauseCode::Auth;
    let code = if is_auth { ErrorCode::AuthRequired } else { ErrorCode::InternalError };
    error(code, pause).data(json!({"task": task, "pause": pause.code}))
}

pub(super) fn of(cause: impl Into<moorline::Error>) -> Error {
    use moorline::Error::{Engine, Folder, Invalid, NoConversation, Provider};
    let cause = cause.into();
    let code = match &cause {
        Provider(SelectError::NoProvider | SelectError::NoKey { .. } | SelectError::BadKey) => {
            ErrorCode::AuthRequired
        }
        NoConversation(_) => ErrorCode::ResourceNotFound,
        Folder { .. }
        | Invalid(_)
        | Engine(EngineError::EmptyPrompt | EngineError::TooLarge { .. }) => {
            ErrorCode::InvalidParams
        }
        _ => ErrorCode::InternalError,
    };
    error(code, cause)
}
