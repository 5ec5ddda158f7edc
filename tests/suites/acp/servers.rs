//! The editor's MCP servers.

use std::{
    io::{BufRead, BufReader},
    sync::LazyLock,
};

use moorline_e2e::scene::{Json, KEY, Scene};
use moorline_fake_provider::Reply;
use serde_json::{Value, json};

use super::client::{Client, shown};
use crate::agents::scene;

pub(super) const SECRET: &str = "dummy-token-of-the-editor";

static SERVER: LazyLock<std::path::PathBuf> = LazyLock::new(crate::mcp::server);

pub(super) fn everything(name: &str) -> Value {
    let env = json!([{"name": "TOKEN", "value": SECRET}]);
    json!({"name": name, "command": *SERVER, "args": ["stdio"], "env": env})
}

pub(super) fn is_stored(scene: &Scene, text: &str) -> bool {
    scene.finish(scene.command("grep").args(["-rqF", text]).arg(scene.path("data"))).code == Some(0)
}

fn offered(scene: &Scene) -> Vec<String> {
    let request = scene.fake.model_requests().pop().unwrap().json().clone();
    request["tools"].as_array().unwrap().iter().map(|tool| tool["function"].text("name")).collect()
}

#[test]
fn a_server_gets_its_variables_and_no_key_and_failures_are_reported() {
    let mut scene = scene([Reply::tool_call("mcp__all__get-env", json!({})), Reply::text("done")]);
    scene.set_env("COPY", KEY);
    let mut client = Client::start(&scene, &[]);
    client.opening["mcpServers"] = json!([
        everything("all"),
        {"name": "broken", "command": "/bin/sh", "args": ["-c", "echo no luck >&2"], "env": []},
        {"type": "sse", "name": "old", "url": "http://127.0.0.1:1", "headers": []},
    ]);
    let session = client.open();
    let updates = client.prompt(&session, "go");
    updates.mention("`broken` did not start").mention("no luck").mention("`old` was left out");
    let variables = shown(&updates.calls()[0]);
    assert!(variables.contains(SECRET), "{variables}");
    assert!(!variables.contains("MOORLINE_API_KEY") && !variables.contains("COPY"), "{variables}");

    scene.fake.push(Reply::text("without"));
    client.opening["mcpServers"] = json!([]);
    client.call("session/resume", client.opening_of(&session));
    client.prompt(&session, "again");
    assert!(!offered(&scene).iter().any(|name| name.starts_with("mcp__")));
    client.leave();
}

#[test]
fn a_rule_binds_a_tool_of_an_http_server_whose_name_was_shortened() {
    let scene = scene([Reply::text("hello")]);
    let preload = concat!(env!("CARGO_MANIFEST_DIR"), "/suites/mcp/loopback.cjs");
    let mut node = scene.command("node");
    node.args(["--require", preload]).arg(&*SERVER).arg("streamableHttp");
    let (_server, output) = scene.start_piped(&mut node);
    let mut lines = BufReader::new(output).lines().map(Result::unwrap);
    let port = lines.find_map(|line| Some(line.strip_prefix("port ")?.to_owned())).unwrap();

    let name = "a-server-with-a-long-name-of-its-own-40c";
    let mut client = Client::start(&scene, &["--ask", &format!("mcp__{name}__echo")]);
    let headers = json!([{"name": "Authorization", "value": SECRET}]);
    let url = format!("http://127.0.0.1:{port}/mcp");
    client.opening["mcpServers"] =
        json!([{"type": "http", "name": name, "url": url, "headers": headers}]);
    let session = client.open();
    client.prompt(&session, "what have you?");
    let tools = scene.fake.model_requests()[0].json()["tools"].clone();
    let mut tools = tools.as_array().unwrap().iter().map(|tool| &tool["function"]);
    let echo =
        tools.find(|tool| tool.text("description").starts_with("Echoes")).unwrap().text("name");
    assert!(!echo.ends_with("echo"));

    scene.fake.push(Reply::tool_call(echo, json!({"message": "far"})));
    scene.fake.push(Reply::text("done"));
    let prompt = client.begin(&session, "use it");
    let request = client.next("session/request_permission");
    client.choose(&request, "allow_once");
    assert!(shown(&client.end(&session, prompt, "end_turn").calls()[0]).contains("Echo: far"));
    client.leave();
    assert!(!is_stored(&scene, SECRET));
}

#[test]
fn a_server_that_the_user_has_too_is_offered_once() {
    let scene = scene([Reply::text("done")]);
    let own = json!({"all": {"command": *SERVER, "args": ["stdio"], "tools": ["echo"]}});
    scene.write("../config/mcp.json", own.to_string());
    let mut client = Client::start(&scene, &[]);
    client.opening["mcpServers"] = json!([everything("all")]);
    let session = client.open();
    client.prompt(&session, "go").mention("`mcp__all__echo`");
    let offered = offered(&scene);
    assert_eq!(offered.iter().filter(|name| *name == "mcp__all__echo").count(), 1);
    assert!(offered.contains(&"mcp__all__get-sum".into()));
    client.leave();
}
