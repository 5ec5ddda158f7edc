//! A stored run, exported as a script and replayed somewhere else.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use moorline_backend::{AgentBackend, ToolDefinition, ToolEffect, ToolOutput, Toolbox};
use moorline_backend_mock::{self as mock, MockBackend};
use moorline_e2e::scene::{Json, Scene};
use moorline_engine::{Engine, Outcome, Rig, TaskOptions, TaskRequest, WaitOptions};
use moorline_fake_provider::{ApiError, Fault, Reply, Script, ToolCall};
use moorline_store::FileStore;
use serde_json::{Value, json};

use super::{Agent, library::set_up, scene};

/// A fresh scene whose model is the task's script, and what the export said on stderr.
fn replay_of(recorded: &Scene, task: &str) -> (Scene, String) {
    let export = recorded.run(&["export", task, "--script"]).exited(0);
    assert!(!export.stdout.contains(recorded.workspace().to_str().unwrap()), "{}", export.stdout);
    let fresh = scene([]);
    fresh.fake.set_script(Script::parse(&export.stdout).unwrap());
    (fresh, export.stderr)
}

/// What the scene's fake provider fails its test with.
fn failure(scene: Scene) -> String {
    *catch_unwind(AssertUnwindSafe(|| drop(scene))).unwrap_err().downcast().unwrap()
}

pub(super) fn a_run_replays_elsewhere(agent: Agent) {
    let recorded = scene([]);
    let calls = [ToolCall::run("echo 3 failed; exit 2"), ToolCall::run("pwd; echo x > ran")];
    let replies = [
        Reply::tool_calls(calls).with_text("Looking.").with_reasoning("Hm."),
        agent.write(&recorded),
        agent.read(&recorded, "hello.txt"),
        Reply::run("touch no"),
        Reply::structured(json!({"ok": true})),
    ];
    replies.into_iter().for_each(|reply| recorded.fake.push(reply));
    let run = |scene: &Scene| {
        let schema = json!({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]});
        scene.write("../schema.json", schema.to_string());
        agent.run(scene, "go", &["--output-schema", "../schema.json", "--deny", "Bash(touch *)"], 0)
    };
    let first = run(&recorded);
    let (fresh, notes) = replay_of(&recorded, &first.text("task"));
    let second = run(&fresh);
    assert_eq!(second["structured"], json!({"ok": true}));
    // These two pay for a title again, on top of the recorded one.
    if !matches!(agent, Agent::Opencode | Agent::ClaudeAcp) {
        assert_eq!(second["usage"], first["usage"]);
    }
    assert_eq!([fresh.read("hello.txt"), fresh.read("ran")], ["hello\n", "x\n"]);
    match agent {
        Agent::Http | Agent::Claude | Agent::Codex => assert_eq!(notes, ""),
        _ => assert!(notes.contains("are not compared"), "{notes}"),
    }
}

pub(super) fn a_changed_tool_result_fails_the_replay(agent: Agent) {
    let recorded = scene([Reply::run("cat report; exit 1"), Reply::text("done")]);
    recorded.write("report", "tests: 0 failed in 0.2s\n");
    let task = agent.run(&recorded, "go", &[], 0).text("task");

    let (slower, _) = replay_of(&recorded, &task);
    slower.write("report", "tests: 0 failed in 31.5s\n");
    agent.run(&slower, "go", &[], 0).has(json!({"result": "done"}));

    let (broken, _) = replay_of(&recorded, &task);
    broken.write("report", "tests: 3 failed in 0.2s\n");
    let error = agent.run(&broken, "go", &[], 1).text("error");
    for shown in [error, failure(broken)] {
        for words in ["tool result 1 differs", "0 failed", "3 failed"] {
            assert!(shown.contains(words), "{shown}");
        }
    }
}

/// Runs a task in an engine that has the tool `mark`, and gives its handle and its answer.
#[tokio::main]
async fn with_host_tool(scene: &Scene, backend: Arc<dyn AgentBackend>, model: &str) -> [String; 2] {
    let parameters = json!({"type": "object", "properties": {"text": {"type": "string"}}});
    let tool = ToolDefinition::new("mark", "Marks", parameters, ToolEffect::Mutating);
    let log = scene.workspace().join("log");
    let tools = Toolbox::new().with(tool, move |call| {
        std::fs::write(&log, call.arguments["text"].as_str().unwrap()).unwrap();
        async { ToolOutput::ok("marked \"it\"\nonce") }
    });
    let rig = Rig::new(backend).with_added_tools(Arc::new(tools));
    let engine = Engine::new(Arc::new(FileStore::new(scene.path("data"))), Arc::new(rig));
    let mut options = TaskOptions::default();
    options.model = Some(model.into());
    let request = TaskRequest::new(scene.workspace(), "go").options(options);
    let task = engine.spawn(request).await.unwrap();
    let outcome = engine.wait(task, WaitOptions::new()).await.unwrap();
    let Outcome::Settled(end) = outcome else { panic!("{outcome:?}") };
    [task.to_string(), end.result.or(end.error).unwrap()]
}

pub(super) fn a_host_tool_is_replayed(agent: Agent) {
    let recorded = scene([Reply::host_tool("mark", json!({"text": "a"})), Reply::text("done")]);
    let run = |scene: &Scene| with_host_tool(scene, set_up(agent, scene).0, agent.model());
    let (fresh, _) = replay_of(&recorded, &run(&recorded)[0]);
    assert_eq!([&run(&fresh)[1], &fresh.read("log")], ["done", "a"]);
}

#[test]
fn a_run_of_the_mock_replays_on_a_real_backend() {
    let script = mock::Script::text("done").calling("mark", json!({"text": "a"}));
    let recorded = scene([]);
    let [task, _] = with_host_tool(&recorded, Arc::new(MockBackend::new().rule("go", script)), "m");
    let (fresh, notes) = replay_of(&recorded, &task);
    let [_, answer] = with_host_tool(&fresh, set_up(Agent::Http, &fresh).0, "m");
    assert_eq!([answer, fresh.read("log")], ["done", "a"]);
    assert!(notes.contains("ran on the mock"), "{notes}");
}

pub(super) fn a_conversation_is_replayed_whole(agent: Agent) {
    let recorded = scene([Reply::text("one"), Reply::run("echo 2 > two"), Reply::text("two")]);
    let converse = |scene: &Scene| {
        let first = agent.run(scene, "first", &[], 0).has(json!({"result": "one"})).text("task");
        agent.run(scene, "second", &["--continue", &first], 0)
    };
    let (fresh, _) = replay_of(&recorded, &converse(&recorded).text("task"));
    converse(&fresh).has(json!({"result": "two"}));
    assert_eq!(fresh.read("two"), "2\n");
}

#[test]
fn descendants_are_replayed_and_abandoned_replies_are_not() {
    let spawn = |prompt| Reply::tool_call("spawn", json!({"prompt": prompt}));
    let recorded = scene([
        spawn("help"),
        Reply::chunks(["lost ", "words"])
            .with_fault(Fault::ErrorAfter200)
            .with_error(ApiError::overloaded()),
        spawn("dig"),
        Reply::run("pwd; echo deep > found"),
        Reply::text("dug"),
        Reply::text("helped"),
        Reply::text("done"),
    ]);
    let run = |scene: &Scene| Agent::Http.run(scene, "delegate", &["--max-retries", "1"], 0);
    let task = run(&recorded).text("task");
    let script: Value = recorded.json(&["export", &task, "--script"], 0);
    assert!(!script.to_string().contains("lost"), "{script}");
    let (fresh, notes) = replay_of(&recorded, &task);
    run(&fresh).has(json!({"result": "done"}));
    assert_eq!(
        (&*fresh.read("found"), fresh.fake.model_requests().len(), &*notes),
        ("deep\n", 6, "")
    );
}

#[test]
fn a_correction_of_the_answer_is_replayed_in_a_private_folder() {
    let recorded =
        scene([Reply::run("pwd"), Reply::text(""), Reply::text("prose"), Reply::text("[1]")]);
    let run = |scene: &Scene| {
        scene.write("../schema.json", r#"{"type": "array"}"#);
        Agent::Http.run(scene, "go", &["--output-schema", "../schema.json", "--isolate"], 0)
    };
    let first = run(&recorded);
    let script = recorded.json(&["export", &first.text("task"), "--script"], 0).to_string();
    assert!(!script.contains(&first.text("folder")), "{script}");
    let (fresh, _) = replay_of(&recorded, &first.text("task"));
    run(&fresh).has(json!({"structured": [1], "usage": first["usage"]}));
}

#[test]
fn a_changed_prompt_fails_the_replay() {
    let recorded = scene([Reply::text("done")]);
    let task = Agent::Http.run(&recorded, "fix the parser", &[], 0).text("task");
    let (fresh, _) = replay_of(&recorded, &task);
    Agent::Http.run(&fresh, "fix the lexer", &[], 1).has(json!({"state": "failed"}));
    let shown = failure(fresh);
    assert!(
        shown.ends_with("expected: \"fix the parser\"\n  got:      \"fix the lexer\""),
        "{shown}"
    );
}

#[test]
fn a_failed_run_is_exported_with_a_notice_and_a_form_must_be_named() {
    let recorded = scene([Reply::error(ApiError::status(400).message("no thanks"))]);
    let task = Agent::Http.run(&recorded, "go", &[], 1).text("task");
    recorded.run(&["export", &task]).complained(2, "--script");
    let (fresh, notes) = replay_of(&recorded, &task);
    assert!(notes.contains("has not completed"), "{notes}");
    assert!(Agent::Http.run(&fresh, "go", &[], 1).text("error").contains("no thanks"));
}
