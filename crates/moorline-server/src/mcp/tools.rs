//! The tools as a client is told of them.

use rmcp::model::{Tool, ToolAnnotations};
use serde_json::{Map, Value, json};

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    /// It may overwrite something, or stop it for good.
    Changes,
    /// It lets an agent act, which may do anything within its limits.
    RunsAgent,
}

fn tool(
    name: &'static str,
    effect: Effect,
    description: &'static str,
    required: &[&str],
    properties: Value,
) -> Tool {
    let schema =
        [("type", json!("object")), ("properties", properties), ("required", json!(required))];
    let hints = ToolAnnotations::new()
        .read_only(effect == Effect::Reads)
        .destructive(effect != Effect::Reads)
        .open_world(effect == Effect::RunsAgent);
    Tool::new(name, description, Map::from_iter(schema.map(|(key, value)| (key.to_owned(), value))))
        .annotate(hints)
}

fn text(description: &str) -> Value {
    json!({"type": "string", "description": description})
}

fn flag(description: &str) -> Value {
    json!({"type": "boolean", "description": description})
}

fn number(description: &str) -> Value {
    json!({"type": "integer", "minimum": 0, "description": description})
}

fn task() -> Value {
    text("The task's handle, as spawn_task gave it.")
}

/// What every server has.
pub(super) fn for_running() -> Vec<Tool> {
    let call = || text("The call's id. It may be left out if only one waits.");
    vec![
        tool(
            "commit_memory",
            Effect::Changes,
            "Durably store a value in the workspace's memory, which every conversation shares.",
            &["key", "value"],
            json!({"key": text("Its name."), "value": text("What to store.")}),
        ),
        tool(
            "recall_memory",
            Effect::Reads,
            "Read a value from the workspace's memory. A missing key gives no content.",
            &["key"],
            json!({"key": text("Its name.")}),
        ),
        tool(
            "spawn_task",
            Effect::RunsAgent,
            "Start a durable agent task in the workspace and return its handle at once.",
            &["prompt"],
            json!({"prompt": text("What to do."), "context": text("Names a conversation to go on with, or to begin.")}),
        ),
        tool(
            "send_message",
            Effect::RunsAgent,
            "Queue a message as a later turn of an unsettled task.",
            &["task", "text"],
            json!({
                "task": task(), "text": text("The message."), "steer": flag("Deliver it to the running turn."),
                "id": text("Your own id for it, which makes it safe to send again."),
            }),
        ),
        tool(
            "wait_task",
            Effect::RunsAgent,
            "Wait for a task's result, or for the reply to one message. A timeout does not stop the task. It returns early, \
             with `waiting_for` and `pending_approval`, if a call needs approve_task or answer_task.",
            &["task"],
            json!({
                "task": task(), "message": text("An id from send_message."),
                "timeout_s": {"type": "number", "description": "50 by default."},
                "keep_waiting": flag("Do not return early, since someone else approves and answers."),
            }),
        ),
        tool(
            "cancel_task",
            Effect::Changes,
            "Stop a task and its descendants.",
            &["task"],
            json!({"task": task()}),
        ),
        tool(
            "approve_task",
            Effect::RunsAgent,
            "Allow or deny a call that waits for approval, in a task or below it.",
            &["task"],
            json!({
                "task": task(), "call": call(), "deny": flag("Deny it instead."),
                "reason": text("With deny: what the model is told."),
                "always": flag("Give the same answer whenever that task asks to do the same again."),
            }),
        ),
        tool(
            "answer_task",
            Effect::RunsAgent,
            "Answer a question that a task, or one below it, has asked.",
            &["task", "text"],
            json!({"task": task(), "text": text("The answer."), "call": call()}),
        ),
    ]
}

/// What a server with a [`Review`](crate::Review) has too.
pub(super) fn for_review() -> Vec<Tool> {
    let paths = || json!({"type": "array", "items": {"type": "string"}, "description": "Only these files and folders of the workspace."});
    let dry_run = || flag("Only say what would change.");
    vec![
        tool(
            "list_tasks",
            Effect::Reads,
            "List the workspace's tasks, newest first, each with its state, cost and what it waits for.",
            &[],
            json!({"limit": number("From 1 to 500; 50 by default."), "after": number("The `after` of the page before.")}),
        ),
        tool(
            "show_task",
            Effect::Reads,
            "Show a task: its state, the calls that wait, and the end of its transcript.",
            &["task"],
            json!({"task": task()}),
        ),
        tool(
            "diff_task",
            Effect::Reads,
            "Show what a task's agent has changed, as a patch for each file.",
            &["task"],
            json!({
                "task": task(), "paths": paths(), "stat": flag("Only count the changed lines."),
                "unsure": flag("Also show the changes that may be someone else's."),
            }),
        ),
        tool(
            "rewind_task",
            Effect::Changes,
            "Put back the files that a task changed. If they have been changed since, nothing is touched.",
            &["task"],
            json!({
                "task": task(), "paths": paths(), "dry_run": dry_run(),
                "to_turn": number("Go back to before this turn; 1 by default."),
                "force": flag("Also overwrite what has been changed since; undo brings that back."),
                "skip_unsure": flag("Leave alone what may be someone else's."),
                "undo": flag("Reverse the last rewind."), "redo": flag("Reverse the last undo."),
            }),
        ),
        tool(
            "land_task",
            Effect::Changes,
            "Merge a settled, isolated task's changes into the workspace. After a conflict or a failed check, nothing is touched.",
            &["task"],
            json!({
                "task": task(), "paths": paths(), "dry_run": dry_run(),
                "branch": text("Make one commit on this branch instead."), "message": text("That commit's message."),
                "check": flag("First run the server's own check on the merged files."),
                "undo": flag("Reverse the last landing."),
            }),
        ),
    ]
}
