//! The protocol's methods, and the sessions that are open.

use std::{
    collections::HashMap,
    panic::AssertUnwindSafe,
    path::{Path, PathBuf},
    sync::Arc,
};

use agent_client_protocol_schema::v1::{
    CloseSessionRequest, Error, ErrorCode, InitializeRequest, ListSessionsRequest, McpServer,
    PromptRequest,
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use moorline::{BackendKind, ConversationSummary, Moorline, Settings};
use parking_lot::Mutex;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{
    editor::Editor,
    errors::{self, invalid_params, invalid_request},
    prompt, replay,
    session::EditorSession,
};
use crate::view::words::describe_time;

const MAX_SESSIONS: usize = 64;
const PAGE: usize = 50;
/// Of the protocol's parameters for a session, those that `initialize` does not offer.
const NOT_OFFERED: [&str; 3] = ["additionalDirectories", "systemPrompt", "configOptions"];

pub(super) type Work = BoxFuture<'static, Result<Response, Error>>;

pub(super) struct Response {
    result: Value,
    /// A session that was just opened. Its first updates follow the response, since only that tells the editor its id.
    opened: Option<Arc<EditorSession>>,
}

impl From<Value> for Response {
    fn from(result: Value) -> Self {
        Self { result, opened: None }
    }
}

/// What `session/new`, `session/load` and `session/resume` have in common.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OpenParams {
    cwd: PathBuf,
    mcp_servers: Option<Vec<McpServer>>,
    session_id: Option<String>,
}

pub(super) struct AcpAgent {
    moorline: Moorline,
    flags: Settings,
    editor: Editor,
    stop: CancellationToken,
    sessions: Mutex<HashMap<String, Arc<EditorSession>>>,
    /// Held while a session enters or leaves `sessions`, so that no conversation is open twice.
    opening_lock: tokio::sync::Mutex<()>,
}

pub(super) async fn respond(editor: Editor, id: Value, work: Work) {
    let done = AssertUnwindSafe(work).catch_unwind().await;
    match done.unwrap_or_else(|_| Err(errors::failed("an internal error stopped the work"))) {
        Ok(Response { result, opened }) => {
            editor.respond(id, Ok(result)).await;
            if let Some(session) = opened {
                session.greet().await;
            }
        }
        Err(error) => editor.respond(id, Err(error)).await,
    }
}

impl AcpAgent {
    pub(super) fn new(
        moorline: Moorline,
        flags: Settings,
        editor: Editor,
        stop: CancellationToken,
    ) -> Self {
        let (sessions, opening_lock) = Default::default();
        Self { moorline, flags, editor, stop, sessions, opening_lock }
    }

    /// Does at once whatever the next message may rely on, such as the cancel that follows a prompt.
    pub(super) fn begin(self: &Arc<Self>, method: &str, params: Value) -> Result<Work, Error> {
        let agent = Arc::clone(self);
        Ok(match method {
            "initialize" => {
                let result = self.initialize(parse(params)?)?;
                async { Ok(result.into()) }.boxed()
            }
            _ if !self.editor.is_introduced() => {
                return Err(invalid_request("`initialize` must come first"));
            }
            "session/new" => {
                let opening = OpenParams { session_id: None, ..opening(params)? };
                async move { agent.open(opening, false).await }.boxed()
            }
            "session/load" | "session/resume" => {
                let (opening, replays) = (opening(params)?, method == "session/load");
                if opening.session_id.is_none() {
                    return Err(invalid_params("missing field `sessionId`"));
                }
                async move { agent.open(opening, replays).await }.boxed()
            }
            "session/list" => {
                let request = parse(params)?;
                async move { agent.list(request).await.map(Response::from) }.boxed()
            }
            "session/prompt" => {
                let PromptRequest { session_id, prompt, .. } = parse(params)?;
                let session = self.session(&session_id.0)?;
                let claim = session.claim()?;
                async move { prompt::run(&session, claim, prompt).await.map(Response::from) }
                    .boxed()
            }
            "session/close" => {
                let CloseSessionRequest { session_id, .. } = parse(params)?;
                let session = self.session(&session_id.0)?;
                session.cancel();
                async move {
                    let _opening = agent.opening_lock.lock().await;
                    agent.sessions.lock().retain(|_, open| !Arc::ptr_eq(open, &session));
                    // Again, for a prompt that has come meanwhile.
                    session.cancel();
                    session.close().await;
                    Ok(json!({}).into())
                }
                .boxed()
            }
            "authenticate" => {
                return Err(invalid_params(
                    "there is no method to authenticate by; give Moorline a key in its environment",
                ));
            }
            _ => return Err(errors::error(ErrorCode::MethodNotFound, format!("no `{method}`"))),
        })
    }

    /// A notification has no answer, so one that makes no sense can only be logged.
    pub(super) fn handle_notification(&self, method: &str, params: &Value) {
        match (method, self.session(params["sessionId"].as_str().unwrap_or_default())) {
            ("session/cancel", Ok(session)) => session.cancel(),
            _ => tracing::debug!(method, "a notification was passed over"),
        }
    }

    pub(super) async fn close_sessions(&self) {
        let sessions = std::mem::take(&mut *self.sessions.lock());
        join_all(sessions.values().map(|session| session.close())).await;
    }

    fn initialize(&self, request: InitializeRequest) -> Result<Value, Error> {
        if !self.editor.introduce(request.client_capabilities) {
            return Err(invalid_request("`initialize` may come only once"));
        }
        let takes_pictures = self.flags.backend != Some(BackendKind::Gemini);
        // An editor that wanted another version is to decide whether it can go on with this one.
        Ok(json!({
            "protocolVersion": 1,
            "agentInfo": {"name": "moorline", "title": "Moorline", "version": env!("CARGO_PKG_VERSION")},
            "agentCapabilities": {
                "loadSession": true,
                "promptCapabilities": {"image": takes_pictures, "audio": false, "embeddedContext": true},
                "mcpCapabilities": {"http": true, "sse": false},
                "sessionCapabilities": {"list": {}, "resume": {}, "close": {}},
            },
            "authMethods": [],
        }))
    }

    fn session(&self, id: &str) -> Result<Arc<EditorSession>, Error> {
        self.sessions.lock().get(id).cloned().ok_or_else(|| {
            let why = format!("no session `{id}` is open; load it first");
            errors::error(ErrorCode::ResourceNotFound, why).data(json!({"sessionId": id}))
        })
    }

    async fn open(&self, opening: OpenParams, replays: bool) -> Result<Response, Error> {
        let OpenParams { cwd, mcp_servers, session_id } = opening;
        let session = self.enter(&cwd, session_id.as_deref()).await?;
        let mut claim = session.claim()?;
        session.use_servers(mcp_servers.unwrap_or_default());
        if replays {
            replay::run(&session, &mut claim.between).await?;
        }
        let result = match session_id {
            Some(_) => json!({}),
            None => json!({"sessionId": session.id()}),
        };
        Ok(Response { result, opened: Some(session) })
    }

    async fn enter(&self, folder: &Path, id: Option<&str>) -> Result<Arc<EditorSession>, Error> {
        let _opening = self.opening_lock.lock().await;
        let flags = self.flags.clone();
        // Done even for a session that is open already, since this also checks the folder.
        let conversation = match id {
            Some(id) => self.moorline.resume_conversation(folder, id, flags).await,
            None => self.moorline.converse(folder, flags).await,
        };
        let conversation = conversation.map_err(errors::of)?;
        let mut sessions = self.sessions.lock();
        if sessions.len() >= MAX_SESSIONS && !sessions.contains_key(conversation.id()) {
            return Err(invalid_request(format!("{MAX_SESSIONS} sessions are open; close one")));
        }
        let session = sessions.entry(conversation.id().into()).or_insert_with(|| {
            let (moorline, editor) = (self.moorline.clone(), self.editor.clone());
            Arc::new(EditorSession::new(moorline, conversation, editor, self.stop.child_token()))
        });
        Ok(Arc::clone(session))
    }

    async fn list(&self, request: ListSessionsRequest) -> Result<Value, Error> {
        let folder = request.cwd.as_deref().map(absolute).transpose()?;
        let start = request.cursor.map_or(Ok(0), |cursor| cursor.parse::<u32>());
        let start = start.map_err(|_| invalid_params("the cursor is not one of ours"))? as usize;
        let end = start + PAGE;
        let found = match self.moorline.conversations(folder, end + 1).await {
            Err(moorline::Error::Folder { .. }) => Vec::new(),
            found => found.map_err(errors::of)?,
        };
        let describe = |it: &ConversationSummary| {
            json!({
                "sessionId": it.id,
                // As the editor spells it, since it may compare the two.
                "cwd": folder.unwrap_or(&it.workspace).to_string_lossy(),
                "title": Some(&it.title).filter(|title| !title.is_empty()),
                "updatedAt": describe_time(it.updated_ms),
            })
        };
        let sessions = Vec::from_iter(found.iter().take(end).skip(start).map(describe));
        let mut page = json!({"sessions": sessions});
        if found.len() > end {
            page["nextCursor"] = end.to_string().into();
        }
        Ok(page)
    }
}

fn parse<T: DeserializeOwned>(params: Value) -> Result<T, Error> {
    let params = if params.is_null() { json!({}) } else { params };
    serde_json::from_value(params).map_err(invalid_params)
}

fn opening(params: Value) -> Result<OpenParams, Error> {
    let is_given = |key: &&str| !params[key].is_null() && params[key] != json!([]);
    if let Some(key) = NOT_OFFERED.into_iter().find(is_given) {
        return Err(invalid_params(format!("`{key}` is not supported")));
    }
    let opening: OpenParams = parse(params)?;
    absolute(&opening.cwd)?;
    Ok(opening)
}

fn absolute(folder: &Path) -> Result<&Path, Error> {
    let relative =
        || invalid_params(format!("`cwd` must be absolute, and is `{}`", folder.display()));
    folder.is_absolute().then_some(folder).ok_or_else(relative)
}
