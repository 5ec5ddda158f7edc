//! Listing tasks, newest first.

use std::{collections::HashSet, time::UNIX_EPOCH};

use moorline_engine::Task;
use moorline_store::TaskId;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    error::RpcError,
    since::since_ms,
    task_status::TaskStatus,
    wire::{Detail, Version},
};
use crate::service::{Refusal, Service};

/// A filter on status or time, or a search for a context's tasks, must open each task. So it looks only at this many of
/// the newest.
const MAX_FILTERED: usize = 10_000;
const STATES: [&str; 8] = [
    "submitted",
    "working",
    "input-required",
    "auth-required",
    "completed",
    "canceled",
    "failed",
    "rejected",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Query {
    context_id: Option<String>,
    status: Option<String>,
    status_timestamp_after: Option<String>,
    page_size: Option<usize>,
    page_token: Option<String>,
    history_length: Option<u32>,
    include_artifacts: Option<bool>,
}

pub(super) async fn list(
    service: &Service,
    version: Version,
    query: Query,
) -> Result<Value, RpcError> {
    let page_size = query.page_size.unwrap_or(50);
    if !(1..=100).contains(&page_size) {
        return Err(RpcError::invalid("pageSize must be from 1 to 100"));
    }
    let all = in_context(service, query.context_id.as_deref()).await?;
    let start = match query.page_token.as_deref().filter(|token| !token.is_empty()) {
        Some(token) => page_start(service, &all, token).await?,
        None => 0,
    };
    let on_earlier_pages: HashSet<_> = all[..start].iter().copied().collect();
    let ids = matching(service, &query, all).await?;
    let start = ids.partition_point(|id| on_earlier_pages.contains(id));
    let detail = Detail {
        history: query.history_length.unwrap_or_default() as usize,
        artifacts: query.include_artifacts == Some(true),
    };
    let mut tasks = Vec::new();
    for &id in ids.iter().skip(start).take(page_size) {
        let Some((task, task_status)) = open(service, id).await? else { continue };
        tasks.push(version.task(&service.engine, &task, &task_status, detail).await);
    }
    let next = match ids.get(start + page_size) {
        Some(&id) => page_token(service, id).await,
        None => String::new(),
    };
    Ok(
        json!({"tasks": tasks, "nextPageToken": next, "pageSize": page_size, "totalSize": ids.len()}),
    )
}

/// Names a page's first task, and when that was created in case it is deleted before the page is asked for.
async fn page_token(service: &Service, first: TaskId) -> String {
    match service.engine.task(first).await {
        Ok(task) => format!("{first}@{}", task.created_ms),
        Err(_) => first.to_string(),
    }
}

/// Where in `ids` the page of a token starts.
async fn page_start(service: &Service, ids: &[TaskId], token: &str) -> Result<usize, RpcError> {
    let invalid = || RpcError::invalid("the pageToken is not valid");
    let (first, created_ms) = token.split_once('@').unwrap_or((token, ""));
    let first: TaskId = first.parse().map_err(|_| invalid())?;
    if let Some(start) = ids.iter().position(|&id| id == first) {
        return Ok(start);
    }
    let created_ms: u64 = created_ms.parse().map_err(|_| invalid())?;
    for (start, &id) in ids.iter().enumerate() {
        if service.engine.task(id).await.is_ok_and(|task| task.created_ms <= created_ms) {
            return Ok(start);
        }
    }
    Ok(ids.len())
}

/// `None` for a task that is gone or cannot be read, which must not hide the others.
async fn open(service: &Service, id: TaskId) -> Result<Option<(Task, TaskStatus)>, Refusal> {
    let read = async {
        let task = service.engine.task(id).await?;
        let task_status = TaskStatus::of(service, &task).await?;
        Ok((task, task_status))
    };
    match read.await {
        Err(Refusal::NotFound) => Ok(None),
        Err(Refusal::Engine(error)) if error.is_about_one_task() => {
            tracing::warn!(task = %id, %error, "a task is left out of a list");
            Ok(None)
        }
        read => read.map(Some),
    }
}

/// The tasks of a context, or with none all of the workspace's.
async fn in_context(service: &Service, context: Option<&str>) -> Result<Vec<TaskId>, RpcError> {
    let (engine, workspace) = (&service.engine, service.config.key);
    let Some(context) = context.filter(|context| !context.is_empty()) else {
        return Ok(engine.tasks(workspace, false).await?);
    };
    let Some(head) = engine.store().context_head(workspace, context).await? else {
        return Ok(Vec::new());
    };
    let mut ids = [vec![head], engine.predecessors(&engine.task(head).await?).await?].concat();
    let oldest = ids.last().copied().unwrap_or(head);
    if engine.task(oldest).await.is_err_and(|error| error.is_not_found()) {
        // A removed task took the link to those before it, so they must be searched for.
        ids.pop();
        let linked: HashSet<_> = ids.iter().copied().collect();
        let newest = engine.tasks(workspace, false).await?.into_iter().take(MAX_FILTERED);
        for id in newest.filter(|id| !linked.contains(id)) {
            if engine.task(id).await.is_ok_and(|task| task.context.as_deref() == Some(context)) {
                ids.push(id);
            }
        }
    }
    Ok(ids)
}

/// Those of `ids` that pass the query's filters on status and time.
async fn matching(
    service: &Service,
    query: &Query,
    ids: Vec<TaskId>,
) -> Result<Vec<TaskId>, RpcError> {
    let state = query
        .status
        .as_ref()
        .map(|status| status.trim_start_matches("TASK_STATE_").to_lowercase().replace('_', "-"));
    let state = state.filter(|state| state != "unspecified");
    if state.as_ref().is_some_and(|state| !STATES.contains(&&**state)) {
        return Err(RpcError::invalid("status is not a task state"));
    }
    let after =
        query.status_timestamp_after.as_deref().map(humantime::parse_rfc3339_weak).transpose();
    let after =
        after.map_err(|error| RpcError::invalid(format!("statusTimestampAfter: {error}")))?;
    let after_ms =
        after.map(|at| at.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64);

    if state.is_none() && after_ms.is_none() {
        return Ok(ids);
    }
    let mut matches = Vec::new();
    for id in ids.into_iter().take(MAX_FILTERED) {
        let Some((task, task_status)) = open(service, id).await? else { continue };
        if state.as_ref().is_some_and(|state| state != task_status.state()) {
            continue;
        }
        if after_ms.is_none()
            || Some(since_ms(&service.engine, &task, &task_status).await) >= after_ms
        {
            matches.push(id);
        }
    }
    Ok(matches)
}
