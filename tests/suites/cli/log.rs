//! `MOORLINE_LOG`.

use moorline_e2e::scene::{KEY, Scene, steps};
use moorline_fake_provider::Reply;

use super::{call, shell};

fn log(filter: &str) -> String {
    let answer = Reply::text(format!("the key is {KEY}, \u{1b}[2J in plain words"));
    let scene = Scene::new(steps([call(shell("true")), answer]));
    scene.write(
        ".moorline/hooks.json",
        r#"{"schema": 1, "hooks": [{"name": "guard", "command": ["true"]}]}"#,
    );
    let run = scene
        .finish(scene.spawn("a distinctive prompt", &["--json"]).env("MOORLINE_LOG", filter))
        .exited(0);
    assert!(serde_json::from_str::<serde_json::Value>(&run.stdout).is_ok());
    run.stderr
}

#[test]
fn spans_show_where_each_thing_happens_and_only_trace_has_bodies() {
    let log = log("debug");
    for span in ["request{", "call{", "hook{"] {
        let is_inside = |line: &str| {
            ["attach{task=", "turn{number=1}", span].iter().all(|part| line.contains(part))
        };
        assert!(log.lines().any(is_inside), "no {span} in {log}");
    }
    assert!(log.contains("request_id=") && !log.contains("a distinctive prompt"), "{log}");
}

#[test]
fn trace_has_the_bodies_but_no_key_and_no_escape() {
    let log = log("trace");
    assert!(log.contains("a distinctive prompt") && log.contains("in plain words"), "{log}");
    assert!(!log.contains(KEY) && !log.contains('\u{1b}'), "{log}");
}

#[test]
fn a_bad_filter_is_named() {
    let scene = Scene::new([]);
    for filter in ["a=b=c", "verbose"] {
        scene
            .finish(scene.moorline(&["list"]).env("MOORLINE_LOG", filter))
            .complained(2, "MOORLINE_LOG");
    }
}
