//! Pipes, timeouts and stopping. A link names the public report that a test guards against.

use std::time::Duration;

use moorline_backend::{AgentBackend, EventKind, ExitStatus};
use moorline_backend_subprocess::{Claude, Gemini, SubprocessBackend};
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::support::{INIT, RESULT, Stub, claude_init, result_of};

/// <https://github.com/anthropics/claude-agent-sdk-python/issues/98>, <https://github.com/openai/codex/issues/33617>
#[tokio::test]
async fn a_long_line_with_line_separators_passes() {
    let answer = format!("a\u{2028}b\u{2029}c\u{85}{}", "x".repeat(5 << 20));
    let stub =
        Stub::printing(Claude, &[claude_init(), json!({"type": "result", "result": answer})]);
    assert!(stub.result(stub.spec()).await.text == answer);
}

#[tokio::test]
async fn a_line_without_end_is_refused() {
    let stub = Stub::new(Claude, &format!("{INIT}; cat /dev/zero"));
    assert!(stub.unavailable().await.contains("over 64 MiB"));
}

/// <https://github.com/anthropics/claude-agent-sdk-python/issues/599>
#[tokio::test]
async fn unknown_events_plain_text_and_broken_characters_pass() {
    let lines = b"banner\n{\"type\":\"system\",\"subtype\":\"init\"}\r\n\n{\"type\":\"rate_limit_event\"}\n[1]\n\
                  {\"type\":\"result\",\"result\":\"\\ud83d\\ude00 \\ud83d \xff \\\\ud83d\"}";
    let stub = Stub::new(Claude, "cat stdout");
    std::fs::write(stub.path("stdout"), lines).unwrap();
    let (mut session, mut others) = (stub.backend.start(stub.spec()).await.unwrap(), Vec::new());
    while let Some(event) = session.next_event().await.unwrap() {
        match event.kind {
            EventKind::Other => others.extend(event.raw),
            EventKind::Result(result) => assert_eq!(result.text, "😀 \u{fffd} \u{fffd} \\ud83d"),
            _ => {}
        }
    }
    assert_eq!(others, [json!({"type": "rate_limit_event"}), json!([1])]);
    assert_eq!(session.exit_status(), Some(ExitStatus::Completed));
}

/// <https://github.com/google-gemini/gemini-cli/issues/22647>
#[cfg(feature = "acp")]
#[tokio::test]
async fn log_text_in_an_acp_stream_passes() {
    let recording = include_str!("../fixtures/acp.jsonl").replace('\n', "\nLoaded credentials.\n");
    let stub = Stub::replaying(moorline_backend_subprocess::Acp, recording.as_bytes());
    assert_eq!(stub.result(stub.spec().with_model("m")).await.text, "All done.");
}

/// <https://github.com/JJtmc1234/carl/issues/7>
#[tokio::test]
async fn stderr_is_drained_and_its_tail_explains_a_crash() {
    let flood = "head -c 1000000 /dev/zero | tr '\\0' x >&2";
    let stub = Stub::new(
        Claude,
        &format!("{flood}; {INIT}; echo ' key sk-secret-1 broke it' >&2; exit 7"),
    );
    let message = stub.with(|backend| backend.with_api_key("sk-secret-1")).unavailable().await;
    assert!(
        message.contains("exit status: 7") && message.ends_with("key [redacted] broke it"),
        "{message}"
    );
    assert!(message.len() < 3000);
}

/// <https://github.com/anthropics/claude-code/issues/25629>
#[tokio::test]
async fn an_agent_that_hangs_after_its_result_is_stopped() {
    let stub = Stub::new(Claude, &format!("{INIT}; {RESULT}; sleep 6000"))
        .with(|backend| backend.with_exit_timeout(Duration::from_millis(10)));
    assert_eq!(stub.result(stub.spec()).await.text, "ok");
}

/// <https://github.com/anthropics/claude-code/issues/39700>
#[tokio::test]
async fn a_silent_agent_is_stopped() {
    let stub = Stub::new(Claude, &format!("{INIT}; sleep 6000"))
        .with(|backend| backend.with_silence_timeout(Duration::from_millis(200)));
    assert!(stub.unavailable().await.contains("was silent for 200ms"));
}

/// <https://github.com/cline/cline/issues/4491>, <https://github.com/openai/codex/issues/20919>
#[tokio::test]
async fn a_long_prompt_goes_on_stdin_which_is_closed_for_an_agent_that_reads_to_its_end() {
    // It fills its output before it reads, which deadlocks a driver that first writes the whole prompt.
    let script = r#"seq 30000; cat > stdin
        echo '{"type":"message","role":"assistant","content":"ok"}'; echo '{"type":"result","status":"success"}'"#;
    let (stub, prompt) = (Stub::new(Gemini, script), "p".repeat(1 << 20));
    assert!(!stub.result(stub.spec().with_prompt(&*prompt)).await.is_error);
    assert!(stub.read("stdin") == prompt);
}

/// <https://github.com/littlebearapps/untether/issues/257>. A dead parent
/// (<https://github.com/anthropics/claude-agent-sdk-typescript/issues/142>) is `kill_9_is_resumed` in the `agents` suite.
#[tokio::test]
async fn abort_asks_then_signals_then_kills_the_tree_and_so_does_a_drop() {
    // The portable code reaches only the process group.
    let detach = if cfg!(any(not(target_os = "linux"), moorline_portable)) { "" } else { "setsid" };
    for aborts in [true, false] {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let script = format!(
            "trap 'echo TERM >> log' TERM; read -r prompt
             {detach} bash -c 'trap \"\" TERM; exec 3<>/dev/tcp/127.0.0.1/{port}; sleep 6000' &
             {INIT}; read -r request; echo \"$request\" >> log; {RESULT}; while :; do sleep 6000 & wait; done"
        );
        let stub = Stub::new(Claude, &script);
        let mut session = stub.backend.start(stub.spec()).await.unwrap();
        session.next_event().await.unwrap();
        let (mut tool, _) = listener.accept().await.unwrap();
        if aborts {
            session.abort().await;
            let log = stub.read("log");
            assert!(log.contains("interrupt") && log.contains("TERM"), "{log}");
            assert_eq!(session.exit_status(), Some(ExitStatus::Aborted));
        } else {
            drop(session);
        }
        let gone = tokio::time::timeout(Duration::from_secs(120), tool.read(&mut [0])).await;
        assert_eq!(gone.unwrap().unwrap(), 0);
    }
}

#[tokio::test]
async fn a_missing_or_old_program_says_what_to_install() {
    let advice = "npm install -g @anthropic-ai/claude-code";
    let missing = SubprocessBackend::new(Claude).with_environment([("PATH", "/nowhere")]);
    let probe = missing.probe().await;
    assert!(!probe.found && probe.problem.unwrap().contains(advice));
    assert!(Stub::new(Claude, "").with(|_| missing).unavailable().await.contains(advice));

    let old = Stub::new(Claude, "echo 'unknown option' >&2; exit 1").with(|backend| {
        backend.with_environment([("PATH", "/usr/bin:/bin"), ("LC_VERSION", "v1.0.3")])
    });
    let message = old.unavailable().await;
    assert!(message.contains("1.0.3 is too old") && message.contains(advice), "{message}");
    assert!(Stub::new(Claude, "").backend.probe().await.is_usable());
}

#[tokio::test]
async fn the_environment_is_an_allow_list_plus_the_specs() {
    let names = [
        "LC_ALL",
        "ANTHROPIC_MODEL",
        "OPENAI_API_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "CLAUDE_CODE_OAUTH_TOKEN",
    ];
    let base = names.map(|name| (name, "C")).into_iter().chain([("PATH", "/usr/bin:/bin")]);
    let stub = Stub::new(Claude, &format!("env > env; {INIT}; {RESULT}"))
        .with(|backend| backend.with_environment(base).with_base_url("http://127.0.0.1:1/v1/"));
    assert_eq!(
        result_of(&stub.events(stub.spec().with_env("MINE", "1")).await.unwrap()).text,
        "ok"
    );
    let env = stub.read("env");
    assert_eq!(names.map(|name| env.contains(name)), [true, true, false, false, false]);
    for line in ["MINE=1\n", "ANTHROPIC_BASE_URL=http://127.0.0.1:", "ANTHROPIC_API_KEY=moorline-"]
    {
        assert!(env.contains(line), "{env}");
    }
    assert!(!env.contains("127.0.0.1:1\n"), "the agent is not pointed at the gateway: {env}");
}
