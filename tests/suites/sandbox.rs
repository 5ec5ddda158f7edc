//! Ordinary work under the default sandbox, with the real programs.

use std::{fs, process::Command};

use moorline_backend::{ToolCall, ToolProvider};
use moorline_e2e::peers;
use moorline_workspace::{SandboxMode, SessionOptions, WorkspaceHandle, WorkspaceOptions};
use serde_json::json;

#[tokio::test]
async fn cargo_npm_and_loopback_tests_just_work() {
    let (root, home) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for (name, text) in [
        (
            "Cargo.toml",
            "[package]\nname = \"app\"\nversion = \"0.1.0\"\nedition = \"2021\"\n[lib]\npath = \"lib.rs\"",
        ),
        (
            "lib.rs",
            "#[test] fn serves() { use std::net::*; let l = TcpListener::bind(\"127.0.0.1:0\").unwrap(); TcpStream::connect(l.local_addr().unwrap()).unwrap(); }",
        ),
        ("package.json", r#"{"name": "app", "version": "1.0.0"}"#),
    ] {
        fs::write(root.path().join(name), text).unwrap();
    }
    // The toolchain itself, since rustup would look for it in the scratch home.
    let sysroot = peers::run(Command::new("rustc").args(["--print", "sysroot"]));
    let path = format!("{}/bin:{}", sysroot.trim(), std::env::var("PATH").unwrap());
    let env = [
        ("PATH", &*path),
        ("HOME", home.path().to_str().unwrap()),
        ("npm_config_update_notifier", "false"),
    ];
    let options =
        WorkspaceOptions::new(root.path()).environment(env).sandbox(SandboxMode::Required);
    let handle =
        WorkspaceHandle::open(options.hide(home.path().join(".local/share/moorline"))).unwrap();
    let session = handle.create_session(SessionOptions::new("main")).unwrap();

    for (command, expected) in [
        ("cargo build --offline && cargo test --offline --lib", "1 passed"),
        (
            r#"(cd "$TMPDIR" && mkdir dep && cd dep && npm init -y && npm pack) && npm install --offline --no-audit "$TMPDIR"/dep/*.tgz"#,
            "added 1 package",
        ),
    ] {
        let output = session
            .call(&ToolCall::new("c", "shell", json!({"command": command, "timeout_s": 600})))
            .await;
        assert!(!output.is_error && output.text.contains(expected), "{}", output.text);
    }
    assert!(home.path().join(".npm/_cacache").is_dir());
    handle.shutdown().await;
}
