//! One conversation that the editor has open.

use std::sync::Arc;

use agent_client_protocol_schema::v1::{Error, McpServer};
use moorline::{Conversation, Moorline};
use moorline_engine::Engine;
use moorline_store::TaskId;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;

use super::{
    commands, content,
    editor::Editor,
    errors,
    prompt::PromptRun,
    servers::Servers,
    view::{Severity, Shown},
};

pub(super) struct EditorSession {
    moorline: Moorline,
    pub(super) conversation: Conversation,
    pub(super) editor: Editor,
    /// Cancelled when the session closes or the process stops. Whatever runs is then left as it is, to be resumed.
    pub(super) stop: CancellationToken,
    servers: Arc<Servers>,
    between: Arc<tokio::sync::Mutex<BetweenPrompts>>,
    /// Cancels the request that claimed the session last.
    cancel: Mutex<CancellationToken>,
}

/// What one prompt leaves for the next. The journal has all of it too.
#[derive(Default)]
pub(super) struct BetweenPrompts {
    /// The latest task's notices. Most are about the set-up and come again with each prompt, but are shown once.
    pub(super) notices: Vec<String>,
    /// A task, and what the conversation had cost when it ended.
    pub(super) cost: Option<(TaskId, Option<f64>)>,
    /// The task that waits for the next prompt to answer its question.
    pub(super) asking: Option<PromptRun>,
}

/// One request's exclusive use of a session.
pub(super) struct Claim {
    pub(super) between: OwnedMutexGuard<BetweenPrompts>,
    pub(super) cancel: CancellationToken,
}

impl EditorSession {
    pub(super) fn new(
        moorline: Moorline,
        conversation: Conversation,
        editor: Editor,
        stop: CancellationToken,
    ) -> Self {
        let servers = Arc::new(Servers::new(moorline.environment(), conversation.workspace()));
        let (between, cancel) = Default::default();
        Self { moorline, conversation, editor, stop, servers, between, cancel }
    }

    pub(super) fn id(&self) -> &str {
        self.conversation.id()
    }

    pub(super) fn engine(&self) -> &Engine {
        self.moorline.engine()
    }

    pub(super) fn claim(&self) -> Result<Claim, Error> {
        let between = Arc::clone(&self.between).try_lock_owned().map_err(|_| {
            errors::invalid_request("the session is busy with a prompt; wait for it, or cancel it")
        })?;
        let cancel = CancellationToken::new();
        *self.cancel.lock() = cancel.clone();
        Ok(Claim { between, cancel })
    }

    pub(super) fn cancel(&self) {
        self.cancel.lock().cancel();
    }

    /// Returns when its processes are gone.
    pub(super) async fn close(&self) {
        let mut between = self.between.lock().await;
        self.stop.cancel();
        if let Some(run) = between.asking.take() {
            run.leave().await;
        }
        tokio::join!(self.conversation.close(), self.servers.shut_down());
    }

    pub(super) fn use_servers(&self, servers: Vec<McpServer>) {
        // With none, an agent CLI need not be given a tool server at all.
        if !servers.is_empty() {
            self.conversation.set_tools(Arc::clone(&self.servers) as _);
        }
        self.servers.replace(servers);
    }

    /// Starts those that are not running, and tells what has gone wrong with any.
    pub(super) async fn start_servers(&self) {
        self.stop.run_until_cancelled(self.servers.connect()).await;
        self.report_servers().await;
    }

    pub(super) async fn report_servers(&self) {
        for problem in self.servers.take_problems() {
            self.notice(Severity::Warning, problem).await;
        }
    }

    pub(super) async fn greet(&self) {
        self.update(commands::available()).await;
        self.start_servers().await;
    }

    pub(super) async fn update(&self, update: Value) {
        self.editor
            .notify("session/update", json!({"sessionId": self.id(), "update": update}))
            .await;
    }

    /// Words of Moorline's own, as a paragraph of the agent's.
    pub(super) async fn tell(&self, markdown: &str) {
        let text = content::text(format!("\n\n{markdown}\n\n"));
        self.update(json!({"sessionUpdate": "agent_message_chunk", "content": text})).await;
    }

    pub(super) async fn notice(&self, severity: Severity, text: String) {
        if !self.editor.shows_notices() {
            return self.tell(&content::quoted(&text)).await;
        }
        let (title, description) = match text.trim().split_once('\n') {
            Some((title, rest)) => (title, Some(rest)),
            None => (text.trim(), None),
        };
        self.update(json!({
            "sessionUpdate": "notice", "severity": severity, "title": title, "description": description,
        }))
        .await;
    }

    pub(super) async fn show(&self, all: Vec<Shown>) {
        for shown in all {
            match shown {
                Shown::Update(update) => self.update(update).await,
                Shown::Notice(severity, text) => self.notice(severity, text).await,
            }
        }
    }
}
