//! What each method does.

use std::sync::Arc;

use moorline_engine::{Cancellation, Ending, Run, TraceParent};
use moorline_store::TaskId;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    error::{Code, RpcError},
    follow_up,
    incoming::{Content, Message},
    list,
    task_status::TaskStatus,
    updates::{self, StreamKind, Updates},
    wire::{Detail, Version, context_of},
};
use crate::service::{Refusal, Service, Submission};

#[derive(Clone, Copy)]
pub(super) enum Method {
    Send,
    Stream,
    Get,
    List,
    Cancel,
    Subscribe,
    Push,
    ExtendedCard,
}

impl Method {
    pub(super) fn named(name: &str) -> Option<(Version, Self)> {
        let method = match name {
            "message/send" | "SendMessage" => Self::Send,
            "message/stream" | "SendStreamingMessage" => Self::Stream,
            "tasks/get" | "GetTask" => Self::Get,
            "tasks/list" | "ListTasks" => Self::List,
            "tasks/cancel" | "CancelTask" => Self::Cancel,
            "tasks/resubscribe" | "SubscribeToTask" => Self::Subscribe,
            "agent/getAuthenticatedExtendedCard" | "GetExtendedAgentCard" => Self::ExtendedCard,
            _ if name.starts_with("tasks/pushNotificationConfig/")
                || name.contains("TaskPushNotificationConfig") =>
            {
                Self::Push
            }
            _ => return None,
        };
        Some((if name.contains('/') { Version::V0_3 } else { Version::V1 }, method))
    }
}

pub(super) enum RpcResult {
    One(Value),
    Stream(Updates),
}

#[derive(Deserialize)]
struct SendParams {
    message: Message,
    configuration: Option<Configuration>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Configuration {
    blocking: Option<bool>,
    #[serde(alias = "return_immediately")]
    return_immediately: Option<bool>,
    #[serde(alias = "history_length")]
    history_length: Option<u32>,
    #[serde(alias = "taskPushNotificationConfig")]
    push_notification_config: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lookup {
    id: String,
    #[serde(alias = "history_length")]
    history_length: Option<u32>,
}

fn parse<T: DeserializeOwned>(params: Value) -> Result<T, RpcError> {
    match params {
        Value::Null => parse(json!({})),
        Value::Object(_) => serde_json::from_value(params)
            .map_err(|error| RpcError::invalid(format!("params: {error}"))),
        _ => Err(RpcError::invalid("params must be an object")),
    }
}

fn detail(history_length: Option<u32>) -> Detail {
    Detail { history: history_length.map_or(usize::MAX, |length| length as usize), artifacts: true }
}

pub(super) async fn call(
    service: &Arc<Service>,
    version: Version,
    method: Method,
    params: Value,
    caller: Option<TraceParent>,
) -> Result<RpcResult, RpcError> {
    match method {
        Method::Send => send(service, version, parse(params)?, ReplyAs::Task, caller).await,
        Method::Stream => send(service, version, parse(params)?, ReplyAs::Stream, caller).await,
        Method::Get => {
            let lookup: Lookup = parse(params)?;
            let (id, detail) = (service.task_id(&lookup.id)?, detail(lookup.history_length));
            get(service, version, id, detail).await.map(RpcResult::One)
        }
        Method::List => list::list(service, version, parse(params)?).await.map(RpcResult::One),
        Method::Cancel => cancel(service, version, parse(params)?).await.map(RpcResult::One),
        Method::Subscribe => {
            let task = service.task(&parse::<Lookup>(params)?.id).await?;
            let task_status = TaskStatus::of(service, &task).await?;
            if matches!(task_status, TaskStatus::Settled(_)) {
                return Err(RpcError::finished());
            }
            let run = service.runner.drive(&task).map_err(Refusal::from)?;
            let first = version.task(&service.engine, &task, &task_status, detail(None)).await;
            let (first, kind) =
                (version.wrapped("task", first), StreamKind::Subscription(task_status.summary()));
            Ok(RpcResult::Stream(
                updates::stream(Arc::clone(service), version, run, first, kind).await,
            ))
        }
        Method::Push => Err(RpcError::no_push()),
        Method::ExtendedCard if version == Version::V1 => {
            Err(RpcError::new(Code::Unsupported, "there is no extended card"))
        }
        Method::ExtendedCard => {
            Err(RpcError::new(Code::NoExtendedCard, "there is no extended card"))
        }
    }
}

async fn get(
    service: &Service,
    version: Version,
    id: TaskId,
    detail: Detail,
) -> Result<Value, RpcError> {
    match service.engine.task(id).await {
        Ok(task) => {
            let task_status = TaskStatus::of(service, &task).await?;
            Ok(version.task(&service.engine, &task, &task_status, detail).await)
        }
        Err(error) if error.is_about_one_task() => {
            let settlement = service.engine.settlement(id).await?;
            let given_up = settlement.filter(|settlement| settlement.damage.is_some());
            Ok(version.given_up_task(id, given_up.ok_or(error)?))
        }
        Err(error) => Err(error.into()),
    }
}

async fn cancel(service: &Service, version: Version, lookup: Lookup) -> Result<Value, RpcError> {
    let id = service.task_id(&lookup.id)?;
    let was_settled = service.engine.settlement(id).await?.is_some();
    match service.runner.cancel(id).await.map_err(Refusal::from)? {
        Cancellation::Settled(settlement)
            if was_settled || settlement.state != Ending::Cancelled =>
        {
            Err(RpcError::new(
                Code::NotCancelable,
                format!("the task has already {}", settlement.state),
            ))
        }
        _ => get(service, version, id, detail(None)).await,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ReplyAs {
    Task,
    Stream,
}

async fn send(
    service: &Arc<Service>,
    version: Version,
    request: SendParams,
    reply_as: ReplyAs,
    caller: Option<TraceParent>,
) -> Result<RpcResult, RpcError> {
    let (mut message, configuration) = (request.message, request.configuration.unwrap_or_default());
    if configuration.push_notification_config.is_some() {
        return Err(RpcError::no_push());
    }
    let content = message.content()?;
    let run = match message.task().map(str::to_owned) {
        Some(handle) => add_to_task(service, &handle, &mut message, content).await?,
        None => begin(service, &mut message, content, caller).await?,
    };
    // The message is accepted and will run, so from here on the client must not be told that it failed.
    let is_new = message.task().is_none();
    drop(message);
    let accepted = if is_new { TaskStatus::Submitted } else { TaskStatus::Working };
    let detail = detail(configuration.history_length);
    if reply_as == ReplyAs::Stream {
        // Never final, so that the answer comes once, as an update.
        let first = version.task(&service.engine, run.task(), &accepted, detail).await;
        let (first, kind) = (
            version.wrapped("task", first),
            if is_new { StreamKind::NewTask } else { StreamKind::FollowUp },
        );
        let updates = updates::stream(Arc::clone(service), version, run, first, kind).await;
        return Ok(RpcResult::Stream(updates));
    }
    let task_status = if configuration.blocking == Some(false)
        || configuration.return_immediately == Some(true)
    {
        TaskStatus::of(service, run.task()).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot read how an accepted task stands");
            accepted
        })
    } else {
        updates::next_stop(service, run.clone()).await?
    };
    let task = version.task(&service.engine, run.task(), &task_status, detail).await;
    Ok(RpcResult::One(version.wrapped("task", task)))
}

/// An id that is the same for every copy of a message, so that one which is sent again is taken only once. It takes the
/// message's parts.
fn fingerprint(service: &Service, context: &str, message: &mut Message) -> TaskId {
    let mut parts = Value::Array(std::mem::take(&mut message.parts));
    parts.sort_all_objects();
    let parts = parts.to_string();
    TaskId::derived(
        service.config.key,
        &[context.as_bytes(), message.message_id.as_bytes(), parts.as_bytes()],
    )
}

async fn begin(
    service: &Service,
    message: &mut Message,
    content: Content,
    trace_parent: Option<TraceParent>,
) -> Result<Run, Refusal> {
    let context = message.context().map_or_else(|| uuid::Uuid::new_v4().to_string(), str::to_owned);
    let submission = Submission {
        id: fingerprint(service, &context, message),
        context: Some(context),
        note: content.note(message),
        message: content.message,
        uploads: content.uploads,
        trace_parent,
    };
    service.submit(submission).await
}

async fn add_to_task(
    service: &Service,
    handle: &str,
    message: &mut Message,
    content: Content,
) -> Result<Run, RpcError> {
    let task = service.task(handle).await?;
    let context = context_of(&task);
    if message.context().is_some_and(|claimed| claimed != context) {
        return Err(RpcError::invalid("the contextId is not that of the task"));
    }
    let run = service.runner.drive(&task).map_err(Refusal::from)?;
    let (note, fingerprint) = (content.note(message), fingerprint(service, &context, message));
    follow_up::deliver(service, &task, fingerprint, note, content).await?;
    Ok(run)
}
