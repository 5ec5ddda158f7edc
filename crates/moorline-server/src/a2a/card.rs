//! One card that clients of both versions can read.

use std::sync::Arc;

use axum::{
    extract::{OriginalUri, State},
    http::{HeaderMap, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use crate::{access, service::Service};

pub(crate) async fn card(
    State(service): State<Arc<Service>>,
    OriginalUri(whole): OriginalUri,
    route: Uri,
    headers: HeaderMap,
) -> Response {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let base = service.config.public_url.clone().unwrap_or_else(|| {
        let scheme = if header("x-forwarded-proto") == Some("https") { "https" } else { "http" };
        let mounted_at = whole.path().strip_suffix(route.path()).unwrap_or_default();
        format!("{scheme}://{}{mounted_at}", header("host").unwrap_or("localhost"))
    });
    let body = describe(&service, &format!("{}/a2a", base.trim_end_matches('/'))).to_string();
    let digest: String =
        access::hash(&body).iter().take(12).map(|byte| format!("{byte:02x}")).collect();
    let tag = format!("\"{digest}\"");
    let is_fresh =
        header("if-none-match").is_some_and(|known| known.contains(&tag) || known == "*");
    let caching = [
        (header::CACHE_CONTROL, "public, max-age=300".to_owned()),
        (header::LAST_MODIFIED, httpdate::fmt_http_date(service.started)),
        (header::ETAG, tag),
    ];
    if is_fresh {
        return (StatusCode::NOT_MODIFIED, caching).into_response();
    }
    (caching, [(header::CONTENT_TYPE, "application/json")], body).into_response()
}

fn describe(service: &Service, url: &str) -> Value {
    let interface =
        |version| json!({"url": url, "protocolBinding": "JSONRPC", "protocolVersion": version});
    let mut card = json!({
        "name": service.config.name,
        "description": "A coding agent whose tasks and conversations survive restarts.",
        "version": env!("CARGO_PKG_VERSION"),
        "supportedInterfaces": [interface("1.0"), interface("0.3")],
        "url": url,
        "preferredTransport": "JSONRPC",
        "protocolVersion": "0.3.0",
        "capabilities": {"streaming": true, "pushNotifications": false},
        "defaultInputModes": ["text/plain", "application/json", "image/png", "image/jpeg", "application/octet-stream"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{
            "id": "work",
            "name": "Work in the workspace",
            "description": "Answers questions and carries out tasks in its workspace, with the files that you send.",
            "tags": ["code", "files"],
        }],
    });
    if service.config.token_hash.is_some() {
        card["securitySchemes"] = json!({"bearer": {"type": "http", "scheme": "bearer", "httpAuthSecurityScheme": {"scheme": "bearer"}}});
        card["security"] = json!([{"bearer": []}]);
        card["securityRequirements"] = json!([{"schemes": {"bearer": {"list": []}}}]);
    }
    card
}
