//! A Rust tool beside the built-in ones, under an engine and a workspace.

use std::sync::Arc;

use moorline_backend::{ToolDefinition, ToolEffect, ToolOutput, Toolbox};
use moorline_e2e::scene::Scene;
use moorline_engine::{Engine, Outcome, Rig, TaskOptions, TaskRequest, WaitOptions};
use moorline_fake_provider::Reply;
use moorline_store::FileStore;
use moorline_workspace::{SessionOptions, WorkspaceHandle, WorkspaceOptions};
use serde_json::json;
use tokio::sync::Notify;

use super::{Agent, cases::records, guards::latest_request, library::set_up, scene};

/// `mark` appends its `text` to a file, and with the text `hang` then never returns.
fn engine(agent: Agent, scene: &Scene, hanging: &Arc<Notify>) -> Engine {
    let (log, hanging) = (scene.workspace().join("log"), Arc::clone(hanging));
    let parameters = json!({"type": "object", "properties": {"text": {"type": "string"}}});
    let tool = |name| ToolDefinition::new(name, "Marks", parameters.clone(), ToolEffect::Mutating);
    let mark = move |call: moorline_backend::ToolCall| {
        let (log, hanging) = (log.clone(), Arc::clone(&hanging));
        async move {
            let text = call.arguments["text"].as_str().unwrap();
            std::fs::write(&log, std::fs::read_to_string(&log).unwrap_or_default() + text).unwrap();
            if text == "hang" {
                hanging.notify_one();
                std::future::pending::<()>().await;
            }
            ToolOutput::ok(format!("marked-{text}"))
        }
    };
    let tools = Toolbox::new().with(tool("mark"), mark.clone()).with(tool("forbidden"), mark);

    let workspace = WorkspaceHandle::open(WorkspaceOptions::new(scene.workspace())).unwrap();
    let rules = moorline_policy::Rules::new().deny("forbidden".parse().unwrap());
    let options = SessionOptions::new("session").add_rules(rules);
    let rig = Rig::new(set_up(agent, scene).0).with_added_tools(Arc::new(tools));
    let rig = match agent {
        Agent::Http => rig.with_tools(workspace.create_session(options).unwrap().tool_provider()),
        _ => rig.with_guard(
            workspace.create_session(options.for_agent(false)).unwrap().guard().unwrap(),
        ),
    };
    Engine::new(Arc::new(FileStore::new(scene.path("data"))), Arc::new(rig))
}

#[tokio::test]
async fn the_fake_reaches_a_host_tool_with_the_default_model_of_codex() {
    let scene = scene([Reply::host_tool("mark", json!({"text": "a"})), Reply::text("done")]);
    let engine = engine(Agent::Codex, &scene, &Arc::default());
    let task = engine.spawn(TaskRequest::new(scene.workspace(), "go")).await.unwrap();
    engine.wait(task, WaitOptions::new()).await.unwrap();
    assert!(scene.fake.model_requests()[0].conversation().tools.contains(&"exec".into()));
    assert_eq!(scene.read("log"), "a");
}

#[tokio::main]
pub(super) async fn a_host_tool_follows_the_rules_and_never_runs_twice(agent: Agent) {
    let call = |name, text| agent.call_added(name, json!({"text": text}));
    let scene = scene([
        call("forbidden", "no"),
        call("mark", "a"),
        call("mark", "hang"),
        Reply::text("done"),
    ]);
    let hanging = Arc::new(Notify::new());
    let engine = engine(agent, &scene, &hanging);
    let mut options = TaskOptions::default();
    options.model = Some(agent.model().into());
    let task =
        engine.spawn(TaskRequest::new(scene.workspace(), "go").options(options)).await.unwrap();
    tokio::select! {
        outcome = engine.wait(task, WaitOptions::new()) => panic!("{outcome:?}"),
        () = hanging.notified() => {}
    }
    let outcome = engine.wait(task, WaitOptions::new()).await.unwrap();
    let Outcome::Settled(end) = outcome else { panic!("{outcome:?}") };
    assert_eq!((end.result.as_deref(), &*scene.read("log")), (Some("done"), "ahang"));
    let results = records(&scene, &task.to_string(), "tool_result");
    let marks = results.iter().map(|it| (it["denied"] == true, it["interrupted"] == true));
    assert_eq!(Vec::from_iter(marks), [(true, false), (false, false), (false, true)]);
    let heard = latest_request(&scene);
    assert!(heard.contains("marked-a") && heard.contains("hang"), "{heard}");

    // The task is of format 1, which has no place for a record of a new type.
    assert_eq!(records(&scene, &task.to_string(), "spent").len(), 0);
    assert_eq!(engine.inspect(task).await.unwrap().usage, end.usage);
    assert!(end.usage.total() > 0);
}
