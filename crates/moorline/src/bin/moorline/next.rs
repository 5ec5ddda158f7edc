//! The commands that a user is told to run next.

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
