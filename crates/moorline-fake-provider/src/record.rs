//! Proxying to a real provider, and saving what it said as a script.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Map, Value, json};

use crate::expect::WILDCARD;
use crate::provider::final_error;
use crate::{Expect, Reply, Request};

const MAX_REPLY_BYTES: usize = 64 << 20;
/// The only response headers that are kept; others may name the account.
const KEPT: [&str; 4] = ["content-type", "retry-after", "retry-after-ms", "x-should-retry"];
const NOT_FORWARDED: [&str; 6] =
    ["host", "connection", "content-length", "transfer-encoding", "accept-encoding", "expect"];
const SECRET_NAMES: [&str; 7] =
    ["authorization", "key", "token", "cookie", "account", "organization", "project"];
/// Shorter values are placeholders, and replacing them would garble the reply.
const MIN_SECRET_LENGTH: usize = 6;

pub(crate) struct Recorder {
    upstream: String,
    client: reqwest::Client,
    file: PathBuf,
    replies: Mutex<Vec<Value>>,
}

impl Recorder {
    pub(crate) fn new(upstream: &str, file: PathBuf) -> io::Result<Self> {
        let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidInput, why);
        let url = url::Url::parse(upstream).ok().filter(|url| url.scheme().starts_with("http"));
        let url = url.ok_or_else(|| invalid(format!("{upstream} is not an http(s) URL")))?;
        if file.exists() {
            return Err(invalid(format!(
                "{} exists; a recording needs a new file",
                file.display()
            )));
        }
        #[allow(deprecated, reason = "ring builds in seconds and needs no cmake")]
        if rustls::crypto::ring::default_provider().install_default().is_err() {
            tracing::trace!("the program has chosen its own TLS provider");
        }
        let mut client = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .read_timeout(Duration::from_secs(600));
        if url.scheme() == "http" {
            client = client.no_proxy().tls_certs_only([]);
        }
        let recorder = Self {
            upstream: upstream.trim_end_matches('/').trim_end_matches("/v1").into(),
            client: client.build().map_err(io::Error::other)?,
            file,
            replies: Mutex::default(),
        };
        recorder.save(&[])?;
        Ok(recorder)
    }

    pub(crate) async fn forward(self: Arc<Self>, request: Request) -> Reply {
        let recorded = self.exchange(&request).await;
        recorded.unwrap_or_else(|error| final_error(format!("recording failed: {error}")))
    }

    async fn exchange(&self, request: &Request) -> io::Result<Reply> {
        let failed = |error: reqwest::Error| io::Error::other(error.without_url());
        let mut outgoing = self.client.post(format!("{}{}", self.upstream, request.target()));
        for (name, value) in request.headers() {
            if !NOT_FORWARDED.contains(&name.as_str()) {
                outgoing = outgoing.header(name, value);
            }
        }
        let mut response = outgoing.body(request.body().to_vec()).send().await.map_err(failed)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_REPLY_BYTES {
                return Err(io::Error::other("the reply is larger than the limit of 64 MiB"));
            }
        }

        let status = response.status().as_u16();
        let saved_body = scrub(request, &String::from_utf8_lossy(&body), "[redacted]");
        let (mut reply, mut headers) = (Reply::raw(status, body), Map::new());
        for name in KEPT {
            if let Some(value) = response.headers().get(name).and_then(|v| v.to_str().ok()) {
                reply = reply.with_header(name, value);
                headers.insert(name.into(), value.into());
            }
        }
        let note = format!("{}, step {}", request.path(), request.conversation().step());
        // A replay has another key, or none.
        let expect = Expect::of(request.conversation(), |text| scrub(request, text, WILDCARD));
        let mut replies = self.replies.lock();
        replies
            .push(json!({
            "note": note, "expect": expect, "status": status, "headers": headers, "body": saved_body,
        }));
        self.save(&replies)?;
        Ok(reply)
    }

    /// Replaces the file in one step, so that it is whole whenever the recorder is stopped.
    fn save(&self, replies: &[Value]) -> io::Result<()> {
        let script = json!({"format": crate::script::FORMAT, "replies": replies});
        let draft = self.file.with_added_extension("partial");
        std::fs::write(&draft, format!("{script:#}\n"))
            .and_then(|()| std::fs::rename(&draft, &self.file))
            .map_err(|e| {
                io::Error::new(e.kind(), format!("cannot write {}: {e}", self.file.display()))
            })
    }
}

/// Puts `blank` in the place of every credential in `text` that the request carried.
fn scrub(request: &Request, text: &str, blank: &str) -> String {
    let headers = request.headers().iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let query = request.query().split('&').filter_map(|pair| pair.split_once('='));
    let mut text = text.to_owned();
    for (name, value) in headers.chain(query) {
        // Without a scheme such as `Bearer`.
        let secret = value.rsplit(' ').next().unwrap_or(value);
        if SECRET_NAMES.iter().any(|word| name.contains(word)) && secret.len() >= MIN_SECRET_LENGTH
        {
            text = text.replace(secret, blank);
        }
    }
    text
}
