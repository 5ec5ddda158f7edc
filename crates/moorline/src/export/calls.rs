//! A stored call as the model made it.

use std::collections::BTreeSet;

use moorline_backend::{Action, ToolCall};
use serde_json::{Value, json};

use super::run::AgentKind;

/// Whether it is Claude Code's way to give a structured answer, after which it asks for no reply.
pub(super) fn is_answer(call: &ToolCall) -> bool {
    call.name == "StructuredOutput"
}

/// The driver of an agent CLI gives such a call an id of its own.
pub(super) fn is_to_host(call: &ToolCall) -> bool {
    call.id.as_str().starts_with("host_")
}

/// `None`, with a note, if the journal does not say what the model sent.
pub(super) fn scripted(
    agent: AgentKind,
    call: &ToolCall,
    notes: &mut BTreeSet<String>,
) -> Option<Value> {
    let name = &call.name;
    let to_host = || json!({"host_tool": name, "arguments": call.arguments});
    let scripted = match (agent, &call.action) {
        (AgentKind::Http, _) => Some(named(name, &call.arguments)),
        _ if is_to_host(call) => Some(to_host()),
        (
            AgentKind::Codex | AgentKind::Acp | AgentKind::Mock,
            Action::Run { command, folder: None, .. },
        ) => Some(json!({"run": command})),
        (AgentKind::Mock, _) => Some(to_host()),
        (AgentKind::Codex, _) => of_codex(call),
        (AgentKind::Acp, _) => of_acp(call),
        (AgentKind::Claude | AgentKind::Gemini, _) => Some(named(name, &call.arguments)),
    };
    if scripted.is_none() {
        notes.insert(format!(
            "calls of `{name}` are left out: the journal lacks what the model sent"
        ));
    } else if call.action == Action::Spawn && agent != AgentKind::Http && !is_to_host(call) {
        notes.insert(format!(
            "`{name}` started a sub-agent, whose replies the journal lacks; a replay fails there"
        ));
    }
    scripted
}

fn named(name: &str, arguments: &Value) -> Value {
    json!({"name": name, "arguments": arguments})
}

fn of_codex(call: &ToolCall) -> Option<Value> {
    Some(match (&call.name[..], &call.action) {
        (_, Action::Run { command, folder, .. }) => named(
            "exec_command",
            &json!({"cmd": command, "workdir": folder, "yield_time_ms": 30_000}),
        ),
        (_, Action::Mcp { server, tool, .. }) => {
            json!({"name": tool, "namespace": format!("mcp__{server}"), "arguments": call.arguments})
        }
        ("apply_patch", _) => json!({"name": "apply_patch", "input": patch(call)?}),
        // The provider runs it, so it is no call that a script can make.
        ("web_search", _) => return None,
        (name, _) => named(name, &call.arguments),
    })
}

/// The journal has a patch as a list of changes, with its paths made absolute.
fn patch(call: &ToolCall) -> Option<String> {
    let mut patch = String::from("*** Begin Patch\n");
    for change in call.arguments["changes"].as_array()? {
        let (path, diff) = (change["path"].as_str()?, change["diff"].as_str().unwrap_or_default());
        match change["kind"]["type"].as_str()? {
            "add" => {
                patch += &format!("*** Add File: {path}\n");
                patch.extend(diff.lines().flat_map(|line| ["+", line, "\n"]));
            }
            "delete" => patch += &format!("*** Delete File: {path}\n"),
            _ => {
                patch += &format!("*** Update File: {path}\n");
                if let Some(target) = change["kind"]["move_path"].as_str() {
                    patch += &format!("*** Move to: {target}\n");
                }
                // Where no hook saw the call, this is a unified diff, and Codex takes no line numbers.
                let hunks = diff.split("\n\nMoved to: ").next().unwrap_or(diff);
                for line in hunks.lines().filter(|line| !line.starts_with('\\')) {
                    patch.extend([if line.starts_with("@@ -") { "@@" } else { line }, "\n"]);
                }
            }
        }
    }
    Some(patch + "*** End Patch\n")
}

/// The protocol gives a call's kind, and only some agents add its tool and its input.
fn of_acp(call: &ToolCall) -> Option<Value> {
    const KINDS: [&str; 10] = [
        "read",
        "edit",
        "delete",
        "move",
        "search",
        "execute",
        "think",
        "fetch",
        "switch_mode",
        "other",
    ];
    let input = &call.arguments;
    let has = |key| input.get(key).is_some();
    if let Action::Run { command, folder: Some(folder), .. } = &call.action {
        return Some(json!({"run": format!("cd {} && {command}", shlex::try_quote(folder).ok()?)}));
    }
    if has("title") && has("content") {
        // Gemini CLI gives no input, but shows the whole of an edited file.
        let (path, content) = (call.action.paths().first()?, &input["content"][0]["newText"]);
        return match call.id.as_str().split_once("__")?.0 {
            "read_file" => Some(named("read_file", &json!({"file_path": path}))),
            "write_file" | "replace" if content.is_string() => {
                Some(named("write_file", &json!({"file_path": path, "content": content})))
            }
            _ => None,
        };
    }
    if let (Some(path), Some(diff)) = (input["filepath"].as_str(), input["diff"].as_str()) {
        // opencode asks with a diff whose common indentation is gone, so only a new file can be made from it.
        let lines = diff.split_once("\n@@ -0,0 ")?.1.split_inclusive('\n').skip(1);
        let mut content: String = lines.filter_map(|line| line.strip_prefix('+')).collect();
        if diff.contains("\n\\ No newline") {
            content.pop();
        }
        return Some(named("write", &json!({"filePath": path, "content": content})));
    }
    // opencode spells it `filePath`, and Claude Code `file_path`.
    let name = match (&call.name[..], has("filePath"), has("file_path")) {
        ("edit", true, _) if has("content") => "write",
        (name @ ("edit" | "read"), true, _) => name,
        ("edit", _, true) if has("content") => "Write",
        ("edit", _, true) => "Edit",
        ("read", _, true) => "Read",
        (name, ..) if KINDS.contains(&name) => return None,
        (name, ..) => name,
    };
    Some(named(name, input))
}

#[test]
fn a_unified_diff_becomes_a_patch() {
    let diff = "@@ -1 +1 @@\n-x\n\\ No newline at end of file\n+y\n\n\nMoved to: b";
    let changes = json!({"changes": [
        {"path": "a", "kind": {"type": "update", "move_path": "b"}, "diff": diff},
        {"path": "c", "kind": {"type": "delete"}, "diff": "old\n"},
    ]});
    assert_eq!(
        patch(&ToolCall::new("1", "apply_patch", changes)).unwrap(),
        "*** Begin Patch\n*** Update File: a\n*** Move to: b\n@@\n-x\n+y\n*** Delete File: c\n*** End Patch\n"
    );
}
