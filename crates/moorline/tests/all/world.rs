//! A project, a home folder and the mock, and engines over them.

use std::{fs, path::PathBuf, sync::Arc};

use moorline::{
    Builder, Environment, Error, Moorline,
    engine::Pause,
    flow::{Flow, Result, RunError},
};
use moorline_backend_mock::MockBackend;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tempfile::TempDir;
use tokio::sync::Notify;

pub(crate) struct World {
    root: TempDir,
    pub(crate) mock: Arc<MockBackend>,
    /// What the flows' steps have done.
    effects: Mutex<Vec<String>>,
    kill: Notify,
}

impl World {
    pub(crate) fn new(mock: MockBackend) -> Self {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("project")).unwrap();
        Self { root, mock: Arc::new(mock), effects: Mutex::default(), kill: Notify::new() }
    }

    pub(crate) fn project(&self) -> PathBuf {
        self.root.path().canonicalize().unwrap().join("project")
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.project().join(name)).unwrap_or_default()
    }

    pub(crate) fn environment(&self) -> Environment {
        Environment::default().with("HOME", self.root.path().join("home"))
    }

    /// With the mock as the agent `a`.
    pub(crate) fn builder(&self) -> Builder {
        let builder = Moorline::builder(self.environment()).agent("a", Arc::clone(&self.mock));
        let has_no_sandbox = cfg!(any(not(target_os = "linux"), moorline_portable));
        if has_no_sandbox {
            builder.sandbox(moorline::workspace::SandboxMode::Off)
        } else {
            builder
        }
    }

    pub(crate) async fn open(&self) -> Moorline {
        self.builder().open().await.unwrap()
    }

    /// Runs the world's one flow in a new engine.
    pub(crate) async fn run<T: Serialize + DeserializeOwned>(
        &self,
        code: impl AsyncFn(Flow) -> Result<T>,
    ) -> Result<T, Error> {
        self.open().await.flow(self.project(), "test").run(code).await
    }

    /// Runs it until its code calls [`die`](Self::die), and drops it there.
    pub(crate) async fn run_until_killed(&self, code: impl AsyncFn(Flow) -> Result<()>) {
        tokio::select! {
            ended = self.run(code) => panic!("the flow was to be killed, but gave {ended:?}"),
            () = self.kill.notified() => {}
        }
    }

    pub(crate) async fn die<T>(&self) -> T {
        self.kill.notify_one();
        std::future::pending().await
    }

    pub(crate) async fn effect(&self, name: &str) -> Result<String> {
        self.effects.lock().push(name.into());
        Ok(name.into())
    }

    pub(crate) fn effects(&self) -> Vec<String> {
        self.effects.lock().clone()
    }

    /// The prompt of each of the mock's sessions.
    pub(crate) fn prompts(&self) -> Vec<String> {
        self.mock
            .sessions()
            .into_iter()
            .filter_map(|session| Some(session.spec.prompt?.text))
            .collect()
    }
}

#[track_caller]
pub(crate) fn pause_of<T: std::fmt::Debug>(result: Result<T, Error>) -> Pause {
    match result {
        Err(Error::Flow(RunError::Paused { pause, .. })) => *pause,
        other => panic!("expected a pause, and got {other:?}"),
    }
}
