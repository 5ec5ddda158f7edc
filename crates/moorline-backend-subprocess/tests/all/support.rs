use std::{fs, path::PathBuf};

use moorline_backend::{AgentBackend, BackendError, EventKind, SessionSpec, TurnResult};
use moorline_backend_subprocess::{SubprocessBackend, dialect::Dialect};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Shell that prints Claude Code's opening line, and its closing one.
pub(crate) const INIT: &str = r#"echo '{"type":"system","subtype":"init","session_id":"t1"}'"#;
pub(crate) const RESULT: &str = r#"echo '{"type":"result","subtype":"success","result":"ok"}'"#;

/// A folder and a shell script that stands in for an agent.
pub(crate) struct Stub {
    folder: TempDir,
    pub(crate) backend: SubprocessBackend,
}

impl Stub {
    pub(crate) fn new(dialect: impl Dialect, script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let script =
            format!("[ \"$1\" = --version ] && echo ${{LC_VERSION:-9.9.9}} && exit\n{script}");
        let backend = SubprocessBackend::new(dialect)
            .with_command(["sh", "-c", &script, "stub"])
            .with_environment([("PATH", "/usr/bin:/bin")]);
        Self { folder, backend }
    }

    /// Prints these lines whatever it is sent, and saves what it is sent in `stdin`.
    pub(crate) fn printing(dialect: impl Dialect, lines: &[Value]) -> Self {
        let lines: String = lines.iter().map(|line| format!("{line}\n")).collect();
        Self::replaying(dialect, lines.as_bytes())
    }

    pub(crate) fn replaying(dialect: impl Dialect, bytes: &[u8]) -> Self {
        let stub = Self::new(dialect, "cat stdout; cat > stdin");
        fs::write(stub.path("stdout"), bytes).unwrap();
        stub
    }

    pub(crate) fn with(self, change: impl FnOnce(SubprocessBackend) -> SubprocessBackend) -> Self {
        Self { backend: change(self.backend), ..self }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub(crate) fn spec(&self) -> SessionSpec {
        SessionSpec::new("s", self.folder.path()).with_prompt("go")
    }

    pub(crate) async fn events(&self, spec: SessionSpec) -> Result<Vec<EventKind>, BackendError> {
        let (mut session, mut events) = (self.backend.start(spec).await?, Vec::new());
        while let Some(event) = session.next_event().await? {
            events.push(event.kind);
        }
        Ok(events)
    }

    pub(crate) async fn result(&self, spec: SessionSpec) -> TurnResult {
        result_of(&self.events(spec).await.unwrap())
    }

    pub(crate) async fn unavailable(&self) -> String {
        match self.events(self.spec()).await {
            Err(BackendError::Unavailable { message, .. }) => message,
            other => panic!("{other:?}"),
        }
    }
}

pub(crate) fn result_of(events: &[EventKind]) -> TurnResult {
    let Some(EventKind::Result(result)) = events.last() else { panic!("{events:?}") };
    result.clone()
}

/// The types of the events, without those that carry no structure.
pub(crate) fn outline(events: &[EventKind]) -> String {
    let types = events.iter().map(|event| json!(event)["type"].as_str().unwrap().to_owned());
    types.filter(|kind| kind != "other" && kind != "assistant_delta").collect::<Vec<_>>().join(" ")
}

pub(crate) fn claude_init() -> Value {
    json!({"type": "system", "subtype": "init", "session_id": "t1"})
}
