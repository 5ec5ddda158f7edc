//! A received request, as tests and handlers see it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use crate::route::Route;
use crate::{Conversation, Wire};

/// A request as it was received. Its JSON and its neutral view are worked out on first use.
#[derive(Clone)]
pub struct Request {
    received: Arc<Received>,
    json: OnceLock<Value>,
    conversation: OnceLock<Conversation>,
}

struct Received {
    client: SocketAddr,
    head: Head,
    route: Route,
    body: Vec<u8>,
    refusal: OnceLock<String>,
}

pub(crate) struct Head {
    pub(crate) method: String,
    pub(crate) target: String,
    pub(crate) headers: Vec<(String, String)>,
}

impl Head {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        let found = self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    pub(crate) fn path_and_query(&self) -> (&str, &str) {
        self.target.split_once('?').unwrap_or((&self.target, ""))
    }
}

impl Request {
    pub(crate) fn new(client: SocketAddr, head: Head, body: Vec<u8>) -> Self {
        let route = Route::of(&head);
        Self::view(Arc::new(Received { client, head, route, body, refusal: OnceLock::new() }))
    }

    fn view(received: Arc<Received>) -> Self {
        Self { received, json: OnceLock::new(), conversation: OnceLock::new() }
    }

    /// The same request without what was parsed from it, which is several times its size.
    pub(crate) fn unparsed(&self) -> Self {
        Self::view(Arc::clone(&self.received))
    }

    /// Where it came from. Requests on one connection have the same address.
    pub fn client(&self) -> SocketAddr {
        self.received.client
    }

    /// Such as `POST`.
    pub fn method(&self) -> &str {
        &self.received.head.method
    }

    /// The path, without the query.
    pub fn path(&self) -> &str {
        self.received.head.path_and_query().0
    }

    /// What followed the `?`, or `""`.
    pub fn query(&self) -> &str {
        self.received.head.path_and_query().1
    }

    /// Every header in order, with its name in lower case.
    pub fn headers(&self) -> &[(String, String)] {
        &self.received.head.headers
    }

    /// The first header of this name.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.received.head.header(name)
    }

    /// The key or token, from whichever header carried it.
    pub fn api_key(&self) -> Option<&str> {
        self.header("x-api-key")
            .or_else(|| self.header("x-goog-api-key"))
            .or_else(|| self.header("api-key"))
            .or_else(|| self.header("authorization")?.split_once(' ').map(|(_, token)| token))
    }

    /// The body's bytes.
    pub fn body(&self) -> &[u8] {
        &self.received.body
    }

    /// The body as JSON; `null` if it is anything else.
    pub fn json(&self) -> &Value {
        self.json.get_or_init(|| serde_json::from_slice(self.body()).unwrap_or_default())
    }

    /// The wire, if this asks a model for a reply.
    pub fn wire(&self) -> Option<Wire> {
        match self.route() {
            Route::Generate(wire) => Some(wire),
            _ => None,
        }
    }

    /// The wire-neutral view; empty unless this asks a model for a reply.
    pub fn conversation(&self) -> &Conversation {
        self.conversation.get_or_init(|| self.wire().map(|w| w.read(self)).unwrap_or_default())
    }

    /// Why the fake refused this request, if it did.
    pub fn refusal(&self) -> Option<&str> {
        self.received.refusal.get().map(String::as_str)
    }

    pub(crate) fn mark_refused(&self, reason: &str) {
        self.received.refusal.get_or_init(|| reason.into());
    }

    pub(crate) fn route(&self) -> Route {
        self.received.route
    }

    pub(crate) fn target(&self) -> &str {
        &self.received.head.target
    }

    pub(crate) fn model(&self) -> &str {
        match self.path().strip_prefix("/v1beta/models/") {
            Some(rest) => rest.split_once(':').map_or(rest, |(model, _)| model),
            None => self.json()["model"].as_str().unwrap_or_default(),
        }
    }

    pub(crate) fn wants_stream(&self) -> bool {
        self.json()["stream"] == true || self.path().ends_with(":streamGenerateContent")
    }

    /// The entry for this request in `GET /__fake/requests`.
    pub(crate) fn describe(&self) -> Value {
        let mut headers = BTreeMap::<&str, String>::new();
        for (name, value) in self.headers() {
            let repeated = |all: &mut String| all.push_str(&format!(", {value}"));
            headers.entry(name).and_modify(repeated).or_insert_with(|| value.clone());
        }
        let mut entry = json!({
            "method": self.method(),
            "path": self.path(),
            "query": self.query(),
            "headers": headers,
            "body": self.json(),
            "wire": self.wire(),
            "refusal": self.refusal(),
        });
        if self.json().is_null() && !self.body().is_empty() {
            entry["body"] = String::from_utf8_lossy(self.body()).into();
        }
        if self.wire().is_some() {
            entry["conversation"] = json!(self.conversation());
            entry["user_text"] = self.conversation().user_text().into();
            entry["step"] = self.conversation().step().into();
        }
        entry
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = &self.body()[..self.body().len().min(400)];
        write!(f, "{} {} {}", self.method(), self.target(), String::from_utf8_lossy(start))?;
        self.refusal().map_or(Ok(()), |reason| write!(f, " (refused: {reason})"))
    }
}
