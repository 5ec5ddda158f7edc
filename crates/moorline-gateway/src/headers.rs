//! Which headers cross the gateway.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hyper::header::{
    ACCEPT_ENCODING, AUTHORIZATION, CONNECTION, CONTENT_ENCODING, EXPECT, HOST, HeaderMap,
    HeaderName, HeaderValue, UPGRADE,
};

pub(crate) const ANTHROPIC_KEY: HeaderName = HeaderName::from_static("x-api-key");
pub(crate) const GEMINI_KEY: HeaderName = HeaderName::from_static("x-goog-api-key");
/// Google's servers obey it, which would undo the check of a request's method.
const METHOD_OVERRIDE: HeaderName = HeaderName::from_static("x-http-method-override");

/// The headers that describe one connection, and are not passed on. The length is among them because each side frames
/// a body anew. A reply is then always sent in
/// chunks, so the agent cannot see its end before the gateway has.
const OF_ONE_CONNECTION: [&str; 10] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// The agent's headers as they go upstream, before the key is added.
pub(crate) fn for_upstream(headers: HeaderMap) -> HeaderMap {
    let mut headers = end_to_end(headers);
    for name in [ANTHROPIC_KEY, AUTHORIZATION, GEMINI_KEY, HOST, EXPECT, METHOD_OVERRIDE] {
        headers.remove(name);
    }
    // Usage cannot be read from a compressed reply.
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers
}

/// Without the headers that describe only the connection that they came on.
pub(crate) fn end_to_end(mut headers: HeaderMap) -> HeaderMap {
    let listed: Vec<_> = items(&headers, CONNECTION).map(str::to_owned).collect();
    for name in listed.iter().map(String::as_str).chain(OF_ONE_CONNECTION) {
        headers.remove(name);
    }
    headers
}

pub(crate) fn asks_for_websocket(headers: &HeaderMap) -> bool {
    items(headers, UPGRADE).any(|protocol| protocol.eq_ignore_ascii_case("websocket"))
}

pub(crate) fn is_compressed(headers: &HeaderMap) -> bool {
    items(headers, CONTENT_ENCODING).any(|coding| !coding.eq_ignore_ascii_case("identity"))
}

fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

/// When the provider says that a refused request may be made again.
pub(crate) fn end_of_limit(headers: &HeaderMap) -> Option<SystemTime> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let seconds = |name| Duration::try_from_secs_f64(text(name)?.parse().ok()?).ok();
    let wait = seconds("retry-after-ms").map(|ms| ms / 1000).or_else(|| seconds("retry-after"));
    if let Some(wait) = wait {
        return SystemTime::now().checked_add(wait);
    }
    let date = text("retry-after").and_then(|date| httpdate::parse_http_date(date).ok());
    // A subscription's headers tell of its window on every reply, whether or not it is used up.
    let is_used_up = text("anthropic-ratelimit-unified-status") == Some("rejected");
    let window = seconds("anthropic-ratelimit-unified-reset").filter(|_| is_used_up);
    date.or_else(|| UNIX_EPOCH.checked_add(window?))
}
