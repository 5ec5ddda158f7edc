//! What goes where, and what is stored.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use moorline_e2e::scene::{Json, KEY, Scene, steps};
use moorline_fake_provider::{Reply, Usage};
use serde_json::{Value, json};

use super::{call, echo_scene, of_type, shell, tool_results, write};

#[test]
fn stdout_is_the_answer_alone_and_stderr_is_the_progress() {
    let scene = Scene::new(steps([
        call(write("a", "1")).with_text("Let me see.").with_usage(Usage::new(10, 1)),
        Reply::chunks(["forty", "-two"]).with_usage(Usage::new(10, 1)),
    ]));
    let run = scene.finish(&mut scene.spawn("go", &[])).exited(0);
    let task = scene.json(&["list"], 0)["tasks"][0].text("task");
    assert_eq!(run.stdout, "forty-two\n");
    assert_eq!(
        super::terminal::steady(&run.stderr),
        "task TASK\nmodel test-model\n→ files a\n  │ +1\n  ✓ wrote 1 line\n1 file changed\n  created  a +1 -0\n20 tokens in, 2 out, 1.0s\n\
         `moorline diff SHORT-ID` shows the changes\n`moorline rewind SHORT-ID` takes them back\n\
         `moorline chat --continue SHORT-ID` goes on with the conversation\nnext: use `moorline watch TASK`\n"
    );
    assert!(run.stderr.ends_with(&format!("\nnext: use `moorline watch {task}`\n")));
    assert_eq!(of_type(&scene.journal(&task), "assistant_delta").last().unwrap()["text"], "-two");
}

#[test]
fn a_later_wait_leaves_the_files_of_a_long_task_to_diff() {
    for (pieces, is_listed) in [(1, true), (8000, false)] {
        let scene =
            Scene::new(steps([call(write("a", "1")), Reply::chunks(vec!["word "; pieces])]));
        let run = scene.finish(&mut scene.spawn("go", &[])).exited(0);
        assert!(run.stderr.contains("1 file changed"), "{}", run.stderr);
        let later = scene.run(&["wait", "last"]).exited(0).stderr;
        assert_eq!(later.contains("1 file changed"), is_listed, "{later}");
        assert!(later.contains("tokens in") && later.contains("`moorline diff "), "{later}");
    }
}

#[test]
fn a_resumable_spawn_stores_the_request_and_touches_nothing() {
    let scene = Scene::new(steps([]));
    let run =
        scene
            .finish(&mut scene.spawn(
                "go",
                &["--resumable", "--append-system-prompt", "More.", "--tool-budget", "7"],
            ))
            .exited(0);
    let task = run.stdout.strip_prefix("task ").unwrap().strip_suffix(": resumable\n").unwrap();
    let folder = scene.task_folder(task);
    assert_eq!(fs::metadata(&folder).unwrap().permissions().mode() & 0o777, 0o700);

    let meta: Value = serde_json::from_slice(&fs::read(folder.join("meta.json")).unwrap()).unwrap();
    meta.has(json!({"format": 1, "id": task, "parent": null, "detached": true, "workspace": scene.workspace(), "agent_id": "", "prompt": "go"}));
    meta["options"].has(json!({
        "provider": "chat", "model": "test-model", "no_shell": false, "approve": "always", "tool_budget": 7,
        "system_prompt": {"append": "More."},
    }));
    assert!(scene.fake.requests().is_empty());
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[test]
fn the_key_reaches_the_provider_and_no_tool_or_stored_file() {
    let snoop =
        shell("env; cat /proc/$PPID/environ /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/environ");
    let mut scene = Scene::new(steps([call(snoop), Reply::text("done")]));
    scene.set_env("ANTHROPIC_API_KEY", "sk-another-dummy-key");
    scene.finish(&mut scene.spawn("go", &["--sandbox", "off"])).exited(0);

    assert_eq!(scene.fake.model_requests()[0].api_key(), Some(KEY));
    let seen = &tool_results(&scene)[0];
    assert!(seen.contains("HOME=") && !seen.contains("dummy"), "{seen}");
    for file in files_under(&scene.path("data")) {
        assert!(!String::from_utf8_lossy(&fs::read(&file).unwrap()).contains("dummy"), "{file:?}");
    }
}

#[test]
fn show_gives_the_transcript_usage_and_cost() {
    let priced = |reply: Reply| reply.with_usage(Usage::new(1000, 100));
    let scene = Scene::new(steps([
        priced(call(shell("echo \u{1b}[2Jhello"))),
        priced(Reply::text("all done")),
    ]));
    scene.write("../config/config.toml", "[prices.test-model]\ninput = 1000\noutput = 5000");
    let task = scene
        .finish(&mut scene.spawn("say hello", &["--json"]))
        .object(0)
        .has(json!({"cost_usd": 3.0}))
        .text("task");

    let shown = scene.json(&["show", &task], 0);
    shown
        .has(json!({"state": "succeeded", "result": "all done", "cost_usd": 3.0, "tool_calls": 1}));
    assert_eq!(of_type(shown["transcript"].as_array().unwrap(), "tool_result").len(), 1);
    for verb in ["show", "watch"] {
        let text = scene.run(&[verb, &task]).exited(0).stdout;
        let has_all =
            ["turn 1: say hello", "→ shell", "all done\n", "2000 tokens in, 200 out, $3.0000"]
                .map(|part| text.contains(part));
        assert!(has_all == [true; 4] && !text.contains('\u{1b}'), "{text}");
    }
}

#[test]
fn list_pages_through_this_workspace_alone() {
    let scene = echo_scene();
    let tasks = ["a", "b", "c"].map(|prompt| scene.record(prompt, &[]));
    scene.record("elsewhere", &["-C", "../home"]);
    scene.json(&["wait", &tasks[1]], 0);
    let first = scene.json(&["list", "--limit", "2"], 0);
    first["tasks"][0].has(json!({"task": tasks[2], "state": "resumable", "prompt": "c"}));
    first["tasks"][1].has(json!({"task": tasks[1], "state": "succeeded"}));
    let rest = scene.run(&["list", "--after", &first["after"].to_string()]).exited(0).stdout;
    assert!(rest.starts_with(&tasks[0]) && rest.lines().count() == 1, "{rest}");
}

#[test]
fn a_closed_pipe_is_not_a_panic() {
    let scene = echo_scene();
    let task = scene.record("go", &[]);
    for arguments in [
        &["wait", &task][..],
        &["watch", &task, "--json"],
        &["show", &task],
        &["list"],
        &["completions", "bash"],
        &["man"],
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output =
            scene.moorline(arguments).stdin(Stdio::null()).stdout(writer).output().unwrap();
        assert!(output.status.success(), "{arguments:?}: {output:?}");
    }
}

#[test]
fn completions_and_the_man_page_know_the_verbs() {
    let scene = Scene::new(steps([]));
    assert!(scene.run(&["completions", "zsh"]).exited(0).stdout.contains("--tool-budget"));
    assert!(scene.run(&["man"]).exited(0).stdout.contains("moorline\\-spawn"));
    assert!(scene.json(&["man"], 0).text("page").contains(".SH ENVIRONMENT"));
    assert!(scene.json(&["completions", "bash"], 0).text("script").contains("rewind"));
    scene.run(&["man", "--into", "pages"]).exited(0);
    assert!(scene.read("pages/moorline-spawn.1").contains("tool\\-budget"));
}

#[test]
fn the_demo_runs_and_cleans_up() {
    let scene = Scene::new(steps([]));
    let shown = scene.run(&["demo"]).exited(0).stdout;
    for part in [
        "scripted",
        "FAILED: 2 + 3",
        "SIGKILL",
        "resumable",
        "ok: 2 + 3 = 5",
        "5 calls and 5 starts",
        "changed at the destination too:\n    CHANGELOG",
        "- total.sh adds\n  - product.sh is new\n  Small sums",
    ] {
        assert!(shown.contains(part), "no {part:?} in {shown}");
    }
    assert_eq!(
        [files_under(&scene.path("tmp")), files_under(&scene.path("data"))],
        [[""; 0].map(PathBuf::from), []]
    );
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let scene = echo_scene();
    let full = fs::File::create("/dev/full").unwrap();
    let output = scene.spawn("go", &["--json"]).stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write the output"));
}

#[test]
fn a_placeholder_key_is_an_ordinary_word() {
    for key in ["anything", "lm-studio"] {
        let mut scene = Scene::new(steps([call(write("a", key)), Reply::text(key)]));
        scene.set_env("MOORLINE_API_KEY", key);
        assert_eq!(
            [scene.finish(&mut scene.spawn("go", &[])).stdout.trim(), &scene.read("a")],
            [key; 2]
        );
    }
}
