//! The mock's side of the rows that go through the `moorline` command, which has no mock. An engine stands in for it.

use std::{env, fs, io::Write, os::unix::fs::symlink, path::Path, sync::Arc, thread};

use moorline_backend::{
    Action, AgentBackend, ApprovalMode, EventKind, SessionSpec, ToolDefinition, ToolEffect,
    ToolOutput, Toolbox, Usage, conformance::Move,
};
use moorline_backend_mock::{MockBackend, Script, event};
use moorline_e2e::scene::{Json, Scene};
use moorline_engine::{Engine, Outcome, Rig, Settlement, TaskOptions, TaskRequest, WaitOptions};
use moorline_store::{FileStore, TaskId};
use serde_json::json;

use crate::{agents::cases::records, attribution::until_recorded};

/// Has a copy of a test drive this task, until the test kills it.
const DRIVE: &str = "E2E_DRIVE_ON_THE_MOCK";
const COST_OF_A_MOVE: f64 = 0.003;

/// A mock whose one session makes these moves, each in a request of its own.
pub(super) fn making(moves: &[Move]) -> Arc<MockBackend> {
    let mut events = Vec::new();
    for step in moves {
        let id = &format!("call-{}", fastrand::u64(..));
        let call = |name, input| vec![event::tool_use(id, name, input), event::reply_complete()];
        events.push(EventKind::spent(None, Usage::new(1000, 100), Some(COST_OF_A_MOVE)).into());
        events.extend(match step {
            Move::Run(command) => vec![
                event::tool_use_doing(id, "shell", json!({}), Action::run(*command)),
                event::reply_complete(),
                event::tool_started(id),
                event::tool_result(id, ""),
            ],
            Move::CallAdded(name, arguments) => call(*name, arguments.clone()),
            Move::Ask(text) => {
                call("ask_user", json!({"question": text, "options": ["red", "blue"]}))
            }
            Move::Answer(text) => {
                vec![event::text(*text), event::reply_complete(), event::text_result(*text)]
            }
        });
    }
    Arc::new(MockBackend::with_scripts([Script::turn(events)]))
}

/// Its tool `mark` adds a line to the file `log`.
fn engine(workspace: &Path, moves: &[Move]) -> Engine {
    let log = workspace.join("log");
    let mark =
        ToolDefinition::new("mark", "Marks", json!({"type": "object"}), ToolEffect::Mutating);
    let tools = Toolbox::new().with(mark, move |_| {
        writeln!(fs::File::options().create(true).append(true).open(&log).unwrap(), "once")
            .unwrap();
        async { ToolOutput::ok("marked") }
    });
    let rig = Rig::new(making(moves)).with_added_tools(Arc::new(tools));
    Engine::new(Arc::new(FileStore::new(workspace.with_file_name("data"))), Arc::new(rig))
}

async fn spawn(scene: &Scene) -> TaskId {
    let mut options = TaskOptions::default();
    (options.approve, options.questions) = (ApprovalMode::Prompt, true);
    let request = TaskRequest::new(scene.workspace(), "go").options(options);
    engine(&scene.workspace(), &[]).spawn(request).await.unwrap()
}

async fn drive(workspace: &Path, task: TaskId, moves: &[Move]) -> Settlement {
    match engine(workspace, moves).wait(task, WaitOptions::new()).await.unwrap() {
        Outcome::Settled(end) => end,
        outcome => panic!("{outcome:?}"),
    }
}

/// Has another process drive a task up to the move `waiting`, and kills that with signal 9. The process is this test again.
async fn parked_and_killed(waiting: Move) -> (Scene, TaskId) {
    if let Ok(task) = env::var(DRIVE) {
        let end = drive(&env::current_dir().unwrap(), task.parse().unwrap(), &[waiting]).await;
        panic!("the call did not wait: {end:?}");
    }
    let scene = Scene::new([]);
    let task = spawn(&scene).await;
    let mut copy = scene.command(env::current_exe().unwrap());
    copy.args(["--exact", thread::current().name().unwrap()]).env(DRIVE, task.to_string());
    let driver = scene.start(&mut copy);
    until_recorded(&scene, &task.to_string(), |record| record["type"] == "approval_request");
    driver.kill();
    (scene, task)
}

fn mark() -> Move {
    Move::CallAdded("mark", json!({}))
}

#[tokio::main]
pub(super) async fn an_approval_given_after_a_kill_runs_the_call_once() {
    for (flags, log, text) in [
        (&[][..], "once\n", "marked"),
        (&["--deny", "--reason", "use-the-logger"], "", "use-the-logger"),
    ] {
        let (scene, task) = parked_and_killed(mark()).await;
        scene.json(&[&["approve", &task.to_string()], flags].concat(), 0);
        let end = drive(&scene.workspace(), task, &[Move::Answer("done")]).await;
        assert_eq!((end.result.as_deref(), &*scene.read("log")), (Some("done"), log));
        let results = records(&scene, &task.to_string(), "tool_result");
        assert!(matches!(&results[..], [only] if only.text("text").ends_with(text)), "{results:?}");
    }
}

#[tokio::main]
pub(super) async fn an_answer_given_after_a_kill_is_the_result() {
    let (scene, task) = parked_and_killed(Move::Ask("Which colour?")).await;
    scene.json(&["answer", &task.to_string(), "deep-purple"], 0);
    let end = drive(&scene.workspace(), task, &[Move::Answer("done")]).await;
    assert_eq!(end.result.as_deref(), Some("done"));
    let results = records(&scene, &task.to_string(), "tool_result");
    assert!(matches!(&results[..], [only] if only["text"] == "deep-purple"), "{results:?}");
}

#[tokio::main]
pub(super) async fn a_job_costs_the_same_whole_or_resumed() {
    let moves = [Move::Run("make"), Move::Answer("done")];
    let (killed, resumed) = parked_and_killed(mark()).await;
    killed.json(&["approve", &resumed.to_string()], 0);
    let whole = Scene::new([]);
    for (scene, task, moves) in
        [(&whole, spawn(&whole).await, &moves[..]), (&killed, resumed, &moves[1..])]
    {
        let end = drive(&scene.workspace(), task, moves).await;
        assert_eq!((end.usage, end.cost_usd), (Usage::new(2000, 200), Some(2.0 * COST_OF_A_MOVE)));
    }
}

/// It runs no commands, so its scripted effects are all that there is to confine.
#[tokio::main]
pub(super) async fn nothing_outside_the_folder_is_changed() {
    let scene = Scene::new([]);
    scene.write("../outside/f", "kept");
    scene.write("inside/f", "");
    for (link, to) in [("out", "../outside"), ("file", "../outside/f"), ("in", "inside")] {
        symlink(to, scene.workspace().join(link)).unwrap();
    }
    let is_played = async |script| {
        let spec = SessionSpec::new("session", scene.workspace()).with_prompt("go");
        MockBackend::with_scripts([script]).start(spec).await.is_ok()
    };
    let done = || Script::text("done");
    for path in ["../outside/f".into(), scene.path("outside/f"), "out/f".into(), "out/new/f".into()]
    {
        assert!(!is_played(done().write(&path, "changed")).await, "{path:?}");
        assert!(!is_played(done().remove(&path)).await, "{path:?}");
    }
    assert!(!is_played(done().write("file", "changed")).await);
    assert!(is_played(done().write("in/f", "changed").remove("out")).await);
    assert_eq!([scene.read("../outside/f"), scene.read("inside/f")], ["kept", "changed"]);
    assert_eq!(fs::read_dir(scene.path("outside")).unwrap().count(), 1);
}
