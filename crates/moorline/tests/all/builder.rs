//! What the builder gives every task.

use moorline::{
    Moorline, Profile, Settings, Tool,
    engine::{Outcome, PauseCode, Record, TaskRequest, WaitOptions},
    store::TaskId,
};
use moorline_backend::{Capability, EventKind, ToolCall, ToolOutput, Verdict};
use moorline_backend_mock::{MockBackend, Script, When};
use moorline_fake_provider::{FakeProvider, Reply};
use serde_json::json;

use crate::world::World;

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Sum {
    a: u8,
    b: u8,
}

async fn outputs_of(moorline: &Moorline, request: TaskRequest) -> Vec<ToolOutput> {
    let task = moorline.spawn(request).await.unwrap();
    let outcome = moorline.engine().wait(task, WaitOptions::new()).await.unwrap();
    assert!(matches!(&outcome, Outcome::Settled(end) if end.result.is_some()), "{outcome:?}");
    results(moorline, task).await
}

async fn results(moorline: &Moorline, task: TaskId) -> Vec<ToolOutput> {
    let (mut journal, mut outputs) = (moorline.engine().follower(task), Vec::new());
    while let Some(entry) = journal.try_next().await.unwrap() {
        if let Record::Agent(EventKind::ToolResult { output, .. }) = entry.record {
            outputs.push(output);
        }
    }
    outputs
}

#[tokio::test]
async fn a_typed_tool_gets_its_arguments_and_a_bad_call_or_a_panic_stops_nothing() {
    let script = Script::text("done")
        .calling("add", json!({"a": 1, "b": 2}))
        .calling("add", json!({"a": "one"}))
        .calling("add", json!({"a": 255, "b": 1}))
        .calling("where", json!({"a": 0, "b": 0}));
    let world = World::new(MockBackend::new().rule(When::new(), script));
    let add = Tool::new("add", "Adds", async |Sum { a, b }| {
        Ok(json!({"sum": a.checked_add(b).unwrap()}))
    });
    let place = Tool::with_caller("where", "Tells", async |caller, _: Sum| Ok(caller.folder));
    let moorline = world.builder().tool(add).tool(place).open().await.unwrap();
    let outputs =
        outputs_of(&moorline, moorline.named_agent(&world.project(), "a").unwrap().request("go"))
            .await;
    let texts = Vec::from_iter(outputs.iter().map(|output| output.text.as_str()));
    assert_eq!((texts[0], texts[3]), (r#"{"sum":3}"#, world.project().to_str().unwrap()));
    assert!(texts[1].starts_with("bad arguments") && texts[2].contains("crashed"), "{texts:?}");

    let badly_named = Tool::new("a b", "", async |_: Sum| Ok(()));
    assert!(
        world.builder().tool(badly_named).open().await.unwrap_err().to_string().contains("`a b`")
    );
}

#[tokio::test]
async fn a_tools_long_result_is_cut_for_an_agent_with_tools_of_its_own() {
    let script = Script::text("done").calling("dump", json!({"a": 0, "b": 0}));
    let world = World::new(MockBackend::new().rule(When::new(), script));
    let dump = Tool::new("dump", "Dumps", async |_: Sum| Ok("line\n".repeat(100_000) + "end"));
    let moorline = world.builder().tool(dump).open().await.unwrap();
    let request = moorline.named_agent(&world.project(), "a").unwrap().request("go");
    let text = &outputs_of(&moorline, request).await[0].text;
    assert!(
        text.len() < 170 << 10 && text.starts_with("line\n") && text.contains("end"),
        "{}",
        text.len()
    );
}

#[tokio::test]
async fn the_policy_and_the_rules_bind_the_mock_and_no_engine_without_the_policy_drives_the_task() {
    let script = Script::text("done").running("git push").running("rm -r src").running("ls");
    let world = World::new(MockBackend::new().rule(When::new(), script));
    let no_push = |call: &ToolCall| match call.action == moorline_backend::Action::run("git push") {
        true => Verdict::Deny("no".into()),
        false => Verdict::Pass,
    };
    let mut defaults = Settings::default();
    defaults.deny.push("Bash(rm *)".parse().unwrap());
    let moorline = world.builder().policy(no_push).defaults(defaults).open().await.unwrap();
    let agent = moorline.named_agent(&world.project(), "a").unwrap();
    let denied =
        Vec::from_iter(outputs_of(&moorline, agent.request("go")).await.iter().map(|it| it.denied));
    assert_eq!(denied, [true, true, false]);

    let task = moorline.spawn(agent.request("go")).await.unwrap();
    let outcome = world.open().await.engine().wait(task, WaitOptions::new()).await.unwrap();
    assert!(
        matches!(outcome, Outcome::Paused(pause) if pause.code == PauseCode::Program && pause.error.contains("policy"))
    );
    assert_eq!(world.mock.sessions().len(), 1);
}

#[tokio::test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
async fn it_is_strict_by_default_even_for_a_request_made_by_hand_and_keeps_to_a_capability() {
    let world = World::new(MockBackend::new());
    let key = world.project().with_file_name("home").join(".ssh/id_rsa");
    std::fs::create_dir_all(key.parent().unwrap()).unwrap();
    std::fs::write(&key, "private").unwrap();
    let script = moorline_fake_provider::Script::new()
        .rule(
            moorline_fake_provider::When::new().step(1),
            Reply::tool_call("shell", json!({"command": "touch made; cat ~/.ssh/id_rsa"})),
        )
        .default_reply(Reply::text("done"));
    let fake = FakeProvider::start(script).unwrap();
    let reader =
        Profile::default().with(|settings| settings.capability = Some(Capability::ReadOnly));
    let builder = Moorline::builder(world.environment().with("MOORLINE_BASE_URL", fake.url()));
    let moorline = builder.agent("reader", reader).open().await.unwrap();

    let read_only = moorline.named_agent(&world.project(), "reader").unwrap().request("go");
    assert!(
        outputs_of(&moorline, read_only).await[0].is_error
            && !world.project().join("made").exists()
    );
    let output = outputs_of(&moorline, TaskRequest::new(world.project(), "go")).await.remove(0);
    assert!(
        world.project().join("made").exists()
            && !output.text.contains("private\n")
            && output.is_error,
        "{output:?}"
    );
    assert!(!output.text.contains("--"), "{output:?}");
}

#[tokio::test]
async fn a_child_is_refused_unless_it_has_its_parents_rules() {
    let world = World::new(MockBackend::with_scripts([]));
    let moorline = world.open().await;
    let mut plain = Settings::default();
    plain.agent = Some("a".into());
    let request = |settings| moorline.agent(&world.project(), settings).unwrap().request("go");
    let mut guarded = plain.clone();
    guarded.deny.push("Bash(git push *)".parse().unwrap());
    let parent = moorline.spawn(request(guarded)).await.unwrap();

    let refusal = moorline.spawn(request(plain.clone()).child_of(parent)).await.unwrap_err();
    assert!(refusal.to_string().contains("parent's rule `Bash(git push *)`"), "{refusal}");
    let inherited = moorline.with_rules_of(parent, plain).await.unwrap();
    let child = moorline.spawn(request(inherited).child_of(parent)).await.unwrap();
    assert_eq!(moorline.engine().family(parent).await.unwrap(), [parent, child]);
}
