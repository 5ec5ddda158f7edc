//! The commands that a user is told to run next.

use moorline_backend::ToolCall;
use moorline_engine::MessageId;
use moorline_store::TaskId;

pub(crate) fn wait(task: TaskId) -> String {
    format!("moorline wait {task}")
}

pub(crate) fn wait_for_reply(task: TaskId, message: &MessageId) -> String {
    // Only a NUL cannot be quoted, and no id has one.
    let message = shlex::try_quote(message.as_str()).unwrap_or_default();
    format!("{} --message {message}", wait(task))
}

/// The start of the task's ID, which is enough for a person to type.
pub(crate) fn short(task: TaskId) -> String {
    task.to_string().split('/').skip(1).flat_map(str::chars).take(8).collect()
}

pub(crate) fn how_to_answer(task: TaskId, call: &ToolCall) -> String {
    if call.action.is_question() {
        return format!("answer with `moorline answer {task} TEXT`");
    }
    let call = shlex::try_quote(call.id.as_str()).unwrap_or_default();
    format!(
        "answer with `moorline approve {task} {}`, adding --deny to refuse",
        crate::output::safe(&call)
    )
}
