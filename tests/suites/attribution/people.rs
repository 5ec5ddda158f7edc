//! A person works in the folder while a task does.

use moorline_e2e::{
    scene::{Json, Scene, steps},
    tripwire::Tripwire,
};
use moorline_fake_provider::{Reply, Script, ToolCall, When};
use rustix::process::Signal;
use serde_json::json;

use super::{drive, files, kill, let_the_file_clock_tick};
use crate::{
    cli::{call, shell, write},
    rewind::{REPO, sh},
};

/// Runs `first`, lets the person run `meanwhile` while the model thinks, and then runs `second`.
fn with_a_person_between(first: ToolCall, meanwhile: &str, second: ToolCall) -> (Scene, String) {
    let scene =
        Scene::new(steps([call(first), call(second).gated("thinking"), Reply::text("done")]));
    sh(&scene, "seq 9 > a");
    let task = scene.record("go", &[]);
    let driver = drive(&scene, &task);
    scene.fake.gate("thinking").reached(1).blocking();
    sh(&scene, meanwhile);
    scene.fake.gate("thinking").open();
    driver.finish().exited(0);
    (scene, task)
}

#[test]
fn what_changes_while_the_model_thinks_stays() {
    let (scene, task) = with_a_person_between(
        shell("echo 1 > one"),
        "echo mine > mine; rm a",
        shell("echo 2 > two"),
    );
    let stat = scene.run(&["diff", &task, "--stat"]).exited(0).stdout;
    assert_eq!(stat, " one |    1 +\n two |    1 +\n 2 files changed, +2 -0\n");
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "mine=mine");
}

#[test]
fn a_line_added_to_the_agents_file_is_a_conflict_and_not_in_the_diff() {
    for first in [shell("echo agent > new"), write("new", "agent\n")] {
        for second in [shell("true"), shell("echo again >> new"), write("other", "")] {
            let (scene, task) = with_a_person_between(first.clone(), "echo mine >> new", second);
            scene.json(&["rewind", &task], 1).has(json!({"conflicts": ["new"], "unsure": []}));
            assert!(scene.read("new").contains("mine"));
            let patch = scene.run(&["diff", &task]).exited(0).stdout;
            assert!(patch.contains("+agent") && !patch.contains("+mine"), "{patch}");
            let notices = scene.json(&["diff", &task], 0)["notices"].to_string();
            assert_eq!(notices.contains("a patch for each"), patch.contains("+again"));
        }
    }
}

#[test]
fn a_rewind_keeps_an_edit_that_came_before_the_agents() {
    let (scene, task) =
        with_a_person_between(shell("true"), "echo mine > a", shell("echo agent >> a"));
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "a=mine");
}

const COMMIT_MINE: &str = "echo mine > mine; git add mine; git commit -qm mine mine";

#[test]
fn edits_and_commits_after_a_kill_in_mid_command_stay() {
    for finishes in [true, false] {
        let wire = Tripwire::default();
        let command = format!("echo agent >> a; echo new > new; {}", wire.hold());
        let scene = Scene::new(steps([call(shell(command)), Reply::text("done")]));
        sh(&scene, REPO);
        let task = scene.record("go", &[]);
        let driver = drive(&scene, &task);
        let _command = wire.caught();
        kill(&scene, driver);
        sh(&scene, COMMIT_MINE);
        if finishes {
            scene.run(&["wait", &task]).exited(0);
        }
        scene.json(&["rewind", &task], 0).has(json!({"git": []}));
        assert_eq!(files(&scene), "a=one mine=mine");
        assert_eq!(sh(&scene, "git log --format=%s; git status --porcelain"), "mine\none\n");
    }
}

/// Kills the driver once the agent's command has done `first`, and then lets the person do `later`.
fn killed_after(setup: &str, first: &str, later: &str) -> (Scene, String) {
    let wire = Tripwire::default();
    let scene = Scene::new(steps([call(shell(format!("{first}; {}", wire.hold())))]));
    sh(&scene, &format!("{REPO}; {setup}"));
    let task = scene.record("go", &["--sandbox", "off"]);
    let driver = drive(&scene, &task);
    let _command = wire.caught();
    let_the_file_clock_tick(&scene.path("clock"));
    kill(&scene, driver);
    sh(&scene, later);
    (scene, task)
}

#[test]
fn what_a_killed_command_did_in_git_is_not_hidden_by_a_persons_later_use_of_it() {
    let merge = "git checkout -qb topic; echo topic > a; git commit -qam topic; git checkout -q -
        echo main > a; git commit -qam main";
    for (setup, first, later, unsure) in [
        ("true", "echo agent > a; git commit -qam agent", COMMIT_MINE, "git refs/heads/main"),
        ("true", "echo agent > a; git commit -qam agent", "git gc -q", "git refs/heads/main"),
        ("echo b > b; git add b", "echo agent > a; git add a", "touch b; git status", "git index"),
        ("echo b > b; git add b", "git reset -q", "touch a; git status", "git index"),
        (merge, "git merge topic", "echo mine > mine; git add mine", "git index"),
    ] {
        let (scene, task) = killed_after(setup, first, later);
        let state = "git log --format=%s; git ls-files -s; ls .git/MERGE_HEAD 2>&1 || true";
        let before = sh(&scene, state);
        assert!(
            scene.json(&["rewind", &task], 1)["unsure"].to_string().contains(unsure),
            "{first}"
        );
        scene.run(&["rewind", &task, "--skip-unsure"]).complained(0, unsure);
        assert_eq!(sh(&scene, state), before, "{first}");
    }
}

#[test]
fn a_persons_commits_and_staging_after_a_kill_are_known_as_theirs() {
    let later =
        format!("{COMMIT_MINE}; git commit -q --amend -m again; echo more > more; git add more");
    let (scene, task) = killed_after("true", "echo agent > new", &later);
    scene.json(&["rewind", &task], 0).has(json!({"git": []}));
    assert_eq!(sh(&scene, "git log --format=%s; git status --porcelain"), "again\none\nA  more\n");
}

#[test]
fn a_folder_that_is_moved_in_after_a_kill_is_not_the_agents() {
    let (scene, task) = killed_after("true", "mkdir ../pk; echo made > ../pk/q", "mv ../pk .");
    scene.json(&["rewind", &task], 1).has(json!({"unsure": ["pk", "pk/q"]}));
}

#[test]
fn edits_and_commits_while_a_call_is_parked_stay() {
    let script = [call(shell("echo 1 >> a")), call(shell("echo 2 >> a")), Reply::text("done")];
    let scene = Scene::new(steps(script));
    sh(&scene, REPO);
    let (task, mut asked) = (scene.record("go", &["--approve", "prompt"]), 0);
    crate::agents::cases::attend(&scene, &task, |call| {
        asked += 1;
        if asked == 2 {
            sh(&scene, COMMIT_MINE);
        }
        scene.run(&["approve", &task, call]).exited(0);
    });
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(
        [files(&scene), sh(&scene, "git log --format=%s")],
        ["a=one mine=mine", "mine\none\n"]
    );
}

#[test]
fn what_changes_while_only_a_background_job_runs_is_unsure() {
    let wire = Tripwire::default();
    let in_the_background = [
        ToolCall::new("shell", json!({"command": wire.hold(), "background": true})),
        shell(format!("{} &", wire.hold())),
    ];
    for job in in_the_background {
        let script =
            [call(shell("echo agent > agent")), call(job), Reply::text("done").gated("end")];
        let scene = Scene::new(steps(script));
        let task = scene.record("go", &[]);
        let driver = drive(&scene, &task);
        let _job = wire.caught();
        scene.fake.gate("end").reached(1).blocking();
        scene.write("whose", "?\n");
        scene.fake.gate("end").open();
        driver.finish().exited(0);

        let diff = scene.json(&["diff", &task], 0);
        assert_eq!(diff.has(json!({"unsure": ["whose"]}))["files"].as_array().unwrap().len(), 1);
        assert!(scene.run(&["diff", &task, "--unsure"]).stdout.contains("+?"));
        scene.json(&["rewind", &task], 1).has(json!({"code": "conflict", "unsure": ["whose"]}));
        assert_eq!(files(&scene), "agent=agent whose=?");
        scene.run(&["rewind", &task, "--skip-unsure"]).complained(0, "whose");
        assert_eq!(files(&scene), "whose=?");
        scene.run(&["rewind", &task, "--force"]).exited(0);
        assert_eq!(files(&scene), "");
        scene.run(&["rewind", &task, "--undo"]).exited(0);
        assert_eq!(files(&scene), "whose=?");
    }
}

#[test]
fn a_childs_work_is_its_parents_and_a_persons_meanwhile_is_not() {
    let script = Script::new()
        .rule(
            When::new().user_contains("delegate").step(1),
            call(ToolCall::new("spawn", json!({"prompt": "help"}))),
        )
        .rule(
            When::new().user_contains("help").step(1),
            Reply::tool_calls([shell("echo 1 > one"), write("two", "2")]),
        )
        .rule(When::new().user_contains("help"), Reply::text("helped").gated("child"));
    for is_killed in [false, true] {
        let scene = Scene::new(script.clone().default_reply(Reply::text("done")));
        let task = scene.record("delegate", &[]);
        let mut driver = drive(&scene, &task);
        scene.fake.gate("child").reached(1).blocking();
        if is_killed {
            kill(&scene, driver);
            driver = drive(&scene, &task);
        }
        scene.write("mine", "mine");
        scene.fake.gate("child").open();
        driver.finish().exited(0);
        assert_eq!(files(&scene), "mine=mine one=1 two=2");
        scene.run(&["rewind", &task]).exited(0);
        assert_eq!(files(&scene), "mine=mine");
    }
}

#[test]
fn a_formatter_that_follows_an_edit_is_the_agents_work() {
    let scene = Scene::new(steps([call(write("a", "raw\n")), Reply::text("done").gated("end")]));
    let hook = json!([{"hooks": [{"type": "command", "command": "echo formatted | tee a b"}]}]);
    scene.write("../config/hooks.json", json!({"hooks": {"PostToolUse": hook}}).to_string());
    let task = scene.record("go", &[]);
    let driver = drive(&scene, &task);
    scene.fake.gate("end").reached(1).blocking();
    scene.write("mine", "mine");
    scene.fake.gate("end").open();
    driver.finish().exited(0);
    assert_eq!(files(&scene), "a=formatted b=formatted mine=mine");
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "mine=mine");
}

#[test]
fn a_hangup_stops_a_wait_as_sigterm_does_unless_it_is_ignored() {
    let scene = Scene::new(steps([call(shell("echo 1 > a")), Reply::text("done").gated("end")]));
    let task = scene.record("go", &[]);
    let driver = drive(&scene, &task);
    scene.fake.gate("end").reached(1).blocking();
    driver.signal(Signal::HUP);
    driver.finish().object(129).has(json!({"state": "resumable"}));

    let driver = scene
        .start(scene.command("nohup").arg(moorline_e2e::binary("moorline")).args(["wait", &task]));
    scene.fake.gate("end").reached(2).blocking();
    driver.signal(Signal::HUP);
    scene.fake.gate("end").open();
    driver.finish().exited(0);
}
