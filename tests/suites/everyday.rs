//! What the command gives a model in ordinary work.

use moorline_e2e::scene::{Json, Scene, steps};
use moorline_fake_provider::{ApiError, Reply, ToolCall};
use serde_json::json;

use crate::cli::{call, shell, tool_results, write};

#[test]
fn a_subfolder_gets_the_repositorys_settings_instructions_and_guards() {
    let scene = Scene::new(steps([
        call(ToolCall::new("read", json!({"path": "app.js"}))),
        call(shell("touch ran")),
        Reply::text("done"),
    ]));
    let guard =
        json!({"command": ["sh", "-c", "echo no shell here >&2; exit 2"], "matcher": "shell"});
    scene.write(".git/HEAD", "");
    scene.write("AGENTS.md", "Use tabs.");
    scene.write(".moorline/hooks.json", json!({"schema": 1, "hooks": [guard]}).to_string());
    scene.write(".moorline/config.toml", "capability = 'execute'");
    scene.write("packages/web/.moorline/config.toml", "capability = 'all'");
    scene.write("packages/web/app.js", "one\ntwo\n");
    let folder = scene.workspace().join("packages/web");
    let outcome = scene.finish(scene.spawn("go", &["--json"]).current_dir(&folder)).object(0);

    assert!(outcome["notices"][0].as_str().unwrap().contains("ignored `capability`"), "{outcome}");
    let results = tool_results(&scene);
    assert!(
        results[0] == "1\tone\n2\ttwo\n" && results[1].contains("no shell here"),
        "{results:?}"
    );
    let request = scene.fake.model_requests().remove(0);
    let (system, tools) = (&request.conversation().system, &request.conversation().tools);
    assert!(system.contains("Use tabs.") && system.contains(folder.to_str().unwrap()), "{system}");
    assert!(system.len() < 4096 && !tools.iter().any(|tool| tool == "files" || tool == "lsp"));
}

#[test]
fn a_continued_task_keeps_the_prompt_and_the_users_edit_and_hears_of_its_dead_server() {
    let server = ToolCall::new("shell", json!({"command": "sleep 600", "background": true}));
    let scene =
        Scene::new(steps([call(write("notes", "the agent's")), call(server), Reply::text("done")]));
    let first = scene.finish(&mut scene.spawn("go", &["--json"])).object(0);
    assert!(first["notices"][0].as_str().unwrap().contains("`sleep 600`"), "{first}");
    scene.write("notes", "the user's");
    assert!(scene.command("git").args(["init", "-q"]).status().unwrap().success());

    scene.finish(&mut scene.spawn("again", &["--continue", &first.text("task")])).exited(0);
    assert_eq!(scene.read("notes"), "the user's");
    let requests = scene.fake.model_requests();
    let (before, after) = (requests[0].conversation(), requests.last().unwrap().conversation());
    assert_eq!(before.system, after.system);
    assert!(after.user_text().contains("no longer running"), "{}", after.user_text());

    scene.run(&["gc", "--older-than", "0s"]).exited(0);
    assert_eq!(std::fs::read_dir(scene.path("data/carryover")).unwrap().count(), 0);
}

#[test]
fn a_write_does_not_count_on_a_read_in_its_own_reply() {
    let read = || ToolCall::new("read", json!({"path": "a"}));
    let scene = Scene::new(steps([
        call(read()),
        call(shell("echo theirs >> a")),
        Reply::tool_calls([read(), write("a", "blind")]),
        call(write("a", "informed")),
        Reply::text("done"),
    ]));
    scene.write("a", "one\n");
    scene.finish(&mut scene.spawn("go", &[])).exited(0);
    let results = tool_results(&scene);
    assert!(results[3].contains("has changed since"), "{results:?}");
    assert_eq!(scene.read("a"), "informed");
}

#[test]
fn a_subfolders_instructions_come_again_after_a_compaction() {
    let read = || call(ToolCall::new("read", json!({"path": "web/a"})));
    let scene = Scene::new([
        read(),
        call(shell("true")),
        Reply::error(ApiError::context_overflow()),
        Reply::text("A summary."),
        read(),
        Reply::text("done"),
    ]);
    scene.write("web/AGENTS.md", "Use tabs.");
    scene.write("web/a", "text");
    scene.finish(&mut scene.spawn("go", &[])).exited(0);
    let results = tool_results(&scene);
    assert!(results.last().unwrap().contains("Use tabs."), "{results:?}");
}

#[test]
fn guards_above_a_nested_repository_are_named_as_ignored() {
    let scene = Scene::new([Reply::text("done")]);
    for file in [".git/HEAD", "vendor/.git/HEAD", ".claude/settings.json"] {
        scene.write(file, "{}");
    }
    let folder = scene.workspace().join("vendor");
    let outcome = scene.finish(scene.spawn("go", &["--json"]).current_dir(folder)).object(0);
    assert!(
        outcome["notices"][0].as_str().unwrap().contains("settings.json was ignored"),
        "{outcome}"
    );
}

#[test]
fn trust_in_a_subfolder_names_the_configuration_above_that_it_does_not_cover() {
    let scene = Scene::new([Reply::text("done")]);
    for file in [".git/HEAD", ".mcp.json", "web/a"] {
        scene.write(file, "{}");
    }
    let notices = |folder| scene.json(&["trust", folder], 0)["notices"].to_string();
    assert!(notices("web").contains(&format!("{} has", scene.workspace().display())));
    assert_eq!([notices("."), notices("web")], ["[]"; 2]);
}
