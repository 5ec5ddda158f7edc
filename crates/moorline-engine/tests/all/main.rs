//! The engine over the mock backend. Kills, budgets and races are tested end to end, through the command.
#![allow(clippy::unwrap_used)]

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, UNIX_EPOCH},
};

use moorline_backend::{
    BoundaryError, EventKind, Feature, Features, Secrets, Trouble, TurnBoundary, TurnEnd,
    TurnOpening, TurnOutcome, TurnReport, TurnStart, async_trait,
};
use moorline_backend_mock::{MockBackend, Script, event};
use moorline_engine::{
    Bound, Delivery, Ending, Engine, EngineError, MAX_MESSAGE_BYTES, Outcome, PauseCode, Record,
    Rig, Settlement, State, TaskOptions, TaskRequest, WaitOptions,
};
use moorline_store::{FileStore, TaskId};
use tempfile::TempDir;

const HOUR: Duration = Duration::from_secs(3600);

/// Notes the boundaries that it is told of, and blocks the prompt "forbidden".
#[derive(Default)]
struct Boundaries(Mutex<Vec<String>>);

#[async_trait]
impl TurnBoundary for Boundaries {
    async fn before_turn(&self, turn: &TurnStart) -> Result<TurnOpening, BoundaryError> {
        self.0.lock().unwrap().push(format!(
            "{} {}",
            if turn.resumed { "resume" } else { "begin" },
            turn.number
        ));
        let mut opening = TurnOpening::default();
        opening.blocked = (turn.prompt == "forbidden").then(|| "not allowed".into());
        opening.context.extend((turn.prompt == "needs context").then(|| "Context.".into()));
        Ok(opening)
    }

    async fn after_turn(&self, turn: &TurnEnd) -> Result<TurnReport, BoundaryError> {
        self.0.lock().unwrap().push(match &turn.outcome {
            TurnOutcome::Cancelled { category, .. } => category.clone(),
            outcome => format!("{outcome:?}"),
        });
        Ok(TurnReport::default())
    }
}

struct Fixture {
    engine: Engine,
    mock: Arc<MockBackend>,
    boundaries: Arc<Boundaries>,
    seconds: Arc<AtomicU64>,
    folder: TempDir,
}

impl Fixture {
    fn new(scripts: impl IntoIterator<Item = Script>) -> Self {
        Self::with(MockBackend::with_scripts(scripts))
    }

    fn with(mock: MockBackend) -> Self {
        let (folder, mock, boundaries) =
            (tempfile::tempdir().unwrap(), Arc::new(mock), Arc::new(Boundaries::default()));
        let mut rig = Rig::new(mock.clone()).with_boundary(boundaries.clone());
        rig.secrets = Secrets::new(["sk-secret-key"]);
        let seconds = Arc::new(AtomicU64::new(1_000_000));
        let now = Arc::clone(&seconds);
        let engine = Engine::new(Arc::new(FileStore::new(folder.path())), Arc::new(rig))
            .with_clock(move || UNIX_EPOCH + Duration::from_secs(now.load(Ordering::SeqCst)));
        Self { engine, mock, boundaries, seconds, folder }
    }

    fn request(&self, prompt: &str) -> TaskRequest {
        TaskRequest::new(self.folder.path(), prompt)
    }

    async fn spawn(&self, request: TaskRequest) -> TaskId {
        self.engine.spawn(request).await.unwrap()
    }

    async fn settle(&self, task: TaskId) -> Settlement {
        match self.engine.wait(task, WaitOptions::new()).await.unwrap() {
            Outcome::Settled(settlement) => settlement,
            other => panic!("{other:?}"),
        }
    }

    /// Drives the task until its session has begun, and detaches.
    async fn begin(&self, task: TaskId) {
        let mut follower = self.engine.follower(task);
        let has_begun = async move {
            while !matches!(
                follower.next().await.unwrap().unwrap().record,
                Record::Agent(EventKind::Init { .. })
            ) {}
        };
        let outcome = self.engine.wait(task, WaitOptions::new().until(has_begun)).await.unwrap();
        assert_eq!(outcome, Outcome::Unfinished(State::Resumable));
    }

    fn pass(&self, time: Duration) {
        self.seconds.fetch_add(time.as_secs(), Ordering::SeqCst);
    }

    /// What the user had said when the latest session started, its prompt last.
    fn said(&self) -> Vec<String> {
        let spec = self.mock.sessions().pop().unwrap().spec;
        let earlier = spec.history.events().iter().filter_map(|event| match event {
            EventKind::UserMessage { message, .. } => Some(message.clone()),
            _ => None,
        });
        earlier.chain(spec.prompt.clone()).map(|message| message.text).collect()
    }
}

fn stalled() -> Script {
    Script::events([event::init()]).stall()
}

#[tokio::test]
async fn each_message_is_a_turn_between_boundaries_and_usage_adds_up() {
    let fixture = Fixture::new([Script::error("no"), Script::text("yes")]);
    let task = fixture.spawn(fixture.request("first")).await;
    let blocked = fixture.engine.send(task, "forbidden", Delivery::Queued).await.unwrap();
    fixture.engine.send(task, "needs context", Delivery::Queued).await.unwrap();

    let settlement = fixture.settle(task).await;
    assert_eq!(
        (settlement.result.as_deref(), settlement.usage.total()),
        (Some("yes"), 2 * event::usage().total())
    );
    assert_eq!(
        *fixture.boundaries.0.lock().unwrap(),
        ["begin 1", "Failed", "begin 2", "Failed", "begin 3", "Completed"]
    );
    assert_eq!(fixture.said(), ["first", "Context.\n\nneeds context"]);
    let reply = fixture.engine.wait(task, WaitOptions::new().message(blocked)).await.unwrap();
    assert!(
        matches!(reply, Outcome::Settled(reply) if reply.error.as_deref() == Some("not allowed"))
    );
}

#[tokio::test]
async fn a_detached_or_paused_turn_is_resumed_with_no_new_prompt() {
    let fixture = Fixture::new([
        stalled(),
        Script::turn([event::troubled_result(Trouble::Quota, "no credit")]),
        Script::text("done"),
    ]);
    let task = fixture.spawn(fixture.request("go")).await;
    fixture.begin(task).await;
    let paused = fixture.engine.wait(task, WaitOptions::new()).await.unwrap();
    assert!(matches!(paused, Outcome::Paused(pause) if pause.code == PauseCode::Quota));
    assert_eq!(fixture.engine.state(task).await.unwrap(), State::Paused);

    fixture.settle(task).await;
    assert_eq!(
        (fixture.mock.sessions()[2].spec.prompt.clone(), fixture.said()),
        (None, vec!["go".to_owned()])
    );
    assert_eq!(
        *fixture.boundaries.0.lock().unwrap(),
        ["begin 1", "detached", "resume 1", "paused", "resume 1", "Completed"]
    );
}

#[tokio::test]
async fn a_deadline_that_passes_between_attaches_still_closes_the_turn() {
    let fixture = Fixture::new([stalled()]);
    let task = fixture.spawn(fixture.request("go").deadline(HOUR)).await;
    fixture.begin(task).await;
    fixture.pass(HOUR);
    assert_eq!(fixture.settle(task).await.stopped_by, Some(Bound::Deadline));
    assert_eq!(*fixture.boundaries.0.lock().unwrap(), ["begin 1", "detached", "deadline"]);
}

#[tokio::test]
async fn what_a_backend_cannot_do_is_queued_or_fails_by_name() {
    let features = Features::all().without(Feature::Steering).without(Feature::Effort);
    let fixture = Fixture::with(
        MockBackend::with_scripts(["one", "two"].map(Script::text)).with_features(features),
    );
    let task = fixture.spawn(fixture.request("go")).await;
    fixture.engine.send(task, "steer", Delivery::Steer).await.unwrap();
    assert_eq!(fixture.settle(task).await.result.as_deref(), Some("two"));

    let mut options = TaskOptions::default();
    options.effort = Some("high".into());
    let settlement =
        fixture.settle(fixture.spawn(fixture.request("go").options(options)).await).await;
    assert!(settlement.state == Ending::Failed && settlement.error.unwrap().contains("effort"));
}

#[tokio::test]
async fn waiting_on_the_last_task_of_a_context_runs_the_earlier_ones_first() {
    let fixture = Fixture::new(["1", "2"].map(Script::text));
    let mut tasks = Vec::new();
    for prompt in ["one", "cancelled", "three"] {
        tasks.push(fixture.spawn(fixture.request(prompt).in_context("c")).await);
    }
    fixture.engine.cancel(tasks[1], None).await.unwrap();
    fixture.settle(tasks[1]).await;
    assert_eq!(fixture.settle(tasks[2]).await.result.as_deref(), Some("2"));
    assert_eq!(fixture.said(), ["one", "three"]);
}

#[tokio::test]
async fn only_old_settled_tasks_that_nothing_needs_expire() {
    let fixture = Fixture::new(["done"; 4].map(Script::text));
    let [lone, continued, parent] = [
        fixture.spawn(fixture.request("a")).await,
        fixture.spawn(fixture.request("b")).await,
        fixture.spawn(fixture.request("c")).await,
    ];
    let child = fixture.spawn(fixture.request("d").child_of(parent)).await;
    for task in [lone, continued, child] {
        fixture.settle(task).await;
    }
    fixture.pass(HOUR * 2);
    let recent = fixture.spawn(fixture.request("e").continuing(continued)).await;
    fixture.settle(recent).await;
    assert_eq!(fixture.engine.expired(HOUR).await.unwrap(), [lone]);

    fixture.pass(HOUR);
    let expired = fixture.engine.expired(HOUR).await.unwrap();
    assert!(
        expired.len() == 3 && expired[0] == recent && expired.contains(&continued),
        "{expired:?}"
    );
}

#[tokio::test]
async fn secrets_are_not_stored_and_oversized_input_is_refused() {
    let fixture = Fixture::new([Script::text("the key is sk-secret-key")]);
    let task = fixture.spawn(fixture.request("go")).await;
    let oversized =
        fixture.engine.send(task, "x".repeat(MAX_MESSAGE_BYTES + 1), Delivery::Queued).await;
    assert!(matches!(oversized, Err(EngineError::TooLarge { .. })));
    assert_eq!(fixture.settle(task).await.result.as_deref(), Some("the key is [redacted]"));
    let mut follower = fixture.engine.follower(task);
    while let Some(entry) = follower.next().await.unwrap() {
        assert!(!entry.json().contains("sk-secret"), "{entry:?}");
    }
}

#[tokio::test]
async fn only_messages_that_still_wait_fill_the_inbox() {
    let fixture = Fixture::new([Script::text("first"), Script::text("second")]);
    let task = fixture.spawn(fixture.request("go")).await;
    // Written in one piece, since ten thousand posts are as many syncs.
    let mut inbox = String::new();
    for number in 1..10_000 {
        let mail = format!(
            r#"{{"type":"message","id":"{number}","message":{{"text":"hi"}},"steer":false}}"#
        );
        let record = moorline_store::Record::seal(inbox.len() as u64 + 1, mail.as_bytes()).unwrap();
        inbox.extend([record.json(), "\n"]);
    }
    let folder = format!("workspaces/{}", task.to_string().replace('/', "/agents/"));
    std::fs::write(fixture.folder.path().join(folder).join("inbox.jsonl"), inbox).unwrap();

    let send = || fixture.engine.send(task, "one more", Delivery::Queued);
    send().await.unwrap();
    assert!(matches!(send().await, Err(EngineError::InboxFull(_))));
    fixture.engine.wait(task, WaitOptions::new().message("1".into())).await.unwrap();
    send().await.unwrap();
    assert!(matches!(send().await, Err(EngineError::InboxFull(_))));

    fixture.engine.cancel(task, None).await.unwrap();
    fixture.settle(task).await;
    let refusal = send().await;
    assert!(
        matches!(refusal, Err(EngineError::Store(moorline_store::StoreError::Closed(_)))),
        "{refusal:?}"
    );
}
