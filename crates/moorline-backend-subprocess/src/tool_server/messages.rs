//! The part of MCP that a server with nothing but tools needs.

use moorline_backend::{SessionTools, ToolDefinition, ToolEffect, ToolOutput};
use serde_json::{Value, json};

use super::NAME;

/// The newest first. They agree on all that is used here.
const VERSIONS: [&str; 4] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];
const ASK_USER: &str = "ask_user";
const METHOD_NOT_FOUND: i32 = -32601;

/// What a client's message calls for.
pub(crate) enum ClientRequest {
    Nothing,
    Reply(Value),
    Call { request: Value, name: String, arguments: Value, progress_token: Option<Value> },
    Cancel { request: Value },
}

pub(crate) fn read(message: &Value, tools: &SessionTools) -> ClientRequest {
    let params = &message["params"];
    match (message["method"].as_str(), message.get("id")) {
        (Some("initialize"), Some(id)) => {
            let version = VERSIONS.into_iter().find(|known| params["protocolVersion"] == *known);
            let server = json!({
                "protocolVersion": version.unwrap_or(VERSIONS[0]),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": NAME, "version": env!("CARGO_PKG_VERSION")},
            });
            ClientRequest::Reply(reply(id, server))
        }
        (Some("ping"), Some(id)) => ClientRequest::Reply(reply(id, json!({}))),
        (Some("tools/list"), Some(id)) => {
            let all = tools.definitions();
            let listed: Vec<_> = all.iter().map(|tool| describe(tool, &all)).collect();
            ClientRequest::Reply(reply(id, json!({"tools": listed})))
        }
        (Some("tools/call"), Some(id)) => ClientRequest::Call {
            request: id.clone(),
            name: match params["name"].as_str().unwrap_or_default() {
                name if name == listed_name(ASK_USER, &tools.definitions()) => ASK_USER.into(),
                name => name.into(),
            },
            arguments: params.get("arguments").cloned().unwrap_or(json!({})),
            progress_token: params["_meta"].get("progressToken").cloned(),
        },
        (Some("notifications/cancelled"), None) => {
            ClientRequest::Cancel { request: params["requestId"].clone() }
        }
        (Some(_), Some(id)) => {
            let error = json!({"code": METHOD_NOT_FOUND, "message": "not supported"});
            ClientRequest::Reply(json!({"jsonrpc": "2.0", "id": id, "error": error}))
        }
        _ => ClientRequest::Nothing,
    }
}

pub(crate) fn result(request: &Value, output: &ToolOutput) -> Value {
    let images = output
        .images
        .iter()
        .map(|image| json!({"type": "image", "mimeType": image.media_type, "data": image.base64}));
    let text = json!({"type": "text", "text": output.text});
    let content: Vec<_> = [text].into_iter().chain(images).collect();
    let mut result = json!({"content": content, "isError": output.is_error});
    // Gemini CLI would put text that is JSON here itself, and then refuse anything but an object.
    if serde_json::from_str::<Value>(&output.text).is_ok_and(|value| !value.is_object()) {
        result["structuredContent"] = json!({"result": output.text});
    }
    reply(request, result)
}

/// `count` must grow from one to the next.
pub(crate) fn progress(token: &Value, count: u64) -> Value {
    let params = json!({"progressToken": token, "progress": count});
    json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})
}

/// The name that a tool is listed under. Gemini CLI hides any `ask_user` unless a person is at its terminal, so that one
/// gets a name which none of `all` has.
pub(crate) fn listed_name(tool: &str, all: &[ToolDefinition]) -> String {
    let mut name = tool.to_owned();
    while tool == ASK_USER && (name == ASK_USER || all.iter().any(|other| other.name == name)) {
        name.insert_str(0, "do_");
    }
    name
}

fn reply(request: &Value, result: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": request, "result": result})
}

fn describe(tool: &ToolDefinition, all: &[ToolDefinition]) -> Value {
    json!({
        "name": listed_name(&tool.name, all),
        "description": tool.description,
        "inputSchema": tool.parameters,
        "annotations": {"readOnlyHint": tool.effect == ToolEffect::ReadOnly},
    })
}

#[test]
fn an_added_tool_keeps_the_name_that_ask_user_would_have_had() {
    use moorline_backend::{SessionSpec, Toolbox};
    let added =
        ToolDefinition::new("do_ask_user", "", json!({"type": "object"}), ToolEffect::ReadOnly);
    let added = std::sync::Arc::new(Toolbox::new().with(added, |_| async { ToolOutput::ok("") }));
    for (questions, expected) in [
        (false, json!({"do_ask_user": "do_ask_user"})),
        (true, json!({"do_ask_user": "do_ask_user", "do_do_ask_user": "ask_user"})),
    ] {
        let spec = SessionSpec::new("s", ".").with_added_tools(added.clone());
        let tools = SessionTools::of(&spec.with_questions(questions)).unwrap();
        let ask =
            |method, params| read(&json!({"id": 1, "method": method, "params": params}), &tools);
        let ClientRequest::Reply(list) = ask("tools/list", json!({})) else { panic!("no list") };
        let mut called = json!({});
        for tool in list["result"]["tools"].as_array().unwrap() {
            let ClientRequest::Call { name, .. } = ask("tools/call", tool.clone()) else {
                panic!("no call")
            };
            called[tool["name"].as_str().unwrap()] = name.into();
        }
        assert_eq!(called, expected);
    }
}
