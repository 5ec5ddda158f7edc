//! What each method does.

use std::sync::Arc;

use moorline_backend::Approval;
use moorline_engine::{Delivery, Ending, Task};
use moorline_store::TaskId;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    error::{Code, RpcError},
    incoming::{Content, Message},
    list,
    standing::Standing,
    updates::{self, Updates},
    wire::{Detail, Version, context_of},
};
use crate::{
    runners::Runner,
    service::{Origin, Refusal, Service, Submission},
    uploads,
};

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

pub(super) enum Answer {
    One(Value),
    Stream(Updates),
}

#[derive(Deserialize)]
struct Send {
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
    Detail { history: history_length != Some(0), artifacts: true }
}

pub(super) async fn call(
    service: &Arc<Service>,
    version: Version,
    method: Method,
    params: Value,
) -> Result<Answer, RpcError> {
    match method {
        Method::Send => send(service, version, parse(params)?, false).await,
        Method::Stream => send(service, version, parse(params)?, true).await,
        Method::Get => {
            let lookup: Lookup = parse(params)?;
            let task = service.task(&lookup.id).await?;
            Ok(Answer::One(version.task(
                &task,
                &Standing::of(service, &task).await?,
                detail(lookup.history_length),
            )))
        }
        Method::List => list::list(service, version, parse(params)?).await.map(Answer::One),
        Method::Cancel => cancel(service, version, parse(params)?).await.map(Answer::One),
        Method::Subscribe => {
            let task = service.task(&parse::<Lookup>(params)?.id).await?;
            let standing = Standing::of(service, &task).await?;
            if matches!(standing, Standing::Settled(_)) {
                return Err(RpcError::finished());
            }
            let runner = service.ensure_driven(&task)?;
            let first = version.wrapped("task", version.task(&task, &standing, detail(None)));
            updates::stream(Arc::clone(service), version, task, runner, first, false)
                .await
                .map(Answer::Stream)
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

async fn cancel(service: &Service, version: Version, lookup: Lookup) -> Result<Value, RpcError> {
    let task = service.task(&lookup.id).await?;
    let was_settled = service.engine.settlement(task.id).await?.is_some();
    match service.cancel(task.id).await? {
        Some(settlement) if was_settled || settlement.state != Ending::Cancelled => {
            Err(RpcError::new(
                Code::NotCancelable,
                format!("the task has already {}", settlement.state),
            ))
        }
        _ => Ok(version.task(&task, &Standing::of(service, &task).await?, detail(None))),
    }
}

async fn send(
    service: &Arc<Service>,
    version: Version,
    request: Send,
    streams: bool,
) -> Result<Answer, RpcError> {
    let (message, configuration) = (request.message, request.configuration.unwrap_or_default());
    if configuration.push_notification_config.is_some() {
        return Err(RpcError::no_push());
    }
    let content = message.content()?;
    let (task, runner) = match message.task() {
        Some(handle) => follow_up(service, handle, &message, content).await?,
        None => begin(service, &message, content).await?,
    };
    let render = |standing: &Standing| {
        version.wrapped("task", version.task(&task, standing, detail(configuration.history_length)))
    };
    if streams {
        // Never final, so that the answer comes once, as an update.
        let is_new = message.task().is_none();
        let first = render(if is_new { &Standing::Submitted } else { &Standing::Working });
        return updates::stream(Arc::clone(service), version, task, runner, first, is_new)
            .await
            .map(Answer::Stream);
    }
    let standing = if configuration.blocking == Some(false)
        || configuration.return_immediately == Some(true)
    {
        Standing::of(service, &task).await?
    } else {
        updates::next_stop(service, &task, runner).await?
    };
    Ok(Answer::One(render(&standing)))
}

/// The same for a message that is sent again.
fn fingerprint(service: &Service, context: &str, message: &Message) -> TaskId {
    let mut parts = json!(message.parts);
    parts.sort_all_objects();
    let parts = parts.to_string();
    TaskId::derived(
        service.config.key,
        &[context.as_bytes(), message.message_id.as_bytes(), parts.as_bytes()],
    )
}

async fn begin(
    service: &Arc<Service>,
    message: &Message,
    content: Content,
) -> Result<(Task, Runner), Refusal> {
    let context = message.context().map_or_else(|| uuid::Uuid::new_v4().to_string(), str::to_owned);
    let files = content.uploads.iter().map(|upload| upload.path.clone()).collect();
    let submission = Submission {
        id: fingerprint(service, &context, message),
        context: Some(context),
        message: content.message,
        uploads: content.uploads,
        origin: Origin { message_id: message.message_id.clone(), files, notices: content.notices },
    };
    service.submit(submission).await
}

/// A message that names a task answers its request for approval, or else becomes its next turn.
async fn follow_up(
    service: &Arc<Service>,
    handle: &str,
    message: &Message,
    content: Content,
) -> Result<(Task, Runner), RpcError> {
    let task = service.task(handle).await?;
    let context = context_of(&task);
    if message.context().is_some_and(|claimed| claimed != context) {
        return Err(RpcError::invalid("the contextId is not that of the task"));
    }
    let receipt = format!("received {}", fingerprint(service, &context, message));
    let runner = service.ensure_driven(&task)?;
    let (owner, id) = (Arc::clone(service), task.id);
    service.runners.detached(async move { deliver(&owner, id, &receipt, content).await }).await?;
    Ok((task, runner))
}

async fn deliver(
    service: &Service,
    id: TaskId,
    receipt: &str,
    content: Content,
) -> Result<(), Refusal> {
    let (engine, _turn) = (&service.engine, service.follow_ups.lock().await);
    if engine.store().blob(id, receipt).await?.is_some() {
        return Ok(());
    }
    if let Some((asker, call)) = service.pending_approval(id).await? {
        // The receipt goes first: a "yes" that is sent again must never allow the next call.
        engine.store().put_blob(id, receipt, Vec::new()).await?;
        return Ok(engine.approve(asker, &call.id, approval(&content.message.text)).await?);
    }
    uploads::keep(&service.config.workspace, content.uploads).await?;
    engine.send(id, content.message, Delivery::Queued).await?;
    Ok(engine.store().put_blob(id, receipt, Vec::new()).await?)
}

fn approval(reply: &str) -> Approval {
    match &*reply.trim().trim_end_matches(['.', '!']).to_lowercase() {
        "yes" | "y" | "ok" | "allow" | "approve" | "approved" => Approval::Allow,
        _ => Approval::Deny { reason: format!("The user denied this call, saying: {reply}") },
    }
}
