//! Checks each request's host and token, and limits the size of its body.

use std::{net::IpAddr, sync::Arc, time::Duration};

use axum::{
    body::{Body, Bytes, HttpBody},
    extract::{Request, State},
    http::{StatusCode, Uri, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use sha2::{Digest, Sha256};

use crate::service::{Config, Service};

pub(crate) const MAX_BODY_BYTES: usize = 16 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Tokens are compared as hashes, so that timing tells nothing about them.
pub(crate) fn hash(token: &str) -> [u8; 32] {
    Sha256::digest(token.trim()).into()
}

/// The name in `HOST`, `HOST:PORT` or a URL.
pub(crate) fn host_name(text: &str) -> String {
    let uri = text.parse::<Uri>().unwrap_or_default();
    uri.host().unwrap_or(text).trim_matches(['[', ']']).to_ascii_lowercase()
}

/// Refuses a request whose `Host` or `Origin` is not one of the server's names. Otherwise a page in a browser could
/// reach a loopback server, directly or by DNS rebinding.
pub(crate) async fn require_known_host(
    State(service): State<Arc<Service>>,
    request: Request,
    next: Next,
) -> Response {
    match foreign_name(&service.config, &request) {
        Some(name) => (
            StatusCode::FORBIDDEN,
            format!("the host {name:?} is not one of this server's names\n"),
        )
            .into_response(),
        None => next.run(request).await,
    }
}

fn foreign_name(config: &Config, request: &Request) -> Option<String> {
    let is_known = |name: &String| {
        name == "localhost"
            || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
            || config.hosts.contains(name)
    };
    let named = |header| {
        request.headers().get(header).map(|value| host_name(value.to_str().unwrap_or_default()))
    };
    let host = named(header::HOST).or(request.uri().host().map(host_name));
    // With a token, a bare IP address is accepted as `Host`: it cannot be rebound, and health probes use one.
    let is_guarded_address =
        |name: &String| config.token_hash.is_some() && name.parse::<IpAddr>().is_ok();
    let foreign_host = host.filter(|name| !is_known(name) && !is_guarded_address(name));
    foreign_host.or(named(header::ORIGIN).filter(|name| !is_known(name)))
}

pub(crate) async fn require_token(
    State(service): State<Arc<Service>>,
    request: Request,
    next: Next,
) -> Response {
    let authorization =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let given = authorization
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    if service
        .config
        .token_hash
        .is_some_and(|expected| given.map(|(_, token)| hash(token)) != Some(expected))
    {
        return (
            StatusCode::UNAUTHORIZED,
            [(header::WWW_AUTHENTICATE, "Bearer")],
            "a bearer token is required\n",
        )
            .into_response();
    }
    next.run(request).await
}

pub(crate) async fn read_body(body: Body) -> Result<Bytes, (StatusCode, String)> {
    let too_large = || {
        (
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is over the limit of {MAX_BODY_BYTES} bytes"),
        )
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_BYTES)).await {
        Ok(Ok(body)) => match moorline_protocol::check_intricacy(&body) {
            Ok(()) => Ok(body),
            Err(limit) => Err((
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is {limit}; send such data as a file"),
            )),
        },
        Ok(Err(error)) => {
            tracing::debug!(%error, "cannot read a request's body");
            Err(too_large())
        }
        Err(_) => Err((
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive in {BODY_TIMEOUT:?}"),
        )),
    }
}
