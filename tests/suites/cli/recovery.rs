//! Killed at any moment, finished by the next wait.

use std::fs;

use moorline_e2e::{
    scene::{Json, Scene, json_lines, steps},
    tripwire::Tripwire,
};
use moorline_fake_provider::{Reply, Script, ToolCall, When, Wire};
use rustix::process::Signal;
use serde_json::json;

use super::{call, of_type, shell, tool_results};

#[test]
fn a_kill_during_a_request_loses_nothing_and_settles_once() {
    let scene = Scene::new([Reply::stall(), Reply::text("finished")]);
    let task = scene.record("go", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    scene.fake.received(1).blocking();

    let watched =
        json_lines(&scene.run(&["watch", &task, "--timeout", "1s", "--json"]).exited(3).stdout);
    assert_eq!(of_type(&watched, "turn_started")[0]["message"]["text"], "go");
    driver.kill();
    assert!(!scene.task_folder(&task).join("terminal.json").exists());

    let settled = scene.json(&["wait", &task], 0);
    settled.has(json!({"task": task, "state": "succeeded", "result": "finished"}));
    assert_eq!(scene.json(&["wait", &task], 0), settled);
    assert_eq!(scene.fake.model_requests().len(), 2);
}

#[test]
fn of_three_calls_the_done_is_reused_the_started_is_not_repeated_and_the_rest_runs() {
    let wire = Tripwire::default();
    let calls = [
        shell("echo B >> log; echo result-of-B"),
        shell(format!("echo C >> log; {} {}", moorline_e2e::DETACH, wire.hold())),
        shell("echo D >> log"),
    ];
    let scene = Scene::new(steps([Reply::tool_calls(calls), Reply::text("done")]));
    let task = scene.record("go", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    let c = wire.caught();
    driver.kill();
    c.gone();

    scene.json(&["wait", &task], 0);
    assert_eq!(scene.read("log"), "B\nC\nD\n");
    let results = tool_results(&scene);
    assert!(
        results[0].contains("result-of-B")
            && results[1].contains("interrupted")
            && results.len() == 3,
        "{results:?}"
    );
}

#[test]
fn a_started_read_only_call_runs_again() {
    let scene = Scene::new(steps([
        call(ToolCall::new("read", json!({"path": "note"}))),
        Reply::text("done"),
    ]));
    scene.write("note", "before");
    let task = scene.record("go", &[]);
    scene.json(&["wait", &task], 0);
    cut_after(&scene, &task, "tool_started");
    scene.write("note", "after");

    scene.json(&["wait", &task], 0);
    assert!(tool_results(&scene)[0].contains("after"));
}

/// Puts a settled task back as a crash after the first record of this type would have left it.
fn cut_after(scene: &Scene, task: &str, kind: &str) {
    let (folder, journal) = (scene.task_folder(task), scene.journal(task));
    let keep = journal.iter().position(|record| record["type"] == kind).unwrap() + 1;
    let text = fs::read_to_string(folder.join("events.jsonl")).unwrap();
    fs::write(
        folder.join("events.jsonl"),
        text.split_inclusive('\n').take(keep).collect::<String>(),
    )
    .unwrap();
    for file in ["terminal.json", "inbox.closed"] {
        fs::remove_file(folder.join(file)).unwrap();
    }
}

#[test]
fn a_committed_answer_is_not_asked_for_again_and_partial_text_is() {
    for (kind, requests, abandoned) in
        [("assistant_delta", 2, 1), ("reply_complete", 1, 0), ("result", 1, 0), ("completed", 1, 0)]
    {
        let scene = Scene::new(steps([Reply::chunks(["the ", "answer"])]));
        let task = scene.record("go", &[]);
        let first = scene.json(&["wait", &task], 0);
        cut_after(&scene, &task, kind);

        scene
            .json(&["wait", &task], 0)
            .has(json!({"result": "the answer", "usage": first["usage"]}));
        assert_eq!(scene.fake.model_requests().len(), requests, "{kind}");
        assert_eq!(scene.fake.model_requests()[requests - 1].conversation().messages.len(), 1);
        assert_eq!(of_type(&scene.journal(&task), "reply_abandoned").len(), abandoned, "{kind}");
    }
}

#[test]
fn a_tool_loop_with_reasoning_survives_a_kill_on_every_wire() {
    for (provider, wire) in [
        ("chat", Wire::Chat),
        ("openai", Wire::Responses),
        ("anthropic", Wire::Anthropic),
        ("codex", Wire::Codex),
    ] {
        let step =
            |name| call(shell(format!("echo {name} >> log"))).with_reasoning(format!("now {name}"));
        let mut scene =
            Scene::new(steps([step("one"), step("two").gated("second"), Reply::text("done")]));
        if wire == Wire::Codex {
            scene.set_env("MOORLINE_API_KEY", "");
            scene.set_env("MOORLINE_CODEX_AUTH_URL", scene.fake.url());
            scene.run(&["login", "codex"]).exited(0);
        }
        let base_url = scene.fake.base_url(wire);
        let task = scene
            .json(
                &["spawn", "go", "--resumable", "--provider", provider, "--base-url", &base_url],
                0,
            )
            .text("task");
        let driver = scene.start(&mut scene.moorline(&["wait", &task]));
        scene.fake.gate("second").reached(1).blocking();
        driver.kill();
        scene.fake.gate("second").open();

        scene.json(&["wait", &task], 0).has(json!({"result": "done"}));
        assert_eq!(scene.read("log"), "one\ntwo\n", "{provider}");
    }
}

#[test]
fn a_signal_stops_the_tools_and_leaves_the_task_resumable() {
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let wire = Tripwire::default();
        let scene = Scene::new(steps([call(shell(wire.hold())), Reply::text("done")]));
        let driver = scene.start(&mut scene.spawn("go", &["--json"]));
        let tool = wire.caught();
        driver.signal(signal);
        let task = driver
            .finish()
            .object(code)
            .has(json!({"state": "resumable", "code": "interrupted"}))
            .text("task");
        tool.gone();
        scene.json(&["wait", &task], 0).has(json!({"result": "done"}));
    }
}

#[test]
fn a_timeout_leaves_the_task_resumable() {
    let scene = Scene::new(steps([Reply::text("done").gated("slow")]));
    let timed_out = scene.finish(&mut scene.spawn("go", &["--timeout", "1s", "--json"])).object(3);
    let task = timed_out.text("task");
    timed_out.has(json!({"code": "timeout", "timed_out": true, "state": "resumable", "next": format!("moorline wait {task}")}));
    scene.fake.gate("slow").open();
    scene.json(&["wait", &task], 0);
}

#[test]
fn a_waiter_takes_over_from_a_driver_that_is_killed() {
    let scene = Scene::new([Reply::stall(), Reply::text("done")]);
    let task = scene.record("go", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    scene.fake.received(1).blocking();
    let waiter = scene.start(&mut scene.moorline(&["wait", &task]));
    driver.kill();
    assert_eq!(waiter.finish().exited(0).stdout, "done\n");
}

#[test]
fn a_lock_held_from_outside_shows_as_running() {
    let scene = Scene::new([Reply::text("done")]);
    let task = scene.record("go", &[]);
    let lock = fs::File::create(scene.task_folder(&task).join("attach.lock")).unwrap();
    fs2::FileExt::lock_exclusive(&lock).unwrap();
    scene
        .json(&["wait", &task, "--timeout", "1s"], 3)
        .has(json!({"state": "running", "code": "timeout"}));
    assert!(scene.fake.requests().is_empty());
    fs2::FileExt::unlock(&lock).unwrap();
    scene.json(&["wait", &task], 0);
}

#[test]
fn continuing_reads_the_earlier_conversation_without_copying_it() {
    let script =
        Script::new().rule(When::new().user_contains("first"), Reply::text("a long first answer"));
    let scene = Scene::new(script.default_reply(Reply::text("later answer")));
    let first = scene.record("first question", &["--append-system-prompt", "Be brief."]);
    scene.run(&["spawn", "too soon", "--continue", &first]).complained(1, "has not settled");
    scene.json(&["wait", &first], 0);
    let second = scene.json(&["spawn", "second", "--continue", &first], 0).text("task");
    let third = scene.json(&["spawn", "third", "--continue", &second], 0).text("task");

    let request = scene.fake.model_requests().pop().unwrap();
    let said: Vec<_> =
        request.conversation().messages.iter().map(|message| &message.text[..]).collect();
    assert_eq!(said, ["first question", "a long first answer", "second", "later answer", "third"]);
    assert!(request.conversation().system.contains("Be brief."));
    for file in fs::read_dir(scene.task_folder(&third)).unwrap() {
        assert!(!fs::read_to_string(file.unwrap().path()).unwrap().contains("first answer"));
    }
}
