//! Translates a call of any agent into the call of Moorline's own tools that would do the same.

use moorline_backend::{Action, ToolCall};
use serde_json::{Value, json};

use crate::{HookEvent, HookSet, claude, input::HookCall};

/// The name and arguments of the Moorline tool that would do what `call` does. Hooks are shown these, so that one hook
/// serves every backend.
pub fn as_own_call(call: &ToolCall) -> (String, Value) {
    let (given, path) = (&call.arguments, call.action.paths().first());
    let (tool, arguments) = match &call.action {
        Action::Mcp { server, tool, .. } => {
            return (format!("mcp__{server}__{tool}"), given.clone());
        }
        Action::Run { command, .. } => ("shell", json!({"command": command})),
        Action::Edit { paths, .. } => {
            let operations: Vec<_> = paths.iter().map(|path| operation(path, given)).collect();
            ("files", json!({"operations": operations}))
        }
        Action::Read { .. } => ("read", json!({"path": path})),
        Action::Search { .. } => ("search", json!({"pattern": given["pattern"], "path": path})),
        Action::Fetch { url: Some(url), .. } => ("WebFetch", json!({"url": url})),
        Action::Fetch { .. } => ("WebSearch", json!({"query": given["query"]})),
        Action::Spawn => ("spawn", json!({"prompt": given["prompt"]})),
        _ => (call.name.as_str(), given.clone()),
    };
    (tool.into(), arguments)
}

/// One operation of a `files` call. The agents agree on the names of these arguments. A patch comes as `changes`, each
/// with the file's `diff`.
fn operation(path: &str, given: &Value) -> Value {
    if given["old_string"].is_string() {
        return json!({"op": "replace", "path": path, "old": given["old_string"], "new": given["new_string"]});
    }
    let is_of_path = |change: &&Value| {
        change["path"].as_str().is_some_and(|it| std::path::Path::new(it).ends_with(path))
    };
    let change = given["changes"].as_array().into_iter().flatten().find(is_of_path);
    let content = change.map_or(&given["content"], |change| &change["diff"]);
    // Over ACP, it may be a list of diffs.
    let content = content
        .as_array()
        .into_iter()
        .flatten()
        .find_map(|it| it.get("newText"))
        .unwrap_or(content);
    json!({"op": "write", "path": path, "content": content.as_str().unwrap_or_default()})
}

impl HookSet {
    /// Whether a guard's matcher picks out the tools for actions of this kind.
    pub fn is_aimed_at(&self, kind: &Action) -> bool {
        let example = match kind {
            Action::Edit { .. } => json!({"operations": [{"op": "write"}, {"op": "replace"}]}),
            _ => json!({}),
        };
        let call = ToolCall::new("", "", Value::Null).with_action(kind.clone());
        let call = HookCall {
            id: String::new(),
            tool: as_own_call(&call).0,
            arguments: example,
            result: None,
        };
        let views = claude::views(&call, "/".as_ref());
        let names: Vec<_> = views.iter().flat_map(|view| &view.names).chain([&call.tool]).collect();
        let guards = self
            .hooks()
            .iter()
            .filter(|hook| hook.event == HookEvent::BeforeTool && !hook.is_in_background());
        // A matcher that also takes a made-up name takes every tool, and so is aimed at none.
        let mut matchers = guards
            .filter_map(|hook| hook.matcher.as_ref())
            .filter(|it| !it.matches("any other tool"));
        matchers.any(|matcher| names.iter().any(|name| matcher.matches(name)))
    }
}
