//! The protocols' own Python clients.

use std::path::Path;

use moorline_e2e::{
    binary, peers,
    scene::{Scene, steps},
    served::Served,
};
use moorline_fake_provider::{Reply, Wire};
use serde_json::json;

use super::parrot;
use crate::cli::{call, write};

#[test]
fn the_official_a2a_and_mcp_clients_are_served() {
    let python = peers::pip("protocols", &["a2a-sdk==1.4.1", "mcp==2.4.1"]);
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let mut clients = scene.command(python);
    clients
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("suites/serve/clients.py"))
        .arg(server.url());
    clients.arg(binary("moorline")).args([
        "serve",
        "--mcp-stdio",
        "--base-url",
        &scene.fake.base_url(Wire::Chat),
    ]);
    let passed = scene.finish(&mut clients).exited(0).stdout;
    assert_eq!(passed, "a2a blocking\na2a streaming\nmcp http legacy\nmcp http auto\nmcp stdio\n");
}

#[test]
fn the_official_clients_answer_approve_and_review() {
    let python = peers::pip("protocols", &["a2a-sdk==1.4.1", "mcp==2.4.1"]);
    let ask = Reply::tool_call("ask_user", json!({"question": "Which?"}));
    let scene = Scene::new(steps([ask, call(write("a", "1")), Reply::text(r#"{"n": 7}"#)]));
    scene.write("../schema.json", r#"{"type": "object"}"#);
    let flags =
        ["--questions", "--approve", "prompt", "--isolate", "--output-schema", "../schema.json"];
    let server = Served::start(&scene, &flags);
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("suites/serve/steering.py");
    let passed = scene.finish(scene.command(python).arg(script).arg(server.url())).exited(0).stdout;
    assert_eq!(passed, "a2a\nmcp\n");
    assert_eq!(scene.read("a"), "1");
}
