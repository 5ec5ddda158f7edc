//! What is sent to the editor, and its answers.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use agent_client_protocol_schema::v1::{ClientCapabilities, Error};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    sync::{mpsc, oneshot},
};
use tokio_util::sync::CancellationToken;

/// Senders wait beyond this. They read from the journal, so an editor that is slow holds up no agent and loses nothing.
const MAX_QUEUED_LINES: usize = 8;
/// How long one line may take once the process is stopping.
const WRITE_GRACE: Duration = Duration::from_secs(2);

type Answer = Result<Value, String>;

#[derive(Clone)]
pub(super) struct Editor(Arc<Shared>);

struct Shared {
    /// The lines to write. `None` tells the writer to stop.
    lines: mpsc::Sender<Option<String>>,
    capabilities: OnceLock<ClientCapabilities>,
    asked: Mutex<HashMap<u64, oneshot::Sender<Answer>>>,
    last_id: AtomicU64,
}

pub(super) struct Writer(mpsc::Receiver<Option<String>>);

impl Editor {
    pub(super) fn new() -> (Self, Writer) {
        let (lines, queued) = mpsc::channel(MAX_QUEUED_LINES);
        let (capabilities, asked, last_id) = Default::default();
        (Self(Arc::new(Shared { lines, capabilities, asked, last_id })), Writer(queued))
    }

    /// Notes what the editor said in `initialize`. False if it has sent that before.
    pub(super) fn introduce(&self, capabilities: ClientCapabilities) -> bool {
        self.0.capabilities.set(capabilities).is_ok()
    }

    pub(super) fn is_introduced(&self) -> bool {
        self.0.capabilities.get().is_some()
    }

    pub(super) fn shows_notices(&self) -> bool {
        let session = self.0.capabilities.get().and_then(|it| it.session.as_ref());
        session.is_some_and(|it| it.notices.is_some())
    }

    pub(super) fn shows_forms(&self) -> bool {
        let elicitation = self.0.capabilities.get().and_then(|it| it.elicitation.as_ref());
        elicitation.is_some_and(|it| it.form.is_some())
    }

    pub(super) async fn respond(&self, id: Value, result: Result<Value, Error>) {
        self.send(match result {
            Ok(result) => json!({"jsonrpc": "2.0", "id": id, "result": result}),
            Err(error) => json!({"jsonrpc": "2.0", "id": id, "error": error}),
        })
        .await;
    }

    pub(super) async fn notify(&self, method: &str, params: Value) {
        self.send(json!({"jsonrpc": "2.0", "method": method, "params": params})).await;
    }

    /// `None` if the request was withdrawn first, of which the editor is then told.
    pub(super) async fn ask(
        &self,
        method: &str,
        params: Value,
        withdrawn: &CancellationToken,
    ) -> Option<Answer> {
        let id = self.0.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let (sender, answered) = oneshot::channel();
        self.0.asked.lock().insert(id, sender);
        self.send(json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})).await;
        let answer = tokio::select! {
            biased;
            answer = answered => answer.ok(),
            () = withdrawn.cancelled() => None,
        };
        if self.0.asked.lock().remove(&id).is_some() {
            self.notify("$/cancel_request", json!({"requestId": id})).await;
        }
        answer
    }

    pub(super) fn take_answer(&self, id: &Value, answer: Answer) {
        match id.as_u64().and_then(|id| self.0.asked.lock().remove(&id)) {
            Some(asker) => drop(asker.send(answer)),
            // JSON-RPC has no reply to a response, and one to a withdrawn request is in order.
            None => tracing::debug!(%id, "an answer that nobody waits for"),
        }
    }

    pub(super) async fn hang_up(&self) {
        let _ = self.0.lines.send(None).await;
    }

    async fn send(&self, message: Value) {
        let line = format!("{message}\n");
        drop(message);
        // If the writer has gone, it has stopped the process.
        let _ = self.0.lines.send(Some(line)).await;
    }
}

impl Writer {
    /// Writes until the hang-up. An editor that has closed its end has left, so that cancels `stop`.
    pub(super) async fn run(
        mut self,
        mut output: impl AsyncWrite + Unpin,
        stop: &CancellationToken,
    ) -> io::Result<()> {
        let _stop = stop.drop_guard_ref();
        while let Some(Some(line)) = self.0.recv().await {
            let writing = async {
                output.write_all(line.as_bytes()).await?;
                output.flush().await
            };
            let overdue = async {
                stop.cancelled().await;
                tokio::time::sleep(WRITE_GRACE).await;
            };
            tokio::select! {
                written = writing => match written {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                    written => written?,
                },
                () = overdue => break,
            }
        }
        Ok(())
    }
}
