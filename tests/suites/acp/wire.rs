//! Bad messages, and an editor that does not read.

use moorline_e2e::{
    scene::{Json, Scene},
    tripwire::Tripwire,
};
use moorline_fake_provider::Reply;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::client::{Client, command};
use crate::{
    agents::Agent,
    cli::{call, shell},
};

#[test]
fn bad_messages_get_errors_and_the_running_prompt_loses_nothing() {
    let wire = Tripwire::default();
    let scene = Scene::new([call(shell(wire.hold())), Reply::text("done")]);
    let mut client = Client::connect(&scene, command(Agent::Http, &scene, &[]));
    assert!(client.refused("session/list", json!({}), -32600).contains("initialize"));
    client.call("initialize", json!({"protocolVersion": 7})).has(json!({"protocolVersion": 1}));
    let session = client.open();
    let prompt = client.begin(&session, "go");
    let held = wire.caught();

    let request = |method: &str, params: &str| {
        format!(r#"{{"jsonrpc":"2.0","id":"x","method":"{method}","params":{params}}}"#)
            .into_bytes()
    };
    let (none, x) = (Value::Null, json!("x"));
    for (line, id, code) in [
        (b"hello".to_vec(), &none, -32700),
        (b"\xff\xfe".to_vec(), &none, -32700),
        (b"[]".to_vec(), &none, -32600),
        (br#"{"jsonrpc":"2.0","id":{},"method":"session/list"}"#.to_vec(), &none, -32600),
        (br#"{"id":"x","method":"session/list"}"#.to_vec(), &x, -32600),
        (br#"{"jsonrpc":"2.0","id":"x"}"#.to_vec(), &x, -32600),
        (request("session/list", r#"{"cwd":"\ud800"}"#), &x, -32700),
        (request("session/fly", "{}"), &x, -32601),
        (request("session/new", "7"), &x, -32602),
        (request("session/prompt", r#"{"sessionId":5}"#), &x, -32602),
        (request("session/prompt", &format!(r#""{}""#, "a".repeat(40 << 20))), &x, -32600),
        // Neither an answer to nothing nor an unknown notification gets a reply.
        (b"{\"jsonrpc\":\"2.0\",\"id\":99,\"result\":{}}\n\n{\"jsonrpc\":\"2.0\",\"method\":\"x\"}\n7".to_vec(), &none, -32600),
    ] {
        client.send_raw(&line, id.clone()).has(json!({"code": code}));
    }
    let here = scene.workspace();
    for (method, params, code) in [
        ("session/new", json!({"cwd": "work", "mcpServers": []}), -32602),
        ("session/new", json!({"cwd": scene.path("gone"), "mcpServers": []}), -32602),
        (
            "session/new",
            json!({"cwd": here, "mcpServers": [], "additionalDirectories": [here]}),
            -32602,
        ),
        ("session/list", json!({"cwd": "."}), -32602),
        ("session/list", json!({"cursor": "?"}), -32602),
        ("session/load", client.opening_of("nobody"), -32002),
        ("session/load", client.opening_of(&session), -32600),
        ("session/close", json!({"sessionId": "nobody"}), -32002),
        ("session/set_mode", json!({"sessionId": session, "modeId": "x"}), -32601),
        ("initialize", json!({"protocolVersion": 1}), -32600),
    ] {
        client.refused(method, params, code);
    }
    client.cancel("nobody");

    held.release();
    let updates = client.end(&session, prompt, "end_turn");
    assert_eq!((updates.said(), updates.outcomes()), ("done".into(), vec!["done".to_owned()]));
    let large = client.begin(&session, &"a".repeat(11 << 20));
    assert!(client.error(large, -32602).contains("limit"));
    client.leave();
}

#[test]
fn an_editor_that_does_not_read_holds_up_neither_the_agent_nor_the_exit() {
    let wire = Tripwire::default();
    // Far more than a pipe and the queue hold.
    let chunks = Vec::from_iter((0..400).map(|number| format!("{number:1000}")));
    let flood = || Reply::chunks(&chunks).with_tool_call(shell(wire.hold()));
    let scene = Scene::new([flood(), Reply::text("end"), flood()]);
    let mut client = Client::start(&scene, &[]);
    let session = client.open();
    let prompt = client.begin(&session, "go");
    wire.caught().release();
    assert!(client.end(&session, prompt, "end_turn").said() == chunks.concat() + "end");

    client.begin(&session, "again");
    let held = wire.caught();
    client.process.signal(Signal::TERM);
    client.process.finish().exited(143);
    held.gone();
}
