//! Codex's calls, as its hooks and its items show them.

use std::path::Path;

use moorline_backend::{Action, Question, ToolCall, ToolOutput};
use serde_json::{Value, json};

use crate::{
    dialect::Effect,
    dialects::{Fields, text_of},
};

pub(super) const QUESTION_TOOL: &str = "request_user_input";

/// The call that a `PreToolUse` event is about.
pub(super) fn of_hook(event: &Value) -> (ToolCall, Effect) {
    let (id, input) = (event["tool_use_id"].text(), &event["tool_input"]);
    match event["tool_name"].text() {
        "Bash" => command(id, &input["command"]),
        "apply_patch" => {
            patch(id, changes_in(input["command"].text(), event["cwd"].text().as_ref()).into())
        }
        "view_image" => picture(id, &input["path"]),
        name @ "spawn_agent" => {
            (ToolCall::new(id, name, input.clone()).with_action(Action::Spawn), Effect::Read)
        }
        // Apart from MCP tools, the rest only plan or look at what Codex has started.
        name => (
            ToolCall::new(id, name, input.clone()),
            if name.starts_with("mcp__") { Effect::Unknown } else { Effect::Read },
        ),
    }
}

pub(super) fn of_item(item: &Value) -> Option<(ToolCall, Effect)> {
    let id = item["id"].text();
    Some(match item["type"].text() {
        "commandExecution" => command(id, &item["command"]),
        "fileChange" => patch(id, item["changes"].clone()),
        "imageView" => picture(id, &item["path"]),
        "webSearch" => {
            let call = ToolCall::new(id, "web_search", json!({"query": item["query"]}));
            (call.with_action(Action::fetch(None)), Effect::Read)
        }
        "mcpToolCall" => {
            let name = format!("mcp__{}__{}", item["server"].text(), item["tool"].text());
            (ToolCall::new(id, name, item["arguments"].clone()), Effect::Unknown)
        }
        _ => return None,
    })
}

pub(super) fn output_of(item: &Value) -> ToolOutput {
    let parts = [&item["aggregatedOutput"], &item["result"]["content"], &item["error"]["message"]];
    let text = parts.map(text_of).concat();
    match item["status"].text() {
        "declined" => ToolOutput::denied("The call was denied."),
        "failed" => ToolOutput::error(text)
            .with_exit_code(item["exitCode"].as_i64().and_then(|code| code.try_into().ok())),
        _ => ToolOutput::ok(text),
    }
}

/// The call that runs a command line. Codex's items wrap the line in the shell's own, as in `/bin/bash -lc 'ls'`, which
/// is taken off for the action.
pub(super) fn command(id: &str, line: &Value) -> (ToolCall, Effect) {
    let action = match shlex::split(line.text()).as_deref() {
        Some([shell, flag, inner]) if shell.starts_with('/') && flag == "-lc" => Action::run(inner),
        _ => Action::run(line.text()),
    };
    (ToolCall::new(id, "shell", json!({"command": line})).with_action(action), Effect::Execute)
}

pub(super) fn patch(id: &str, changes: Value) -> (ToolCall, Effect) {
    let paths =
        changes.items().iter().flat_map(|change| [&change["path"], &change["kind"]["move_path"]]);
    let action = Action::edit(paths.filter_map(Value::as_str));
    (
        ToolCall::new(id, "apply_patch", json!({"changes": changes})).with_action(action),
        Effect::Edit,
    )
}

pub(super) fn question(id: &str, questions: &Value) -> ToolCall {
    let action = Action::ask(questions.items().iter().map(Question::from_arguments));
    ToolCall::new(id, QUESTION_TOOL, json!({"questions": questions})).with_action(action)
}

fn picture(id: &str, path: &Value) -> (ToolCall, Effect) {
    (
        ToolCall::new(id, "view_image", json!({"path": path}))
            .with_action(Action::read(path.as_str())),
        Effect::Read,
    )
}

/// The files of a patch, in the shape that an item gives them.
fn changes_in(patch: &str, folder: &Path) -> Vec<Value> {
    let mut changes: Vec<(Value, String)> = Vec::new();
    let absolute = |path: &str| folder.join(path.trim()).to_string_lossy().into_owned();
    for line in patch.lines() {
        let header = line.trim().strip_prefix("*** ").and_then(|header| header.split_once(": "));
        match (header, changes.last_mut()) {
            (Some((verb @ ("Add File" | "Update File" | "Delete File"), path)), _) => {
                let kind = verb.trim_end_matches(" File").to_lowercase();
                changes
                    .push((json!({"path": absolute(path), "kind": {"type": kind}}), String::new()));
            }
            (Some(("Move to", path)), Some((change, _))) => {
                change["kind"]["move_path"] = absolute(path).into()
            }
            (_, Some((change, diff))) if !line.starts_with("*** ") => {
                let is_new = change["kind"]["type"] == "add";
                diff.extend([line.strip_prefix('+').filter(|_| is_new).unwrap_or(line), "\n"]);
            }
            _ => {}
        }
    }
    let with_diff = |(mut change, diff): (Value, String)| {
        change["diff"] = diff.into();
        change
    };
    changes.into_iter().map(with_diff).collect()
}

#[test]
fn every_file_of_a_patch_is_named() {
    let text = "*** Begin Patch\n*** Add File: a b\n+*** Delete File: no\n*** Update File: c\n*** Move to: /d\n@@\n-x\n+y\n *** Delete File: e\n*** End Patch";
    let (call, _) = patch("1", changes_in(text, "/w".as_ref()).into());
    assert_eq!(call.action, Action::edit(["/w/a b", "/w/c", "/d", "/w/e"]));
    assert_eq!(call.arguments["changes"][0]["diff"], "*** Delete File: no\n");
}
