//! Cancelling, parents and children.

use std::{fs, process::Command};

use moorline_e2e::{
    scene::{Json, Run, Scene, steps},
    tripwire::Tripwire,
};
use moorline_fake_provider::{ApiError, Reply, Script, ToolCall, When};
use serde_json::{Value, json};

use super::{call, echo_scene, shell, tool_results};

fn acting_as(scene: &Scene, caller: &str, command: &mut Command) -> Run {
    scene.finish(command.env("MOORLINE_TASK_ID", caller))
}

fn child_of(scene: &Scene, parent: &str, flags: &[&str]) -> String {
    let spawned = acting_as(scene, parent, scene.spawn("child", flags).arg("--json")).object(0);
    spawned.has(json!({"state": "resumable"})).text("task")
}

fn stored(scene: &Scene, task: &str, file: &str) -> Value {
    serde_json::from_slice(&fs::read(scene.task_folder(task).join(file)).unwrap()).unwrap()
}

#[test]
fn cancel_before_any_attach_makes_no_request() {
    let scene = Scene::new(steps([]));
    let task = scene.json(&["spawn", "go", "--resumable"], 0).text("task");
    scene
        .json(&["cancel", &task], 0)
        .has(json!({"state": "cancel_requested", "next": format!("moorline wait {task}")}));
    let settled = scene.json(&["wait", &task], 1);
    assert_eq!(settled.has(json!({"state": "cancelled"})), &scene.json(&["cancel", &task], 0));
    assert!(scene.fake.requests().is_empty());
}

#[test]
fn cancel_ends_a_running_tool() {
    let wire = Tripwire::default();
    let scene =
        Scene::new(steps([call(shell(wire.then("sleep 30; touch slept"))), Reply::text("ok")]));
    let task = scene.record("go", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task, "--json"]));
    let tool = wire.caught();
    scene.json(&["cancel", &task], 0);
    driver.finish().object(1).has(json!({"state": "cancelled"}));
    tool.gone();
    assert!(!scene.workspace().join("slept").exists());
    // The call that was cut off must not spoil the conversation.
    scene
        .finish(&mut scene.moorline(&["spawn", "again", "--continue", &task, "--tool-budget", "0"]))
        .exited(3);
    assert!(tool_results(&scene)[0].contains("interrupted"));
}

#[test]
fn a_task_may_cancel_only_itself_and_its_descendants() {
    let scene = echo_scene();
    let root = scene.record("root", &[]);
    let (left, right) = (child_of(&scene, &root, &[]), child_of(&scene, &root, &[]));
    let grandchild = child_of(&scene, &left, &[]);
    scene.json(&["wait", &right], 0);
    let cancel = |caller: &str, target: &str| {
        acting_as(&scene, caller, &mut scene.moorline(&["cancel", target]))
    };

    cancel(&left, &right).complained(1, "peer");
    cancel(&grandchild, &root).complained(1, "ancestor");
    cancel(&root, &left).exited(0);
    scene.json(&["wait", &root], 0);
    for task in [left, grandchild] {
        stored(&scene, &task, "terminal.json").has(json!({"state": "cancelled"}));
    }
}

#[test]
fn a_parent_that_succeeded_drives_its_children_and_any_other_cancels_them() {
    let script = Script::new()
        .rule(When::new().user_contains("doomed"), Reply::error(ApiError::status(400)));
    let scene = Scene::new(script.default_reply(Reply::text("fine")));
    for (prompt, code, state) in [("lucky", 0, "succeeded"), ("doomed", 1, "cancelled")] {
        let parent = scene.record(prompt, &[]);
        let (child, detached) =
            (child_of(&scene, &parent, &[]), child_of(&scene, &parent, &["--detached"]));
        scene.json(&["wait", &parent], code);
        stored(&scene, &child, "terminal.json").has(json!({"state": state}));
        scene.json(&["show", &detached], 0).has(json!({"state": "resumable", "parent": null}));
        acting_as(&scene, &parent, &mut scene.spawn("too late", &[])).complained(1, "has settled");
    }
    assert_eq!(scene.json(&["list"], 0)["tasks"].as_array().unwrap().len(), 6);
}

#[test]
fn a_child_is_held_to_its_parents_deadline_capability_and_depth() {
    let scene = echo_scene();
    let root = scene.record("root", &["--deadline", "1h", "--capability", "read-write"]);
    let child = child_of(&scene, &root, &["--deadline", "2h"]);
    let meta = stored(&scene, &child, "meta.json");
    meta.has(json!({"parent": root, "deadline_at_ms": stored(&scene, &root, "meta.json")["deadline_at_ms"]}));
    assert_eq!(meta["options"]["capability"], "read-write");

    acting_as(&scene, &root, &mut scene.spawn("x", &["--capability", "execute"]))
        .complained(1, "not a subset");
    let deepest = child_of(&scene, &child_of(&scene, &child, &[]), &[]);
    acting_as(&scene, &deepest, &mut scene.spawn("x", &[])).complained(1, "depth");
    scene.write("../config/config.toml", "max-depth = 4");
    assert_eq!(
        acting_as(&scene, &deepest, &mut scene.spawn("x", &["--await"])).exited(0).stdout,
        "re: x\n"
    );
}

#[test]
fn hand_written_records_settle_child_first_with_no_provider() {
    let mut scene = Scene::new(steps([]));
    scene.set_env("MOORLINE_API_KEY", "");
    let [parent, child] = ["1", "2"].map(|digit| format!("0123456789abcdef/{}", digit.repeat(32)));
    for (id, parent) in [(&parent, None), (&child, Some(&parent))] {
        let meta = json!({
            "id": id, "parent": parent, "detached": parent.is_none(), "workspace": "/nowhere", "agent_id": "", "prompt": "p",
            "options": {"provider": null, "base_url": null, "model": null, "no_shell": false, "effort": null, "approve": "never",
                        "deadline_ms": null, "tool_budget": null, "token_budget": null},
            "deadline_at_ms": null, "created_ms": 1, "updated_ms": 1, "unknown": [1],
            "pending_terminal": {"state": "succeeded", "result": id},
        });
        fs::create_dir_all(scene.task_folder(id)).unwrap();
        fs::write(scene.task_folder(id).join("meta.json"), meta.to_string()).unwrap();
    }
    let lock = fs::File::create(scene.task_folder(&child).join("attach.lock")).unwrap();
    fs2::FileExt::lock_exclusive(&lock).unwrap();
    scene.json(&["wait", &parent, "--timeout", "1s"], 3);
    assert!(!scene.task_folder(&parent).join("terminal.json").exists());
    fs2::FileExt::unlock(&lock).unwrap();

    scene.json(&["wait", &parent], 0).has(json!({"state": "succeeded", "result": parent}));
    stored(&scene, &child, "terminal.json").has(json!({"state": "succeeded", "result": child}));
}

#[test]
fn the_spawn_tool_rejoins_its_child_after_a_kill() {
    let script = Script::new()
        .rule(
            When::new().user_contains("delegate").step(1),
            call(ToolCall::new("spawn", json!({"prompt": "help"}))),
        )
        .rule(When::new().user_contains("help").step(1), call(shell("echo helped >> log")))
        .rule(When::new().user_contains("help"), Reply::text("child's answer").gated("child"));
    let scene = Scene::new(script.default_reply(Reply::text("done")));
    let task = scene.record("delegate", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    scene.fake.gate("child").reached(1).blocking();
    driver.kill();
    scene.fake.gate("child").open();

    scene.json(&["wait", &task], 0);
    assert_eq!(
        (tool_results(&scene), scene.read("log")),
        (vec!["child's answer".to_owned()], "helped\n".to_owned())
    );
    assert_eq!(scene.json(&["show", &task], 0)["children"].as_array().unwrap().len(), 1);
}

#[test]
fn a_paused_child_pauses_its_parent() {
    let spawn = call(ToolCall::new("spawn", json!({"prompt": "help"})));
    let scene = Scene::new([
        spawn,
        Reply::error(ApiError::status(401)),
        Reply::text("helped"),
        Reply::text("done"),
    ]);
    let task = scene.record("delegate", &[]);
    scene.json(&["wait", &task], 1).has(json!({"state": "paused", "code": "auth"}));
    scene.json(&["wait", &task], 0).has(json!({"result": "done"}));
    assert_eq!(tool_results(&scene), ["helped"]);
}

#[test]
fn a_programs_child_keeps_to_its_parents_rules_and_its_failure_is_told() {
    let scene = crate::rewind::obedient("true");
    let parent = scene.record("go", &["--deny", "Bash(touch *)"]);
    let spawn = |prompt, flags: &[&str]| {
        acting_as(&scene, &parent, scene.spawn(prompt, flags).args(["--await", "--json"]))
    };
    spawn("$touch made", &[]).exited(0);
    assert!(tool_results(&scene)[0].contains("Denied by the rule `Bash(touch *)`"));
    acting_as(&scene, &parent, &mut scene.moorline(&["chat"])).complained(2, "MOORLINE_TASK_ID");
    spawn("$touch free", &["--detached"]).exited(0);
    assert_eq!(crate::rewind::sh(&scene, "ls"), "free\n");

    let failed = spawn("$true", &["--tool-budget", "0"]).object(3).text("task");
    let notices = json!([format!("its child task {failed} failed")]);
    scene.json(&["wait", &parent], 0).has(json!({"notices": notices}));
}
