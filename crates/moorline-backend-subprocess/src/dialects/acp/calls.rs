//! What an ACP agent has said of a call. Each update gives only what is new.

use agent_client_protocol_schema::v1 as acp;
use moorline_backend::{Action, ToolCall, ToolOutput};
use serde_json::{Value, json};

use super::text_in;
use crate::{
    dialect::Effect,
    dialects::{Fields, leading_number, texts_at},
    tool_server,
};

/// A request for permission may repeat a field as empty.
pub(super) fn merge(known: &mut acp::ToolCallUpdateFields, new: acp::ToolCallUpdateFields) {
    known.kind = new.kind.or(known.kind);
    known.name = new.name.or(known.name.take());
    known.title = new.title.or(known.title.take());
    known.content = new.content.or(known.content.take());
    known.locations = new.locations.filter(|all| !all.is_empty()).or(known.locations.take());
    known.raw_input = new.raw_input.filter(|input| *input != json!({})).or(known.raw_input.take());
    known.raw_output = new.raw_output.or(known.raw_output.take());
}

/// codex-acp gives a command's output only piece by piece.
pub(super) fn add_output(call: &mut acp::ToolCallUpdateFields, piece: &str) {
    const MAX_BYTES: usize = 1 << 20;
    if !piece.is_empty()
        && let Value::String(text) = call.raw_output.get_or_insert(json!(""))
        && text.len() < MAX_BYTES
    {
        text.push_str(piece);
    }
}

pub(super) fn call_of(id: &str, call: &acp::ToolCallUpdateFields) -> (ToolCall, Effect) {
    use acp::ToolKind::*;
    let (kind, input) =
        (call.kind.unwrap_or_default(), call.raw_input.as_ref().unwrap_or(&Value::Null));
    let diffs = call.content.iter().flatten().filter_map(|part| match part {
        acp::ToolCallContent::Diff(diff) => Some(&diff.path),
        _ => None,
    });
    let shown = call.locations.iter().flatten().map(|location| &location.path).chain(diffs);
    let paths = shown
        .filter_map(|path| path.to_str())
        .chain(texts_at(input, &["file_path", "filePath", "path"]));
    let name = call.name.clone().unwrap_or_else(|| json!(kind).text().to_owned());
    let (action, effect) = match kind {
        Read => (Action::read(paths), Effect::Read),
        Search => (Action::search(paths), Effect::Read),
        Think => (Action::Other, Effect::Read),
        Edit | Delete | Move => (Action::edit(paths), Effect::Edit),
        Execute => {
            let words = input["command"]
                .as_array()
                .and_then(|words| shlex::try_join(words.iter().map(Fields::text)).ok());
            let line = texts_at(input, &["command", "cmd"]).next().or(words.as_deref());
            let folder =
                texts_at(input, &["workdir", "dir_path"]).next().or_else(|| folder_in(call));
            (
                Action::run_in(
                    line.or(call.title.as_deref()).unwrap_or_default(),
                    folder.map(Into::into),
                ),
                Effect::Execute,
            )
        }
        Fetch => (Action::fetch(input["url"].owned()), Effect::Unknown),
        _ => (
            Action::of_mcp_tool(&name)
                .or_else(|| mcp_tool_in(call.title.as_ref()?))
                .or_else(|| host_tool_in(id))
                .unwrap_or_default(),
            Effect::Unknown,
        ),
    };
    // Whoever approves the call needs to see something of it.
    let arguments = call
        .raw_input
        .clone()
        .unwrap_or_else(|| json!({"title": call.title, "content": call.content}));
    (ToolCall::new(id, name, arguments).with_action(action), effect)
}

/// Gemini CLI gives no input, and titles such a call with no arguments `TOOL (SERVER MCP Server)`. opencode has `SERVER_TOOL`, which can be
/// parted only for a server that is known.
fn mcp_tool_in(title: &str) -> Option<Action> {
    if let Some(tool) = tool_server::tool_named(title) {
        return Some(Action::mcp(tool_server::NAME, tool));
    }
    let (tool, server) = title.strip_suffix(" MCP Server)")?.rsplit_once(" (")?;
    Some(Action::mcp(server, tool))
}

/// Gemini CLI's id for a call begins with the tool's name.
fn host_tool_in(id: &str) -> Option<Action> {
    let (tool, _) = tool_server::tool_named(id.strip_prefix("mcp_")?)?.split_once("__")?;
    Some(Action::mcp(tool_server::NAME, tool))
}

/// Gemini CLI says `[in FOLDER]` of a command that runs elsewhere.
fn folder_in(call: &acp::ToolCallUpdateFields) -> Option<&str> {
    call.content.iter().flatten().find_map(|part| match part {
        acp::ToolCallContent::Content(part) => {
            Some(text_in(&part.content).strip_prefix("[in ")?.split_once(']')?.0)
        }
        _ => None,
    })
}

pub(super) fn output_of(call: &acp::ToolCallUpdateFields, has_failed: bool) -> ToolOutput {
    let raw = call.raw_output.as_ref().unwrap_or(&Value::Null);
    let texts = call.content.iter().flatten().filter_map(|part| match part {
        acp::ToolCallContent::Content(part) => Some(text_in(&part.content)),
        _ => None,
    });
    let text = texts
        .map(str::to_owned)
        .reduce(|all, more| all + "\n" + &more)
        .unwrap_or_else(|| raw.text().into());
    // The protocol has no place for it. These are opencode's and claude-agent-acp's.
    let code = raw["metadata"]["exit"].as_i64().and_then(|code| code.try_into().ok());
    let code = code.or(raw
        .text()
        .strip_prefix("Exit code ")
        .filter(|_| has_failed)
        .and_then(leading_number));
    if has_failed { ToolOutput::error(text) } else { ToolOutput::ok(text) }.with_exit_code(code)
}
