//! A minimal A2A and MCP client that stands in for a control plane.

use std::{fmt, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use reqwest::{Client, header};
use serde_json::{Value, json};
use url::Url;
use uuid::Uuid;

const MAX_REPLY_BYTES: usize = 16 << 20;

/// The runtime could not be asked, or did not answer in the protocol.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The URL cannot be used.
    #[error("`{0}` is not an http:// or https:// URL")]
    BadUrl(String),
    /// No whole reply arrived.
    #[error("{url}: {cause}")]
    #[non_exhaustive]
    Transport {
        /// What was called.
        url: String,
        /// What went wrong.
        cause: String,
    },
    /// The reply is not a JSON-RPC result.
    #[error("{url} answered {problem}")]
    #[non_exhaustive]
    Envelope {
        /// What was called.
        url: String,
        /// What it answered.
        problem: String,
    },
}

/// A file to send inline.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    name: String,
    media_type: String,
    bytes: Vec<u8>,
}

impl File {
    /// Describes a file.
    pub fn new(
        name: impl Into<String>,
        media_type: impl Into<String>,
        bytes: impl Into<Vec<u8>>,
    ) -> Self {
        Self { name: name.into(), media_type: media_type.into(), bytes: bytes.into() }
    }
}

/// The result of a `message/send`: a task or a message.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply(Value);

impl Reply {
    /// The text parts of the result, its artifacts and its status message, joined.
    pub fn text(&self) -> String {
        let artifacts = self.0["artifacts"].as_array().into_iter().flatten();
        let holders = [&self.0].into_iter().chain(artifacts).chain([&self.0["status"]["message"]]);
        let parts = holders.filter_map(|holder| holder["parts"].as_array()).flatten();
        parts
            .filter(|part| part["kind"] == "text")
            .filter_map(|part| part["text"].as_str())
            .collect()
    }

    /// The task's id, if the result is a task.
    pub fn task_id(&self) -> Option<&str> {
        self.0["id"].as_str()
    }

    /// The task's state, if the result is a task.
    pub fn state(&self) -> Option<&str> {
        self.0["status"]["state"].as_str()
    }

    /// The result as it came.
    pub fn json(&self) -> &Value {
        &self.0
    }
}

/// Talks to one runtime as a control plane would.
#[derive(Clone)]
pub struct Simulator {
    client: Client,
    base: Url,
    token: Option<String>,
    timeout: Duration,
}

impl Simulator {
    /// A simulator for the runtime at `url`, with or without its `/a2a`. A call times out after 60 s.
    ///
    /// # Errors
    /// [`Error::BadUrl`] unless it is an `http://` or `https://` URL, and [`Error::Transport`] if TLS cannot be set up.
    pub fn new(url: &str) -> Result<Self, Error> {
        let base =
            Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base = base.ok_or_else(|| Error::BadUrl(url.to_owned()))?;
        // This fails only if the program has already chosen a provider, which will do.
        #[allow(deprecated, reason = "ring builds in seconds and needs no cmake")]
        if rustls::crypto::ring::default_provider().install_default().is_err() {
            tracing::trace!("a TLS provider was installed already");
        }
        // No pooling, since the runtime may be restarted between calls.
        let mut client = Client::builder()
            .no_proxy()
            .pool_max_idle_per_host(0)
            .redirect(reqwest::redirect::Policy::none());
        if base.scheme() == "http" {
            client = client.tls_certs_only([]);
        }
        let client = client.build().map_err(|error| transport(&base, error))?;
        Ok(Self { client, base, token: None, timeout: Duration::from_secs(60) })
    }

    /// Sends this bearer token.
    #[must_use]
    pub fn with_token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Sets how long one call may take.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sends text and waits for the reply.
    ///
    /// # Errors
    /// [`Error::Transport`] if no whole reply arrives in time, and [`Error::Envelope`] if it is not a JSON-RPC result.
    pub async fn send_text(
        &self,
        text: &str,
        context: &str,
        task: Option<&str>,
    ) -> Result<Reply, Error> {
        self.send(vec![text_part(text)], context, task).await
    }

    /// Sends a file, with or without text, and waits for the reply.
    ///
    /// # Errors
    /// As [`send_text`](Self::send_text).
    pub async fn send_file(
        &self,
        file: &File,
        text: Option<&str>,
        context: &str,
        task: Option<&str>,
    ) -> Result<Reply, Error> {
        let file = json!({"name": file.name, "mimeType": file.media_type, "bytes": STANDARD.encode(&file.bytes)});
        let mut parts = Vec::from_iter(text.map(text_part));
        parts.push(json!({"kind": "file", "file": file}));
        self.send(parts, context, task).await
    }

    /// Reads the runtime's memory over MCP, with no handshake. `None` if it has no such key.
    ///
    /// # Errors
    /// As [`send_text`](Self::send_text).
    pub async fn probe_memory(&self, key: &str) -> Result<Option<String>, Error> {
        let result = self
            .call("mcp", "tools/call", json!({"name": "recall_memory", "arguments": {"key": key}}))
            .await?;
        let mut texts = result["content"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|block| block["text"].as_str());
        Ok(texts.next().filter(|_| result["isError"] != true).map(str::to_owned))
    }

    async fn send(
        &self,
        parts: Vec<Value>,
        context: &str,
        task: Option<&str>,
    ) -> Result<Reply, Error> {
        let id = Uuid::new_v4().to_string();
        let params = json!({
            "message": {"kind": "message", "role": "user", "messageId": id, "contextId": context, "taskId": task, "parts": parts},
            "configuration": {"acceptedOutputModes": ["text/plain"], "blocking": true},
        });
        self.call("a2a", "message/send", params).await.map(Reply)
    }

    async fn call(&self, route: &str, method: &str, params: Value) -> Result<Value, Error> {
        let mut url = self.base.clone();
        url.set_path(&format!(
            "{}/{route}",
            self.base.path().trim_end_matches('/').trim_end_matches("/a2a")
        ));
        let id = Uuid::new_v4().to_string();
        let body =
            json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).to_string();
        let mut request = self
            .client
            .post(url.clone())
            .timeout(self.timeout)
            .header(header::CONTENT_TYPE, "application/json");
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let mut response =
            request.body(body).send().await.map_err(|error| transport(&url, error))?;
        let envelope = |problem| Error::Envelope { url: shown(&url), problem };
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| transport(&url, error))? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_REPLY_BYTES {
                return Err(envelope(format!("with over {MAX_REPLY_BYTES} bytes")));
            }
        }
        tracing::debug!(url = shown(&url), method, status = %response.status(), "the runtime answered");
        let mut reply: Value = serde_json::from_slice(&body)
            .inspect_err(|error| tracing::debug!(%error, "the answer is not JSON"))
            .unwrap_or_default();
        if !response.status().is_success()
            || reply["id"] != id
            || !reply["result"].is_object()
            || !reply["error"].is_null()
        {
            let start: String = String::from_utf8_lossy(&body).trim().chars().take(300).collect();
            return Err(envelope(format!(
                "HTTP {} and no JSON-RPC result for the request: {start}",
                response.status().as_u16()
            )));
        }
        Ok(reply["result"].take())
    }
}

fn text_part(text: &str) -> Value {
    json!({"kind": "text", "text": text})
}

/// Without any password.
fn shown(url: &Url) -> String {
    url.origin().ascii_serialization() + url.path()
}

fn transport(url: &Url, error: reqwest::Error) -> Error {
    let error = error.without_url();
    tracing::debug!(url = shown(url), ?error, "the runtime did not answer");
    let root =
        std::iter::successors(Some(&error as &dyn std::error::Error), |&error| error.source())
            .last();
    Error::Transport { url: shown(url), cause: root.map(ToString::to_string).unwrap_or_default() }
}

impl fmt::Debug for Simulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulator").field("url", &shown(&self.base)).finish_non_exhaustive()
    }
}
