//! Translates a call into the Claude Code tool calls that would do the same, for hooks that were written for Claude
//! Code.

use std::path::Path;

use moorline_backend::{Action, ToolCall, without_dots};
use serde_json::{Map, Value, json};

use crate::{HookEvent, input::HookCall};

/// Pairs of our argument name and theirs.
type Fields = &'static [(&'static str, &'static str)];

const WRITE: Fields = &[("path", "file_path"), ("content", "content")];
const EDIT: Fields = &[
    ("path", "file_path"),
    ("old", "old_string"),
    ("new", "new_string"),
    ("replace_all", "replace_all"),
];

/// A call, or one operation of a `files` call, as a hook sees it.
pub(crate) struct CallView {
    /// The tool's name, then other names that a matcher may know it by.
    pub(crate) names: Vec<String>,
    pub(crate) input: Value,
    /// Where in the real arguments this came from, as a JSON pointer.
    at: String,
    /// None when the arguments are shown as they are.
    fields: Option<Fields>,
}

impl CallView {
    pub(crate) fn unchanged(call: &HookCall) -> Self {
        let (names, input) = (vec![call.tool.clone()], call.arguments.clone());
        Self { names, input, at: String::new(), fields: None }
    }

    fn renamed(names: &[&str], arguments: &Value, fields: Fields, cwd: &Path) -> Self {
        let pairs = fields.iter().filter_map(|&(ours, theirs)| {
            let value = match (arguments.get(ours)?, theirs) {
                (Value::String(path), "file_path" | "path") => json!(absolute(cwd, path)),
                (value, _) => value.clone(),
            };
            Some((theirs.to_owned(), value))
        });
        Self {
            names: names.iter().map(|&name| name.into()).collect(),
            input: pairs.collect::<Map<_, _>>().into(),
            at: String::new(),
            fields: Some(fields),
        }
    }

    /// `Tool(subject)`, for an `if` that the first release stored.
    pub(crate) fn as_rule(&self) -> String {
        let keys = ["command", "file_path", "path"];
        let subject = keys.iter().find_map(|&key| self.input[key].as_str());
        format!("{}({})", self.names[0], subject.unwrap_or_default())
    }

    /// The call that it shows, for a hook's `if` to match.
    pub(crate) fn as_call(&self) -> ToolCall {
        let (name, text) = (&self.names[0], |key: &str| self.input[key].as_str());
        let call = ToolCall::new("", name, self.input.clone());
        let action = match name.as_str() {
            "Bash" => Action::run(text("command").unwrap_or_default()),
            "Edit" | "Write" => Action::edit(text("file_path")),
            "Read" => Action::read(text("file_path")),
            "LS" | "Glob" | "Grep" => Action::search(text("path")),
            "WebFetch" | "WebSearch" => Action::fetch(text("url").map(Into::into)),
            "Task" => Action::Spawn,
            _ => return call,
        };
        call.with_action(action)
    }

    /// Carries a hook's changes to this view back into the real arguments.
    pub(crate) fn write_back(&self, updated: &Map<String, Value>, arguments: &mut Value) {
        let Some(Value::Object(target)) = arguments.pointer_mut(&self.at) else { return };
        let Some(fields) = self.fields else { return target.clone_from(updated) };
        for &(ours, theirs) in fields {
            if let Some(value) = updated.get(theirs).filter(|&value| *value != self.input[theirs]) {
                target.insert(ours.into(), value.clone());
            }
        }
    }
}

pub(crate) fn views(call: &HookCall, cwd: &Path) -> Vec<CallView> {
    let (names, fields): (&[&str], Fields) = match call.tool.as_str() {
        "files" => return file_views(call, cwd),
        "shell" => (&["Bash"], &[("command", "command"), ("background", "run_in_background")]),
        "read" => (&["Read"], &[("path", "file_path"), ("offset", "offset"), ("limit", "limit")]),
        "list" => (&["LS"], &[("path", "path")]),
        "find" => (&["Glob"], &[("query", "pattern"), ("path", "path")]),
        "search" => (&["Grep"], &[("pattern", "pattern"), ("path", "path")]),
        "spawn" => (&["Task", "Agent"], &[("prompt", "prompt")]),
        "skill" => (&["Skill"], &[("name", "skill")]),
        "task_output" => (&["TaskOutput", "BashOutput"], &[("task_ids", "task_ids")]),
        "kill_task" => (&["TaskStop", "KillShell"], &[("task_id", "task_id")]),
        _ => return vec![CallView::unchanged(call)],
    };
    vec![CallView::renamed(names, &call.arguments, fields, cwd)]
}

/// Claude Code has no tool to delete or move, so those appear as a `Write` to each path touched:
/// a guard on a file then covers them too.
fn file_views(call: &HookCall, cwd: &Path) -> Vec<CallView> {
    let mut views = Vec::new();
    for (index, operation) in
        call.arguments["operations"].as_array().into_iter().flatten().enumerate()
    {
        let mut show = |names, fields| {
            let mut view = CallView::renamed(names, operation, fields, cwd);
            if fields != EDIT && view.input["content"].is_null() {
                view.input["content"] = json!("");
            }
            views.push(CallView { at: format!("/operations/{index}"), ..view });
        };
        match operation["op"].as_str().unwrap_or_default() {
            "replace" => show(&["Edit", "MultiEdit"], EDIT),
            // Afterwards there is no file at `path` for a formatter to open.
            "delete" | "move" if call.result.is_some() => {}
            _ => show(&["Write"], WRITE),
        }
        if operation["op"] == "move" {
            show(&["Write"], &[("to", "file_path")]);
        }
    }
    views
}

/// An absolute path without `..`, so that a guard which compares prefixes sees where it really leads.
fn absolute(cwd: &Path, path: &str) -> String {
    without_dots(&cwd.join(path)).to_string_lossy().into_owned()
}

pub(crate) fn event_name(event: HookEvent, on_failure: bool) -> &'static str {
    match event {
        HookEvent::SessionStart => "SessionStart",
        HookEvent::SessionEnd => "SessionEnd",
        HookEvent::PromptSubmit => "UserPromptSubmit",
        HookEvent::BeforeTool => "PreToolUse",
        HookEvent::AfterTool if on_failure => "PostToolUseFailure",
        HookEvent::AfterTool => "PostToolUse",
        HookEvent::Stop => "Stop",
    }
}
