#![allow(clippy::unwrap_used, missing_docs)]

mod arguments;
mod checkpoints;
mod conversation;
mod extensions;
mod files;
mod hooks;
mod project;
mod rig;
mod sandbox;
mod search;
mod sessions;
mod terminal;

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use moorline_backend::{
    ToolCall, ToolOutput, ToolProvider, TurnBoundary, TurnEnd, TurnOpening, TurnOutcome,
    TurnReport, TurnStart,
};
use moorline_workspace::{SandboxMode, Session, SessionOptions, WorkspaceHandle, WorkspaceOptions};
use serde_json::{Value, json};

/// A scratch folder that holds the workspace at `root/`. Paths are given from the top.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        fs::create_dir(scratch.at("root")).unwrap();
        scratch
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(path)
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.at(path).parent().unwrap()).unwrap();
        fs::write(self.at(path), content).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.at(path)).unwrap_or_default()
    }

    fn options(&self) -> WorkspaceOptions {
        let tmp = self.0.path().to_str().unwrap();
        WorkspaceOptions::new(self.at("root"))
            .sandbox(SANDBOX)
            .inherits_toolchains(false)
            .names_flags(true)
            .environment([("PATH", env!("PATH")), ("TMPDIR", tmp)])
    }

    fn session(&self) -> Session {
        open(self.options()).1
    }

    /// With a home that outlives the handle, as the command has.
    fn model_session(&self, options: SessionOptions) -> Session {
        let handle = WorkspaceHandle::open(self.options().home(self.at("data"))).unwrap();
        handle.create_session(options.for_model(true)).unwrap()
    }

    /// Runs a script as the user would, in the workspace.
    fn sh(&self, script: &str) {
        let identity = "git() { command git -c user.name=n -c user.email=e \"$@\"; }";
        let mut command = std::process::Command::new("sh");
        command.args(["-ec", &format!("{identity}; {script}")]).current_dir(self.at("root"));
        assert!(
            command.env_clear().env("PATH", env!("PATH")).status().unwrap().success(),
            "{script}"
        );
    }

    /// Waits for a command to write its process id to a file.
    async fn pid(&self, path: &str) -> String {
        until(|| self.read(path).ends_with('\n')).await;
        self.read(path)
    }
}

fn open(options: WorkspaceOptions) -> (WorkspaceHandle, Session) {
    let handle = WorkspaceHandle::open(options).unwrap();
    let session = handle.create_session(SessionOptions::new("main")).unwrap();
    (handle, session)
}

async fn call(session: &Session, tool: &str, arguments: Value) -> ToolOutput {
    session.call(&ToolCall::new("c", tool, arguments)).await
}

async fn shell(session: &Session, command: &str) -> ToolOutput {
    call(session, "shell", json!({"command": command})).await
}

async fn background(session: &Session, command: &str) {
    let output = call(session, "shell", json!({"command": command, "background": true})).await;
    assert_eq!(output.text, "started task c");
}

/// The code that systems other than Linux get has no sandbox, and kills only a process group.
const IS_PORTABLE: bool = cfg!(any(not(target_os = "linux"), moorline_portable));
const SANDBOX: SandboxMode = if IS_PORTABLE { SandboxMode::Off } else { SandboxMode::Auto };
/// Put before a command, takes it as far from its parent as a kill can follow.
const DETACH: &str = if IS_PORTABLE { "" } else { "setsid" };

fn alive(pid: &str) -> bool {
    Path::new("/proc").join(pid.trim()).exists()
}

async fn until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

async fn files(session: &Session, operations: Value) -> ToolOutput {
    call(session, "files", json!({"operations": operations})).await
}

fn tool_names(session: &Session) -> String {
    session.tools().iter().map(|tool| tool.name.as_str()).collect::<Vec<_>>().join(" ")
}

async fn begin(session: &Session) -> TurnOpening {
    session.before_turn(&TurnStart::new(1, "hello")).await.unwrap()
}

async fn finish(session: &Session) -> TurnReport {
    session.after_turn(&TurnEnd::new(1, TurnOutcome::Completed)).await.unwrap()
}

async fn read(session: &Session, path: &str) -> ToolOutput {
    call(session, "read", json!({"path": path})).await
}

async fn write(session: &Session, path: &str, content: &str) -> ToolOutput {
    files(session, json!([{"op": "write", "path": path, "content": content}])).await
}

#[track_caller]
fn assert_refused(output: ToolOutput, words: &str) {
    assert!(output.is_error && output.text.contains(words), "{words:?} is not in {output:?}");
}
