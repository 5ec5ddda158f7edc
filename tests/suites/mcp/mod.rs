//! A workspace against the MCP project's own test server, on each transport.

use std::{fs, path::PathBuf};

use moorline_backend::{ToolCall, ToolOutput, ToolProvider, TurnBoundary, TurnStart};
use moorline_e2e::peers;
use moorline_process::Command;
use moorline_workspace::{Session, SessionOptions, TrustStore, WorkspaceHandle, WorkspaceOptions};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};

const KEY: &str = "dummy-key-0123456789";

pub(crate) fn server() -> PathBuf {
    peers::npm("mcp-everything", &["@modelcontextprotocol/server-everything@2026.8.31"])
        .join("mcp-server-everything")
}

fn path() -> String {
    std::env::var("PATH").unwrap()
}

/// A trusted project with `entry` in its `.mcp.json`, whose first turn has begun.
async fn project(entry: Value) -> (TempDir, WorkspaceHandle, Session) {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().join("project");
    fs::create_dir(&root).unwrap();
    fs::write(root.join(".mcp.json"), json!({"mcpServers": {"all": entry}}).to_string()).unwrap();
    let grants = TrustStore::new(scratch.path().join("trust"));
    grants.grant(&root).unwrap();
    let env =
        [("PATH", &*path()), ("HOME", scratch.path().to_str().unwrap()), ("MOORLINE_API_KEY", KEY)];
    let mut options = WorkspaceOptions::new(root).trust(grants).environment(env);
    if moorline_e2e::IS_PORTABLE {
        options = options.sandbox(moorline_workspace::SandboxMode::Off);
    }
    let handle = WorkspaceHandle::open(options).unwrap();
    let session = handle.create_session(SessionOptions::new("main")).unwrap();
    let opening = session.before_turn(&TurnStart::new(1, "go")).await.unwrap();
    assert_eq!(opening.notices, [""; 0]);
    (scratch, handle, session)
}

async fn call(session: &Session, tool: &str, arguments: Value) -> ToolOutput {
    session.call(&ToolCall::new("c", format!("mcp__all__{tool}"), arguments)).await
}

async fn exercise(session: &Session) {
    let echoed = call(session, "echo", json!({"message": "é\n✓"})).await;
    assert_eq!(echoed, ToolOutput::ok("Echo: é\n✓"));
    assert!(call(session, "get-sum", json!({"a": 2, "b": 40})).await.text.contains("42"));
    assert!(call(session, "get-sum", json!({"a": "two"})).await.is_error);
    let pictures = call(session, "get-tiny-image", json!({})).await.images;
    assert_eq!(Vec::from_iter(pictures.iter().map(|image| &image.media_type)), ["image/png"]);
}

#[tokio::test]
async fn stdio_works_and_is_given_no_key() {
    let (_scratch, handle, session) = project(
        json!({"command": server(), "args": ["stdio"], "env": {"MINE": "${UNSET:-default}"}}),
    )
    .await;
    exercise(&session).await;
    assert!(session.instructions().starts_with("# From the MCP server `all`"));
    let env: Value =
        serde_json::from_str(&call(&session, "get-env", json!({})).await.text).unwrap();
    assert_eq!((&env["MINE"], &env["MOORLINE_API_KEY"]), (&json!("default"), &Value::Null));
    handle.shutdown().await;
}

#[tokio::test]
async fn a_slow_call_times_out_and_the_server_goes_on() {
    let (_scratch, handle, session) =
        project(json!({"command": server(), "args": ["stdio"], "timeout": 5})).await;
    let slow =
        call(&session, "trigger-long-running-operation", json!({"duration": 600, "steps": 1}))
            .await;
    assert!(slow.is_error && slow.text.contains("timed out"), "{slow:?}");
    exercise(&session).await;
    handle.shutdown().await;
}

#[tokio::test]
async fn both_http_transports_work_and_a_dead_server_is_an_error() {
    for (kind, route) in [("streamableHttp", "mcp"), ("sse", "sse")] {
        let preload = concat!(env!("CARGO_MANIFEST_DIR"), "/suites/mcp/loopback.cjs");
        let node = Command::new("node").args(["--require", preload]).arg(server()).arg(kind);
        let mut child = node.env("PATH", path()).spawn().unwrap();
        let mut lines = BufReader::new(child.take_stdout().unwrap()).lines();
        let port = loop {
            let line = lines.next_line().await.unwrap().expect("the server ended");
            if let Some(port) = line.strip_prefix("port ") {
                break port.to_owned();
            }
        };
        let entry = json!({"type": kind, "url": format!("http://127.0.0.1:{port}/{route}")});
        let (_scratch, handle, session) = project(entry).await;
        exercise(&session).await;

        let slow = json!({"duration": 600, "steps": 1});
        let kill_once_it_runs = async {
            // The server takes requests in order, so the slow one has begun once this has its answer.
            assert!(!call(&session, "echo", json!({"message": "there?"})).await.is_error);
            child.kill().await.unwrap();
        };
        let (cut_off, ()) =
            tokio::join!(call(&session, "trigger-long-running-operation", slow), kill_once_it_runs);
        assert!(cut_off.is_error && !cut_off.text.contains("timed out"), "{cut_off:?}");
        assert!(call(&session, "echo", json!({"message": "anyone?"})).await.is_error);
        handle.shutdown().await;
    }
}
