//! The command's contract, through the real binary.

mod approvals;
mod bounds;
mod chat;
mod family;
pub(crate) mod formats;
mod handles;
mod input;
mod log;
mod messages;
mod objects;
mod output;
mod pauses;
mod protocol;
mod providers;
mod recovery;
mod settings;
pub(crate) mod terminal;
mod unattended;
mod wedges;

use moorline_e2e::scene::Scene;
use moorline_fake_provider::{FakeProvider, Reply, ToolCall};
use serde_json::{Value, json};

pub(crate) fn shell(command: impl AsRef<str>) -> ToolCall {
    ToolCall::new("shell", json!({"command": command.as_ref()}))
}

pub(crate) fn write(path: &str, content: &str) -> ToolCall {
    ToolCall::new(
        "files",
        json!({"operations": [{"op": "write", "path": path, "content": content}]}),
    )
}

pub(crate) fn call(call: ToolCall) -> Reply {
    Reply::tool_calls([call])
}

/// A model that answers `re: TEXT`.
fn echo() -> FakeProvider {
    let echo = FakeProvider::builder()
        .handler(|request| Reply::text(format!("re: {}", request.conversation().user_text())));
    echo.expect_no_refusals().start().unwrap()
}

fn echo_scene() -> Scene {
    Scene::with(echo())
}

/// What the model was told about each call, in its latest request.
pub(crate) fn tool_results(scene: &Scene) -> Vec<String> {
    scene
        .fake
        .model_requests()
        .last()
        .unwrap()
        .conversation()
        .all_tool_results()
        .map(|result| result.content.clone())
        .collect()
}

pub(crate) fn of_type(journal: &[Value], kind: &str) -> Vec<Value> {
    journal.iter().filter(|record| record["type"] == kind).cloned().collect()
}
