//! Which path does what, and every answer that is not a model's reply.

use serde_json::{Value, json};

use crate::provider::ServerState;
use crate::request::Head;
use crate::response::Response;
use crate::wire::{LITE_MODEL, check_anthropic_version, codex_objection, tokens};
use crate::{ApiError, Request, Wire};

pub(crate) const CODEX_ROOT: &str = "/backend-api/codex";
const MODEL: &str = "fake-model";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    Generate(Wire),
    CountTokens(Wire),
    Models(Wire),
    SignIn,
    Upgrade,
    Control,
    Unknown,
}

impl Route {
    pub(crate) fn of(head: &Head) -> Self {
        if head.header("upgrade").is_some_and(|to| to.eq_ignore_ascii_case("websocket")) {
            return Self::Upgrade;
        }
        let path = head.path_and_query().0;
        let gemini_action = path.strip_prefix("/v1beta/models/").and_then(|p| p.rsplit_once(':'));
        match (head.method.as_str(), gemini_action.map_or(path, |(_, action)| action)) {
            (_, path) if path.starts_with("/__fake/") => Self::Control,
            ("POST", "/v1/chat/completions" | "/chat/completions") => Self::Generate(Wire::Chat),
            ("POST", path) if is_azure_deployment(path) => Self::Generate(Wire::Chat),
            ("POST", "/v1/responses" | "/responses") => Self::Generate(Wire::Responses),
            ("POST", "/v1/messages") => Self::Generate(Wire::Anthropic),
            ("POST", "/backend-api/codex/responses") => Self::Generate(Wire::Codex),
            ("POST", "generateContent" | "streamGenerateContent") => Self::Generate(Wire::Gemini),
            ("POST", "/v1/messages/count_tokens") => Self::CountTokens(Wire::Anthropic),
            ("POST", "countTokens") => Self::CountTokens(Wire::Gemini),
            ("GET", "/v1/models") if head.header("anthropic-version").is_some() => {
                Self::Models(Wire::Anthropic)
            }
            ("GET", "/v1/models" | "/models") => Self::Models(Wire::Chat),
            ("GET", "/backend-api/codex/models") => Self::Models(Wire::Codex),
            ("GET", "/v1beta/models") => Self::Models(Wire::Gemini),
            ("GET", "/oauth/authorize")
            | (
                "POST",
                "/oauth/token"
                | "/api/accounts/deviceauth/usercode"
                | "/api/accounts/deviceauth/token",
            ) => Self::SignIn,
            _ => Self::Unknown,
        }
    }
}

fn is_azure_deployment(path: &str) -> bool {
    let route = path.strip_prefix("/openai/deployments/").and_then(|rest| rest.split_once('/'));
    route.is_some_and(|(_, route)| route == "chat/completions")
}

pub(crate) enum Routed {
    Answered(Response),
    /// The request is in order, and a model's reply is due.
    ToModel(Wire),
}

pub(crate) fn route(shared: &ServerState, request: &Request) -> Routed {
    if let Some(refusal) = refusal(shared, request) {
        return Routed::Answered(refusal);
    }
    let count = tokens(request.body().len());
    let error = |status, why| Response::error(Wire::Chat, &ApiError::status(status).message(why));
    let unknown =
        || error(404, format!("The fake provider has no {} {}", request.method(), request.path()));
    Routed::Answered(match request.route() {
        Route::Generate(wire) => return Routed::ToModel(wire),
        Route::CountTokens(Wire::Gemini) => Response::json(200, &json!({"totalTokens": count})),
        Route::CountTokens(_) => Response::json(200, &json!({"input_tokens": count})),
        Route::Models(wire) => Response::json(200, &models(wire)),
        Route::SignIn => shared.issuer.lock().answer(request, shared.options.token_lifetime),
        Route::Upgrade => error(426, "WebSocket is not served; use HTTP.".into()),
        Route::Control => {
            control(shared, request).map_or_else(unknown, |b| Response::json(200, &b))
        }
        Route::Unknown => unknown(),
    })
}

fn refusal(shared: &ServerState, request: &Request) -> Option<Response> {
    let (Route::Generate(wire) | Route::CountTokens(wire) | Route::Models(wire)) = request.route()
    else {
        return None;
    };
    let refuse = |error: ApiError| {
        request.mark_refused(error.message_on(wire));
        Response::error(wire, &error)
    };
    if shared.options.api_key.as_deref().is_some_and(|key| request.api_key() != Some(key)) {
        return Some(refuse(ApiError::auth()));
    }
    if shared.options.lenient {
        return None;
    }
    if let Some(error) = account_objection(shared, request, wire) {
        return Some(refuse(error));
    }
    if wire == Wire::Codex {
        if let Err(error) = shared.issuer.lock().admit(request) {
            return Some(refuse(error));
        }
        let objection = match request.route() {
            Route::Generate(_) => codex_objection(request),
            _ if request.query().contains("client_version=") => None,
            _ => Some("The query parameter client_version is required"),
        };
        if let Some(detail) = objection {
            request.mark_refused(detail);
            return Some(Response::json(400, &json!({"detail": detail})));
        }
    }
    match request.route() {
        Route::Generate(_) => wire.check(request, &shared.seals).err().map(refuse),
        _ if wire == Wire::Anthropic => check_anthropic_version(request).err().map(refuse),
        _ => None,
    }
}

/// The rules that depend on whose key it is.
fn account_objection(shared: &ServerState, request: &Request, wire: Wire) -> Option<ApiError> {
    let options = &shared.options;
    if let Some(name) = options.required_headers.iter().find(|name| request.header(name).is_none())
    {
        return Some(ApiError::status(400).message(format!("This key needs the header {name}.")));
    }
    let is_unverified = options.unverified_organization && wire == Wire::Responses;
    (is_unverified && request.json()["reasoning"]["summary"].is_string()).then(|| {
        let why = "Your organization must be verified to generate reasoning summaries.";
        ApiError::invalid("reasoning.summary", why).code("unsupported_value")
    })
}

fn models(wire: Wire) -> Value {
    match wire {
        Wire::Chat | Wire::Responses => json!({
            "object": "list",
            "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "moorline"}],
        }),
        Wire::Anthropic => json!({
            "data": [{
                "id": MODEL,
                "type": "model",
                "lifecycle": "active",
                "display_name": MODEL,
                "created_at": "1970-01-01T00:00:00Z",
            }],
            "has_more": false,
            "first_id": MODEL,
            "last_id": MODEL,
        }),
        Wire::Codex => json!({"models": [
            {"slug": MODEL, "display_name": MODEL},
            {"slug": LITE_MODEL, "display_name": LITE_MODEL, "use_responses_lite": true},
        ]}),
        Wire::Gemini => json!({"models": [{
            "name": format!("models/{MODEL}"),
            "supportedGenerationMethods": ["generateContent", "countTokens"],
        }]}),
    }
}

fn control(shared: &ServerState, request: &Request) -> Option<Value> {
    let segments: Vec<_> = request.path().split('/').skip(2).collect();
    let gate =
        |name: &str| shared.gate(&percent_encoding::percent_decode_str(name).decode_utf8_lossy());
    let gate = match (request.method(), segments.as_slice()) {
        ("GET", ["requests"]) => {
            let log = shared.log.lock();
            let requests: Value = log.requests().into_iter().map(|r| r.describe()).collect();
            return Some(json!({"requests": requests, "dropped": log.dropped}));
        }
        ("GET", ["gates", name]) => gate(name),
        ("POST", ["gates", name, action @ ("open" | "close")]) => {
            let gate = gate(name);
            if *action == "open" {
                gate.open()
            } else {
                gate.close()
            }
            gate
        }
        _ => return None,
    };
    Some(json!(gate.state()))
}
