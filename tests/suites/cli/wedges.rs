//! No task is stuck for good: each can be finished, cancelled or removed.

use std::fs;

use moorline_e2e::{
    scene::{Json, Scene, steps},
    tripwire::Tripwire,
};
use moorline_fake_provider::{ApiError, Reply, Script, ToolCall, When};
use serde_json::json;

use super::{call, echo_scene, shell, tool_results, write};

#[test]
fn a_damaged_task_is_listed_cancelled_rewound_and_removed() {
    let scene = Scene::new(steps([call(write("a", "1")), Reply::error(ApiError::auth())]));
    let task = &*scene.finish(&mut scene.spawn("go", &["--json"])).object(1).text("task");
    let journal = scene.task_folder(task).join("events.jsonl");
    fs::write(
        &journal,
        fs::read_to_string(&journal).unwrap().replace("tool_result", "tool_resulT"),
    )
    .unwrap();
    scene.run(&["wait", task]).complained(1, "moorline cancel");
    assert_eq!(scene.json(&["doctor"], 0)["damaged"][0]["task"], task);

    let cancelled = scene.json(&["cancel", task], 0);
    assert!(cancelled.has(json!({"state": "cancelled"})).text("damage").contains("events.jsonl"));
    assert_eq!(scene.json(&["wait", task], 1), cancelled);
    scene.json(&["show", task], 0).has(json!({"state": "cancelled", "tool_calls": 1}));
    assert!(scene.run(&["doctor"]).stdout.contains(task));
    scene.json(&["rewind", task], 0);
    assert!(!scene.workspace().join("a").exists());

    scene.json(&["remove", task], 0).has(json!({"state": "removed"}));
    assert_eq!(scene.json(&["doctor"], 0)["damaged"], json!([]));
    scene.json(&["remove", task], 1).has(json!({"code": "not_found"}));
    assert_eq!(crate::rewind::sh(&scene, "find ../data -name '*.ledger'"), "");
}

#[test]
fn a_running_task_is_not_removed_and_a_removed_child_is_not_run_again() {
    let wire = Tripwire::default();
    let told = |words: &str| When::new().user_contains(words).step(1);
    let script = Script::new()
        .rule(told("delegate"), call(ToolCall::new("spawn", json!({"prompt": "help"}))))
        .rule(told("help"), call(shell(format!("echo ran >> log; {}", wire.hold()))));
    let scene = Scene::new(script.default_reply(Reply::text("done")));
    let task = &*scene.record("delegate", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", task]));
    let _tool = wire.caught();
    scene.json(&["remove", task], 1).has(json!({"code": "running"}));
    driver.kill();

    let child = scene.json(&["show", task], 0)["children"][0].take();
    let mut as_child = scene.moorline(&["remove", task]);
    scene
        .finish(as_child.env("MOORLINE_TASK_ID", child.as_str().unwrap()))
        .complained(1, "ancestor");
    scene.json(&["remove", child.as_str().unwrap()], 0);
    scene.json(&["wait", task], 0);
    assert!(scene.read("log") == "ran\n" && tool_results(&scene)[0].contains("removed"));
}

#[test]
fn gc_reports_an_unreadable_task_and_goes_on() {
    let scene = echo_scene();
    let [broken, whole] =
        [(); 2].map(|()| scene.finish(&mut scene.spawn("go", &["--json"])).object(0).text("task"));
    fs::write(scene.task_folder(&broken).join("meta.json"), "{").unwrap();
    let collected = scene.json(&["gc", "--older-than", "0s"], 0);
    assert!(
        collected.has(json!({"tasks": [whole]}))["notices"][0].as_str().unwrap().contains(&broken)
    );
    scene.json(&["remove", &broken], 0);
}

#[test]
fn a_record_of_a_later_release_is_refused_as_newer_and_not_as_damage() {
    let scene = echo_scene();
    let task = &*scene.record("go", &[]);
    let record = moorline_store::Record::seal(1, br#"{"type":"veto"}"#).unwrap();
    fs::write(scene.task_folder(task).join("events.jsonl"), [record.json(), "\n"].concat())
        .unwrap();
    for verb in ["wait", "show", "watch"] {
        let refusal = scene.json(&[verb, task], 1);
        let error = refusal.has(json!({"code": "refused"})).text("error");
        assert!(error.contains("`veto`") && error.contains("upgrade"), "{error}");
    }
    scene.json(&["remove", task], 0);
}
