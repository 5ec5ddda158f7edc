use std::{
    convert::Infallible,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, UNIX_EPOCH},
};

use moorline_backend::{
    BoundaryError, EventKind, Secrets, TurnBoundary, TurnEnd, TurnOpening, TurnOutcome, TurnReport,
    TurnStart, async_trait,
};
use moorline_backend_mock::{MockBackend, Script, event};
use moorline_engine::{
    Engine, EngineError, Outcome, Record, Rig, Settlement, State, TaskRequest, WaitOptions,
};
use moorline_store::{FileStore, TaskId};
use tempfile::TempDir;

pub(crate) const HOUR: Duration = Duration::from_secs(3600);

/// Notes the boundaries that it is told of, and blocks the prompt "forbidden".
#[derive(Default)]
pub(crate) struct Boundaries(pub(crate) Mutex<Vec<String>>);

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

pub(crate) struct Fixture {
    pub(crate) engine: Engine,
    pub(crate) mock: Arc<MockBackend>,
    pub(crate) boundaries: Arc<Boundaries>,
    seconds: Arc<AtomicU64>,
    pub(crate) folder: TempDir,
}

impl Fixture {
    pub(crate) fn new(scripts: impl IntoIterator<Item = Script>) -> Self {
        Self::with(MockBackend::with_scripts(scripts))
    }

    pub(crate) fn with(mock: MockBackend) -> Self {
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

    pub(crate) fn request(&self, prompt: &str) -> TaskRequest {
        TaskRequest::new(self.folder.path(), prompt)
    }

    pub(crate) async fn spawn(&self, request: TaskRequest) -> TaskId {
        self.engine.spawn(request).await.unwrap()
    }

    pub(crate) async fn settle(&self, task: TaskId) -> Settlement {
        match self.engine.wait(task, WaitOptions::new()).await.unwrap() {
            Outcome::Settled(settlement) => settlement,
            other => panic!("{other:?}"),
        }
    }

    /// Drives the task until its session has begun, and detaches.
    pub(crate) async fn begin(&self, task: TaskId) {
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

    /// One of a task's files.
    pub(crate) fn file(&self, task: TaskId, name: &str) -> PathBuf {
        let folder = format!("workspaces/{}", task.to_string().replace('/', "/agents/"));
        self.folder.path().join(folder).join(name)
    }

    /// Adds a whole record to a journal, as another release might.
    pub(crate) async fn append(&self, task: TaskId, record: &str) {
        let mut attachment = self.engine.store().try_attach(task).await.unwrap().unwrap();
        attachment.append(record.as_bytes()).unwrap();
        attachment.commit().await.unwrap();
    }

    /// Changes one byte near the start of one of a task's files.
    pub(crate) fn spoil(&self, task: TaskId, name: &str) {
        let mut bytes = std::fs::read(self.file(task, name)).unwrap();
        bytes[0] ^= 1;
        std::fs::write(self.file(task, name), bytes).unwrap();
    }

    pub(crate) async fn wait(&self, task: TaskId) -> Result<Outcome, EngineError> {
        self.engine.wait(task, WaitOptions::new()).await
    }

    pub(crate) fn pass(&self, time: Duration) {
        self.seconds.fetch_add(time.as_secs(), Ordering::SeqCst);
    }

    /// What the user had said when the latest session started, its prompt last.
    pub(crate) fn said(&self) -> Vec<String> {
        let spec = self.mock.sessions().pop().unwrap().spec;
        let earlier = spec.history.events().iter().filter_map(|event| match event {
            EventKind::UserMessage { message, .. } => Some(message.clone()),
            _ => None,
        });
        earlier.chain(spec.prompt.clone()).map(|message| message.text).collect()
    }
}

pub(crate) fn stalled() -> Script {
    Script::events([event::init()]).stall()
}

pub(crate) async fn no_clean_up(_: TaskId) -> Result<(), Infallible> {
    Ok(())
}
