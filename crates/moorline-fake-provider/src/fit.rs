//! Fits a reply that names no agent's tool to the tools that a request offers.

use serde_json::{Value, json};

use crate::reply::Target;
use crate::{Reply, Request, ToolCall};

const ANSWER_TOOL: &str = "StructuredOutput";
/// Moorline's own `shell` is last, since a host's tool may have that name too.
const SHELLS: [&str; 5] = ["Bash", "exec_command", "run_shell_command", "bash", "shell"];
const HOST_NAMESPACE: &str = "mcp__hosttools";
/// Those of Claude Code, Gemini CLI and opencode.
const HOST_PREFIXES: [&str; 3] = ["mcp__hosttools__", "mcp_hosttools_", "hosttools_"];

/// `None` if the reply can go as it is. The error says what the request does not offer.
pub(crate) fn fit(reply: &Reply, request: &Request) -> Result<Option<Reply>, String> {
    let is_named = |call: &ToolCall| call.target == Target::Named;
    if reply.structured.is_none() && reply.tool_calls.iter().all(is_named) {
        return Ok(None);
    }
    let mut reply = reply.clone();
    for call in &mut reply.tool_calls {
        let (fitted, what) = match &call.target {
            Target::Named => continue,
            Target::Shell(command) => (shell(command, request), format!("runs `{command:.200}`")),
            Target::Host => (host(call, request), format!("calls the host's tool `{}`", call.name)),
        };
        let mut fitted = fitted.ok_or_else(|| {
            let offered = &request.conversation().tools;
            format!("the script {what}, but the request offers no tool for that, only {offered:?}")
        })?;
        fitted.id = call.id.take();
        *call = fitted;
    }
    Ok(Some(match reply.structured.take() {
        Some(value) if offers(request, ANSWER_TOOL) => {
            // A string as arguments is sent verbatim, so this keeps the quotes of a value that is one.
            reply.with_tool_call(ToolCall::new(ANSWER_TOOL, value.to_string().into()))
        }
        Some(value) => reply.with_text(value.to_string()),
        None => reply,
    }))
}

fn offers(request: &Request, name: &str) -> bool {
    request.conversation().tools.iter().any(|tool| tool == name)
}

fn shell(command: &str, request: &Request) -> Option<ToolCall> {
    // To its newest models Codex offers only `exec`, a script that calls its tools, but it takes a call of its own too.
    let behind_exec = offers(request, "exec").then_some("exec_command");
    let name = SHELLS.into_iter().find(|name| offers(request, name)).or(behind_exec)?;
    let arguments = match name {
        "exec_command" => json!({"cmd": command, "yield_time_ms": 30_000}),
        "bash" => json!({"command": command, "description": "run"}),
        _ => json!({"command": command}),
    };
    Some(ToolCall::new(name, arguments))
}

fn host(call: &ToolCall, request: &Request) -> Option<ToolCall> {
    let named = |name: &str| ToolCall::new(name, call.arguments.clone());
    // Moorline lists its `ask_user` under another name, since Gemini CLI has a tool of that one.
    let listed = if call.name == "ask_user" { "do_ask_user" } else { &call.name };
    // With `tool_search`, Codex lists a server's tools only once the model has searched, but takes calls to them.
    // The same goes for the models that it offers only `exec`.
    let may_be_unlisted = offers(request, "exec")
        || (offers(request, "tool_search") && offers(request, "exec_command"));
    if may_be_unlisted || is_in_host_namespace(request.json(), listed) {
        return Some(named(listed).in_namespace(HOST_NAMESPACE));
    }
    let prefixed = HOST_PREFIXES.iter().map(|prefix| format!("{prefix}{listed}"));
    let name = prefixed.chain([call.name.clone()]).find(|name| offers(request, name))?;
    Some(named(&name))
}

fn is_in_host_namespace(body: &Value, name: &str) -> bool {
    fn tools(holder: &Value) -> impl Iterator<Item = &Value> {
        holder["tools"].as_array().into_iter().flatten()
    }
    // Responses Lite offers its tools in an item of the input.
    let holders = body["input"].as_array().into_iter().flatten().chain([body]);
    let namespaces = holders.flat_map(tools).filter(|tool| tool["name"] == HOST_NAMESPACE);
    namespaces.flat_map(tools).any(|tool| tool["name"] == name)
}
