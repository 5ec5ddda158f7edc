//! What a session holds, and many of them.

use std::{collections::HashSet, fs};

use moorline_e2e::{
    scene::{Json, Scene},
    tripwire::Tripwire,
};
use moorline_fake_provider::{Reply, Script, Usage, When};
use serde_json::json;

use super::client::{Client, shown};
use crate::{
    agents::guards::latest_request,
    cli::{call, shell, write},
};

const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";

#[test]
fn pictures_and_resources_reach_the_model_and_come_back_in_a_replay() {
    let scene = Scene::new([Reply::text("seen").with_reasoning("let me look")]);
    let mut client = Client::start(&scene, &[]);
    let session = client.open();
    let picture = json!({"type": "image", "mimeType": "image/png", "data": PNG});
    let prompt = json!([
        {"type": "text", "text": "compare "},
        {"type": "resource_link", "name": "a b.md", "uri": "file:///project/a%20b.md#L3"},
        {"type": "text", "text": " with "},
        {"type": "resource", "resource": {"uri": "file:///project/c.rs", "text": "fn unsaved() {}"}},
        picture,
    ]);
    client.call("session/prompt", json!({"sessionId": session, "prompt": prompt}));
    assert_eq!(client.updates(&session).text_of("agent_thought_chunk"), "let me look");
    let heard = latest_request(&scene);
    for part in ["compare [a b.md](/project/a b.md#L3) with /project/c.rs", "fn unsaved() {}", PNG]
    {
        assert!(heard.contains(part), "no {part} in {heard}");
    }
    assert_eq!(client.load(&session).of("user_message_chunk")[1]["content"], picture);

    let pdf = json!({"uri": "file:///a.pdf", "mimeType": "application/pdf", "blob": "AA=="});
    for block in [
        json!({"type": "audio", "mimeType": "audio/wav", "data": "AA=="}),
        json!({"type": "resource", "resource": pdf}),
        json!({"type": "text", "text": " "}),
    ] {
        client.refused("session/prompt", json!({"sessionId": session, "prompt": [block]}), -32602);
    }
    client.leave();
}

#[test]
fn the_cost_is_the_sessions_and_the_usage_the_prompts() {
    let reply = || Reply::text("ok").with_usage(Usage::new(1000, 500));
    let scene = Scene::new([reply(), reply(), reply()]);
    scene.write("../config/config.toml", "[prices.m]\ninput = 1000.0\noutput = 2000.0");
    let flags = ["--context-window", "50000"];
    let mut client = Client::start(&scene, &flags);
    let session = client.open();
    for dollars in [2.0, 4.0, 6.0] {
        if dollars == 6.0 {
            client.leave();
            client = Client::start(&scene, &flags);
            client.call("session/resume", client.opening_of(&session));
        }
        let prompt = client.begin(&session, "go");
        client.result(prompt)["usage"].has(json!({"totalTokens": 1500, "outputTokens": 500}));
        let (updates, cost) =
            (client.updates(&session), json!({"amount": dollars, "currency": "USD"}));
        assert_eq!(updates.said(), "ok");
        updates
            .of("usage_update")
            .last()
            .unwrap()
            .has(json!({"used": 1500, "size": 50000, "cost": cost}));
    }
    assert_eq!(client.load(&session).of("usage_update").last().unwrap()["cost"]["amount"], 6.0);
    client.leave();
}

#[test]
fn the_shell_and_its_jobs_last_until_the_session_is_closed() {
    let wire = Tripwire::default();
    let job = json!({"command": wire.then("read -r -u 3; echo alive >&3; read -r -u 3"), "background": true});
    let scene = Scene::new([
        call(shell("mkdir deep; cd deep; export WORD=plum")),
        Reply::tool_call("shell", job),
        Reply::text("started"),
        call(shell("echo $WORD in ${PWD##*/}")),
        Reply::text("done"),
    ]);
    let mut client = Client::start(&scene, &[]);
    let session = client.open();
    client.prompt(&session, "start it");
    let mut job = wire.caught();
    assert!(shown(&client.prompt(&session, "look").calls()[0]).contains("plum in deep"));
    assert_eq!(job.exchange(), "alive\n");

    client.call("session/close", json!({"sessionId": session}));
    job.gone();
    let late = client.begin(&session, "anyone?");
    client.error(late, -32002);
    assert_eq!(client.load(&session).said(), "starteddone");
    client.leave();
}

#[test]
fn sessions_run_at_once_and_closing_one_cancels_only_its_prompt() {
    let (first, second) = (Tripwire::default(), Tripwire::default());
    let rule = |word| When::new().user_contains(word).step(1);
    let script = Script::new()
        .rule(rule("first"), call(shell(first.hold())))
        .rule(rule("second"), call(shell(second.hold())));
    let scene = Scene::new(script.default_reply(Reply::text("done")));
    let mut client = Client::start(&scene, &[]);
    let (a, b) = (client.open(), client.open());
    let prompts = (client.begin(&a, "the first"), client.begin(&b, "the second"));
    let held = (first.caught(), second.caught());

    client.call("session/close", json!({"sessionId": a}));
    assert_eq!(client.end(&a, prompts.0, "cancelled").outcomes(), ["interrupted"]);
    held.0.gone();
    held.1.release();
    assert_eq!(client.end(&b, prompts.1, "end_turn").outcomes(), ["done"]);
    client.leave();
}

#[test]
fn the_list_has_pages_and_a_filter() {
    let scene = Scene::new(Script::new().default_reply(Reply::text("ok")));
    let flags: &[&str] = if moorline_e2e::IS_PORTABLE { &[] } else { &["--sandbox", "off"] };
    let mut client = Client::start(&scene, flags);
    let mut ids = HashSet::new();
    for number in 0..51 {
        let session = client.open();
        client.prompt(&session, &format!("job {number}"));
        client.call("session/close", json!({"sessionId": session}));
        ids.insert(session);
    }
    let elsewhere = scene.path("elsewhere");
    fs::create_dir(&elsewhere).unwrap();
    client.opening["cwd"] = json!(elsewhere);
    let other = client.open();
    client.prompt(&other, "far\naway").of("session_info_update")[0]
        .has(json!({"title": "far away"}));

    let first = client.call("session/list", json!({"cwd": scene.workspace()}));
    let rest = client
        .call("session/list", json!({"cwd": scene.workspace(), "cursor": first["nextCursor"]}));
    first["sessions"][0].has(json!({"title": "job 50", "cwd": scene.workspace()}));
    assert!(rest["nextCursor"].is_null());
    let listed = [&first, &rest].into_iter().flat_map(|page| page["sessions"].as_array().unwrap());
    let listed = Vec::from_iter(listed.map(|session| session.text("sessionId")));
    assert_eq!((listed.len(), HashSet::from_iter(listed)), (51, ids));

    let all = client.call("session/list", json!({}));
    all["sessions"][0].has(json!({"sessionId": other, "title": "far away", "cwd": elsewhere}));
    client.call("session/list", json!({"cwd": scene.path("gone")})).has(json!({"sessions": []}));
    let misplaced = json!({"sessionId": other, "cwd": scene.workspace(), "mcpServers": []});
    client.refused("session/load", misplaced, -32002);
    client.leave();
}

#[test]
fn a_rewind_spares_a_persons_work_and_can_be_undone() {
    let scene =
        Scene::new([call(write("a", "the agent's\n")), Reply::text("done"), Reply::text("noted")]);
    let mut client = Client::start(&scene, &[]);
    let session = client.open();
    let offer = client.next("session/update")["params"]["update"]["availableCommands"].clone();
    let names = Vec::from_iter(offer.as_array().unwrap().iter().map(|it| it.text("name")));
    assert_eq!(names, ["diff", "rewind", "agent"]);
    client.prompt(&session, "/diff").mention("No files changed");
    client.prompt(&session, "/rewind").mention("nothing to take back");
    client.prompt(&session, "write it");

    scene.write("a", "mine\n");
    client.prompt(&session, "/rewind").mention("Nothing was touched");
    client.prompt(&session, "/rewind --force --dry-run").mention("dry run");
    assert_eq!(scene.read("a"), "mine\n");
    client.prompt(&session, "/rewind --force").mention("Took back");
    assert!(!scene.path("work/a").exists());
    client.prompt(&session, "/rewind --undo").mention("are back");
    assert_eq!(scene.read("a"), "mine\n");

    let wrong = client.begin(&session, "/rewind everything");
    client.error(wrong, -32602);
    assert_eq!(client.prompt(&session, "/diffs/old is a folder").said(), "noted");
    client.leave();
}

#[test]
fn an_isolated_session_says_where_its_files_are() {
    let scene = Scene::new([call(write("a", "new")), Reply::text("done")]);
    let mut client = Client::start(&scene, &["--isolate"]);
    let session = client.open();
    let updates = client.prompt(&session, "go");
    let path = updates.mention("moorline land").calls()[0]["locations"][0].text("path");
    assert_eq!(fs::read_to_string(path).unwrap(), "new");
    assert!(!scene.path("work/a").exists());
    client.leave();
}
