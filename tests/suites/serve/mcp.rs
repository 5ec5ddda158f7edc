//! `/mcp`, called bare.

use moorline_e2e::{scene::Json, served::Served};
use serde_json::json;

use super::parrot;

#[test]
fn memory_is_plain_json_and_a_missing_key_has_no_text() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    assert_eq!(
        server.tool("recall_memory", json!({"key": "../k"}))["result"]["content"],
        json!([])
    );
    server.tool("commit_memory", json!({"key": "../k", "value": "blue"}));
    assert_eq!(
        server.tool("recall_memory", json!({"key": "../k"}))["result"]["content"],
        json!([{"type": "text", "text": "blue"}])
    );
    assert_eq!(server.tool("recall_memory", json!({}))["result"]["isError"], true);
    assert_eq!(server.tool("nonesuch", json!({}))["error"]["code"], -32602);
}

#[test]
fn tasks_are_spawned_sent_to_waited_for_and_cancelled() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let tool = |name, arguments| server.tool(name, arguments)["result"]["structuredContent"].take();
    let [task, doomed] =
        [(); 2].map(|()| tool("spawn_task", json!({"prompt": "hold"})).text("task"));
    let message = tool("send_message", json!({"task": task, "text": "more"})).text("message");
    tool("wait_task", json!({"task": task, "timeout_s": 0.01})).has(json!({"timed_out": true}));
    tool("cancel_task", json!({"task": doomed})).has(json!({"state": "cancelled"}));

    scene.fake.gate("hold").open();
    tool("wait_task", json!({"task": task, "message": message}))
        .has(json!({"result": "heard: hold, more"}));
    tool("wait_task", json!({"task": task})).has(json!({"task": task, "state": "succeeded"}));
    assert_eq!(server.tool("wait_task", json!({"task": "nonesuch"}))["result"]["isError"], true);
}
