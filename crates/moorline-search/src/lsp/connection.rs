//! Speaks JSON-RPC with one server process.
//!
//! A Tokio task owns the pipes, so a request that is dropped never leaves half a message in them.

use std::{collections::HashMap, io, path::PathBuf, sync::Arc, time::Duration};

use lsp_types::{
    CancelParams, NumberOrString,
    error_codes::{CONTENT_MODIFIED, SERVER_CANCELLED},
    notification::{Cancel, Notification, PublishDiagnostics},
    request::{
        RegisterCapability, Request, ShowMessageRequest, UnregisterCapability,
        WorkDoneProgressCreate, WorkspaceConfiguration, WorkspaceDiagnosticRefresh,
    },
};
use moorline_process::{Child, Command, Killer};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    sync::{mpsc, oneshot, watch},
};
use tracing::{Instrument, debug, info_span, warn};

use super::{LanguageServerConfig, answers, convert};
use crate::SearchError;

const MAX_MESSAGE: usize = 32 << 20;
const MAX_HEADER: u64 = 8 << 10;
const MAX_QUEUED: usize = 1024;
const SHOWN_STDERR: usize = 2000;

/// The codes with which a server asks to be asked again.
const TRY_AGAIN: [i64; 2] = [CONTENT_MODIFIED, SERVER_CANCELLED];
const METHOD_NOT_FOUND: i64 = -32601;
const NEVER_NULL: [&str; 2] = ["identifier", "previousResultId"];

/// The diagnostics that a server last sent for an open document.
#[derive(Default)]
pub(super) struct DocumentDiagnostics {
    /// The version that the server has been given.
    pub(super) version: i32,
    pub(super) items: Option<Vec<answers::Diagnostic>>,
    /// Whether they came after the last change to any file.
    pub(super) is_fresh: bool,
}

/// Owns a server's process. Dropping it kills the server.
pub(super) struct Connection {
    pub(super) channel: Arc<Channel>,
    killer: Killer,
}

/// Sends messages to a server and takes in its own. The task that owns the pipes shares it.
pub(super) struct Channel {
    pub(super) config: LanguageServerConfig,
    pub(super) published: watch::Sender<HashMap<PathBuf, DocumentDiagnostics>>,
    outbox: mpsc::Sender<Value>,
    requests: Mutex<Requests>,
    /// Why the server is gone, once it is.
    ending: watch::Sender<Option<String>>,
}

#[derive(Default)]
struct Requests {
    last_id: i32,
    waiting: HashMap<i32, oneshot::Sender<Value>>,
}

impl Connection {
    pub(super) fn start(
        config: LanguageServerConfig,
        command: &Command,
    ) -> Result<Self, moorline_process::Error> {
        let child = command.spawn()?;
        let (outbox, queue) = mpsc::channel(MAX_QUEUED);
        let (published, requests, ending) = Default::default();
        let channel = Arc::new(Channel { config, published, outbox, requests, ending });
        let killer = child.killer();
        let span = info_span!("language_server", name = channel.config.name);
        tokio::spawn(Arc::clone(&channel).run(child, queue).instrument(span));
        Ok(Self { channel, killer })
    }

    /// Kills the server, and waits until it is gone.
    pub(super) async fn stop(&self) {
        self.killer.kill();
        self.channel.ended().await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.killer.kill();
    }
}

impl Channel {
    async fn run(self: Arc<Self>, mut child: Child, mut queue: mpsc::Receiver<Value>) {
        let (stdin, stdout) = (child.take_stdin(), child.take_stdout());
        let write = async {
            let mut stdin = stdin?;
            loop {
                let body = queue.recv().await?.to_string();
                let frame = format!("Content-Length: {}\r\n\r\n{body}", body.len());
                let written = stdin.write_all(frame.as_bytes()).await;
                written.inspect_err(|error| debug!(%error, "cannot write to the server")).ok()?;
            }
        };
        let read = async {
            let mut stdout = BufReader::new(stdout?);
            loop {
                match read_message(&mut stdout).await {
                    Ok(message) => self.receive(message?),
                    Err(error) => return Some(format!("broke the protocol: {error}")),
                }
            }
        };
        let broken: Option<String> = tokio::select! { why = write => why, why = read => why };
        if let Err(error) = child.kill().await {
            warn!(%error, "cannot stop the server");
        }
        let stderr = child.stderr_tail();
        let stderr =
            stderr[stderr.ceil_char_boundary(stderr.len().saturating_sub(SHOWN_STDERR))..].trim();
        let why = broken.unwrap_or_else(|| "has stopped".into());
        debug!(why, "the server is gone");
        self.ending.send_replace(Some(if stderr.is_empty() {
            why
        } else {
            format!("{why}: {stderr}")
        }));
    }

    fn receive(&self, mut message: Value) {
        let params = message.get_mut("params").map(Value::take).unwrap_or_default();
        match (message["method"].as_str(), message.get("id")) {
            (Some(method), Some(id)) => {
                let sent = self.send(match self.answer(method, &params) {
                    Some(result) => json!({"id": id, "result": result}),
                    None => {
                        json!({"id": id, "error": {"code": METHOD_NOT_FOUND, "message": method}})
                    }
                });
                if let Err(error) = sent {
                    debug!(method, %error, "cannot answer the server");
                }
            }
            (Some(PublishDiagnostics::METHOD), None) => {
                self.keep_diagnostics(answers::read(params))
            }
            (None, Some(id)) => {
                let id = id.as_i64().and_then(|id| i32::try_from(id).ok());
                let waiting = id.and_then(|id| self.requests.lock().waiting.remove(&id));
                if waiting.is_none_or(|waiting| waiting.send(message).is_err()) {
                    debug!("an answer came that nobody waits for");
                }
            }
            _ => {}
        }
    }

    /// The result for one of the server's requests. `None` refuses it, as for a request to edit files.
    fn answer(&self, method: &str, params: &Value) -> Option<Value> {
        let setting = |item: &Value| {
            let keys = item["section"].as_str().unwrap_or_default().split_terminator('.');
            keys.fold(&self.config.settings, |value, key| &value[key]).clone()
        };
        match method {
            WorkspaceConfiguration::METHOD => {
                Some(params["items"].as_array()?.iter().map(setting).collect())
            }
            RegisterCapability::METHOD
            | UnregisterCapability::METHOD
            | WorkDoneProgressCreate::METHOD
            | ShowMessageRequest::METHOD
            | WorkspaceDiagnosticRefresh::METHOD => Some(Value::Null),
            _ => None,
        }
    }

    /// Those for a file that is not open, or for an earlier version of it, are dropped.
    fn keep_diagnostics(&self, sent: answers::PublishedDiagnostics) {
        let Some(path) = sent.uri.as_ref().and_then(convert::path) else { return };
        self.published.send_if_modified(|documents| {
            let Some(document) = documents.get_mut(&path) else { return false };
            if sent.version.is_some_and(|version| version < document.version) {
                return false;
            }
            document.items = Some(sent.diagnostics);
            document.is_fresh = true;
            true
        });
    }

    fn send(&self, mut message: Value) -> Result<(), SearchError> {
        message["jsonrpc"] = "2.0".into();
        match self.outbox.try_send(message) {
            Err(mpsc::error::TrySendError::Full(_)) => Err(self.error("does not read its input")),
            // A closed queue is no error here. Whoever waits for an answer is told why the server has gone.
            _ => Ok(()),
        }
    }

    pub(super) fn notify<N: Notification>(&self, params: N::Params) -> Result<(), SearchError> {
        self.send(json!({"method": N::METHOD, "params": params}))
    }

    /// Gives the result as JSON, for the caller to [read leniently](answers).
    pub(super) async fn request<R: Request>(
        &self,
        params: R::Params,
    ) -> Result<Value, SearchError> {
        let (method, mut params) = (R::METHOD, json!(params));
        // `lsp_types` writes these optional members as null, which the protocol does not allow.
        if let Some(members) = params.as_object_mut() {
            members.retain(|name, value| !(value.is_null() && NEVER_NULL.contains(&name.as_str())));
        }
        self.bounded(async {
            loop {
                let mut response = self.exchange(method, &params).await?;
                let error = &response["error"];
                if error.is_null() {
                    return Ok(response["result"].take());
                } else if !error["code"].as_i64().is_some_and(|code| TRY_AGAIN.contains(&code)) {
                    let why = error["message"].as_str().unwrap_or("it gave no reason");
                    return Err(self.error(format!("refused {method}: {why}")));
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        })
        .await?
    }

    async fn exchange(&self, method: &str, params: &Value) -> Result<Value, SearchError> {
        /// Tells the server to stop if the caller gives up before the answer comes.
        struct Pending<'a> {
            channel: &'a Channel,
            id: i32,
        }
        impl Drop for Pending<'_> {
            fn drop(&mut self) {
                let cancel = CancelParams { id: NumberOrString::Number(self.id) };
                if self.channel.requests.lock().waiting.remove(&self.id).is_some()
                    && let Err(error) = self.channel.notify::<Cancel>(cancel)
                {
                    debug!(%error, "cannot cancel a request");
                }
            }
        }

        debug!(server = self.config.name, method, "asking a language server");
        let (sender, response) = oneshot::channel();
        let pending = {
            let mut requests = self.requests.lock();
            requests.last_id = requests.last_id.wrapping_add(1);
            let id = requests.last_id;
            requests.waiting.insert(id, sender);
            Pending { channel: self, id }
        };
        self.send(json!({"id": pending.id, "method": method, "params": params}))?;
        response.await.map_err(|_| self.error("has stopped"))
    }

    /// Waits for `work`, unless the server ends or its time runs out first.
    pub(super) async fn bounded<T>(&self, work: impl Future<Output = T>) -> Result<T, SearchError> {
        let limit = self.config.timeout();
        tokio::select! {
            biased;
            done = work => Ok(done),
            why = self.ended() => Err(self.error(why)),
            () = tokio::time::sleep(limit) => Err(self.error(format!("did not answer in {limit:?}"))),
        }
    }

    async fn ended(&self) -> String {
        let mut ending = self.ending.subscribe();
        ending.wait_for(Option::is_some).await.ok().and_then(|why| why.clone()).unwrap_or_default()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ending.borrow().is_some()
    }

    pub(super) fn error(&self, problem: impl Into<String>) -> SearchError {
        self.config.error(problem)
    }
}

/// None at the end of the stream.
async fn read_message(from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<Value>> {
    let mut length = None;
    let mut headers = from.take(MAX_HEADER);
    let length = loop {
        let mut line = String::new();
        if headers.read_line(&mut line).await? == 0 {
            let is_endless = headers.limit() == 0;
            return if is_endless { Err(io::Error::other("no Content-Length")) } else { Ok(None) };
        }
        match (line.split_once(':'), length) {
            (Some((name, value)), _) if name.eq_ignore_ascii_case("content-length") => {
                length = value.trim().parse::<usize>().ok();
            }
            (_, Some(length)) if line.trim().is_empty() => break length,
            _ => {}
        }
    };
    if length > MAX_MESSAGE {
        return Err(io::Error::other("a message is over 32 MiB"));
    }
    let mut body = vec![0; length];
    from.read_exact(&mut body).await?;
    Ok(Some(serde_json::from_slice(&body)?))
}
