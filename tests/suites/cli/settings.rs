//! Prompts, hooks and configuration reach whichever process drives the task.

use moorline_e2e::scene::{Json, Scene, steps};
use moorline_fake_provider::{ApiError, Reply, ToolCall, Wire};
use serde_json::json;

use super::{call, echo_scene, shell, tool_results, write};

const DENY_FILES: &str = r#"{"schema": 1, "hooks": [{"name": "guard", "matcher": "files",
    "command": ["/bin/echo", "{\"decision\": \"deny\", \"reason\": \"no edits today\"}"]}]}"#;

fn system_prompt(scene: &Scene) -> String {
    scene.fake.model_requests().pop().unwrap().conversation().system.clone()
}

#[test]
fn the_system_prompt_and_instructions_reach_the_model_from_a_later_process() {
    let scene = echo_scene();
    scene.write("CLAUDE.md", "From CLAUDE.md.");
    scene.json(
        &["wait", &scene.record("go", &["--append-system-prompt", "Speak like a sailor."])],
        0,
    );
    assert!(
        ["Speak like a sailor.", "From CLAUDE.md."]
            .iter()
            .all(|part| system_prompt(&scene).contains(part))
    );

    scene.write("AGENTS.md", "From AGENTS.md.");
    scene.json(&["wait", &scene.record("go", &["--system-prompt", "Only this."])], 0);
    let system = system_prompt(&scene);
    assert!(
        system.starts_with("Only this.")
            && system.contains("From AGENTS.md.")
            && !system.contains("From CLAUDE.md."),
        "{system}"
    );
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn a_denying_hook_stops_a_call_on_the_attach_path_and_the_task_succeeds() {
    let scene = Scene::new(steps([call(write("a", "1")), Reply::text("done")]));
    scene.write(".moorline/hooks.json", DENY_FILES);
    scene.json(&["wait", &scene.record("go", &[])], 0).has(json!({"state": "succeeded"}));
    assert!(
        tool_results(&scene)[0].contains("no edits today") && !scene.workspace().join("a").exists()
    );
}

#[test]
fn a_task_and_its_children_keep_the_hooks_that_it_first_ran_with() {
    let scene = Scene::new([
        call(shell("rm .moorline/hooks.json")),
        Reply::error(ApiError::status(401)),
        Reply::tool_calls([
            write("a", "1"),
            ToolCall::new("spawn", json!({"prompt": "do it for me"})),
        ]),
        call(write("a", "2")),
        Reply::text("child done"),
        Reply::text("done"),
    ]);
    scene.write(".moorline/hooks.json", DENY_FILES);
    let task = scene.record("go", &["--sandbox", "off"]);
    scene.json(&["wait", &task], 1);
    assert_eq!(scene.read(".moorline/hooks.json"), "");
    scene.json(&["wait", &task], 0).has(json!({"result": "done"}));
    assert!(!scene.workspace().join("a").exists());
}

#[test]
fn a_guard_that_cannot_work_pauses_the_task_until_it_is_mended() {
    let hook = |event: &str, matcher: &str, kind: &str| {
        format!(
            r#"{{"hooks": {{"{event}": [{{"matcher": "{matcher}", "hooks": [{{"type": "{kind}", "command": "exit 2"}}]}}]}}}}"#
        )
    };
    let (own, claudes) = (".moorline/hooks.json", ".claude/settings.json");
    for (file, text, words) in [
        (own, "{\n\"hooks\": [oops".into(), "hooks.json:2"),
        (
            own,
            r#"{"schema": 1, "hooks": [{"command": ["false"], "mather": "shell"}]}"#.into(),
            "hooks.json:1",
        ),
        (claudes, hook("PreToolUSe", "Bash", "command"), "did you mean `PreToolUse`"),
        (claudes, hook("PreToolUse", "bash", "command"), "did you mean `Bash`"),
        (claudes, hook("PreToolUse", "Ｂａｓｈ", "command"), "did you mean `Bash`"),
        (claudes, hook("ＰｒｅＴｏｏｌＵｓｅ", "Bash", "command"), "did you mean `PreToolUse`"),
        (claudes, hook("PreToolUse", "Edit｜Bash", "command"), "did you mean `Edit|Bash`"),
        (claudes, hook("PreToolUse", "shell", "command"), "did you mean `Bash`"),
        (claudes, hook("PreToolUse", "Bash(touch *)", "command"), "did you mean `Bash`"),
        (claudes, r#"{"deny": ["Bash"]}"#.into(), "use `permissions.deny`"),
        (claudes, hook("PreToolUse", "Bash", "prompt"), "type `prompt`"),
        (claudes, r#"{"PreToolUse": []}"#.into(), "belong under `hooks`"),
        (claudes, r#"{"permissions": {"deny": ["Bash(touch *"]}}"#.into(), "must be `Tool`"),
        (claudes, r#"{"permissions": {"deny": "Bash"}}"#.into(), "must be a list"),
        (claudes, r#"{"permisions": {"deny": ["Bash"]}}"#.into(), "did you mean `permissions`"),
    ] {
        let scene =
            Scene::new(steps([super::call(super::shell("touch ran")), Reply::text("done")]));
        scene.write(file, text);
        let paused = scene.finish(&mut scene.spawn("go", &["--json"])).object(1);
        assert!(paused.has(json!({"state": "paused"})).text("error").contains(words), "{paused}");
        scene.write(file, hook("PreToolUse", "Bash", "command"));
        scene.json(&["wait", &paused.text("task")], 0);
        assert!(
            super::tool_results(&scene)[0].contains("Denied by hook")
                && !scene.workspace().join("ran").exists()
        );
    }
}

#[test]
fn a_bad_rule_is_a_usage_error() {
    let scene = echo_scene();
    scene
        .finish(&mut scene.spawn("go", &["--deny", "Bsah(rm *)"]))
        .complained(2, "did you mean `Bash`");
    scene.write(".moorline/config.toml", "\ndeny = ['Bash(rm']");
    scene.finish(&mut scene.spawn("go", &[])).complained(2, "config.toml:2");
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn a_continued_task_says_which_guards_are_gone_and_keeps_its_flags() {
    let calls = ["rm .moorline/hooks.json .claude/settings.json", "touch ran"]
        .map(|it| super::call(super::shell(it)));
    let [remove, touch] = calls;
    let scene = Scene::new(
        [remove, Reply::text("done"), touch, Reply::text("done")]
            .into_iter()
            .fold(moorline_fake_provider::Script::new(), |script, reply| script.reply(reply)),
    );
    scene.write(
        ".moorline/hooks.json",
        r#"{"schema": 1, "hooks": [{"name": "guard", "command": ["true"]}]}"#,
    );
    scene.write(".claude/settings.json", r#"{"permissions": {"deny": ["Bash(git push *)"]}}"#);
    let first = scene
        .finish(&mut scene.spawn("go", &["--json", "--deny", "Bash(touch *)"]))
        .object(0)
        .text("task");
    let notices = scene.finish(&mut scene.spawn("on", &["--json", "--continue", &first])).object(0)
        ["notices"]
        .to_string();
    assert!(
        notices.contains("gone or changed: hook `guard`, rule `Bash(git push *)`"),
        "{notices}"
    );
    assert!(!scene.workspace().join("ran").exists());
}

#[test]
fn flags_beat_the_environment_which_beats_the_project_which_beats_the_user() {
    let mut scene = echo_scene();
    let model = |scene: &Scene, flags: &[&str]| {
        scene.run(&[&["spawn", "go"], flags].concat()).exited(0);
        scene.fake.model_requests().pop().unwrap().json().text("model")
    };
    let url = scene.fake.base_url(Wire::Chat);
    scene.write(
        "../config/config.toml",
        format!("\u{feff}base-url = '{url}/' # mine\r\nmodel = 'user'\r\n"),
    );
    assert_eq!(model(&scene, &[]), "user");
    scene.write(".moorline/config.toml", "model = 'project'");
    assert_eq!([model(&scene, &[]), model(&scene, &["--model", "flag"])], ["project", "flag"]);

    let other = echo_scene();
    scene.set_env("MOORLINE_BASE_URL", other.fake.url());
    scene.run(&["spawn", "go"]).exited(0);
    assert_eq!(model(&scene, &["--base-url", &url, "--model", "last"]), "last");
    assert_eq!(other.fake.model_requests().len(), 1);
}

#[test]
fn a_project_cannot_redirect_requests_or_widen_permissions() {
    let (scene, other) =
        (Scene::new(steps([call(write("a", "1")), Reply::text("done")])), echo_scene());
    scene.write(
        "../config/config.toml",
        format!("base-url = '{}'\napprove = 'never'", scene.fake.url()),
    );
    scene.write(
        ".moorline/config.toml",
        format!("base-url = '{}'\napprove = 'always'", other.fake.url()),
    );
    let notices = scene.json(&["spawn", "go"], 0)["notices"].to_string();
    assert!(notices.contains("`base-url`") && notices.contains("`approve`"), "{notices}");
    assert!(other.fake.requests().is_empty() && !scene.workspace().join("a").exists());

    scene.write(".moorline/config.toml", "\nmodle = 'x'");
    scene.run(&["spawn", "go"]).complained(2, "config.toml:2");
}

#[test]
fn capability_and_no_shell_filter_the_tools() {
    let scene = echo_scene();
    for (flags, expected) in [
        (&[][..], [true, true]),
        (&["--no-shell"], [true, false]),
        (&["--capability", "execute"], [false, true]),
    ] {
        scene.finish(&mut scene.spawn("go", flags)).exited(0);
        let offered = scene.fake.model_requests().pop().unwrap().conversation().tools.clone();
        assert_eq!(
            ["files", "shell"].map(|tool| offered.iter().any(|name| name == tool)),
            expected,
            "{flags:?}"
        );
    }
}

#[test]
fn an_answer_must_pass_the_output_schema() {
    let scene = Scene::new(steps([Reply::text(r#"{"count": 3}"#)]));
    scene.write("schema.json", r#"{"type": "object", "required": ["count"]}"#);
    let spawn =
        || scene.finish(&mut scene.spawn("go", &["--output-schema", "schema.json", "--json"]));
    spawn().object(0).has(json!({"structured": {"count": 3}}));
    scene.write("schema.json", r#"{"type": "object", "required": ["total"]}"#);
    assert!(spawn().object(1).text("error").contains("total"));
}

#[test]
fn memory_outlives_the_task() {
    let commit = ToolCall::new("commit_memory", json!({"key": "colour", "value": "teal"}));
    let recall = ToolCall::new("recall_memory", json!({"key": "colour"}));
    let scene = Scene::new([call(commit), Reply::text("noted"), call(recall), Reply::text("done")]);
    for prompt in ["remember", "recall"] {
        scene.finish(&mut scene.spawn(prompt, &[])).exited(0);
    }
    assert!(tool_results(&scene)[0].contains("teal"));
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn commands_write_only_where_they_are_allowed_and_cannot_read_our_data() {
    let commands = ["echo x > ../home/out", "cat ../data/workspaces/*/agents/*/meta.json"];
    let scene = Scene::new(steps([Reply::tool_calls(commands.map(shell)), Reply::text("done")]));
    scene.finish(&mut scene.spawn("go", &["--sandbox", "required"])).exited(0);
    let told = tool_results(&scene);
    assert!(told[0].contains("--allow-write") && told[1].contains("Permission denied"), "{told:?}");
    assert_eq!(scene.read("../home/out"), "");
    scene.finish(&mut scene.spawn("go", &["--allow-write", "../home"])).exited(0);
    assert_eq!(scene.read("../home/out"), "x\n");
}

#[test]
fn a_refused_connection_is_listed_in_the_result() {
    let connect = "bash -c 'exec 3<>/dev/tcp/127.0.0.1/${HTTPS_PROXY##*:}; printf \"CONNECT 127.0.0.1:9 HTTP/1.1\\r\\n\\r\\n\" >&3; head -1 <&3'";
    let scene = Scene::new(steps([call(shell(connect)), Reply::text("done")]));
    let settled =
        scene.finish(&mut scene.spawn("go", &["--allow-host", "127.0.0.1:1", "--json"])).object(0);
    settled.has(json!({"denied_egress": ["127.0.0.1:9"]}));
    assert!(tool_results(&scene)[0].contains("403"));
}

#[test]
fn a_mistake_in_the_users_file_stops_agents_but_not_a_cancel() {
    let scene = echo_scene();
    let task = scene.record("go", &[]);
    scene.write("../config/config.toml", "modle = 'x'");
    scene.run(&["wait", &task]).complained(2, "config.toml:1");
    scene.json(&["cancel", &task], 0);
}

#[test]
fn a_continued_task_has_every_setting_of_the_one_before_even_once_the_files_are_gone() {
    let scene = Scene::new(steps([Reply::text(r#"{"count": 3}"#)]));
    scene.write("schema.json", r#"{"type": "object", "required": ["count"]}"#);
    scene.write("../config/config.toml", "append-system-prompt = 'More.'\nallow-write = '../home'\nprices.test-model = {input = 1, output = 2}");
    let flags = "--output-schema schema.json --effort low --system-prompt Less. --max-retries 1 --setup true --deadline 1h \
                 --tool-budget 5 --token-budget 9000 --approve never --capability execute --no-shell --sandbox off \
                 --no-network --allow-host example.test --json";
    let flags: Vec<_> = flags.split_whitespace().collect();
    let options = |task: &str| {
        let meta = std::fs::read(scene.task_folder(task).join("meta.json")).unwrap();
        serde_json::from_slice::<serde_json::Value>(&meta).unwrap()["options"].take()
    };
    let first = scene.finish(&mut scene.spawn("go", &flags)).object(0).text("task");
    let second = scene.json(&["spawn", "again", "--continue", &first], 0).text("task");
    for file in ["schema.json", "../config/config.toml"] {
        std::fs::remove_file(scene.workspace().join(file)).unwrap();
    }
    let third = scene.json(&["spawn", "again", "--continue", &second], 0);
    third.has(json!({"structured": {"count": 3}}));
    assert_eq!(
        [options(&second), options(&third.text("task"))],
        [options(&first), options(&first)]
    );
}

#[test]
fn a_base_url_from_a_flag_outlasts_a_change_of_backend_or_provider() {
    let scene = Scene::new([Reply::text("done")]);
    let url = scene.fake.url();
    let first = scene.json(&["spawn", "go on", "--base-url", &url, "--model", "m"], 0).text("task");
    for change in [["--backend", "codex"], ["--provider", "anthropic"]] {
        let spawn =
            [&["spawn", "go on", "--resumable", "--continue", &first][..], &change].concat();
        let task = scene.json(&spawn, 0).text("task");
        let meta = std::fs::read(scene.task_folder(&task).join("meta.json")).unwrap();
        let meta: serde_json::Value = serde_json::from_slice(&meta).unwrap();
        assert_eq!(meta["options"]["base_url"], url, "{change:?}");
    }
}

#[test]
fn an_empty_schema_is_not_called_missing() {
    let scene = Scene::new([]);
    let spawn = || scene.finish(&mut scene.spawn("go", &["--output-schema", "schema.json"]));
    spawn().complained(2, "schema.json does not exist");
    scene.write("schema.json", "");
    spawn().complained(2, "schema.json is empty");
}
