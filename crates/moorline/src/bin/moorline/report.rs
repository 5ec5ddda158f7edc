//! The JSON objects that scripts rely on.

use moorline_engine::{MessageId, Pause, Settlement, State};
use moorline_store::TaskId;
use serde_json::{Value, json};

pub(crate) fn wait_command(task: TaskId) -> String {
    format!("moorline wait {task}")
}

/// `extra`'s members added to `object`.
pub(crate) fn merged(mut object: Value, extra: Value) -> Value {
    if let (Value::Object(object), Value::Object(extra)) = (&mut object, extra) {
        object.extend(extra);
    }
    object
}

fn subject(task: TaskId, message: Option<&MessageId>) -> Value {
    message
        .map_or_else(|| json!({"task": task}), |message| json!({"task": task, "message": message}))
}

pub(crate) fn settled(task: TaskId, message: Option<&MessageId>, settlement: &Settlement) -> Value {
    merged(subject(task, message), merged(json!({"notices": []}), json!(settlement)))
}

pub(crate) fn paused(task: TaskId, message: Option<&MessageId>, pause: &Pause) -> Value {
    let rest = json!({"state": State::Paused, "error": pause.error, "code": pause.code, "next": wait_command(task)});
    merged(subject(task, message), rest)
}

pub(crate) fn unfinished(
    task: TaskId,
    message: Option<&MessageId>,
    state: State,
    timed_out: bool,
) -> Value {
    let code = if timed_out { "timeout" } else { "interrupted" };
    merged(
        subject(task, message),
        json!({"code": code, "timed_out": timed_out, "state": state, "next": wait_command(task)}),
    )
}
