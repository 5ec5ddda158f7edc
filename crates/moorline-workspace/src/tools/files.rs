//! The `files` tool.

use std::sync::Arc;

use moorline_backend::{Capability, ToolCall, ToolEffect};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Builtin, Reply, ToolError, blocking, schema, text};
use crate::edits::{Editor, Operation};

const MAX_OPERATIONS: usize = 256;

pub(super) const FILES: Builtin = Builtin {
    name: "files",
    description: "Change files. The operations apply in order, all or none. `create` (path, content) refuses an \
                  existing file; `write` (path, content) overwrites; `replace` (path, old, new) swaps text that \
                  occurs exactly once, or every match with `replace_all`; `delete` (path); `move` (path, to). \
                  Missing folders are created.",
    parameters: || {
        let text = json!({"type": "string"});
        let fields = json!({
            "op": {"type": "string", "enum": ["create", "write", "replace", "delete", "move"]},
            "path": text,
            "content": text,
            "old": {"type": "string", "description": "The file's exact text, without line numbers"},
            "new": text,
            "replace_all": {"type": "boolean"},
            "to": text,
        });
        schema(
            json!({"operations": {"type": "array", "items": schema(fields, &["op", "path"])}}),
            &["operations"],
        )
    },
    effect: ToolEffect::Mutating,
    capability: Capability::ReadWrite,
    available: |_| true,
    run: |tool_context, call| text(files(&tool_context.editor, call)),
};

async fn files(editor: &Arc<Editor>, call: &ToolCall) -> Reply {
    let given = call.arguments["operations"].as_array().map(Vec::as_slice).unwrap_or_default();
    if !(1..=MAX_OPERATIONS).contains(&given.len()) {
        return Err(format!("`operations` must hold from 1 to {MAX_OPERATIONS} operations").into());
    }
    let parse = |(given, number)| {
        operation(given).map_err(|why| ToolError::Failed(why).in_operation(number))
    };
    let operations = given.iter().zip(1..).map(parse).collect::<Reply<_>>()?;
    let editor = Arc::clone(editor);
    Ok(blocking(move || editor.apply(operations)).await?.join("\n"))
}

/// Parses one operation. A field of another kind of operation is refused, since it shows that something else was meant:
/// `delete` with `old` is not about the whole file.
fn operation(given: &Value) -> Result<Operation, String> {
    let op = given["op"].as_str().unwrap_or_default();
    let takes: &[&str] = match op {
        "create" | "write" => &["path", "content"],
        "replace" => &["path", "old", "new", "replace_all"],
        "move" => &["path", "to"],
        _ => &["path"],
    };
    let mut fields = given.as_object().into_iter().flatten();
    let is_stray = |(name, value): &(&String, &Value)| {
        *name != "op" && !takes.contains(&name.as_str()) && **value != "" && **value != false
    };
    match fields.find(is_stray) {
        Some((name, _)) => {
            Err(format!("`{op}` has no field `{name}`; it takes only {}", json!(takes)))
        }
        None => Operation::deserialize(given).map_err(|error| error.to_string()),
    }
}
