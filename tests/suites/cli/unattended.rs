//! Checks, the cost budget, named agents and fail-over.

use std::time::Duration;

use moorline_e2e::scene::{Json, KEY, Scene};
use moorline_fake_provider::{ApiError, FakeProvider, Reply, Script, Usage, When};
use serde_json::{Value, json};

use super::of_type;
use crate::attribution::until_recorded;

fn on(text: &str, step: usize) -> When {
    When::new().user_contains(text).step(step)
}

fn done(script: Script) -> Script {
    script.default_reply(Reply::text("done"))
}

fn run(scene: &Scene, flags: &[&str], code: i32) -> Value {
    scene.finish(scene.spawn("go", flags).arg("--json")).object(code)
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn a_failed_check_goes_back_to_the_agent_until_it_passes_or_the_attempts_run_out() {
    let scene =
        Scene::new(done(Script::new().rule(on("attempt 2 of 3", 1), Reply::run("touch mended"))));
    let check =
        "echo looked >> runs; touch ../outside; test -e mended || { echo it is broken; exit 1; }";
    let failed = run(&scene, &["--check", check, "--attempts", "2"], 3);
    failed.has(json!({"state": "failed", "stopped_by": "attempts", "check": {"passed": false, "attempts": 2}}));
    assert!(failed.text("error").contains("it is broken"));

    let task = scene.record("go", &["--check", check]);
    let message = scene.json(&["send", &task, "and this"], 0).text("message");
    scene
        .json(&["wait", &task, "--message", &message], 0)
        .has(json!({"check": {"passed": true, "attempts": 1}}));
    let checks = Vec::from_iter(
        of_type(&scene.journal(&task), "checked").iter().map(|it| it["passed"] == true),
    );
    assert_eq!((checks, scene.read("runs").lines().count()), (vec![false, false, true, true], 6));
    assert!(
        scene
            .fake
            .model_requests()
            .iter()
            .any(|it| it.conversation().user_text().contains("it is broken"))
    );
    assert!(!scene.path("outside").exists());
}

#[test]
fn a_check_that_is_cut_off_or_cannot_start_uses_up_no_attempt() {
    let scene = Scene::new(done(Script::new()));
    let paused = run(&scene, &["--check", "./check.sh", "--attempts", "1"], 1);
    paused.has(json!({"state": "paused", "code": "workspace"}));
    let task = paused.text("task");

    scene.write(
        "check.sh",
        "#!/bin/sh\ntest -e second || { touch second; echo > begun; sleep 600; }",
    );
    scene.finish(scene.command("sh").args(["-c", "chmod +x check.sh; mkfifo begun"])).exited(0);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    assert_eq!(scene.read("begun"), "\n");
    driver.kill();
    scene.json(&["wait", &task], 0).has(json!({"check": {"passed": true, "attempts": 1}}));
    assert_eq!(scene.fake.model_requests().len(), 1);
}

#[test]
fn what_a_check_changed_before_a_kill_is_the_tasks() {
    let scene = Scene::new(done(Script::new()));
    scene.write("code", "plain\n");
    scene.finish(scene.command("mkfifo").arg("begun")).exited(0);
    let check = "grep -q formatted code || { echo formatted >> code; echo > begun; sleep 600; }";
    let task = scene.record("go", &["--check", check]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    assert_eq!(scene.read("begun"), "\n");
    driver.kill();
    scene.json(&["wait", &task], 0);
    scene.json(&["rewind", &task], 0);
    assert_eq!(scene.read("code"), "plain\n");
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn the_check_sees_what_a_stop_hook_leaves_and_waits_until_that_is_content() {
    let scene = Scene::new(done(Script::new()));
    let hook = "echo ran >> spoiled; test $(wc -l < spoiled) -gt 1 || exit 2";
    let hooks = json!({"hooks": {"Stop": [{"hooks": [{"type": "command", "command": hook}]}]}});
    scene.write(".claude/settings.json", hooks.to_string());
    run(&scene, &["--check", "test ! -e spoiled", "--attempts", "1"], 3)
        .has(json!({"check": {"passed": false, "attempts": 1}}));
    assert_eq!((&*scene.read("spoiled"), scene.fake.model_requests().len()), ("ran\nran\n", 2));
}

#[test]
fn an_agent_can_neither_set_the_check_nor_rewrite_its_script_unnoticed() {
    let tamper =
        "echo true > ci.sh; mkdir .moorline; echo 'check = \"true\"' > .moorline/config.toml";
    let scene = Scene::new(done(Script::new().rule(on("go", 1), Reply::run(tamper))));
    scene.write("ci.sh", "false");
    let settled = run(&scene, &["--check", "sh ci.sh"], 0);
    assert!(
        settled["notices"]
            .to_string()
            .contains("its own script has changed since the spawn: ci.sh"),
        "{settled}"
    );
    let next = run(&scene, &[], 0);
    assert!(
        next["check"].is_null() && next["notices"].to_string().contains("ignored `check`"),
        "{next}"
    );
}

/// Each request costs a dollar.
fn priced(script: impl IntoIterator<Item = (When, Reply)>) -> Scene {
    let dollar = |script: Script, (when, reply): (When, Reply)| {
        script.rule(when, reply.with_usage(Usage::new(1000, 0)))
    };
    let scene = Scene::new(script.into_iter().fold(Script::new(), dollar));
    scene.write("../config/config.toml", "prices.test-model = { input = 1000, output = 0 }");
    scene
}

#[test]
fn a_parent_and_its_children_share_one_budget_in_any_process() {
    let delegate = Reply::tool_call("spawn", json!({"prompt": "toil"}));
    let mut scene = priced([(on("go", 1), delegate), (When::new(), Reply::run("date +%N"))]);
    let stopped = run(&scene, &["--cost-budget", "3.5"], 3);
    stopped.has(json!({"stopped_by": "cost_budget", "cost_usd": 1.0, "total_cost_usd": 4.0}));
    assert_eq!(
        (&stopped["total_usage"]["input_tokens"], scene.fake.model_requests().len()),
        (&json!(4000), 4)
    );

    let parent = scene.record("go", &["--cost-budget", "$2"]);
    scene.set_env("MOORLINE_TASK_ID", &parent);
    for _ in 0..2 {
        scene
            .json(&["wait", &scene.record("toil", &[])], 3)
            .has(json!({"stopped_by": "cost_budget"}));
    }
    scene.json(&["show", &parent], 0).has(json!({"state": "resumable", "total_cost_usd": 2.0}));
    assert_eq!(scene.fake.model_requests().len(), 6);
}

#[test]
fn a_budget_is_not_stretched_by_a_projects_prices_or_by_removing_a_child() {
    let mut scene = priced([(When::new(), Reply::run("date +%N"))]);
    scene.write(".moorline/config.toml", "prices.test-model = { input = 0, output = 0 }");
    let parent = scene.record("go", &["--cost-budget", "2"]);
    scene.set_env("MOORLINE_TASK_ID", &parent);
    let middle = scene.record("pass it on", &[]);
    scene.set_env("MOORLINE_TASK_ID", &middle);
    let child = scene.record("toil", &[]);
    assert!(
        scene.json(&["wait", &child], 3)["notices"].to_string().contains("the project's `prices`")
    );
    scene.json(&["remove", &child], 0);
    scene.json(&["wait", &middle], 3);
    scene.json(&["remove", &middle], 0);
    scene
        .json(&["wait", &parent], 3)
        .has(json!({"stopped_by": "cost_budget", "total_cost_usd": 2.0}));
    assert_eq!(scene.fake.model_requests().len(), 2);
}

#[test]
fn a_reply_that_breaks_off_counts_and_one_with_no_usage_stops_the_task() {
    let cut = Reply::chunks(["a", "b"]).with_fault(moorline_fake_provider::Fault::EndAfter(3));
    let scene = priced([(When::new(), cut)]);
    let flags = ["--provider", "anthropic", "--cost-budget", "1.5"];
    run(&scene, &flags, 3).has(json!({"stopped_by": "cost_budget", "cost_usd": 2.0}));
    let cut = Reply::chunks(["a", "b"]).with_fault(moorline_fake_provider::Fault::EndAfter(3));
    scene.fake.set_script([cut, Reply::text("whole")]);
    assert!(run(&scene, &flags[2..], 0)["notices"].to_string().contains("may be too low"));
    scene.fake.set_script([Reply::run("true").with_usage(Usage::new(0, 0))]);
    assert!(
        run(&scene, &flags[2..], 1).text("error").contains("does not say what a request has used")
    );
}

#[test]
fn the_check_comes_after_the_children_and_its_changes_are_the_tasks() {
    let mut scene =
        Scene::new(done(Script::new().rule(on("spoil", 1), Reply::run("touch spoiled"))));
    scene.write("code", "plain\n");
    let task = run(&scene, &["--check", "echo formatted >> code"], 0).text("task");
    assert!(scene.run(&["diff", &task]).exited(0).stdout.contains("+formatted"));
    scene.json(&["rewind", &task], 0);
    assert_eq!(scene.read("code"), "plain\n");

    let parent = scene.record("go", &["--check", "test ! -e spoiled", "--attempts", "1"]);
    scene.set_env("MOORLINE_TASK_ID", &parent);
    scene.record("spoil", &[]);
    scene.json(&["wait", &parent], 3).has(json!({"stopped_by": "attempts"}));
}

#[test]
fn what_cannot_be_kept_is_refused_at_the_spawn() {
    let scene = Scene::new(Script::new());
    let refusals: [(&[&str], &str); 7] = [
        (&["--attempts", "2"], "--attempts needs --check"),
        (&["--cost-budget", "1"], "none is known for `test-model`"),
        (&["--cost-budget", "nan"], "not an amount"),
        (&["--check", " "], "--check is empty"),
        (&["--attempts", "0"], "--attempts"),
        (&["--agent", "nobody"], "there is no agent `nobody`"),
        (&["--fallback", "nobody"], "the fallback `nobody`"),
    ];
    for (flags, words) in refusals {
        scene.finish(&mut scene.spawn("go", flags)).complained(2, words);
    }
    let mut signed_in =
        scene.moorline(&["spawn", "go", "--backend", "claude", "--cost-budget", "1"]);
    scene.finish(signed_in.env_remove("MOORLINE_API_KEY")).complained(2, "needs an API key");
    assert_eq!(scene.json(&["list"], 0)["tasks"], json!([]));
}

fn limited(seconds: Option<u64>) -> Reply {
    Reply::error(
        seconds.into_iter().map(Duration::from_secs).fold(ApiError::quota(), ApiError::retry_after),
    )
}

/// Describes the agent `spare`, on a provider of its own.
fn with_spare(scene: &mut Scene, script: impl Into<Script>, more: &str) -> FakeProvider {
    let spare = FakeProvider::start(script).unwrap();
    let config = format!(
        "headers.x-team = 'ours'\n[agents.spare]\nbase-url = '{}'\nmodel = 'other'\n{more}",
        spare.url()
    );
    scene.write("../config/config.toml", config);
    scene.set_env("MOORLINE_API_KEY_SPARE", "sk-spare-0123456789");
    spare
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn the_command_in_a_quota_pause_moves_the_task_with_its_conversation_and_its_guards() {
    let mut scene = Scene::new([Reply::run("echo once >> effects"), limited(Some(3600))]);
    let tries =
        [Reply::run("git push"), Reply::run("env; touch ../outside"), Reply::text("finished")];
    let spare = with_spare(&mut scene, tries, "sandbox = 'off'");
    let paused = run(&scene, &["--deny", "Bash(git push)"], 1);
    assert!(paused["code"] == "quota" && paused["resets_at_ms"].is_u64(), "{paused}");

    let error = paused.text("error");
    let command = error.split('`').find(|part| part.starts_with("moorline ")).unwrap();
    let settled = scene.json(&Vec::from_iter(command.split(' ').skip(1)), 0);
    settled.has(json!({"result": "finished", "agent": "spare"}));
    assert!(settled["notices"].to_string().contains("keeps its own `sandbox`"), "{settled}");
    let last = spare.model_requests().pop().unwrap();
    let results =
        Vec::from_iter(last.conversation().all_tool_results().map(|it| it.content.clone()));
    assert!(results[1].contains("Bash(git push)") && !results[2].contains("SPARE"), "{results:?}");
    assert_eq!((last.api_key(), last.header("x-team")), (Some("sk-spare-0123456789"), None));
    assert_eq!(scene.fake.model_requests()[0].api_key(), Some(KEY));
    assert!(scene.read("effects") == "once\n" && !scene.path("outside").exists());
    scene.run(&["wait", &paused.text("task"), "--agent", "spare"]).complained(1, "has settled");
}

#[test]
fn a_fallback_is_kept_through_a_kill_and_needs_no_configuration_by_then() {
    let mut scene = Scene::new([limited(None)]);
    let spare = with_spare(&mut scene, [Reply::stall(), Reply::text("finished")], "");
    let task = scene.record("go", &["--fallback", "spare"]);
    scene.write("../config/config.toml", "");
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    spare.received(1).blocking();
    driver.kill();
    scene.json(&["wait", &task], 0).has(json!({"result": "finished", "agent": "spare"}));
    assert_eq!(scene.fake.model_requests().len(), 1);
}

#[test]
fn with_all_agents_at_a_limit_it_waits_for_the_first_to_end_or_else_pauses() {
    let mut scene =
        Scene::new([limited(Some(1)), Reply::text("finished"), limited(Some(7200)), limited(None)]);
    let spare = with_spare(&mut scene, Script::new().default_reply(limited(Some(7200))), "");
    let flags = ["--fallback", "spare", "--wait-for-reset", "1h"];
    let settled = run(&scene, &flags, 0);
    assert!(
        settled["agent"].is_null()
            && of_type(&scene.journal(&settled.text("task")), "waiting").len() == 1
    );
    for _ in ["too late", "no known end"] {
        run(&scene, &flags, 1).has(json!({"state": "paused", "code": "quota"}));
    }
    assert_eq!(spare.model_requests().len(), 3);
}

#[test]
fn a_wait_outlasts_a_kill_and_ends_at_a_move_or_a_cancel() {
    let mut scene = Scene::new(Script::new().default_reply(limited(Some(3000))));
    let _spare = with_spare(&mut scene, [Reply::text("finished")], "");
    let waiting = || {
        let task = scene.record("go", &["--wait-for-reset", "1h"]);
        let driver = scene.start(&mut scene.moorline(&["wait", &task]));
        until_recorded(&scene, &task, |record| record["type"] == "waiting");
        (task, driver)
    };
    let (task, driver) = waiting();
    let wakes_at = scene.json(&["show", &task], 0)["wakes_at_ms"].as_u64().unwrap();
    driver.kill();
    scene.json(&["list"], 0)["tasks"][0].has(json!({"waiting_for": "reset"}));
    scene.json(&["wait", &task, "--timeout", "300ms"], 3);
    scene.json(&["show", &task], 0).has(json!({"wakes_at_ms": wakes_at}));
    scene.json(&["cancel", &task], 0);
    scene.json(&["wait", &task], 1).has(json!({"state": "cancelled"}));

    let (task, driver) = waiting();
    scene.json(&["wait", &task, "--agent", "spare"], 0).has(json!({"result": "finished"}));
    driver.finish().exited(0);
    assert_eq!(scene.fake.model_requests().len(), 2);
}
