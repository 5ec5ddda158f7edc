//! Listing tasks, newest first.

use std::time::UNIX_EPOCH;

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

/// A filter on status or time must open each task, so it looks only at this many of the newest.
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
    let ids = matching(service, &query).await?;
    let start = match query.page_token.as_deref().filter(|token| !token.is_empty()) {
        Some(token) => ids
            .iter()
            .position(|id| token.parse() == Ok(*id))
            .ok_or(RpcError::invalid("the pageToken is not valid"))?,
        None => 0,
    };
    let detail = Detail {
        history: query.history_length.unwrap_or_default() as usize,
        artifacts: query.include_artifacts == Some(true),
    };
    let mut tasks = Vec::new();
    for &id in ids.iter().skip(start).take(page_size) {
        let Some((task, task_status)) = open(service, id).await? else { continue };
        tasks.push(version.task(&service.engine, &task, &task_status, detail).await);
    }
    let next = ids.get(start + page_size).map(TaskId::to_string).unwrap_or_default();
    Ok(
        json!({"tasks": tasks, "nextPageToken": next, "pageSize": page_size, "totalSize": ids.len()}),
    )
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

async fn matching(service: &Service, query: &Query) -> Result<Vec<TaskId>, RpcError> {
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

    let ids = match query.context_id.as_deref().filter(|context| !context.is_empty()) {
        None => service.engine.tasks(service.config.key, false).await?,
        Some(context) => {
            match service.engine.store().context_head(service.config.key, context).await? {
                None => Vec::new(),
                Some(head) => [
                    vec![head],
                    service.engine.predecessors(&service.engine.task(head).await?).await?,
                ]
                .concat(),
            }
        }
    };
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
