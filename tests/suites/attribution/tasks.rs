//! Several tasks share a folder.

use moorline_e2e::{
    scene::{Json, Scene},
    tripwire::Tripwire,
};
use moorline_fake_provider::{FakeProvider, Reply, Script, ToolCall, When};
use serde_json::json;

use super::{drive, files};
use crate::{
    cli::{call, shell, write},
    rewind::{sh, task},
};

/// Task `first` runs its call and then waits for the model; any other runs `second`.
fn two_tasks(first: ToolCall, second: ToolCall) -> Scene {
    let script = Script::new()
        .rule(When::new().user_contains("first").step(1), call(first))
        .rule(When::new().user_contains("first"), Reply::text("done").gated("end"))
        .rule(When::new().step(1), call(second));
    Scene::new(script.default_reply(Reply::text("done")))
}

#[test]
fn another_tasks_work_while_the_model_thinks_stays_and_its_spawn_is_told() {
    for second in [shell("echo b > b"), write("b", "b")] {
        let scene = two_tasks(shell("echo a > a"), second);
        scene.write("sub/keep", "");
        let first = scene.record("first", &[]);
        let driver = drive(&scene, &first);
        scene.fake.gate("end").reached(1).blocking();
        let notices = |flags: &[&str]| {
            scene.finish(scene.spawn("second", flags).arg("--json")).object(0)["notices"]
                .to_string()
        };
        assert!(
            notices(&[]).contains(&format!("another task is running in this folder ({first})"))
        );
        assert!(notices(&["--resumable", "-C", "sub"]).contains("another task"));
        assert!(!notices(&["--resumable", "-C", "../home"]).contains("another task"));
        driver.kill();
        assert!(!notices(&["--resumable"]).contains("another task"));
        scene.run(&["rewind", &first]).exited(0);
        assert_eq!(files(&scene), "b=b sub/keep=");
    }
}

/// Runs `meanwhile` during the first task's command, and returns that task.
fn during_a_command(second: ToolCall, meanwhile: impl FnOnce(&Scene)) -> (Scene, String) {
    let wire = Tripwire::default();
    let scene = two_tasks(shell(format!("echo a > a; {}", wire.hold())), second);
    scene.fake.gate("end").open();
    let first = scene.record("first", &[]);
    let driver = drive(&scene, &first);
    let command = wire.caught();
    meanwhile(&scene);
    command.release();
    driver.finish().exited(0);
    (scene, first)
}

#[test]
fn another_tasks_edit_during_a_command_is_that_tasks() {
    let mut second = String::new();
    let (scene, first) =
        during_a_command(write("d/b", "b"), |scene| second = task(scene, "second", &[]));
    scene.run(&["rewind", &first]).exited(0);
    assert_eq!(files(&scene), "d/b=b");
    scene.run(&["rewind", &second]).exited(0);
    assert_eq!(sh(&scene, "ls -A"), "");
}

#[test]
fn what_changes_while_two_commands_overlap_is_unsure_for_both() {
    let mut second = String::new();
    let (scene, first) =
        during_a_command(shell("echo b > b"), |scene| second = task(scene, "second", &[]));
    for task in [&first, &second] {
        scene.json(&["rewind", task], 1).has(json!({"conflicts": ["b"], "unsure": ["b"]}));
    }
    scene.run(&["rewind", &first, "--skip-unsure"]).exited(0);
    assert_eq!(files(&scene), "b=b");
}

#[test]
fn edits_of_one_file_from_two_processes_all_land() {
    const EDITS: usize = 60;
    let fake = FakeProvider::builder().handler(|request| {
        let conversation = request.conversation();
        let (line, who) = (conversation.step(), conversation.user_text());
        let replace =
            json!({"op": "replace", "path": "f", "old": format!("{who} {line} old"), "new": "new"});
        match line <= EDITS {
            true => call(ToolCall::new("files", json!({"operations": [replace]}))),
            false => Reply::text("done"),
        }
    });
    let scene = Scene::with(fake.expect_no_refusals().start().unwrap());
    sh(&scene, &format!("for who in a b; do seq -f \"$who %g old\" {EDITS}; done > f"));
    let drivers = ["a", "b"].map(|who| {
        // Each with a data folder of its own, as two programs would have.
        scene.start(scene.spawn(who, &[]).env("MOORLINE_DATA_DIR", scene.path(who)))
    });
    drivers.into_iter().for_each(|driver| drop(driver.finish().exited(0)));
    assert_eq!(scene.read("f"), "new\n".repeat(2 * EDITS));
}
