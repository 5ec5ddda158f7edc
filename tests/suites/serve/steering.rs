//! The MCP tools that look at tasks and decide about their work.

use moorline_e2e::{
    scene::{Json, Scene},
    served::Served,
};
use moorline_fake_provider::{Reply, Script, When};
use serde_json::{Value, json};

use crate::{
    cli::{call, tool_results, write},
    rewind::{self, REPO, obedient, sh},
};

#[track_caller]
fn result(server: &Served, name: &str, arguments: Value, is_error: bool) -> Value {
    let mut result = server.tool(name, arguments)["result"].take();
    assert_eq!(result["isError"], is_error, "{result}");
    result["structuredContent"].take()
}

#[track_caller]
fn done(server: &Served, name: &str, arguments: Value) -> Value {
    result(server, name, arguments, false)
}

#[track_caller]
fn refused(server: &Served, name: &str, arguments: Value) -> Value {
    result(server, name, arguments, true)
}

fn run(server: &Served, prompt: &str) -> String {
    let task = done(server, "spawn_task", json!({"prompt": prompt})).text("task");
    done(server, "wait_task", json!({"task": task, "timeout_s": 3600})).text("task")
}

#[test]
fn the_tools_give_the_commands_objects() {
    let scene = obedient(REPO);
    let server = Served::start(&scene, &[]);
    let task = &run(&server, "$echo two > a; echo new > b");
    for (tool, arguments, words) in [
        ("list_tasks", json!({}), &["list"][..]),
        ("show_task", json!({"task": task}), &["show", task]),
        ("diff_task", json!({"task": task, "paths": ["b"]}), &["diff", task, "b"]),
        ("rewind_task", json!({"task": task, "dry_run": true}), &["rewind", task, "--dry-run"]),
    ] {
        assert_eq!(done(&server, tool, arguments), scene.json(words, 0));
    }
    scene.write("a", "mine");
    assert_eq!(
        refused(&server, "rewind_task", json!({"task": task})),
        scene.json(&["rewind", task], 1)
    );
    assert_eq!(
        refused(&server, "land_task", json!({"task": task})),
        scene.json(&["land", task], 1)
    );
    refused(&server, "rewind_task", json!({"task": task, "force": true, "dryRun": true}));
    refused(&server, "rewind_task", json!({"task": task, "paths": ["../home"]}))
        .has(json!({"code": "usage"}));
    assert_eq!(scene.read("a"), "mine");
    done(&server, "rewind_task", json!({"task": task, "force": true}));
    assert_eq!([scene.read("a"), scene.read("b")], ["one\n", ""]);
    done(&server, "rewind_task", json!({"task": task, "undo": true}));
    assert_eq!([scene.read("a"), scene.read("b")], ["mine", "new\n"]);
}

#[test]
fn a_landing_runs_only_the_servers_own_check() {
    let scene = obedient(REPO);
    let server = Served::start(&scene, &["--isolate", "--check", "test ! -e veto"]);
    let task = &run(&server, "$echo new > b");
    refused(&server, "land_task", json!({"task": task, "check": "true"}));
    scene.write("veto", "");
    refused(&server, "land_task", json!({"task": task, "check": true}))
        .has(json!({"code": "check"}));
    assert_eq!(scene.read("b"), "");
    done(&server, "land_task", json!({"task": task})).has(json!({"state": "landed"}));
    assert_eq!(scene.read("b"), "new\n");
    done(&server, "land_task", json!({"task": task, "undo": true})).has(json!({"state": "undone"}));
    done(&server, "land_task", json!({"task": task, "branch": "work", "message": "Add b"}));
    assert_eq!(sh(&scene, "git log -1 --format=%s work; ls"), "Add b\na\nveto\n");
}

#[test]
fn clients_reach_no_other_workspace_and_write_no_more_than_the_agent() {
    let scene = obedient(REPO);
    let ours = rewind::task(&scene, "$echo two > a", &[]);
    let task = rewind::task(&scene, "$echo x > x", &["-C", "../tmp"]);
    let server = Served::start(&scene, &["--capability", "read-only"]);
    for tool in ["show_task", "diff_task", "rewind_task", "land_task", "approve_task"] {
        refused(&server, tool, json!({"task": task})).has(json!({"code": "not_found"}));
    }
    refused(&server, "answer_task", json!({"task": task, "text": "x"}))
        .has(json!({"code": "not_found"}));
    assert_eq!(done(&server, "list_tasks", json!({}))["tasks"].as_array().unwrap().len(), 1);
    for tool in ["rewind_task", "land_task"] {
        assert!(
            refused(&server, tool, json!({"task": ours})).text("error").contains("may not write")
        );
    }
    done(&server, "rewind_task", json!({"task": ours, "dry_run": true}));
    assert_eq!(scene.read("a"), "two\n");
}

#[test]
fn large_patches_and_transcripts_are_left_out_and_that_is_said() {
    let scene = obedient(REPO);
    let server = Served::start(&scene, &[]);
    let task =
        run(&server, &format!("$seq 100000 > big; echo x > small\n{}", "word ".repeat(60_000)));
    let diff = done(&server, "diff_task", json!({"task": task}));
    diff["files"][0].has(json!({"path": "big", "added": 100_000, "patch": null}));
    assert!(
        diff["files"][1].text("patch").contains("+x") && diff["notices"][0].is_string(),
        "{diff}"
    );
    let shown = done(&server, "show_task", json!({"task": task}));
    assert!(shown.has(json!({"omitted_records": 1})).to_string().len() < 300_000);
}

#[test]
fn a_wait_says_at_once_what_a_child_needs_and_the_client_gives_it() {
    let child = || When::new().user_contains("child");
    let script = Script::new()
        .rule(child().step(1), Reply::tool_call("ask_user", json!({"question": "Which?"})))
        .rule(child().step(2), call(write("a", "1")))
        .rule(child().step(3), call(write("b", "1")))
        .rule(child().step(4), call(write("b", "2")))
        .rule(child().step(5), Reply::text("done").gated("told"))
        .rule(When::new().step(1), Reply::tool_call("spawn", json!({"prompt": "child"})));
    let scene = Scene::new(script.default_reply(Reply::text("done")));
    let server = Served::start(&scene, &["--ask", "Edit", "--questions"]);
    let task = &run(&server, "go");
    let wait = || done(&server, "wait_task", json!({"task": task, "timeout_s": 3600}));
    wait().has(json!({"waiting_for": "answer"}));
    refused(&server, "approve_task", json!({"task": task}));
    done(&server, "answer_task", json!({"task": task, "text": "blue"}))
        .has(json!({"state": "answered"}));
    let call =
        wait().has(json!({"waiting_for": "approval"}))["pending_approval"]["call"].text("id");
    refused(&server, "approve_task", json!({"task": task, "denny": true}));
    done(
        &server,
        "approve_task",
        json!({"task": task, "call": call, "deny": true, "reason": "not a"}),
    );
    wait();
    done(&server, "approve_task", json!({"task": task, "always": true}))
        .has(json!({"state": "approved"}));
    scene.fake.gate("told").reached(1).blocking();
    let told = tool_results(&scene);
    assert!(told[0].ends_with("blue") && told[1].ends_with("not a"), "{told:?}");
    scene.fake.gate("told").open();
    wait().has(json!({"state": "succeeded"}));
    assert_eq!([scene.read("a"), scene.read("b")], ["", "2"]);
}
