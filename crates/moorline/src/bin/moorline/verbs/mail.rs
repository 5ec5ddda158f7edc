//! The verbs that say something to a task without attaching.

use std::time::Duration;

use moorline_backend::{Approval, CallId, ToolCall};
use moorline_engine::{Cancellation, Delivery, Engine, Message, Settlement, WaitOptions};
use moorline_protocol::{Answered, CancelRequested, Receipt, Sent, Settled};
use moorline_store::TaskId;
use serde::Serialize;

use super::{Context, VerbResult};
use crate::{
    exit::{Exit, Failure},
    input::{Input, UNREAD_NOTICE},
    next,
    output::{self, FAINT, styled},
};

/// How long `cancel` waits for the children of a damaged task.
const GIVE_UP_TIMEOUT: Duration = Duration::from_secs(10);

fn accepted(context: &Context, object: &impl Serialize, line: String, next: &str) -> VerbResult {
    if context.json {
        output::json(object);
    } else {
        output::line(output::safe(&line));
        output::note(styled(FAINT, format_args!("next: use `{}`", output::safe(next))));
    }
    Ok(Exit::Done)
}

pub(super) async fn send(
    context: &Context,
    task: TaskId,
    input: Input,
    steer: bool,
    id: Option<String>,
) -> VerbResult {
    let delivery = if steer { Delivery::Steer } else { Delivery::Queued };
    if !context.json && input.leaves_data() {
        output::notice(UNREAD_NOTICE);
    }
    let mut message = Message::new(input.message).delivery(delivery);
    if let Some(id) = id {
        message = message.with_id(id.as_str());
    }
    let id = context.moorline.engine().send_message(task, message).await?;
    let (line, next) = (format!("message {id}: accepted"), next::wait_for_reply(task, &id));
    accepted(context, &Sent::new(task, id, Some(next.clone())), line, &next)
}

pub(super) async fn cancel(context: &Context, task: TaskId) -> VerbResult {
    let caller = context.moorline.environment().caller()?;
    let (settlement, was_over) = match context.moorline.engine().cancel(task, caller).await? {
        Cancellation::Settled(settlement) => (Some(*settlement), true),
        Cancellation::Requested => (give_up_if_damaged(context, task).await?, false),
    };
    let Some(settlement) = settlement else {
        let (line, next) = (format!("task {task}: cancel_requested"), next::wait(task));
        return accepted(context, &CancelRequested::new(task, Some(next.clone())), line, &next);
    };
    if context.json {
        output::json(&Settled::new(task, None, settlement));
    } else if was_over {
        output::line(format_args!("task {task}: already {}", settlement.state));
    } else {
        settlement.notices.iter().for_each(|notice| output::notice(notice));
        output::line(format_args!("task {task}: {}", settlement.state));
    }
    Ok(Exit::Done)
}

/// Settles a damaged task that was just cancelled. That takes a wait, which nobody would think to run on such a task.
async fn give_up_if_damaged(
    context: &Context,
    task: TaskId,
) -> Result<Option<Settlement>, Failure> {
    let engine = context.moorline.engine();
    if engine.store().is_attached(task).await? || engine.damage(task).await?.is_none() {
        return Ok(None);
    }
    Ok(match engine.wait(task, WaitOptions::new().timeout(GIVE_UP_TIMEOUT)).await? {
        moorline_engine::Outcome::Settled(settlement) => Some(settlement),
        _ => None,
    })
}

pub(super) async fn approve(
    context: &Context,
    task: TaskId,
    call: Option<CallId>,
    approval: Approval,
    always: bool,
) -> VerbResult {
    let engine = context.moorline.engine();
    let next = next::wait(task);
    let (task, call) = find_call(engine, task, call, Awaited::Approval).await?;
    let (state, word) = match approval {
        Approval::Allow => (Receipt::Approved, "approved"),
        _ => (Receipt::Denied, "denied"),
    };
    match always {
        true => engine.approve_always(task, &call, approval).await?,
        false => engine.approve(task, &call, approval).await?,
    }
    let line = format!("call {call}: {word}");
    accepted(context, &Answered::new(task, call, state, next.clone()), line, &next)
}

pub(super) async fn answer(
    context: &Context,
    task: TaskId,
    call: Option<CallId>,
    text: String,
) -> VerbResult {
    let engine = context.moorline.engine();
    let next = next::wait(task);
    let (task, call) = find_call(engine, task, call, Awaited::Answer).await?;
    engine.answer(task, &call, text).await?;
    let line = format!("call {call}: answered");
    accepted(context, &Answered::new(task, call, Receipt::Answered, next.clone()), line, &next)
}

enum Awaited {
    Approval,
    Answer,
}

/// The `named` call, or else the only one that waits: in `root`, or in a task below it if `root` has none.
async fn find_call(
    engine: &Engine,
    root: TaskId,
    named: Option<CallId>,
    awaited: Awaited,
) -> Result<(TaskId, CallId), Failure> {
    let mut calls = engine.waiting_calls(root).await?;
    calls.retain(|(_, call)| named.as_ref().is_none_or(|named| *named == call.id));
    let is_question = |(_, call): &(TaskId, ToolCall)| call.action.is_question();
    let awaited = match awaited {
        Awaited::Answer => {
            calls.retain(is_question);
            "an answer"
        }
        // A question can be denied. Approving it gets the engine's own refusal.
        Awaited::Approval if calls.iter().all(is_question) => "approval",
        Awaited::Approval => {
            calls.retain(|call| !is_question(call));
            "approval"
        }
    };
    let root_has_one = calls.iter().any(|(task, _)| *task == root);
    calls.retain(|(task, _)| *task == root || !root_has_one);
    let found = Vec::from_iter(calls.into_iter().map(|(task, call)| (task, call.id)));
    let problem = match (&found[..], named) {
        ([only], _) => return Ok(only.clone()),
        // The engine says why that call takes no answer.
        ([], Some(named)) => return Ok((root, named)),
        ([], None) => format!("no call of task {root} waits for {awaited}"),
        _ => {
            let name = |(task, call): &(TaskId, CallId)| match *task == root {
                true => call.to_string(),
                false => format!("{call} of task {task}"),
            };
            let names = Vec::from_iter(found.iter().map(name)).join(", ");
            format!("several calls wait for {awaited}; name one of {names}")
        }
    };
    Err(moorline::Error::Invalid(problem).into())
}
