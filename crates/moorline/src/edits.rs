//! What an edit call does to each file. An [`Action`] names only the paths, so this reads the arguments, in the shapes
//! that the agents give them.

use moorline_backend::{Action, ToolCall};
use serde_json::Value;

/// One change to one file, as the agent asked for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileEdit {
    /// As in the call's [`Action`]: from the task's folder, unless it lies outside.
    pub path: String,
    /// The text that is replaced, which may be only a part of the file. `None` if the file is written whole.
    pub old: Option<String>,
    /// What takes its place. `None` if the file is deleted, or only moved.
    pub new: Option<String>,
    /// Where the file is moved to.
    pub moved_to: Option<String>,
    /// Whether every occurrence of the old text is replaced, and not just one.
    pub is_everywhere: bool,
}

/// The changes that a call asks for, in the same terms on every backend. Empty if the call is no edit, or its agent
/// does not say what changes.
pub fn edits_of(call: &ToolCall) -> Vec<FileEdit> {
    let Action::Edit { paths, .. } = &call.action else { return Vec::new() };
    let arguments = &call.arguments;
    let items = |key: &str| arguments[key].as_array().into_iter().flatten();
    let mut edits = Vec::new();
    edits.extend(items("operations").map(of_operation));
    edits.extend(items("changes").flat_map(of_patched_file));
    edits.extend(
        items("edits").chain(items("content")).chain([arguments]).filter_map(of_replacement),
    );
    if edits.is_empty() {
        edits.extend(text(arguments, &["diff"]).iter().flat_map(|diff| hunks(diff)));
    }
    for edit in &mut edits {
        edit.path = as_in_action(&edit.path, paths);
        edit.moved_to = edit.moved_to.as_ref().map(|target| as_in_action(target, paths));
    }
    edits
}

fn text(object: &Value, keys: &[&str]) -> Option<String> {
    keys.iter().find_map(|key| object[key].as_str()).map(Into::into)
}

fn is_everywhere(arguments: &Value) -> bool {
    ["replace_all", "replaceAll", "allow_multiple"].iter().any(|key| arguments[key] == true)
}

/// The action's form of a path that may be absolute, or missing.
fn as_in_action(given: &str, paths: &[String]) -> String {
    let given_path = std::path::Path::new(given);
    let same = paths.iter().filter(|path| given_path.ends_with(path)).max_by_key(|path| path.len());
    same.or(paths.first().filter(|_| paths.len() == 1)).map_or(given, String::as_str).into()
}

/// Of Moorline's own `files` tool.
fn of_operation(operation: &Value) -> FileEdit {
    let mut edit =
        FileEdit { path: text(operation, &["path"]).unwrap_or_default(), ..FileEdit::default() };
    match operation["op"].as_str() {
        Some("replace") => {
            (edit.old, edit.new) =
                (text(operation, &["old"]), Some(text(operation, &["new"]).unwrap_or_default()))
        }
        Some("move") => edit.moved_to = text(operation, &["to"]),
        Some("delete") => {}
        _ => edit.new = Some(text(operation, &["content"]).unwrap_or_default()),
    }
    FileEdit { is_everywhere: is_everywhere(operation), ..edit }
}

/// Of the tools of Claude Code, Gemini CLI and opencode, and of the diffs in ACP.
fn of_replacement(arguments: &Value) -> Option<FileEdit> {
    Some(FileEdit {
        new: Some(text(
            arguments,
            &["new_string", "newString", "newText", "new_source", "content"],
        )?),
        old: text(arguments, &["old_string", "oldString", "oldText"]).filter(|old| !old.is_empty()),
        path: text(arguments, &["file_path", "filePath", "path"]).unwrap_or_default(),
        is_everywhere: is_everywhere(arguments),
        moved_to: None,
    })
}

/// Of Codex's patches.
fn of_patched_file(change: &Value) -> Vec<FileEdit> {
    let (path, diff) =
        (text(change, &["path"]).unwrap_or_default(), text(change, &["diff"]).unwrap_or_default());
    let mut edits = match change["kind"]["type"].as_str() {
        Some("add") => vec![FileEdit { new: Some(diff), ..FileEdit::default() }],
        Some("delete") => vec![FileEdit::default()],
        _ => hunks(diff.split("\n\nMoved to: ").next().unwrap_or_default()),
    };
    if let Some(target) = text(&change["kind"], &["move_path"]) {
        edits.push(FileEdit { moved_to: Some(target), ..FileEdit::default() });
    }
    edits.into_iter().map(|edit| FileEdit { path: path.clone(), ..edit }).collect()
}

/// Each hunk of a diff as the text before and after. Codex's hunks have no line numbers, so no parser of patches takes them.
fn hunks(diff: &str) -> Vec<FileEdit> {
    let mut lines = diff.lines().peekable();
    if lines.peek().is_some_and(|first| first.starts_with("Index: ") || first.starts_with("--- ")) {
        while lines.next_if(|line| !line.starts_with("@@")).is_some() {}
    }
    let (mut hunks, mut old, mut new) = (Vec::new(), String::new(), String::new());
    for line in lines.chain(["@@"]) {
        match line.split_at_checked(1).unwrap_or((" ", line)) {
            ("@", _) if old != new => {
                let old = Some(std::mem::take(&mut old)).filter(|old| !old.is_empty());
                let new = Some(std::mem::take(&mut new));
                hunks.push(FileEdit { old, new, ..FileEdit::default() });
            }
            ("-", text) => old.extend([text, "\n"]),
            ("+", text) => new.extend([text, "\n"]),
            (" ", text) => {
                old.extend([text, "\n"]);
                new.extend([text, "\n"]);
            }
            _ => {}
        }
    }
    hunks
}

#[test]
fn every_agents_edit_gives_the_same_change() {
    use serde_json::json;
    let shapes = [
        json!({"operations": [{"op": "replace", "path": "./src/a", "old": "x\n", "new": "y\n", "content": ""}]}),
        json!({"file_path": "/w/src/a", "old_string": "x\n", "new_string": "y\n"}),
        json!({"file_path": "/w/src/a", "edits": [{"old_string": "x\n", "new_string": "y\n"}]}),
        json!({"title": "a", "content": [{"type": "diff", "path": "/w/src/a", "oldText": "x\n", "newText": "y\n"}]}),
        json!({"changes": [{"path": "/w/src/a", "kind": {"type": "update"}, "diff": "@@\n-x\n+y\n"}]}),
        json!({"filepath": "/w/src/a", "diff": "Index: a\n===\n--- a\n+++ a\n@@ -1 +1 @@\n-x\n+y\n"}),
    ];
    let (old, new) = (Some("x\n".to_owned()), Some("y\n".to_owned()));
    let expected = [FileEdit { path: "src/a".into(), old, new, ..FileEdit::default() }];
    for arguments in shapes {
        let call = ToolCall::new("1", "edit", arguments).with_action(Action::edit(["src/a"]));
        assert_eq!(edits_of(&call), expected, "{}", call.arguments);
    }
}
