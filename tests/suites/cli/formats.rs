//! What an earlier release stored still opens. A fixture is never edited; a new format gets a new one.

use std::{path::Path, time::Duration};

use moorline_e2e::{
    scene::{Json, Scene},
    served::{Served, message, reply_text, say},
};
use moorline_fake_provider::{FakeProvider, Reply, Wire};
use moorline_workspace::{Trust, TrustStore};
use serde_json::{Value, json};

use super::tool_results;

/// It ran one turn, and was killed in the first of two calls of its second.
const FORMAT_1_TASK: &str = "c149219573bf2cd3/a4cff4da139b12cbc5d938c6fcc3eba3";

#[test]
fn a_task_of_format_1_resumes_and_rewinds() {
    let mut scene = Scene::new([Reply::text("second answer")]);
    scene.set_env("MOORLINE_BASE_URL", scene.fake.url());
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-1.tar.gz");
    scene.finish(scene.command("tar").args(["-C", "..", "-xzf"]).arg(archive)).exited(0);

    scene.json(&["wait", FORMAT_1_TASK, "-C", "."], 0).has(json!({"result": "second answer"}));
    assert_eq!(scene.read("log"), "zero\none\ntwo\nthree\n");
    assert!(tool_results(&scene)[1].contains("interrupted"));
    scene.json(&["inbox", FORMAT_1_TASK], 0)["messages"][0]
        .has(json!({"text": "a second message", "state": "succeeded"}));

    scene.json(&["rewind", FORMAT_1_TASK], 0);
    assert_eq!(scene.read("log"), "zero\n");
}

/// What the release of format 1 stored, with a model that answers `re: TEXT`.
pub(crate) fn format_1() -> (Scene, Value) {
    Scene::stored_by_format(1, super::echo())
}

/// The task's first call has run and its second waits for approval, with a message queued.
pub(crate) fn finish_parked(scene: &Scene, task: &str) {
    let call = scene.json(&["show", task], 0)["pending_approvals"][0].text("id");
    scene.json(&["approve", task, &call], 0);
    scene.json(&["wait", task, "-C", "."], 0).has(json!({"result": "re: a queued message"}));
    assert_eq!(scene.read("parked"), "first\nsecond\n");
    scene.json(&["rewind", task], 0);
    assert!(!scene.workspace().join("parked").exists());
}

/// The context has had an upload and a compaction, and the memory has one value.
pub(crate) fn go_on_serving(scene: &Scene, last_task: &str) {
    let server = Served::start(scene, &[]);
    let resent = message("c", "m2", json!([{"kind": "text", "text": "I like teal"}]));
    assert_eq!(server.result("message/send", resent)["id"], last_task);
    assert_eq!(reply_text(&server.result("message/send", say("c", "and now?"))), "re: and now?");
    let request = scene.fake.model_requests().pop().unwrap().json().to_string();
    for (said, is_live) in
        [("SUMMARY: a file", true), ("I like teal", true), ("Noted.", true), ("Got it.", false)]
    {
        assert_eq!(request.contains(said), is_live, "{said} in {request}");
    }
    assert_eq!(scene.read(".moorline/uploads/bd256dd9e6314a2bd81e0428/notes.txt"), "an upload");
    let recalled = server.tool("recall_memory", json!({"key": "colour"}));
    assert_eq!(recalled["result"]["content"][0]["text"], "teal");
}

#[test]
fn a_rewind_of_format_1_is_undone_and_made_again() {
    let (scene, tasks) = format_1();
    let task = tasks.text("rewound");
    let state = || crate::rewind::sh(&scene, "git log --format=%s; find . -name new; cat file");
    assert_eq!(state(), "one\none\n");
    scene.json(&["rewind", &task, "--undo"], 0);
    assert_eq!(state(), "two\none\n./new\none\ntwo\n");
    assert!(scene.run(&["diff", &task]).exited(0).stdout.contains("+two"));
    scene.json(&["rewind", &task], 0);
    assert_eq!(state(), "one\none\n");

    scene.json(&["spawn", "again", "--continue", &task], 0);
    assert!(scene.fake.model_requests()[0].json().to_string().contains("edit and commit"));
}

#[test]
fn a_parked_approval_of_format_1_is_answered_and_runs_once() {
    let (scene, tasks) = format_1();
    finish_parked(&scene, &tasks.text("parked"));
}

#[test]
fn a_served_context_and_memory_of_format_1_go_on_and_can_be_collected() {
    let (scene, tasks) = format_1();
    go_on_serving(&scene, &tasks.text("served"));
    assert_eq!(scene.json(&["doctor"], 0)["damaged"], json!([]));
    assert_eq!(scene.json(&["gc", "--older-than", "0s"], 0)["tasks"].as_array().unwrap().len(), 5);
    let key = tasks.text("served")[..16].to_owned();
    assert_eq!(
        scene.path("data/workspaces").join(key).join("contexts").read_dir().unwrap().count(),
        0
    );
}

#[test]
fn a_grant_and_a_sign_in_of_format_1_still_hold() {
    let fake = FakeProvider::start([Reply::text("signed in")]).unwrap();
    // The stored refresh token is the first that a fake issues.
    fake.issue_codex_tokens(Duration::from_secs(3600));
    let (mut scene, _) = Scene::stored_by_format(1, fake);
    let grants = TrustStore::new(scene.path("data/trust"));
    assert_eq!(grants.status(&scene.workspace()), Trust::Trusted);

    scene.set_env("MOORLINE_API_KEY", "");
    scene.set_env("MOORLINE_CODEX_AUTH_URL", scene.fake.url());
    let base_url = scene.fake.base_url(Wire::Codex);
    let spawn = ["spawn", "go", "--provider", "codex", "--model", "m", "--base-url", &base_url];
    scene.json(&spawn, 0).has(json!({"result": "signed in"}));
}
