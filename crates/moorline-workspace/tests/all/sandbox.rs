use std::net::TcpListener;

use moorline_workspace::{Hook, HookEvent, SandboxMode, SessionOptions, WorkspaceHandle};
use serde_json::json;

use crate::{Scratch, call, finish, open, shell};

#[tokio::test]
async fn the_shell_writes_only_where_it_may_and_says_how_to_allow_more() {
    let scratch = Scratch::new();
    scratch.write("extra/f", "");
    scratch.write("data/token", "private");
    let (_, session) = open(scratch.options().allow_write("../extra").hide(scratch.at("data")));
    assert!(!shell(&session, "touch a ../extra/b $(mktemp) >/dev/null").await.is_error);
    assert!(shell(&session, "cat ../data/token").await.is_error);
    let own_fault = shell(&session, "./a").await.text;
    assert!(
        own_fault.contains("Permission denied") && !own_fault.contains("sandbox"),
        "{own_fault}"
    );
    assert!(shell(&session, "touch ../out").await.text.contains("--allow-write"));
    assert!(finish(&session).await.notices.iter().any(|notice| notice.contains("--allow-write")));
    assert!(
        !shell(&open(scratch.options().sandbox(SandboxMode::Off)).1, "touch ../out").await.is_error
    );
}

#[tokio::test]
async fn git_commits_in_a_linked_worktree_but_a_forged_one_gains_nothing() {
    let scratch = Scratch::new();
    let commit = "git -c user.name=n -c user.email=e commit -q --allow-empty -m m";
    let (_, bare) = open(scratch.options().sandbox(SandboxMode::Off));
    let setup = format!(
        "git init -q ../main && cd ../main && {commit} && git worktree add -q ../tree && cp ../tree/.git ../root"
    );
    assert!(!shell(&bare, &setup).await.is_error);
    let (handle, forged) = open(scratch.options());
    assert!(shell(&forged, "touch ../main/.git/x").await.is_error);
    handle.add_root("tree", &scratch.at("tree")).unwrap();
    let linked = handle.create_session(SessionOptions::new("t").root("tree")).unwrap();
    assert_eq!(
        shell(&linked, &format!("touch f && git add f && {commit}")).await.text,
        "[no output]"
    );
}

#[tokio::test]
async fn the_network_is_open_closed_or_proxied() {
    let scratch = Scratch::new();
    let servers = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [allowed, other] = servers.each_ref().map(|server| server.local_addr().unwrap());
    let direct = format!("(: <>/dev/tcp/127.0.0.1/{})", allowed.port());
    assert!(!shell(&scratch.session(), &direct).await.is_error);
    assert!(
        shell(&open(scratch.options().no_network(true)).1, &direct)
            .await
            .text
            .contains("--allow-host")
    );

    let handle =
        WorkspaceHandle::open(scratch.options().allow_host(allowed.to_string().parse().unwrap()))
            .unwrap();
    let session = handle.create_session(SessionOptions::new("s")).unwrap();
    assert!(shell(&session, &direct).await.is_error);
    for (target, status) in [(allowed, "200"), (other, "403")] {
        let connect = format!(
            r"(exec 3<>/dev/tcp/127.0.0.1/${{HTTPS_PROXY##*:}}; printf 'CONNECT {target} HTTP/1.1\r\n\r\n' >&3; head -1 <&3)"
        );
        assert!(shell(&session, &connect).await.text.starts_with(&format!("HTTP/1.1 {status}")));
    }
    assert_eq!(finish(&session).await.denied_egress, [other.to_string()]);
    assert_eq!(session.denied_egress(), [other.to_string()]);

    let toolless = handle.create_session(SessionOptions::new("t").without_tools()).unwrap();
    assert!(toolless.proxy_environment().unwrap().iter().any(|(name, _)| name == "HTTPS_PROXY"));
}

#[tokio::test]
async fn a_key_reaches_no_tool_hook_or_result() {
    let (scratch, key) = (Scratch::new(), "dummy-key-0123456789");
    scratch.write("root/.env", key);
    let handle = WorkspaceHandle::open(scratch.options().environment([
        ("OPENAI_API_KEY", key),
        ("COPY", key),
        ("KEPT", "1"),
    ]))
    .unwrap();
    handle.add_hook(Hook::new("h", HookEvent::AfterTool, ["sh", "-c", "env >>seen; cat >>seen"]));
    let session =
        handle.create_session(SessionOptions::new("s").env("MOORLINE_API_KEY", "short")).unwrap();
    shell(&session, "env >>seen").await;
    assert_eq!(call(&session, "read", json!({"path": ".env"})).await.text, "[redacted]");
    let seen = scratch.read("root/seen");
    assert!(
        seen.matches("KEPT=1").count() == 3 && !seen.contains(key) && !seen.contains("API_KEY")
    );
}

#[tokio::test]
async fn a_program_can_open_a_pseudo_terminal() {
    let scratch = Scratch::new();
    let echo = "import os, pty; a, b = pty.openpty(); os.write(a, b'hi\\n'); print(os.read(b, 9), os.ttyname(b)[:8])";
    // The second covers its home with a mount.
    for options in [scratch.options(), scratch.options().home(scratch.at("root/data"))] {
        let output = shell(&open(options).1, &format!("python3 -c \"{echo}\"")).await;
        assert_eq!(output.text, "b'hi\\n' /dev/pts\n");
    }
}

#[tokio::test]
async fn a_branch_switch_that_the_sandbox_cuts_in_half_is_reported() {
    let scratch = Scratch::new();
    scratch.sh(
        "git init -qb main; mkdir web api; echo 1 | tee web/a api/changed api/removed >api/same; git add .; git commit -qm 1
         git switch -qc topic; echo 2 | tee web/a >api/changed; git rm -q api/removed; git commit -qam 2; git switch -q main",
    );
    let options = moorline_workspace::WorkspaceOptions::new(scratch.at("root/web"));
    let (_, session) = open(options);
    assert_eq!(shell(&session, "echo 3 >b; git add b; git rm -qf b").await.text, "[no output]");
    let text = shell(&session, "git switch -q topic 2>/dev/null").await.text;
    assert!(text.contains("left as they were: api/changed, api/removed."), "{text}");
    assert!(finish(&session).await.notices[0].contains("api/changed"));
    assert_eq!(shell(&session, "true").await.text, "[no output]");
}
