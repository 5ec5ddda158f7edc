//! Memory and tasks as MCP tools.

use std::{pin::Pin, sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderValue, header},
    response::{IntoResponse, Response},
};
use moorline_backend::UserMessage;
use moorline_engine::{
    Cancellation, Delivery, EngineError, Message, MessageId, Outcome, Record, Settlement, Task,
};
use moorline_protocol::{CancelRequested, Paused, Sent, Settled, Spawned, TimedOut};
use moorline_store::TaskId;
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
        ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
    },
    service::RequestContext,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tracing::Instrument;

use crate::{
    guard,
    service::{Origin, Refusal, Service, Submission},
};

const DEFAULT_WAIT: Duration = Duration::from_secs(50);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

#[derive(Deserialize)]
#[serde(tag = "name", content = "arguments", rename_all = "snake_case")]
enum Call {
    CommitMemory { key: String, value: String },
    RecallMemory { key: String },
    SpawnTask { prompt: String, context: Option<String> },
    SendMessage { task: String, text: String, steer: Option<bool>, id: Option<MessageId> },
    WaitTask { task: String, message: Option<MessageId>, timeout_s: Option<f64> },
    CancelTask { task: String },
}

fn tools() -> Vec<Tool> {
    let text = |description| json!({"type": "string", "description": description});
    let task = || text("The task's handle, as spawn_task gave it.");
    let tool = |name, description, required: &[&str], properties: Value| {
        let schema =
            [("type", json!("object")), ("properties", properties), ("required", json!(required))];
        Tool::new(
            name,
            description,
            Map::from_iter(schema.map(|(key, value)| (key.to_owned(), value))),
        )
    };
    vec![
        tool(
            "commit_memory",
            "Durably store a value in the workspace's memory, which every conversation shares.",
            &["key", "value"],
            json!({"key": text("Its name."), "value": text("What to store.")}),
        ),
        tool(
            "recall_memory",
            "Read a value from the workspace's memory. A missing key gives no content.",
            &["key"],
            json!({"key": text("Its name.")}),
        ),
        tool(
            "spawn_task",
            "Start a durable agent task in the workspace and return its handle at once.",
            &["prompt"],
            json!({"prompt": text("What to do."), "context": text("Names a conversation to go on with, or to begin.")}),
        ),
        tool(
            "send_message",
            "Queue a message as a later turn of an unsettled task.",
            &["task", "text"],
            json!({"task": task(), "text": text("The message."), "steer": {"type": "boolean", "description": "Deliver it to the running turn."}, "id": text("Your own id for it, which makes it safe to send again.")}),
        ),
        tool(
            "wait_task",
            "Wait for a task's result, or for the reply to one message. A timeout does not stop the task.",
            &["task"],
            json!({"task": task(), "message": text("An id from send_message."), "timeout_s": {"type": "number", "description": "50 by default."}}),
        ),
        tool("cancel_task", "Stop a task and its descendants.", &["task"], json!({"task": task()})),
    ]
}

#[derive(Clone)]
struct Handler(Arc<Service>);

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new(&self.0.config.name, env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _page: Option<PaginatedRequestParams>,
        _context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if tools().iter().all(|tool| tool.name != request.name) {
            return Err(ErrorData::invalid_params(
                format!("there is no tool {:?}", request.name),
                None,
            ));
        }
        let span = tracing::debug_span!("mcp", tool = &*request.name);
        let mut call = json!({"name": request.name});
        call["arguments"] = request.arguments.unwrap_or_default().into();
        let result = match Call::deserialize(call) {
            Ok(call) => match context.ct.run_until_cancelled(self.run(call).instrument(span)).await
            {
                Some(result) => result.map_err(|refusal| refusal.to_string()),
                None => Err("the call was cancelled".into()),
            },
            Err(error) => Err(format!("bad arguments: {error}")),
        };
        Ok(result
            .inspect_err(|error| tracing::debug!(error, "a tool call failed"))
            .unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(error)]))
            .into())
    }
}

impl Handler {
    async fn run(&self, call: Call) -> Result<CallToolResult, Refusal> {
        let service = &self.0;
        let (engine, workspace) = (&service.engine, service.config.key);
        let object = match call {
            Call::CommitMemory { key, value } => {
                engine.commit_memory(workspace, &key, &value).await?;
                return Ok(CallToolResult::success(vec![ContentBlock::text("stored")]));
            }
            Call::RecallMemory { key } => {
                let value = engine.recall_memory(workspace, &key).await?;
                return Ok(CallToolResult::success(
                    value.into_iter().map(ContentBlock::text).collect(),
                ));
            }
            Call::SpawnTask { prompt, context } => {
                let (id, message) = (TaskId::random(workspace)?, UserMessage::new(prompt));
                service
                    .submit(Submission {
                        id,
                        context,
                        message,
                        uploads: Vec::new(),
                        origin: Origin::default(),
                    })
                    .await?;
                json!(Spawned::running(id))
            }
            Call::SendMessage { task, text, steer, id } => {
                let task = service.task(&task).await?;
                service.runner.drive(&task)?;
                let delivery = if steer == Some(true) { Delivery::Steer } else { Delivery::Queued };
                let mut message = Message::new(text).delivery(delivery);
                if let Some(id) = id {
                    message = message.with_id(id);
                }
                json!(Sent::new(task.id, engine.send_message(task.id, message).await?, None))
            }
            Call::WaitTask { task, message, timeout_s } => {
                let task = service.task(&task).await?;
                let timeout = timeout_s
                    .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
                    .unwrap_or(DEFAULT_WAIT);
                match tokio::time::timeout(
                    timeout.min(LONGEST_WAIT),
                    self.wait(&task, message.as_ref()),
                )
                .await
                {
                    Ok(found) => found?,
                    Err(_) => {
                        let state = engine.state(task.id).await?;
                        json!(TimedOut::new(
                            task.id,
                            state,
                            service.pending_approval(task.id).await?
                        ))
                    }
                }
            }
            Call::CancelTask { task } => {
                let id = service.task_id(&task)?;
                match service.runner.cancel(id).await? {
                    Cancellation::Settled(settlement) => json!(Settled::new(id, None, *settlement)),
                    Cancellation::Requested => json!(CancelRequested::new(id, None)),
                }
            }
        };
        Ok(CallToolResult::structured(object))
    }

    /// A task that was paused is tried again, and the answer is how that went.
    async fn wait(&self, task: &Task, message: Option<&MessageId>) -> Result<Value, Refusal> {
        let mut run = self.0.runner.drive(task)?;
        let outcome = match message {
            None => run.next_stop().await?,
            Some(message) => tokio::select! {
                biased;
                reply = self.reply(task.id, message) => Outcome::Settled(reply?),
                // The task's end does not answer for the message, which has a reply of its own by then.
                stop = run.next_stop() => match stop? {
                    Outcome::Settled(_) => Outcome::Settled(self.reply(task.id, message).await?),
                    paused => paused,
                },
            },
        };
        match outcome {
            Outcome::Settled(end) => Ok(json!(Settled::new(task.id, message.cloned(), end))),
            Outcome::Paused(pause) => {
                Ok(json!(Paused::new(task.id, message.cloned(), pause, None)))
            }
            _ => Err(Refusal::Draining),
        }
    }

    /// Follows rather than waits, since a wait might become the driver and then end with its client.
    async fn reply(&self, task: TaskId, id: &MessageId) -> Result<Settlement, Refusal> {
        let mut follower = self.0.engine.follower(task);
        while follower.try_next().await?.is_some() {}
        loop {
            let message = self
                .0
                .engine
                .inspect(task)
                .await?
                .messages
                .into_iter()
                .find(|message| message.id == *id);
            if let Some(reply) =
                message.ok_or_else(|| EngineError::UnknownMessage(task, id.clone()))?.reply
            {
                return Ok(reply);
            }
            while follower
                .next()
                .await?
                .is_some_and(|entry| !matches!(entry.record, Record::TurnEnded { .. }))
            {
            }
        }
    }
}

/// The `/mcp` route. It keeps no sessions, so any replica can answer any request.
pub(crate) fn http(
    service: Arc<Service>,
) -> impl Fn(Request) -> Pin<Box<dyn Future<Output = Response> + Send>> + Clone {
    // The router has already checked `Host` and `Origin`.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(guard::MAX_BODY_BYTES)
        .with_cancellation_token(service.stopped.child_token());
    let handler = Handler(service);
    let transport = StreamableHttpService::new(
        move || Ok(handler.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    move |request| {
        let transport = transport.clone();
        Box::pin(async move {
            let (mut head, body) = request.into_parts();
            // rmcp wants both types named, but our replies are plain JSON, which is all that a bare client can ask for.
            head.headers.insert(
                header::ACCEPT,
                HeaderValue::from_static("application/json, text/event-stream"),
            );
            match guard::read_body(body).await {
                Ok(body) => transport
                    .handle(Request::from_parts(head, Body::from(body)))
                    .await
                    .map(Body::new),
                Err(refusal) => refusal.into_response(),
            }
        })
    }
}

pub(crate) async fn over_streams(
    service: Arc<Service>,
    input: impl AsyncRead + Send + Unpin + 'static,
    output: impl AsyncWrite + Send + Unpin + 'static,
) -> Result<(), String> {
    let connection =
        Handler(service).serve((input, output)).await.map_err(|error| error.to_string())?;
    connection.waiting().await.map(drop).map_err(|error| error.to_string())
}
