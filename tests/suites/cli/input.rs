//! Bad input gets a clear error and loses nothing.

use std::fs;

use moorline_e2e::scene::{Json, Scene, steps};
use moorline_fake_provider::{Reply, ToolCall, Wire};
use serde_json::json;

use super::{echo_scene, tool_results};

#[test]
fn a_wrong_invocation_names_its_cause_and_stores_nothing() {
    let scene = Scene::new(steps([]));
    scene.write("bad.json", r#"{"type": "objct"}"#);
    let cases: [(&[&str], &str); 18] = [
        (&[""], "prompt is empty"),
        (&[" \n"], "prompt is empty"),
        (&["spawn", "  ", "--json"], "prompt is empty"),
        (&["-"], "prompt is empty"),
        (&["wiat"], "wait"),
        (&["wait", "../../etc"], "malformed task handle"),
        (&["spawn", "go", "--deadline", "soon"], "`soon` is not a duration"),
        (&["spawn", "go", "--timeout", "5"], "`5` is not a duration"),
        (&["spawn", "go", "--timeout", "500000000000y"], "over the limit of 100 years"),
        (&["serve", "--idle-timeout", "101y"], "over the limit of 100 years"),
        (&["serve", "--idle-timeout", "0s"], "more than zero"),
        (&["spawn", "go", "--approve", "maybe"], "always, prompt, never"),
        (&["spawn", "go", "-C", "missing"], "missing"),
        (&["spawn", "go", "--base-url", "localhost:80"], "not an http"),
        (&["spawn", "go", "--base-url", "http://me:secret@127.0.0.1"], "MOORLINE_API_KEY"),
        (&["spawn", "go", "--output-schema", "none.json"], "none.json"),
        (&["spawn", "go", "--output-schema", "bad.json"], "bad.json is not valid"),
        (&["spawn", "go", "--allow-host", "a b"], "allow-host"),
    ];
    for (arguments, cause) in cases {
        scene.finish(&mut scene.moorline(arguments)).complained(2, cause);
    }
    scene
        .start(&mut scene.moorline(&["-"]))
        .feed(&vec![b'x'; 11 << 20])
        .finish()
        .complained(2, "over the limit");
    assert_eq!(scene.json(&["wait", "nonsense"], 2)["code"], "usage");
    assert_eq!(fs::read_dir(scene.path("data")).unwrap().count(), 0);
}

#[test]
fn an_unknown_handle_is_named_by_every_verb() {
    let scene = Scene::new(steps([]));
    let task = format!("{}/{}", "a".repeat(16), "b".repeat(32));
    for verb in [
        &["wait"][..],
        &["watch"],
        &["inbox"],
        &["show"],
        &["cancel"],
        &["spawn", "go", "--continue"],
    ] {
        scene.run(&[verb, &[&task]].concat()).complained(1, &format!("no such task: {task}"));
    }
    scene.json(&["send", &task, "hello"], 1).has(json!({"code": "not_found"}));
}

#[test]
fn with_no_provider_the_error_says_what_to_set() {
    let scene = Scene::new(steps([]));
    let run = scene.run(&["fix the typo"]);
    assert!(
        run.stderr.contains("ANTHROPIC_API_KEY") && run.stderr.contains("--base-url"),
        "{run:?}"
    );
    run.complained(1, "moorline demo");
}

#[test]
fn a_prompt_may_come_bare_after_flags_or_on_stdin() {
    let mut scene = echo_scene();
    scene.set_env("MOORLINE_BASE_URL", scene.fake.base_url(Wire::Chat));
    assert_eq!(
        scene.run(&["- a list", "--append-system-prompt", "- another"]).exited(0).stdout,
        "re: - a list\n"
    );
    assert_eq!(scene.run(&["two words"]).exited(0).stdout, "re: two words\n");
    assert_eq!(scene.run(&["--model", "m", "two words"]).exited(0).stdout, "re: two words\n");
    assert_eq!(
        scene.start(&mut scene.moorline(&["-"])).feed(b"$(piped) 'in'\n").finish().exited(0).stdout,
        "re: $(piped) 'in'\n"
    );
}

#[test]
fn the_model_is_told_about_an_unknown_tool_and_arguments_that_are_not_json() {
    let calls = [
        ToolCall::new("teleport", json!({})),
        ToolCall::new("read", json!("{not json")),
        ToolCall::new("read", json!({})),
    ];
    let scene = Scene::new(steps([Reply::tool_calls(calls), Reply::text("done")]));
    scene.finish(&mut scene.spawn("go", &[])).exited(0);
    let results = tool_results(&scene);
    assert!(
        results[0].contains("teleport")
            && results[1].contains("JSON")
            && results[2].contains("path"),
        "{results:?}"
    );
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let scene = Scene::new(steps([]));
    let task = scene.record("go", &[]);
    let meta = scene.task_folder(&task).join("meta.json");
    fs::write(&meta, r#"{"format": 3, "prompt": {"a new": "shape"}}"#).unwrap();
    scene.run(&["wait", &task]).complained(1, "has format 3");
    assert!(scene.json(&["list"], 0)["notices"][0].as_str().unwrap().contains("format 3"));
}

#[test]
fn a_hand_written_request_has_the_limits_of_a_spawned_one() {
    let scene = Scene::new(steps([]));
    let rewrite = |write: &dyn Fn(&std::path::Path, &str)| {
        let task = scene.record("go", &[]);
        let meta = scene.task_folder(&task).join("meta.json");
        fs::remove_file(&meta).unwrap();
        write(&meta, &task);
        scene.json(&["wait", &task], 1)
    };
    for (prompt, cause) in
        [(" ".to_owned(), "prompt is empty"), ("x".repeat(11 << 20), "over the limit")]
    {
        let end = rewrite(&|meta, task| {
            let request = format!(r#"{{"id": "{task}", "workspace": "/", "prompt": "{prompt}"}}"#);
            fs::write(meta, request).unwrap();
        });
        assert!(end.has(json!({"state": "failed"})).text("error").contains(cause), "{end}");
    }
    for make in ["mkfifo \"$0\"", "ln -s /dev/zero \"$0\"", "truncate -s 65M \"$0\""] {
        let end = rewrite(&|meta, _| {
            scene.finish(scene.command("sh").args(["-c", make]).arg(meta)).exited(0);
        });
        assert!(end.has(json!({"code": "corrupt"})).text("error").contains("64 MiB"), "{end}");
    }
    assert_eq!(scene.json(&["list"], 0)["notices"].as_array().unwrap().len(), 3);
    scene.run(&["gc", "--older-than", "0s"]).complained(0, "meta.json");
    assert_eq!(scene.fake.model_requests().len(), 0);
}

#[test]
fn instructions_that_are_no_file_are_left_out_with_a_notice() {
    let scene = echo_scene();
    scene.finish(scene.command("mkfifo").arg("AGENTS.md")).exited(0);
    scene.finish(&mut scene.spawn("go", &[])).complained(0, "instructions were left out");
}
