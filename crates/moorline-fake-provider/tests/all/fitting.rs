use moorline_fake_provider::{FakeProvider, Reply, Script, Wire};
use serde_json::{Value, json};

use crate::client::*;

/// The first item of the reply to a request that offers these tools.
fn output(fake: &FakeProvider, tools: Value) -> Value {
    let body = merged(prompt(Wire::Responses, "hi"), json!({"stream": false, "tools": tools}));
    post(fake, Wire::Responses, &body).json()["output"][0].clone()
}

fn offer(name: &str) -> Value {
    json!([{"type": "function", "name": name}])
}

fn answering(reply: &str) -> FakeProvider {
    FakeProvider::start(Script::parse(&format!(r#"{{"default": {reply}}}"#)).unwrap()).unwrap()
}

#[test]
fn a_command_goes_to_each_agents_shell() {
    let fake = answering(r#"{"tool_calls": [{"run": "ls", "id": "mine"}]}"#);
    for (name, arguments) in [
        ("shell", json!({"command": "ls"})),
        ("Bash", json!({"command": "ls"})),
        ("exec_command", json!({"cmd": "ls", "yield_time_ms": 30_000})),
        ("run_shell_command", json!({"command": "ls"})),
        ("bash", json!({"command": "ls", "description": "run"})),
    ] {
        let call = output(&fake, offer(name));
        assert_eq!([&call["name"], &call["call_id"]], [name, "mine"]);
        assert_eq!(call["arguments"], arguments.to_string());
    }
}

#[test]
fn a_hosts_tool_gets_each_agents_prefix_or_namespace() {
    let fake = answering(r#"{"tool_calls": [{"host_tool": "ship", "arguments": {"to": 1}}]}"#);
    for name in ["ship", "mcp__hosttools__ship", "mcp_hosttools_ship", "hosttools_ship"] {
        let call = output(&fake, offer(name));
        assert_eq!([&call["name"], &call["arguments"]], [name, r#"{"to":1}"#]);
        assert!(call["namespace"].is_null());
    }
    let tools = json!([{"type": "namespace", "name": "mcp__hosttools", "tools": offer("ship")}]);
    let call = output(&fake, tools);
    assert_eq!([&call["name"], &call["namespace"]], ["ship", "mcp__hosttools"]);

    fake.set_script([Reply::host_tool("ask_user", json!({}))]);
    let listed = "mcp_hosttools_do_ask_user";
    assert_eq!(output(&fake, offer(listed))["name"], listed);
}

#[test]
fn a_structured_answer_is_a_call_or_text() {
    let fake = answering(r#"{"structured": {"ok": true}}"#);
    assert_eq!(output(&fake, offer("StructuredOutput"))["arguments"], r#"{"ok":true}"#);
    assert_eq!(output(&fake, offer("shell"))["content"][0]["text"], r#"{"ok":true}"#);
}

#[test]
#[should_panic(expected = "runs `ls`, but the request offers no tool for that, only [\"read\"]")]
fn a_reply_that_fits_no_tool_fails_the_test() {
    output(&FakeProvider::start([Reply::run("ls")]).unwrap(), offer("read"));
}

#[test]
fn keys_that_contradict_each_other_are_refused() {
    for (script, cause) in [
        (r#"{"default": {"tool_calls": [{"run": "a", "name": "b"}]}}"#, "one of `name`"),
        (r#"{"default": {"tool_calls": [{}]}}"#, "one of `name`"),
        (r#"{"default": {"tool_calls": [{"run": "a", "arguments": {}}]}}"#, "`run` takes"),
        (r#"{"default": {"structured": 1, "text": "a"}}"#, "`structured`"),
        (r#"{"default": {"expect": {}}}"#, "`replies`"),
        (r#"{"rules": [{"reply": {"expect": {}}}]}"#, "`replies`"),
    ] {
        let error = Script::parse(script).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
