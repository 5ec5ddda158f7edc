//! The README's library example, one `Rig` for every task, must not fail open.

use std::{
    env, fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_backend::{AgentBackend, Approval, ApprovalMode, Capability, EventKind};
use moorline_backend_http::{Endpoint, HttpBackend, Provider};
use moorline_e2e::scene::{Scene, steps};
use moorline_engine::{
    Engine, Outcome, PauseCode, Record, Rig, TaskOptions, TaskRequest, WaitOptions,
};
use moorline_fake_provider::Reply;
use moorline_policy::Rules;
use moorline_store::{FileStore, TaskId};
use moorline_workspace::{SessionOptions, WorkspaceHandle, WorkspaceOptions};
use rustix::process::{Signal, getpid, kill_process};
use serde_json::{Value, json};

use super::{Agent, cases::records, guards::latest_request, library::set_up, scene};
use crate::cli::{call, shell, write};

fn session() -> SessionOptions {
    SessionOptions::new("main").for_model(true)
}

/// As in the README, with the store beside the project.
fn engine_on(
    backend: Arc<dyn AgentBackend>,
    workspace: WorkspaceOptions,
    session: SessionOptions,
    data: PathBuf,
) -> Engine {
    let session = WorkspaceHandle::open(workspace).unwrap().create_session(session).unwrap();
    let rig = Rig::new(backend)
        .with_tools(session.tool_provider())
        .with_boundary(session.turn_boundary());
    Engine::new(Arc::new(FileStore::new(data)), Arc::new(rig))
}

fn http(url: &str) -> Arc<dyn AgentBackend> {
    Arc::new(HttpBackend::new(Endpoint::new(Provider::Chat, url).unwrap()))
}

fn engine(scene: &Scene) -> Engine {
    let workspace = WorkspaceOptions::new(scene.workspace());
    engine_on(http(&scene.fake.url()), workspace, session(), scene.path("data"))
}

#[track_caller]
fn assert_done(outcome: Outcome) {
    let is_done =
        matches!(&outcome, Outcome::Settled(end) if end.result.as_deref() == Some("done"));
    assert!(is_done, "{outcome:?}");
}

/// Runs a task that must end in `done`, and returns the results of its calls.
async fn run(engine: &Engine, scene: &Scene, options: TaskOptions) -> Vec<Value> {
    let request = TaskRequest::new(scene.workspace(), "go").options(options);
    let task = engine.spawn(request).await.unwrap();
    assert_done(engine.wait(task, WaitOptions::new()).await.unwrap());
    records(scene, &task.to_string(), "tool_result")
}

fn limited_to(capability: Capability) -> TaskOptions {
    let mut options = TaskOptions::default();
    options.capability = Some(capability);
    options
}

fn names_in(folder: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
    let mut names: Vec<_> = folder.read_dir().unwrap().map(|entry| name(entry).unwrap()).collect();
    names.sort();
    names
}

#[tokio::test]
async fn a_read_only_task_only_reads() {
    let scene = Scene::new(steps([
        call(write("by-files", "x")),
        call(shell("touch by-shell")),
        Reply::tool_call("read", json!({"path": "there"})),
        Reply::text("done"),
    ]));
    scene.write("there", "what it holds");
    let engine = engine(&scene);

    run(&engine, &scene, limited_to(Capability::ReadOnly)).await;
    assert_eq!(names_in(&scene.workspace()), ["there"]);
    assert!(latest_request(&scene).contains("what it holds"));

    run(&engine, &scene, TaskOptions::default()).await;
    assert_eq!(names_in(&scene.workspace()), ["by-files", "by-shell", "there"]);
}

#[tokio::test]
async fn a_task_of_another_folder_is_refused() {
    let scene = Scene::new([]);
    fs::create_dir(scene.path("other")).unwrap();
    let engine = engine(&scene);
    let task = engine.spawn(TaskRequest::new(scene.path("other"), "go")).await.unwrap();

    let outcome = engine.wait(task, WaitOptions::new()).await.unwrap();
    let Outcome::Paused(pause) = outcome else { panic!("{outcome:?}") };
    assert_eq!(pause.code, PauseCode::Workspace);
    assert!(pause.error.contains(scene.workspace().to_str().unwrap()), "{pause}");
    assert!(scene.fake.model_requests().is_empty());
}

/// The scene's temp folder stands for the system's, so that what is left there can be seen.
fn engine_with_own_temp(project: &Path, url: &str) -> Engine {
    let workspace =
        WorkspaceOptions::new(project).environment([("TMPDIR", project.with_file_name("tmp"))]);
    engine_on(http(url), workspace, session(), project.with_file_name("data"))
}

/// Drives a task in a copy of this test's process, which is killed once some files are in place.
async fn drive_until_killed(url: &str, task: TaskId) {
    let die_part_way = || {
        if Path::new("file-029").exists() {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
    };
    fail::cfg_callback("crash", die_part_way).unwrap();
    let engine = engine_with_own_temp(&env::current_dir().unwrap(), url);
    let outcome = engine.wait(task, WaitOptions::new()).await;
    panic!("was this built with `--features moorline/failpoints`? {outcome:?}");
}

#[tokio::test]
async fn a_kill_among_the_renames_is_taken_back() {
    if let (Ok(url), Ok(task)) = (env::var("RIG_URL"), env::var("RIG_TASK")) {
        return drive_until_killed(&url, task.parse().unwrap()).await;
    }
    let create = |n| json!({"op": "create", "path": format!("file-{n:03}"), "content": "new"});
    let operations = Vec::from_iter((0..256).map(create));
    let many = Reply::tool_call("files", json!({"operations": operations}));
    let scene = Scene::new([many, Reply::text("done")]);
    let (project, url) = (scene.workspace(), scene.fake.url());
    let request = TaskRequest::new(&project, "go");
    let task = engine_with_own_temp(&project, &url).spawn(request).await.unwrap();

    let mut child = scene.command(env::current_exe().unwrap());
    child.args(["--exact", "agents::rig::a_kill_among_the_renames_is_taken_back"]);
    let killed = scene.finish(child.env("RIG_URL", &url).env("RIG_TASK", task.to_string()));
    assert_eq!(killed.code, None, "{killed:?}");
    assert_eq!(names_in(&project).iter().filter(|name| name.starts_with("file-")).count(), 30);

    let engine = engine_with_own_temp(&project, &url);
    assert_done(engine.wait(task, WaitOptions::new()).await.unwrap());
    assert_eq!(names_in(&project), [""; 0]);
    assert_eq!(records(&scene, &task.to_string(), "tool_result")[0]["interrupted"], true);
    drop(engine);
    let left = names_in(&scene.path("tmp"));
    assert!(!left.iter().any(|name| name.starts_with("moorline-edits")), "{left:?}");
}

#[tokio::test]
async fn claude_works_within_the_sessions_and_the_tasks_limits() {
    let no_touch = Rules::new().deny("Bash(touch by-shell)".parse().unwrap());
    let all = Capability::All;
    for (session, capability, expected) in [
        (session(), all, &["by-shell", "hello.txt"][..]),
        (session().add_rules(no_touch), all, &["hello.txt"]),
        (session().no_shell(true), all, &["hello.txt"]),
        (session().tools(["read", "shell"]), all, &["by-shell"]),
        (session().capability(Capability::ReadOnly), all, &[]),
        (session(), Capability::ReadOnly, &[]),
    ] {
        let (claude, scene) = (Agent::Claude, scene([]));
        scene.write("there", "what it holds");
        let calls =
            [claude.write(&scene), claude.shell("touch by-shell"), claude.read(&scene, "there")];
        for reply in calls.into_iter().chain([Reply::text("done")]) {
            scene.fake.push(reply);
        }
        let workspace = WorkspaceOptions::new(scene.workspace());
        let engine = engine_on(set_up(claude, &scene).0, workspace, session, scene.path("data"));
        let mut options = limited_to(capability);
        options.model = Some(claude.model().into());

        let results = run(&engine, &scene, options).await;
        assert_eq!(names_in(&scene.workspace()), [expected, &["there"]].concat(), "{results:?}");
        assert!(latest_request(&scene).contains("what it holds"), "{results:?}");
    }
}

#[tokio::test]
async fn a_read_only_session_binds_the_agents_that_wait_in_a_hook() {
    for agent in [Agent::Codex, Agent::Gemini] {
        let scene = scene([]);
        for reply in [agent.write(&scene), agent.shell("touch by-shell"), Reply::text("done")] {
            scene.fake.push(reply);
        }
        let workspace = WorkspaceOptions::new(scene.workspace());
        let reader = session().capability(Capability::ReadOnly);
        let engine = engine_on(set_up(agent, &scene).0, workspace, reader, scene.path("data"));
        let mut options = TaskOptions::default();
        options.model = Some(agent.model().into());

        let results = run(&engine, &scene, options).await;
        assert_eq!(names_in(&scene.workspace()), [""; 0], "{agent:?}: {results:?}");
        assert_eq!(results.iter().filter(|result| result["denied"] == true).count(), 2);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_observer_can_approve_at_once() {
    let scene = Scene::new(steps([call(shell("echo ran >> log")), Reply::text("done")]));
    let engine = engine(&scene);
    let mut options = TaskOptions::default();
    options.approve = ApprovalMode::Prompt;
    for _ in 0..40 {
        let request = TaskRequest::new(scene.workspace(), "go").options(options.clone());
        let task = engine.spawn(request).await.unwrap();
        let (sender, mut requests) = tokio::sync::mpsc::unbounded_channel();
        let observing = WaitOptions::new().observe(move |_, entry| {
            if let Record::Agent(EventKind::ApprovalRequest { call, .. }) = &entry.record {
                sender.send(call.id.clone()).unwrap();
            }
        });
        let approver = engine.clone();
        let approval = tokio::spawn(async move {
            approver.approve(task, &requests.recv().await.unwrap(), Approval::Allow).await
        });
        let accepted = async { approval.await.unwrap().unwrap() };
        assert_done(tokio::join!(engine.wait(task, observing), accepted).0.unwrap());
    }
    assert_eq!(scene.read("log"), "ran\n".repeat(40));
}

#[tokio::test]
async fn the_default_shell_builds_a_crate_and_names_no_flags() {
    let scene = Scene::new([
        call(shell("cargo build --offline --quiet && target/debug/tiny")),
        call(shell("touch ../outside")),
        Reply::text("done"),
    ]);
    scene.write("Cargo.toml", "[package]\nname = 'tiny'\nedition = '2021'\n");
    scene.write("src/main.rs", r#"fn main() { print!("{}", 6 * 7) }"#);
    scene.write(".mcp.json", r#"{"docs": {"command": "true"}}"#);

    let engine = engine(&scene);
    let task = engine.spawn(TaskRequest::new(scene.workspace(), "go")).await.unwrap();
    assert_done(engine.wait(task, WaitOptions::new()).await.unwrap());
    let results = records(&scene, &task.to_string(), "tool_result");
    assert_eq!(results[0]["text"], "42", "{results:?}");
    let told = [&results[1..], &records(&scene, &task.to_string(), "notice")].concat();
    let told = json!(told).to_string();
    assert!(
        told.contains("the sandbox may have stopped") && told.contains("not trusted"),
        "{told}"
    );
    assert!(!told.contains("`--") && !told.contains("`moorline"), "{told}");
}
