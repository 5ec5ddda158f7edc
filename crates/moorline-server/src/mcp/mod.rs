//! Memory and tasks as MCP tools.

mod management;
mod tools;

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
    TraceParent,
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
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tracing::Instrument;

use crate::{
    access,
    service::{self, Refusal, ServerNote, Service, Submission},
    waiting::POLL,
};

const DEFAULT_WAIT: Duration = Duration::from_secs(50);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

#[derive(Deserialize)]
#[serde(tag = "name", content = "arguments", rename_all = "snake_case")]
enum Call {
    CommitMemory {
        key: String,
        value: String,
    },
    RecallMemory {
        key: String,
    },
    SpawnTask {
        prompt: String,
        context: Option<String>,
    },
    SendMessage {
        task: String,
        text: String,
        steer: Option<bool>,
        id: Option<MessageId>,
    },
    WaitTask {
        task: String,
        message: Option<MessageId>,
        timeout_s: Option<f64>,
        keep_waiting: Option<bool>,
    },
    CancelTask {
        task: String,
    },
}

#[derive(Clone)]
struct Handler {
    service: Arc<Service>,
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build()).with_server_info(
            Implementation::new(&self.service.config.name, env!("CARGO_PKG_VERSION")),
        )
    }

    async fn list_tools(
        &self,
        _page: Option<PaginatedRequestParams>,
        _context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.tools()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if self.tools().iter().all(|tool| tool.name != request.name) {
            return Err(ErrorData::invalid_params(
                format!("there is no tool {:?}", request.name),
                None,
            ));
        }
        let span = tracing::debug_span!("mcp", tool = &*request.name);
        let mut call = json!({"name": request.name});
        call["arguments"] = request.arguments.unwrap_or_default().into();
        let running = async {
            let bad_arguments = |error| format!("bad arguments: {error}");
            if management::NAMES.contains(&&*request.name) {
                Ok(management::run(
                    &self.service,
                    management::Call::deserialize(call).map_err(bad_arguments)?,
                )
                .await)
            } else {
                let call = Call::deserialize(call).map_err(bad_arguments)?;
                let in_meta = context
                    .meta
                    .get("traceparent")
                    .and_then(Value::as_str)
                    .and_then(TraceParent::parse);
                let caller = in_meta.or_else(|| service::trace_parent(context.extensions.get()?));
                self.run(call, caller).await.map_err(|refusal| refusal.to_string())
            }
        };
        let result = context.ct.run_until_cancelled(running.instrument(span)).await;
        let result = result.unwrap_or_else(|| Err("the call was cancelled".into()));
        Ok(result
            .inspect_err(|error| tracing::debug!(error, "a tool call failed"))
            .unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(error)]))
            .into())
    }
}

impl Handler {
    fn tools(&self) -> Vec<Tool> {
        let for_review = self.service.config.review.iter().flat_map(|_| tools::for_review());
        tools::for_running().into_iter().chain(for_review).collect()
    }

    async fn run(
        &self,
        call: Call,
        trace_parent: Option<TraceParent>,
    ) -> Result<CallToolResult, Refusal> {
        let service = &self.service;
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
                        note: ServerNote::default(),
                        trace_parent,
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
            Call::WaitTask { task, message, timeout_s, keep_waiting } => {
                let task = service.task(&task).await?;
                let timeout = timeout_s
                    .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
                    .unwrap_or(DEFAULT_WAIT);
                let blocked = async {
                    // A client that only calls again must not spin.
                    if matches!(service.blocking_call(&task).await, Ok(Some(_))) {
                        tokio::time::sleep(POLL).await;
                    }
                    service.next_blocking_call(&task).await
                };
                let waiting = tokio::time::timeout(
                    timeout.min(LONGEST_WAIT),
                    self.wait(&task, message.as_ref()),
                );
                let blocking_call = tokio::select! {
                    biased;
                    found = waiting => match found {
                        Ok(found) => return found.map(CallToolResult::structured),
                        Err(_) => service.blocking_call(&task).await?,
                    },
                    blocking_call = blocked, if keep_waiting != Some(true) => Some(blocking_call),
                };
                let pending =
                    blocking_call.map(|blocking_call| (blocking_call.task, blocking_call.call));
                json!(TimedOut::new(task.id, engine.state(task.id).await?, pending))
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
        let mut run = self.service.runner.drive(task)?;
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

    /// Waits for a message's reply by following the journal. `Engine::wait` might become the task's driver, and the
    /// task would then stop when this client leaves.
    async fn reply(&self, task: TaskId, id: &MessageId) -> Result<Settlement, Refusal> {
        let mut follower = self.service.engine.follower(task);
        while follower.try_next().await?.is_some() {}
        loop {
            let messages = self.service.engine.inspect(task).await?.messages;
            let Some(message) = messages.into_iter().find(|message| message.id == *id) else {
                return Err(EngineError::UnknownMessage(task, id.clone()).into());
            };
            if let Some(reply) = message.reply {
                return Ok(reply);
            }
            while let Some(entry) = follower.next().await? {
                if matches!(entry.record, Record::TurnEnded { .. }) {
                    break;
                }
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
        .with_max_request_body_bytes(access::MAX_BODY_BYTES)
        .with_cancellation_token(service.stopped.child_token());
    let handler = Handler { service };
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
            match access::read_body(body).await {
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
        Handler { service }.serve((input, output)).await.map_err(|error| error.to_string())?;
    connection.waiting().await.map(drop).map_err(|error| error.to_string())
}
