use moorline_hooks::HookInput;
use serde_json::json;

use crate::{Project, denial, shell};

#[tokio::test]
async fn a_guard_fails_closed() {
    for (script, expected) in [
        ("true", None),
        ("echo chatter", None),
        (r#"echo '{"decision": "allow"}'"#, None),
        (r#"echo log; echo '{"decision": "deny", "reason": "no"}'"#, Some("hook `g`: no")),
        (r#"echo '{"decision": "DENY", "reason": "no"}'; exit 1"#, Some("hook `g`: no")),
        (r#"echo '{"decision": "maybe"}'"#, Some("unknown decision `maybe`")),
        (r#"echo '{"decision": '"#, Some("does not parse")),
        ("echo broke >&2; exit 1", Some("broke")),
        ("kill -9 $$", Some("SIGKILL")),
    ] {
        let file = json!({"schema": 1, "hooks": [{"name": "g", "command": ["sh", "-c", script]}]});
        // Larger than a pipe holds, and never read.
        let outcome = Project::new(&file).run(shell(&"x".repeat(200_000))).await;
        assert_eq!(denial(&outcome).is_some(), expected.is_some(), "{script}: {outcome:?}");
        assert!(denial(&outcome).unwrap_or("").contains(expected.unwrap_or("")), "{outcome:?}");
    }
}

#[tokio::test]
async fn a_guard_that_hangs_or_cannot_start_denies_but_other_hooks_only_warn() {
    for (command, why) in [(json!(["sleep", "600"]), "timed out"), (json!(["./no"]), "not start")] {
        let hook = |event| json!({"event": event, "command": command, "timeout_s": 0.05});
        let project = Project::new(&json!({"hooks": [hook("before_tool"), hook("stop")]}));
        assert!(denial(&project.run(shell("ls")).await).unwrap().contains(why));
        let outcome = project.run(HookInput::stop()).await;
        assert!(denial(&outcome).is_none() && outcome.notices[0].contains(why));
    }
}

#[tokio::test]
async fn matchers_pick_tools_and_the_hook_sees_the_real_call() {
    for (matcher, runs) in [
        ("", true),
        ("*", true),
        ("read|shell", true),
        ("Bash", true),
        ("she", false),
        ("^sh.*", true),
        ("files", false),
    ] {
        let hook = json!({"matcher": matcher, "command": ["sh", "-c", "cat >>seen"]});
        let project = Project::new(&json!({"hooks": [hook]}));
        project.run(shell("ls")).await;
        assert_eq!(project.seen().len(), usize::from(runs), "{matcher}");
        for seen in project.seen() {
            assert_eq!(
                (&seen["event"], &seen["tool_name"]),
                (&json!("before_tool"), &json!("shell"))
            );
            assert_eq!(seen["tool_input"], json!({"command": "ls"}));
        }
    }
}

/// As when an untrusted hook needs a sandbox and the system has none.
#[tokio::test]
async fn a_guard_that_the_caller_will_not_run_denies_what_it_matches() {
    let project = Project::new(&json!({"hooks": [{"matcher": "shell", "command": ["true"]}]}));
    let (hooks, context) =
        (project.registry.snapshot(), moorline_hooks::HookContext::new("s", "/"));
    let run = async |input| hooks.run(&input, &context, |_, _| Err("no sandbox".into())).await;
    assert!(denial(&run(shell("ls")).await).unwrap().ends_with("could not start: no sandbox"));
    assert_eq!(denial(&run(HookInput::before_tool("c", "read", json!({}))).await), None);
}
