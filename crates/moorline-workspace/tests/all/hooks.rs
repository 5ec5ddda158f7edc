use moorline_backend::{Admission, ToolCall, ToolProvider};
use moorline_workspace::{Hook, HookEvent, SandboxMode, SessionOptions, Trust, TrustStore};
use serde_json::json;

use crate::{Scratch, begin, call, files, finish, open, shell};

fn hook_file(event: &str, script: &str) -> String {
    json!({"schema": 1, "hooks": [{"name": "h", "event": event, "command": ["bash", "-c", script]}]}).to_string()
}

#[tokio::test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
async fn a_guard_stops_a_call_and_a_stored_snapshot_outlives_its_file() {
    let scratch = Scratch::new();
    scratch.write(
        "root/.moorline/hooks.json",
        hook_file("before_tool", r#"echo '{"decision":"deny","reason":"no"}'"#),
    );
    let stored = serde_json::to_string(&open(scratch.options()).0.hooks()).unwrap();
    scratch.write("root/.moorline/hooks.json", "");
    let (handle, plain) = open(scratch.options());
    let guarded = handle
        .create_session(SessionOptions::new("g").hooks(serde_json::from_str(&stored).unwrap()))
        .unwrap();
    let create = json!([{"op": "create", "path": "f", "content": ""}]);
    let output = files(&guarded, create.clone()).await;
    assert!(
        output.denied && output.text == "Denied by hook `h`: no" && !scratch.at("root/f").exists()
    );

    handle.add_hook(Hook::new("ask", HookEvent::BeforeTool, ["echo", r#"{"decision":"ask"}"#]));
    assert!(!files(&plain, create).await.is_error, "a session keeps the hooks that it began with");
    let asking = handle.create_session(SessionOptions::new("a")).unwrap();
    let list = ToolCall::new("c", "list", json!({}));
    assert!(matches!(asking.admit(&list).await, Admission::Ask { .. }));
    assert!(!asking.call(&list).await.is_error && asking.call(&list).await.denied);
}

#[tokio::test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
async fn every_source_and_event_runs() {
    let scratch = Scratch::new();
    let claude = |event: &str, command: &str| {
        json!({"hooks": {event: [{"hooks": [{"command": command}]}]}}).to_string()
    };
    scratch
        .write("user/.claude/settings.json", claude("SessionStart", "echo 1 >>log; echo started"));
    scratch.write("config/hooks.json", hook_file("prompt_submit", "echo 2 >>log; ! grep -q hello"));
    scratch.write("config/hooks/a.json", hook_file("before_tool", "echo 3 >>log"));
    scratch.write(
        "root/.claude/settings.json",
        claude("PostToolUse", "echo 4 >>log; echo lint >&2; exit 2"),
    );
    scratch.write("root/.moorline/hooks/a.json", hook_file("stop", "echo 5 >>log"));
    scratch.write("root/.moorline/hooks.json", hook_file("session_end", "echo 6 >>log"));
    let (handle, session) =
        open(scratch.options().config_dir(scratch.at("config")).user_home(scratch.at("user")));

    let opening = begin(&session).await;
    assert_eq!(opening.context, ["started"]);
    assert!(opening.blocked.is_some());
    let list = ToolCall::new("c", "list", json!({}));
    assert_eq!(session.admit(&list).await, Admission::Allow);
    assert!(session.call(&list).await.text.ends_with(": lint"));
    finish(&session).await;
    handle.shutdown().await;
    assert_eq!(
        (handle.load_errors().len(), scratch.read("root/log").replace('\n', "")),
        (0, "123456".into())
    );

    let (handle, _) =
        open(scratch.options().config_dir(scratch.at("config")).user_home(scratch.at("user")));
    let bare = handle.create_session(SessionOptions::new("bare").without_tools()).unwrap();
    assert!(bare.tools().is_empty() && begin(&bare).await.context.is_empty());
}

#[tokio::test]
async fn with_a_bad_file_the_handle_opens_and_no_call_runs() {
    let scratch = Scratch::new();
    scratch.write("root/.moorline/hooks/bad.json", "\n{");
    let (handle, session) = open(scratch.options());
    assert_eq!(handle.load_errors().len(), 1);
    assert!(begin(&session).await.notices[0].contains("bad.json:2:"));
    let output = session.call(&ToolCall::new("c", "list", json!({}))).await;
    assert!(output.denied && output.text.contains("bad.json:2:"), "{output:?}");
}

#[tokio::test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
async fn a_projects_hooks_leave_the_sandbox_only_while_the_grant_holds() {
    let scratch = Scratch::new();
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let script = format!(
        "echo >../out && printf w >>log; (: <>/dev/tcp/127.0.0.1/{port}) && printf n >>log; echo >>log"
    );
    scratch.write("root/.moorline/hooks.json", hook_file("before_tool", &script));
    let (grants, root) = (TrustStore::new(scratch.at("trust")), scratch.at("root"));
    let reopen = || open(scratch.options().trust(grants.clone()).sandbox(SandboxMode::Off));

    call(&reopen().1, "list", json!({})).await;
    assert_eq!(grants.grant(&root).unwrap(), [root.join(".moorline/hooks.json")]);
    let (handle, session) = reopen();
    assert_eq!(handle.trust(), Trust::Trusted);
    shell(&session, "echo '{}' >.mcp.json").await;
    call(&session, "list", json!({})).await;
    assert_eq!(scratch.read("root/log"), "\nwn\n\n");
    assert_eq!(grants.status(&root), Trust::Changed);
    assert!(grants.revoke(&root).unwrap() && grants.status(&root) == Trust::Untrusted);
}
