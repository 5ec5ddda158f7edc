//! One day at the editor, on each backend.

use moorline_e2e::{
    scene::{Json, Scene},
    tripwire::Tripwire,
};
use moorline_fake_provider::Reply;
use serde_json::json;

use super::{
    client::{Client, shown},
    servers::{SECRET, everything, is_stored},
};
use crate::agents::{Agent, guards::latest_request, scene};

fn start(agent: Agent, scene: &Scene) -> Client {
    let mut client =
        Client::on(agent, scene, &["--approve", "prompt", "--deny", "mcp__all__get-env"]);
    client.opening["mcpServers"] = json!([everything("all")]);
    client
}

fn a_session_works_and_outlives_a_kill(agent: Agent) {
    let (scene, wire) = (scene([]), Tripwire::default());
    let (command, hello) =
        ("echo $((6 * 7)) | tee sum; exit 3", scene.workspace().join("hello.txt"));
    // Codex shows its model no hyphens.
    let get_env = if agent == Agent::Codex { "mcp__all__get_env" } else { "mcp__all__get-env" };
    for reply in [
        agent.write(&scene),
        agent.shell(command),
        agent.call_added("mcp__all__echo", json!({"message": "there"})),
        agent.call_added(get_env, json!({})),
        Reply::chunks(["all ", "done"]),
        agent.shell(&format!("echo once >> log; {}", wire.hold())),
        Reply::text("carried on"),
    ] {
        scene.fake.push(reply);
    }
    let mut client = start(agent, &scene);
    let session = client.open();

    let prompt = client.begin(&session, "the first job");
    let request = client.next("session/request_permission");
    let call =
        request["params"]["toolCall"].has(json!({"kind": "edit", "locations": [{"path": hello}]}));
    call["content"][0].has(json!({"type": "diff", "path": hello, "newText": "hello\n"}));
    assert!(!hello.exists());
    client.choose(&request, "allow_once");
    let request = client.next("session/request_permission");
    assert!(shown(request["params"]["toolCall"].has(json!({"kind": "execute"}))).contains(command));
    client.choose(&request, "allow_once");
    let result = client.result(prompt);
    assert!(
        result.has(json!({"stopReason": "end_turn"}))["usage"]["inputTokens"].as_u64() > Some(0)
    );
    let live = client.updates(&session);
    assert_eq!(live.said(), "all done");
    assert_eq!(live.outcomes()[2..], ["done", "denied"], "{live:#?}");
    let calls = live.calls();
    assert_eq!(calls[0].has(json!({"status": "completed"}))["content"][0]["type"], "diff");
    assert!(shown(calls[1].has(json!({"status": "failed"}))).contains("42"), "{}", calls[1]);
    assert!(shown(calls[2].has(json!({"title": "all: echo"}))).contains("Echo: there"));
    assert!(!live.of("usage_update").is_empty());

    client.begin(&session, "the second job");
    let request = client.next("session/request_permission");
    client.choose(&request, "allow_once");
    let held = wire.caught();
    client.process.kill();
    held.gone();

    let mut client = start(agent, &scene);
    let listed = client.call("session/list", json!({}));
    listed["sessions"][0].has(json!({"sessionId": session, "title": "the first job"}));
    let replay = client.load(&session);
    assert_eq!(replay.text_of("user_message_chunk"), "the first jobthe second job");
    assert_eq!(replay.mention("was interrupted").said(), "all done");
    assert_eq!(replay.calls()[..4], calls);
    assert_eq!(replay.outcomes()[4..], ["interrupted"]);

    assert_eq!(client.prompt(&session, "the third job").said(), "carried on");
    let heard = latest_request(&scene);
    for words in ["the first job", "the second job", "echo once", "the third job"] {
        assert!(heard.contains(words), "the model has not heard {words:?}");
    }
    assert_eq!(scene.read("log"), "once\n");

    client.prompt(&session, "/diff").mention("+hello").mention("+42").mention("+once");
    client.prompt(&session, "/rewind").mention("the second job");
    client.prompt(&session, "/rewind").mention("hello.txt");
    // Not all files: Codex's sandbox leaves an empty `.git` if it is killed.
    assert!(["hello.txt", "sum", "log"].iter().all(|name| !scene.workspace().join(name).exists()));
    client.leave();
    assert!(is_stored(&scene, "the second job") && !is_stored(&scene, SECRET));
}

#[test]
fn http() {
    a_session_works_and_outlives_a_kill(Agent::Http);
}

#[test]
fn claude() {
    a_session_works_and_outlives_a_kill(Agent::Claude);
}

#[test]
fn codex() {
    a_session_works_and_outlives_a_kill(Agent::Codex);
}

#[test]
fn gemini() {
    a_session_works_and_outlives_a_kill(Agent::Gemini);
}

#[test]
fn acp() {
    a_session_works_and_outlives_a_kill(Agent::ClaudeAcp);
}

#[test]
fn a_session_moves_to_another_agent() {
    let scene = scene([Reply::text("from http"), Reply::text("from claude")]);
    let table = format!(
        "[agents.other]\nbackend = 'claude'\nmodel = 'claude-sonnet-4-5'\nbase-url = '{}'",
        scene.fake.url()
    );
    scene.write("../config/config.toml", table);
    let mut client = Client::start(&scene, &[]);
    let session = client.open();
    client.prompt(&session, "the word is plum");
    let unknown = client.begin(&session, "/agent nobody");
    assert!(client.error(unknown, -32602).contains("nobody"));
    client.prompt(&session, "/agent other").mention("`other`");
    assert_eq!(client.prompt(&session, "which word?").said(), "from claude");
    let heard = latest_request(&scene);
    assert!(heard.contains("claude-sonnet-4-5") && heard.contains("plum"));
    client.leave();
}
