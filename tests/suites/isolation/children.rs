//! Children of the `spawn` tool, in folders of their own.

use moorline_e2e::scene::{Json, Scene};
use moorline_fake_provider::{FakeProvider, Reply, ToolCall};
use serde_json::{Value, json};

use crate::{
    cli::{call, shell, tool_results},
    rewind::{REPO, sh},
};

/// The parent asks for these children in one reply. Each runs its prompt in the shell, and waits at a gate to answer.
pub(crate) fn family(children: Vec<Value>) -> Scene {
    let fake = FakeProvider::builder().handler(move |request| {
        let conversation = request.conversation();
        match (conversation.user_text().strip_prefix('$'), conversation.step()) {
            (None, 1) => {
                Reply::tool_calls(children.iter().map(|it| ToolCall::new("spawn", it.clone())))
            }
            (None, _) => Reply::text("all done"),
            (Some(command), 1) if !command.is_empty() => call(shell(command)),
            (Some(_), _) => Reply::text("child done").gated("answer"),
        }
    });
    let scene = Scene::with(fake.expect_no_refusals().start().unwrap());
    sh(&scene, REPO);
    scene
}

pub(crate) fn isolating(command: &str) -> Value {
    json!({"prompt": format!("${command}"), "isolate": true})
}

#[test]
fn isolated_and_read_only_children_run_side_by_side_up_to_the_limit() {
    let readers = (0..3).map(|_| json!({"prompt": "$", "capability": "read-only"}));
    let scene =
        family((0..7).map(|n| isolating(&format!("echo {n} > f{n}"))).chain(readers).collect());
    let running = scene.start(scene.spawn("split the work", &[]).arg("--json"));
    scene.fake.gate("answer").reached(8).blocking();
    assert_eq!(
        (scene.json(&["list"], 0)["tasks"].as_array().unwrap().len(), sh(&scene, "ls")),
        (9, "a\n".into())
    );
    scene.fake.gate("answer").open();
    let parent = running.finish().object(0).text("task");
    assert_eq!(sh(&scene, "cat f*"), "0\n1\n2\n3\n4\n5\n6\n");
    assert_eq!(
        tool_results(&scene)[3],
        "child done\n\n[The child's changes are now in your folder: f3]"
    );
    assert!(
        sh(&scene, "find ../data/folders -name a").lines().count() < 7,
        "their folders pile up"
    );

    scene.json(&["rewind", &parent], 0);
    assert_eq!(sh(&scene, "ls"), "a\n");
}

#[test]
fn a_conflict_is_told_to_an_isolated_parent_and_the_user_sees_nothing_until_it_lands() {
    let scene = family(vec![
        isolating("echo 1 > a; git commit -qam 1"),
        isolating("echo 2 > a"),
        json!({"prompt": "$cp a copy"}),
    ]);
    let running = scene.start(scene.spawn("split the work", &["--isolate"]).arg("--json"));
    scene.fake.gate("answer").reached(2).blocking();
    scene.fake.gate("answer").open();
    let parent = running.finish().object(0).text("task");
    let told = tool_results(&scene);
    let loser = told
        .iter()
        .position(|text| text.contains("they conflict") && text.contains("in a."))
        .unwrap();
    assert_eq!(sh(&scene, "git status --porcelain"), "");
    scene.json(&["land", &parent], 0);
    assert_eq!(sh(&scene, "cat a copy"), ["2\n2\n", "1\n1\n"][loser]);
}

#[test]
fn a_child_that_fails_lands_nothing() {
    let scene = family(vec![isolating("echo x > x")]);
    let running = scene.start(&mut scene.spawn("split the work", &[]));
    scene.fake.gate("answer").reached(1).blocking();
    let child = scene.json(&["list"], 0)["tasks"][0].text("task");
    scene.json(&["cancel", &child], 0);
    running.finish().exited(0);
    assert!(tool_results(&scene)[0].ends_with("it did not succeed."), "{:?}", tool_results(&scene));
    assert_eq!(sh(&scene, "ls"), "a\n");
    let landed = scene.json(&["land", &child], 0);
    assert!(
        landed["notices"][0].as_str().unwrap().contains("ended as cancelled")
            && scene.read("x") == "x\n"
    );
}

#[test]
fn a_rewind_takes_no_files_from_under_a_later_task_in_the_same_folder() {
    let scene = family(Vec::new());
    scene.fake.gate("answer").open();
    let first = super::isolated(&scene, "echo x > x", &[]);
    scene.fake.gate("answer").close();
    let later = scene.record("$", &["--continue", &first]);
    let running = scene.start(&mut scene.moorline(&["wait", &later]));
    scene.fake.gate("answer").reached(2).blocking();
    scene.run(&["rewind", &first]).complained(1, &later);
    scene.fake.gate("answer").open();
    running.finish().exited(0);
    scene.json(&["rewind", &first], 0);
}
