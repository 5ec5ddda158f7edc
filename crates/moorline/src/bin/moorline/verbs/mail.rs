//! The verbs that say something to a task without attaching.

use moorline_backend::{Approval, CallId};
use moorline_engine::{Cancellation, Delivery};
use moorline_store::TaskId;
use serde_json::{Value, json};

use super::{Context, Outcome};
use crate::{
    approver,
    exit::Exit,
    output::{self, FAINT, styled},
    report,
};

fn accepted(context: &Context, object: Value, line: String, next: &str) -> Outcome {
    if context.json {
        output::json(&report::merged(object, json!({"next": next})));
    } else {
        output::line(output::safe(&line));
        output::note(styled(FAINT, format_args!("next: use `{next}`")));
    }
    Ok(Exit::Done)
}

pub(super) async fn send(context: &Context, task: TaskId, text: String, steer: bool) -> Outcome {
    let delivery = if steer { Delivery::Steer } else { Delivery::Queued };
    let message = context.moorline.engine().send(task, text, delivery).await?;
    let object = json!({"task": task, "message": message, "state": "accepted"});
    let next = format!("{} --message {message}", report::wait_command(task));
    accepted(context, object, format!("message {message}: accepted"), &next)
}

pub(super) async fn cancel(context: &Context, task: TaskId) -> Outcome {
    match context.moorline.engine().cancel(task, context.moorline.environment().caller()?).await? {
        Cancellation::Requested => {
            let object = json!({"task": task, "state": "cancel_requested"});
            return accepted(
                context,
                object,
                format!("task {task}: cancel_requested"),
                &report::wait_command(task),
            );
        }
        Cancellation::Settled(settlement) if context.json => {
            output::json(&report::settled(task, None, &settlement))
        }
        Cancellation::Settled(settlement) => {
            output::line(format_args!("task {task}: already {}", settlement.state))
        }
    };
    Ok(Exit::Done)
}

pub(super) async fn approve(context: &Context, task: TaskId, call: CallId, deny: bool) -> Outcome {
    let (approval, state) =
        if deny { (approver::denial(), "denied") } else { (Approval::Allow, "approved") };
    context.moorline.engine().approve(task, &call, approval).await?;
    let object = json!({"task": task, "call": call, "state": state});
    accepted(context, object, format!("call {call}: {state}"), &report::wait_command(task))
}
