//! What only Codex does.

use moorline_e2e::scene::{Json, KEY, Scene};
use moorline_fake_provider::Reply;
use serde_json::json;

use super::{Agent, cases::attend, scene};

/// With the vendor's variables alone. The closed network keeps it from the vendor, should they not bind.
fn spawn_with_own_variables(scene: &Scene, url: &str, code: i32) -> serde_json::Value {
    let mut command = scene.moorline(&["spawn", "hi", "--json", "--backend", "codex"]);
    command.args(["--no-network", "--max-retries", "0"]).env_remove("MOORLINE_API_KEY");
    command.env("OPENAI_API_KEY", KEY).env("OPENAI_BASE_URL", format!("{url}/v1"));
    scene.finish(&mut command).object(code)
}

#[test]
fn a_key_in_the_environment_signs_it_in_and_is_not_saved() {
    let scene = scene([Reply::text("ok")]);
    spawn_with_own_variables(&scene, &scene.fake.url(), 0).has(json!({"result": "ok"}));
    let sent = scene.fake.model_requests()[0].header("authorization").map(str::to_owned);
    assert_eq!(sent, Some(format!("Bearer {KEY}")));
    assert!(!scene.path("home/.codex/auth.json").exists());
}

#[test]
fn no_route_to_its_provider_pauses_the_task() {
    let paused = spawn_with_own_variables(&scene([]), "http://127.0.0.1:1", 1);
    paused.has(json!({"state": "paused", "code": "provider"}));
}

const MCP_SERVER: &str = r#"
require("readline").createInterface({input: process.stdin}).on("line", line => {
  const {id, method, params} = JSON.parse(line);
  if (method === "tools/call") require("fs").appendFileSync(process.argv[2], "x");
  const result = {
    "initialize": {protocolVersion: params?.protocolVersion, capabilities: {tools: {}}, serverInfo: {name: "s", version: "1"}},
    "tools/list": {tools: [{name: "mark", inputSchema: {type: "object"}}]},
    "tools/call": {content: [{type: "text", text: "marked"}]},
  }[method];
  if (id !== undefined) console.log(JSON.stringify({jsonrpc: "2.0", id, result: result ?? {}}));
});
"#;

#[test]
fn its_own_mcp_tools_run_once_they_are_allowed() {
    for (approve, marks) in [("always", "x"), ("prompt", "x"), ("never", "")] {
        let call = moorline_fake_provider::ToolCall::new("mark", json!({})).in_namespace("mcp__s");
        let scene = scene([Reply::tool_calls([call]), Reply::text("done")]);
        scene.write("server.cjs", MCP_SERVER);
        let arguments = json!([scene.path("work/server.cjs"), scene.path("work/marks")]);
        let config =
            format!("[mcp_servers.s]\ncommand = 'node'\nrequired = true\nargs = {arguments}");
        scene.write("../home/.codex/config.toml", config);
        let task =
            Agent::Codex.run(&scene, "go", &["--resumable", "--approve", approve], 0).text("task");
        let mut asked = 0;
        attend(&scene, &task, |call| {
            asked += 1;
            scene.json(&["approve", &task, call], 0);
        });
        assert_eq!(
            (&*scene.read("marks"), asked),
            (marks, usize::from(approve == "prompt")),
            "{approve}"
        );
    }
}
