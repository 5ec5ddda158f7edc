//! `diff`, `rewind` and `gc`, through the real binary.

use std::fs;

use moorline_e2e::scene::{Json, Scene, steps};
use moorline_fake_provider::{FakeProvider, Reply};
use serde_json::json;

use crate::cli::{call, shell, write};

/// Maintenance is off because it would go on in the repository after a commit has returned.
pub(crate) const REPO: &str =
    "git init -qb main; git config user.name T; git config user.email t@example.com
    git config maintenance.auto false
    echo one > a; git add .; git commit -qm one";
pub(crate) const TREE: &str =
    "find . -name .git -prune -o -printf '%p %y %m\\n' -type f -exec cat {} + | sort";

/// A model that runs the last line of each prompt that starts with `$` in the shell.
pub(crate) fn obedient(setup: &str) -> Scene {
    let fake = FakeProvider::builder().handler(|request| {
        let conversation = request.conversation();
        let text = conversation.user_text();
        match text.lines().find_map(|line| line.strip_prefix('$')) {
            Some(command) if conversation.step() == 1 => call(shell(command)),
            _ => Reply::text("done"),
        }
    });
    let scene = Scene::with(fake.expect_no_refusals().start().unwrap());
    sh(&scene, setup);
    scene
}

pub(crate) fn sh(scene: &Scene, script: &str) -> String {
    scene.finish(scene.command("sh").args(["-ec", script])).exited(0).stdout
}

pub(crate) fn task(scene: &Scene, prompt: &str, flags: &[&str]) -> String {
    scene.finish(scene.spawn(prompt, flags).arg("--json")).object(0).text("task")
}

pub(crate) fn last_prompt(scene: &Scene) -> String {
    scene.fake.model_requests().last().unwrap().conversation().user_text().to_string()
}

#[test]
fn work_that_was_stashed_during_a_rewind_can_still_be_rewound() {
    let scene = obedient(REPO);
    let before = scene.read("a");
    let task = task(&scene, "$echo agent > a", &[]);
    sh(&scene, "git stash -q");
    let report = scene.json(&["rewind", &task], 0);
    assert!(report.has(json!({"paths": []})).to_string().contains("as before already: a."));
    sh(&scene, "git stash pop -q");
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(scene.read("a"), before);
}

#[test]
fn files_and_commits_go_back_and_come_again() {
    let scene =
        obedient(&format!("{REPO}; echo '*.log' > .gitignore; echo y | tee x.log untouched.log"));
    let state =
        || sh(&scene, &format!("{TREE}; git for-each-ref; git status --porcelain; git stash list"));
    let before = state();
    let task = task(
        &scene,
        "$ echo y > x.log; echo two > a; mkdir d; echo new > d/b; git add .; git commit -qm two",
        &[],
    );
    let after = state();
    let planned = scene.json(&["rewind", &task, "--dry-run"], 0);
    planned.has(json!({"git": ["refs/heads/main", "index"], "skipped": [{"path": "x.log", "reason": "ignored"}]}));
    assert_eq!(state(), after);
    let shown = scene.run(&["rewind", &task]).exited(0).stdout;
    assert!(shown.starts_with("modified  a\ndeleted   d\ndeleted   d/b\n"), "{shown}");
    assert_eq!(state(), before);
    assert!(scene.run(&["rewind", &task]).exited(0).stdout.ends_with("nothing to put back\n"));
    scene.run(&["rewind", &task, "--undo"]).exited(0);
    assert_eq!(state(), after);
    scene.run(&["rewind", &task, "--undo"]).complained(1, "no rewind to undo");
}

#[test]
fn the_diff_is_a_patch_a_summary_or_coloured() {
    let scene = obedient(r"printf 'one\r\n' > a; cp -a . ../copy");
    let task = task(&scene, r"$ printf 'two\r\n' > a; printf '\0' > bin", &[]);
    scene.write("../patch", scene.run(&["diff", &task]).exited(0).stdout);
    assert_eq!(sh(&scene, "cd ../copy; git apply ../patch; cat a bin"), "two\r\n\0");
    let stat = scene.run(&["diff", &task, "--stat"]).exited(0).stdout;
    assert_eq!(stat, " a   |    2 +-\n bin |  bin created\n 2 files changed, +1 -1\n");
    let coloured = scene.finish(scene.moorline(&["diff", &task]).env("CLICOLOR_FORCE", "1")).stdout;
    assert!(coloured.contains("\x1b[32m+two"), "{coloured}");
    scene.json(&["diff", &task], 0)["files"][1].has(json!({"path": "bin", "change": "created"}));
}

#[test]
fn a_conflict_is_listed_and_changes_nothing_unless_forced() {
    let scene = obedient("echo 0 | tee a b");
    let task = task(&scene, "$ echo 1 | tee a b", &[]);
    scene.write("b", "mine\n");
    scene.run(&["rewind", &task]).complained(1, "\n  b\n");
    scene.json(&["rewind", &task], 1).has(json!({"code": "conflict", "conflicts": ["b"]}));
    assert_eq!(sh(&scene, "cat a b"), "1\nmine\n");
    scene.json(&["rewind", &task, "--force"], 0).has(json!({"forced": ["b"]}));
    assert_eq!(sh(&scene, "cat a b"), "0\n0\n");
}

#[test]
fn later_turns_can_be_rewound_alone() {
    let scene = obedient("");
    let task = scene.record("$ echo 1 >> a", &[]);
    scene.run(&["send", &task, "$ echo 2 >> a"]).exited(0);
    scene.run(&["wait", &task]).exited(0);
    scene.run(&["rewind", &task, "--to-turn", "3"]).complained(2, "no turn 3");
    scene.run(&["rewind", &task, "--to-turn", "2"]).exited(0);
    assert_eq!(scene.read("a"), "1\n");
}

#[test]
fn a_running_task_cannot_be_rewound_but_a_killed_one_can() {
    let scene = Scene::new(steps([call(write("a", "new")), Reply::text("done").gated("end")]));
    let task = scene.record("edit", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    scene.fake.gate("end").reached(1).blocking();
    scene.json(&["rewind", &task, "--force"], 1).has(json!({"code": "running"}));
    assert!(scene.run(&["diff", &task]).exited(0).stdout.contains("+new"));
    driver.kill();
    scene.write("mine", "mine");
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(sh(&scene, "ls -A"), "mine\n");
}

#[test]
fn a_continuation_hears_of_each_rewind_once() {
    let scene = obedient("");
    let first = task(&scene, "$ echo 1 > made", &[]);
    scene.run(&["rewind", &first]).exited(0);
    let second = task(&scene, "go on", &["--continue", &first]);
    assert!(last_prompt(&scene).contains(r#""made" (deleted)"#), "{}", last_prompt(&scene));
    scene.run(&["rewind", &first, "--undo"]).exited(0);
    task(&scene, "go on", &["--continue", &second]);
    let prompt = last_prompt(&scene);
    assert!(prompt.contains(r#""made" (created)"#) && !prompt.contains("deleted"), "{prompt}");
}

#[test]
fn a_turn_with_no_effects_leaves_no_checkpoint() {
    let scene = obedient("echo 0 > a");
    let task = task(&scene, "hello", &[]);
    scene.json(&["diff", &task], 0).has(json!({"files": []}));
    scene.json(&["rewind", &task], 0).has(json!({"paths": []}));
    assert!(!scene.path("data/checkpoints").exists());
}

#[test]
fn gc_deletes_old_tasks_but_not_a_conversation_that_goes_on() {
    let scene = obedient("echo 0 > a");
    let old = task(&scene, "$ seq 9999 > big", &[]);
    fs::remove_file(scene.path("work/big")).unwrap();
    let continued = task(&scene, "$ echo 1 > a", &[]);
    let next = scene.record("go on", &["--continue", &continued]);
    scene.json(&["gc", "--dry-run", "--older-than", "0s"], 0).has(json!({"tasks": [old]}));
    scene.json(&["gc"], 0).has(json!({"tasks": []}));
    let collected = scene.json(&["gc", "--older-than", "0s"], 0);
    assert!(collected.has(json!({"tasks": [old]}))["bytes"].as_u64().unwrap() > 10_000);
    scene.run(&["diff", &old]).exited(1);
    scene.run(&["wait", &next]).exited(0);
    scene.run(&["rewind", &continued]).exited(0);
    assert_eq!(scene.read("a"), "0\n");
}

#[test]
fn the_demo_shows_a_diff_and_takes_its_landings_back() {
    let shown = Scene::new(steps([])).run(&["demo"]).exited(0).stdout;
    assert!(shown.contains("+echo $(($1 + $2))") && shown.ends_with("as it was.\n"), "{shown}");
}

#[test]
fn a_pipe_or_a_device_in_the_repository_costs_only_its_git_state() {
    let pipes = ["index", "config", "packed-refs", "refs/heads/main", "info/attributes"];
    let pipes =
        pipes.map(|name| format!("mkdir -p .git/info; rm -f .git/{name}; mkfifo .git/{name}"));
    let links =
        ["ln -sf /dev/zero .git/index", "for n in 1 2 3 4; do ln -s . .git/refs/heads/$n; done"];
    for hazard in pipes.into_iter().chain(links.map(String::from)) {
        let scene = obedient(&format!("{REPO}; {hazard}"));
        let ended = scene
            .finish(&mut scene.spawn("$ echo two > a", &["--json", "--timeout", "1m"]))
            .object(0);
        assert!(ended["notices"].to_string().contains("only the files"), "{hazard}: {ended}");
        scene.run(&["rewind", &ended.text("task")]).exited(0);
        assert_eq!(scene.read("a"), "one\n");
        scene.run(&["diff", &ended.text("task")]).complained(0, "--undo");
    }
}

#[test]
fn a_huge_file_that_git_never_reads_costs_nothing() {
    let scene = obedient(&format!("{REPO}; truncate -s 2G .git/backup.bundle"));
    let task = task(&scene, "$ echo two > a; git commit -qam two", &[]);
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(sh(&scene, "git log --format=%s"), "one\n");
}

#[test]
fn a_subfolder_of_an_unreadable_repository_gets_the_notice() {
    let scene = obedient(&format!("{REPO}; mkdir sub; rm .git/index; mkfifo .git/index"));
    let ended = scene.finish(&mut scene.spawn("$ echo b > b", &["--json", "-C", "sub"])).object(0);
    assert!(ended["notices"].to_string().contains("only the files"), "{ended}");
}

#[test]
fn an_empty_diff_offers_no_undo_of_a_rewind_that_was_undone() {
    let scene = obedient("true");
    let task = scene.record("$ echo b > b", &[]);
    scene.run(&["send", &task, "$ rm b"]).exited(0);
    scene.run(&["wait", &task]).exited(0);
    scene.run(&["rewind", &task, "--to-turn", "2"]).exited(0);
    scene.run(&["rewind", &task, "--undo"]).exited(0);
    scene.run(&["diff", &task]).complained(0, "no files changed");
}
