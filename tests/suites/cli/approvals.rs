//! `--approve`.

use std::{
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use moorline_e2e::{
    binary,
    scene::{Json, Scene, steps},
};
use moorline_fake_provider::{Reply, ToolCall};
use serde_json::json;

use super::{call, tool_results, write};

/// Waits until the task asks about `call`, by following its journal.
fn await_request(scene: &Scene, task: &str, call: &str) {
    let mut watch = scene
        .moorline(&["watch", task, "--json", "--timeout", "2m"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let found = lines.any(|line| line.contains("\"approval_request\"") && line.contains(call));
    watch.kill().unwrap();
    watch.wait().unwrap();
    assert!(found);
}

#[test]
fn a_call_stays_parked_through_a_kill_until_it_is_answered() {
    let calls = [write("a", "1").with_id("call_a"), write("b", "2").with_id("call_b")];
    let scene = Scene::new(steps([Reply::tool_calls(calls), Reply::text("done")]));
    let task = scene.record("go", &["--approve", "prompt"]);
    scene.run(&["approve", &task, "call_a"]).complained(1, "no call call_a waiting");
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    await_request(&scene, &task, "call_a");
    driver.kill();
    assert_eq!(scene.json(&["show", &task], 0)["pending_approvals"][0]["id"], "call_a");
    assert_eq!(scene.read("a"), "");

    scene.json(&["approve", &task, "call_a"], 0).has(json!({"state": "approved"}));
    scene.run(&["approve", &task, "call_a", "--deny"]).complained(1, "no call call_a waiting");
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    await_request(&scene, &task, "call_b");
    scene.json(&["approve", &task, "call_b", "--deny"], 0);
    driver.finish().exited(0);
    assert_eq!([scene.read("a"), scene.read("b")], ["1", ""]);
    assert!(tool_results(&scene)[1].contains("denied"));
}

#[test]
fn never_denies_effects_and_allows_reading() {
    let scene = Scene::new(steps([
        call(write("a", "1")),
        call(ToolCall::new("read", json!({"path": "b"}))),
        Reply::text("done"),
    ]));
    scene.write("b", "readable");
    scene.finish(&mut scene.spawn("go", &["--approve", "never"])).complained(0, "denied");
    assert!(!scene.workspace().join("a").exists());
    assert!(tool_results(&scene)[1].contains("readable"));
}

#[test]
fn at_a_terminal_only_what_is_typed_after_the_question_answers_it() {
    let calls = Reply::tool_calls([write("a", "1"), write("b", "2")]);
    let scene = Scene::new(steps([calls.gated("typed"), Reply::text("done")]));
    let task = scene.record("go", &["--approve", "prompt"]);
    let mut terminal = scene.command("script");
    terminal.env("MOORLINE", binary("moorline")).args([
        "-qec",
        &format!("\"$MOORLINE\" wait {task} --timeout 2m"),
        "/dev/null",
    ]);
    let mut driver = terminal.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut keyboard, mut screen) =
        (driver.stdin.take().unwrap(), BufReader::new(driver.stdout.take().unwrap()));
    let mut see = |text: &str| {
        let mut seen = Vec::new();
        while !seen.ends_with(text.as_bytes()) {
            assert!(
                screen.read_until(text.as_bytes()[text.len() - 1], &mut seen).unwrap() > 0,
                "no {text:?}"
            );
        }
    };

    scene.fake.gate("typed").reached(1).blocking();
    keyboard.write_all(b"yes\n").unwrap();
    see("yes");
    scene.fake.gate("typed").open();
    for answer in [b"n\n", b"y\n"] {
        see("[y/N] ");
        keyboard.write_all(answer).unwrap();
    }
    assert!(driver.wait().unwrap().success());
    assert_eq!([scene.read("a"), scene.read("b")], ["", "2"]);
}

#[test]
fn a_childs_call_is_answered_through_its_parent() {
    let replies = [
        call(ToolCall::new("spawn", json!({"prompt": "write it"}))),
        call(write("a", "1").with_id("call_a")),
        Reply::text("written"),
        Reply::text("done"),
    ];
    let scene = Scene::new(replies);
    let parent = scene.record("go", &["--approve", "prompt", "--allow", "Task"]);
    let driver = scene.start(&mut scene.moorline(&["wait", &parent]));
    scene.fake.received(2).blocking();
    let child = scene.json(&["show", &parent], 0)["children"][0].as_str().unwrap().to_owned();
    await_request(&scene, &child, "call_a");
    let below = &scene.json(&["show", &parent], 0)["waiting_below"][0];
    assert_eq!((below.text("task"), below["call"].text("id")), (child.clone(), "call_a".into()));
    let shown = scene.run(&["show", &parent]).exited(0).stdout;
    assert!(shown.contains(&format!("moorline approve {child}")), "{shown}");
    scene.json(&["approve", &parent], 0).has(json!({"task": child, "call": "call_a"}));
    driver.finish().exited(0);
    assert_eq!(scene.read("a"), "1");
}
