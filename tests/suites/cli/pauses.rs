//! Trouble in the surroundings pauses a task, and it finishes once that is mended.

use std::fs;

use moorline_e2e::{
    binary,
    scene::{Json, Scene, steps},
};
use moorline_fake_provider::{ApiError, FakeProvider, Reply, Script, Wire};
use serde_json::{Value, json};

use super::{call, shell};

#[track_caller]
fn assert_paused(scene: &Scene, task: &str, found: &Value, code: &str) {
    found.has(json!({"task": task, "state": "paused", "code": code, "next": format!("moorline wait {task}")}));
    assert!(!scene.task_folder(task).join("terminal.json").exists());
}

#[test]
fn a_bad_key() {
    let script = Script::new().default_reply(Reply::text("done"));
    let mut scene = Scene::with(
        FakeProvider::builder().script(script).api_key("the-right-key").start().unwrap(),
    );
    let task = scene.record("go", &[]);
    assert_paused(&scene, &task, &scene.json(&["wait", &task], 1), "auth");
    scene.json(&["list"], 0)["tasks"][0].has(json!({"state": "paused"}));
    scene.set_env("MOORLINE_API_KEY", "the-right-key");
    scene.json(&["wait", &task], 0).has(json!({"result": "done"}));
}

#[test]
fn no_credit_or_a_provider_that_is_down() {
    for (error, code) in [(ApiError::quota(), "quota"), (ApiError::status(503), "provider")] {
        let scene = Scene::new([Reply::error(error), Reply::text("done")]);
        let task = scene.record("go", &["--max-retries", "0"]);
        assert_paused(&scene, &task, &scene.json(&["wait", &task], 1), code);
        scene.json(&["wait", &task], 0);
    }
}

#[test]
fn no_provider_at_all() {
    let mut scene = Scene::new([Reply::text("done")]);
    let task = scene.json(&["spawn", "go", "--resumable"], 0).text("task");
    assert_paused(&scene, &task, &scene.json(&["wait", &task], 1), "provider");
    scene.set_env("MOORLINE_BASE_URL", scene.fake.base_url(Wire::Chat));
    scene.json(&["wait", &task], 0);
}

#[test]
fn a_disk_that_fills() {
    let long = call(shell("echo once >> log")).with_text("x".repeat(100_000));
    let scene = Scene::new(steps([long, Reply::text("done")]));
    let task = scene.record("go", &[]);
    // A limit on file size fails a write part-way, as a full disk does, and needs no privilege.
    let mut cramped = scene.command("sh");
    cramped
        .args(["-c", "trap '' XFSZ; ulimit -f 64; exec \"$@\"", "sh"])
        .arg(binary("moorline"))
        .args(["wait", &task, "--json"]);
    assert_paused(&scene, &task, &scene.finish(&mut cramped).object(1), "storage");
    assert_eq!(scene.read("log"), "");
    scene.json(&["wait", &task], 0);
    assert_eq!(scene.read("log"), "once\n");
}

#[test]
fn a_missing_workspace_which_may_come_back_or_have_moved() {
    let scene = Scene::new(steps([call(shell("echo here > log")), Reply::text("done")]));
    fs::create_dir(scene.path("project")).unwrap();
    let [first, second] = [(); 2].map(|()| scene.record("go", &["-C", "../project"]));
    fs::rename(scene.path("project"), scene.path("moved")).unwrap();
    assert_paused(&scene, &first, &scene.json(&["wait", &first], 1), "workspace");

    scene.json(&["wait", &first, "-C", "../moved"], 0);
    assert_eq!(scene.read("../moved/log"), "here\n");
    fs::create_dir(scene.path("project")).unwrap();
    scene.json(&["wait", &second], 0);
    assert_eq!(scene.read("../project/log"), "here\n");
}

#[test]
fn a_damaged_record_is_named_and_never_reaches_the_model() {
    let scene = Scene::new([
        call(shell("echo hello")),
        Reply::error(ApiError::status(401)),
        Reply::text("done"),
    ]);
    let task = scene.record("go", &[]);
    scene.json(&["wait", &task], 1);
    let path = scene.task_folder(&task).join("events.jsonl");
    let whole = fs::read_to_string(&path).unwrap();
    let seq = whole.lines().position(|line| line.contains("echo hello")).unwrap() + 1;
    fs::write(&path, whole.replace("echo hello", "echo jello")).unwrap();

    let paused = scene.json(&["wait", &task], 1);
    assert_paused(&scene, &task, &paused, "corrupt");
    assert!(paused.text("error").contains(&format!("record {seq} ")), "{paused}");
    scene.run(&["watch", &task]).complained(1, "damaged");
    assert_eq!(scene.fake.model_requests().len(), 2);

    fs::write(&path, whole + "{\"seq\":99,\"type\":\"torn \u{e9}\0\0\0").unwrap();
    scene.json(&["wait", &task], 0);
}
