//! The tools that look at tasks and decide about their work. Each gives the object that the command's `--json` does.

use moorline_backend::{Approval, ApprovalMode, CallId, Capability};
use moorline_engine::EngineError;
use moorline_protocol::{Answered, Diff, Failure, Receipt};
use moorline_store::{ListQuery, TaskId};
use rmcp::model::{CallToolResult, ContentBlock};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    DiffCall, LandCall, ReviewRefusal, RewindCall,
    service::{Refusal, Service},
};

/// Of a transcript, of all patches together, and of any one text.
const MAX_BYTES: usize = 256 << 10;
const MAX_ITEMS: usize = 1000;
const MAX_ROWS: usize = 500;

pub(super) const NAMES: [&str; 7] = [
    "approve_task",
    "answer_task",
    "list_tasks",
    "show_task",
    "diff_task",
    "rewind_task",
    "land_task",
];

/// Unknown fields are refused, so that a misspelt `dry_run` or `deny` is not ignored.
#[derive(Deserialize)]
#[serde(tag = "name", content = "arguments", deny_unknown_fields)]
pub(super) enum Call {
    #[serde(rename = "approve_task")]
    Approve {
        task: TaskId,
        call: Option<CallId>,
        #[serde(default)]
        deny: bool,
        reason: Option<String>,
        #[serde(default)]
        always: bool,
    },
    #[serde(rename = "answer_task")]
    Answer { task: TaskId, call: Option<CallId>, text: String },
    #[serde(rename = "list_tasks")]
    List { limit: Option<usize>, after: Option<u64> },
    #[serde(rename = "show_task")]
    Show { task: TaskId },
    #[serde(rename = "diff_task")]
    Diff(DiffCall),
    #[serde(rename = "rewind_task")]
    Rewind(RewindCall),
    #[serde(rename = "land_task")]
    Land(LandCall),
}

impl From<Refusal> for ReviewRefusal {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::NotFound => "not_found",
            Refusal::Engine(EngineError::EmptyPrompt | EngineError::IsQuestion(..)) => "usage",
            _ => "refused",
        };
        Self::Other(Failure::new(code, refusal.to_string()))
    }
}

fn usage(why: impl Into<String>) -> ReviewRefusal {
    ReviewRefusal::Other(Failure::new("usage", why))
}

pub(super) async fn run(service: &Service, call: Call) -> CallToolResult {
    let outcome = object(service, call).await;
    let is_refused = outcome.is_err();
    let mut object = outcome.unwrap_or_else(|refusal| json!(refusal));
    let cuts = cut_to_size(&mut object);
    let mut result = match is_refused {
        true => CallToolResult::structured_error(object),
        false => CallToolResult::structured(object),
    };
    result.content.extend(cuts.into_iter().map(ContentBlock::text));
    result
}

async fn object(service: &Service, call: Call) -> Result<Value, ReviewRefusal> {
    let review =
        || service.config.review.as_ref().ok_or_else(|| usage("this server has no such tool"));
    let ours = |task: TaskId| service.task_id(&task.to_string());
    Ok(match call {
        Call::Approve { reason: Some(_), deny: false, .. } => {
            return Err(usage("`reason` needs `deny`"));
        }
        Call::Approve { task, call, deny, reason, always } => {
            let approval = match reason.filter(|reason| !reason.trim().is_empty()) {
                _ if !deny => Approval::Allow,
                Some(why) => Approval::Deny { reason: format!("The user denied this call: {why}") },
                None => Approval::Deny { reason: "The user denied this call.".into() },
            };
            let applies = if always { Applies::Always } else { Applies::Once };
            json!(answer(service, ours(task)?, call, approval, applies).await?)
        }
        Call::Answer { task, call, text } => {
            json!(
                answer(service, ours(task)?, call, Approval::Answer { text }, Applies::Once)
                    .await?
            )
        }
        Call::List { limit, after } => {
            let limit = limit.unwrap_or(50);
            if !(1..=MAX_ROWS).contains(&limit) {
                return Err(usage(format!("`limit` must be from 1 to {MAX_ROWS}")));
            }
            json!(review()?.list(service.config.key, ListQuery::newest(limit).after(after)).await?)
        }
        Call::Show { task } => json!(review()?.show(ours(task)?, MAX_BYTES).await?),
        Call::Diff(call) => {
            ours(call.task)?;
            json!(without_large_patches(review()?.diff(call).await?))
        }
        Call::Rewind(call) => {
            ours(call.task)?;
            if !call.dry_run {
                require_writable(service)?;
            }
            json!(review()?.rewind(call).await?)
        }
        Call::Land(call) => {
            ours(call.task)?;
            if !call.dry_run {
                require_writable(service)?;
            }
            json!(review()?.land(call).await?)
        }
    })
}

/// A client gets no more than it could have the served agent do.
fn require_writable(service: &Service) -> Result<(), ReviewRefusal> {
    if service.runner.is_draining() {
        return Err(Refusal::Draining.into());
    }
    let options = &service.config.options;
    if Capability::ReadWrite.is_subset_of(options.capability.unwrap_or_default())
        && options.approve != ApprovalMode::Never
    {
        return Ok(());
    }
    let why = "the served agent may not write files, so neither may its clients; `dry_run` works";
    Err(ReviewRefusal::Other(Failure::new("refused", why)))
}

/// Whether an answer also stands for later calls that do the same.
#[derive(Clone, Copy, PartialEq)]
enum Applies {
    Once,
    Always,
}

/// Answers the `named` call of `root` or a task below it, or else the only one that waits.
async fn answer(
    service: &Service,
    root: TaskId,
    named: Option<CallId>,
    approval: Approval,
    applies: Applies,
) -> Result<Answered, ReviewRefusal> {
    let (state, awaited) = match approval {
        Approval::Allow => (Receipt::Approved, "approval"),
        Approval::Answer { .. } => (Receipt::Answered, "an answer"),
        _ => (Receipt::Denied, "approval"),
    };
    let mut waiting = service.engine.waiting_calls(root).await.map_err(Refusal::from)?;
    waiting.retain(|(task, call)| {
        // A question can be denied too.
        let fits =
            state == Receipt::Denied || call.action.is_question() == (state == Receipt::Answered);
        fits && task.workspace() == root.workspace()
            && named.as_ref().is_none_or(|id| *id == call.id)
    });
    let (task, call) = match &waiting[..] {
        [(task, call)] => (*task, call.id.clone()),
        [(task, call), ..] if *task == root && named.is_some() => (root, call.id.clone()),
        [] => return Err(usage(format!("no such call of task {root} waits for {awaited}"))),
        _ => {
            let names = waiting.iter().map(|(task, call)| format!("{} of task {task}", call.id));
            let names = Vec::from_iter(names).join(", ");
            return Err(usage(format!("several calls wait for {awaited}; name one of {names}")));
        }
    };
    let answered = match approval {
        Approval::Answer { text } => service.engine.answer(task, &call, text).await,
        _ if applies == Applies::Always => {
            service.engine.approve_always(task, &call, approval).await
        }
        _ => service.engine.approve(task, &call, approval).await,
    };
    answered.map_err(Refusal::from)?;
    Ok(Answered::new(task, call, state, format!("moorline wait {root}")))
}

/// Half a patch is of no use, so each is whole or absent.
fn without_large_patches(mut diff: Diff) -> Diff {
    let (mut room, mut left_out) = (MAX_BYTES, 0);
    for file in &mut diff.files {
        left_out += usize::from(file.patch.take_if(|patch| patch.len() > room).is_some());
        room -= file.patch.as_ref().map_or(0, String::len);
    }
    if left_out > 0 {
        diff.notices.push(format!(
            "patches are left out for {left_out} of the files, since all together may have {} KiB; name fewer `paths`",
            MAX_BYTES >> 10
        ));
    }
    diff
}

/// Shortens an object's long lists and texts, and says which. A transcript has been cut at its start already.
fn cut_to_size(object: &mut Value) -> Vec<String> {
    let members = object.as_object_mut().into_iter().flatten();
    let cut = |(name, value): (&String, &mut Value)| match value {
        Value::Array(items) if items.len() > MAX_ITEMS && name != "transcript" => {
            let note = format!("`{name}` has only the first {MAX_ITEMS} of {} items.", items.len());
            items.truncate(MAX_ITEMS);
            Some(note)
        }
        Value::String(text) if text.len() > MAX_BYTES => {
            text.truncate(text.floor_char_boundary(MAX_BYTES));
            Some(format!("`{name}` has only its first {} KiB.", MAX_BYTES >> 10))
        }
        _ => None,
    };
    members.filter_map(cut).collect()
}
