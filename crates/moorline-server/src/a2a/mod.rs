//! A2A 0.3 and 1.0 over JSON-RPC. The method names do not overlap, so the method picks the version.

mod card;
mod error;
mod follow_up;
mod history;
mod incoming;
mod list;
mod methods;
mod since;
mod task_status;
mod updates;
mod wire;

use std::{convert::Infallible, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{StatusCode, header, request::Parts},
    response::{
        IntoResponse, Response,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tracing::Instrument;

pub(crate) use self::card::card;
use self::{
    error::{Code, RpcError},
    methods::{Method, RpcResult},
    wire::Version,
};
use crate::{
    access,
    service::{Service, trace_parent},
};

pub(crate) async fn handle(State(service): State<Arc<Service>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let claimed = claimed_version(&head);
    let fallback = claimed.unwrap_or(Version::V1);
    let mut envelope = match read_envelope(&head, body).await {
        Ok(envelope) => envelope,
        Err(error) => return error_response(&Value::Null, fallback, &error),
    };
    let id = envelope
        .get("id")
        .filter(|id| id.is_string() || id.is_number())
        .cloned()
        .unwrap_or_default();
    let (version, method) = match route(&envelope, claimed) {
        Ok(route) => route,
        Err(error) => return error_response(&id, fallback, &error),
    };
    let span = tracing::debug_span!("a2a", method = envelope["method"].as_str());
    let (params, caller) = (envelope["params"].take(), trace_parent(&head));
    match methods::call(&service, version, method, params, caller).instrument(span).await {
        Ok(RpcResult::One(result)) => {
            json_response(StatusCode::OK, &reply(&id, version, Ok(result)))
        }
        Ok(RpcResult::Stream(updates)) => {
            let event = move |update| {
                Ok::<_, Infallible>(Event::default().data(reply(&id, version, update).to_string()))
            };
            Sse::new(updates.map(event)).keep_alive(KeepAlive::default()).into_response()
        }
        Err(error) => error_response(&id, version, &error),
    }
}

/// `None` for a version that is not served. Patch numbers do not count.
fn claimed_version(head: &Parts) -> Option<Version> {
    let in_header = head.headers.get("a2a-version").map(|value| value.to_str().unwrap_or("?"));
    let mut in_query =
        head.uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
    let claim = in_header.or(in_query
        .find(|(name, _)| name.eq_ignore_ascii_case("a2a-version"))
        .map(|(_, value)| value));
    match claim.unwrap_or_default().trim().split('.').take(2).collect::<Vec<_>>()[..] {
        [""] | ["0", "3"] => Some(Version::V0_3),
        ["1", "0"] => Some(Version::V1),
        _ => None,
    }
}

async fn read_envelope(head: &Parts, body: axum::body::Body) -> Result<Value, RpcError> {
    let body = access::read_body(body)
        .await
        .map_err(|(status, why)| RpcError::new(Code::InvalidRequest, why).with_status(status))?;
    let content_type =
        head.headers.get(header::CONTENT_TYPE).map(|value| value.to_str().unwrap_or_default());
    if content_type.is_some_and(|value| {
        !value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase().ends_with("json")
    }) {
        return Err(RpcError::new(Code::ContentType, "the Content-Type must be application/json"));
    }
    serde_json::from_slice(&body).map_err(|error| {
        RpcError::new(Code::Parse, format!("the body is not JSON of at most 128 levels: {error}"))
    })
}

fn route(envelope: &Value, claimed: Option<Version>) -> Result<(Version, Method), RpcError> {
    let is_request = envelope["jsonrpc"] == "2.0"
        && matches!(envelope["id"], Value::Null | Value::String(_) | Value::Number(_));
    let name = envelope["method"].as_str().filter(|_| is_request);
    let name = name.ok_or_else(|| {
        RpcError::new(Code::InvalidRequest, "expected one JSON-RPC 2.0 request with a method")
    })?;
    let claimed =
        claimed.ok_or_else(|| RpcError::new(Code::Version, "only A2A 0.3 and 1.0 are served"))?;
    match Method::named(name) {
        None => Err(RpcError::new(Code::MethodNotFound, format!("there is no method {name:?}"))),
        Some((version, _)) if version != claimed => Err(RpcError::new(
            Code::Version,
            format!("{name} needs the header A2A-Version: {}", version.number()),
        )),
        Some(route) => Ok(route),
    }
}

fn reply(id: &Value, version: Version, outcome: Result<Value, RpcError>) -> Value {
    match outcome {
        Ok(result) => json!({"jsonrpc": "2.0", "id": id, "result": result}),
        Err(error) => json!({"jsonrpc": "2.0", "id": id, "error": error.render(version)}),
    }
}

fn error_response(id: &Value, version: Version, error: &RpcError) -> Response {
    tracing::debug!(?error, "refusing a request");
    let mut response = json_response(error.status, &reply(id, version, Err(error.clone())));
    if matches!(error.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
        response.headers_mut().insert(header::RETRY_AFTER, 1.into());
    }
    response
}

fn json_response(status: StatusCode, body: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
