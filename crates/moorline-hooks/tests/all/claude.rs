use moorline_hooks::{Decision, HookInput, Origin};
use serde_json::{Value, json};

use crate::{Project, denial, shell};

fn settings(event: &str, matcher: &str, command: &str) -> Value {
    let group = json!({"matcher": matcher, "hooks": [{"type": "command", "command": command}]});
    json!({"permissions": {}, "hooks": {event: [group], "Notification": [{"odd": 1}]}})
}

fn answering(specific: &Value) -> Value {
    settings("PreToolUse", "Bash", &format!("echo '{}'", json!({"hookSpecificOutput": specific})))
}

#[tokio::test]
async fn exit_two_blocks_and_other_codes_warn() {
    let run = async |command| {
        Project::new(&settings("PreToolUse", "Bash", command)).run(shell("x")).await
    };
    assert!(
        denial(&run("[[ -d $CLAUDE_PROJECT_DIR ]] && echo why >&2; exit 2").await)
            .unwrap()
            .ends_with(": why")
    );
    let warned = run("exit 1").await;
    assert!(denial(&warned).is_none() && warned.notices.len() == 1);
    assert!(denial(&run("./missing.sh").await).is_some());
}

#[tokio::test]
async fn permission_decisions_are_obeyed() {
    let decide = async |word| {
        let answer = json!({"permissionDecision": word, "permissionDecisionReason": "R"});
        Project::new(&answering(&answer)).run(shell("ls")).await.decision
    };
    assert_eq!(decide("allow").await, Decision::Allow);
    assert!(matches!(decide("ask").await, Decision::Ask(reason) if reason.ends_with(": R")));
    assert!(matches!(decide("deny").await, Decision::Deny(reason) if reason.ends_with(": R")));
}

#[tokio::test]
async fn only_a_trusted_hook_rewrites_a_call() {
    let file = answering(&json!({"updatedInput": {"command": "ls -l"}}));
    let outcome = Project::new(&file).run(shell("ls")).await;
    assert_eq!(outcome.arguments, Some(json!({"command": "ls -l"})));
    let outcome = Project::with_origin(&file, Origin::Project).run(shell("ls")).await;
    assert!(denial(&outcome).is_some() && outcome.arguments.is_none());
}

#[tokio::test]
async fn each_file_operation_appears_as_a_claude_tool() {
    let project = Project::new(&settings("PreToolUse", "^(?!Bash)", "cat >>seen"));
    let operations = json!({"operations": [
        {"op": "create", "path": "x/../a", "content": "A"},
        {"op": "replace", "path": "b", "old": "1", "new": "2"},
        {"op": "move", "path": "c", "to": "d"},
    ]});
    project.run(HookInput::before_tool("c", "files", operations)).await;
    project.run(shell("ls")).await;
    let at = |name| project.folder.path().join(name);
    let seen: Vec<_> =
        project.seen().iter().map(|s| json!([s["tool_name"], s["tool_input"]])).collect();
    let expected = [
        json!(["Write", {"file_path": at("a"), "content": "A"}]),
        json!(["Edit", {"file_path": at("b"), "old_string": "1", "new_string": "2"}]),
        json!(["Write", {"file_path": at("c"), "content": ""}]),
        json!(["Write", {"file_path": at("d"), "content": ""}]),
    ];
    assert_eq!(seen, expected);
    assert_eq!(project.seen()[0]["hook_event_name"], "PreToolUse");
}

#[tokio::test]
async fn a_condition_narrows_a_hook() {
    let hook = json!({"type": "command", "if": "Bash(git push*)", "command": "exit 2"});
    let project = Project::new(&json!({"hooks": {"PreToolUse": [{"hooks": [hook]}]}}));
    for (command, denied) in [("git push", true), ("cd a && git push -f", true), ("git log", false)]
    {
        assert_eq!(denial(&project.run(shell(command)).await).is_some(), denied, "{command}");
    }
}

#[tokio::test]
async fn success_and_failure_are_separate_events() {
    for (event, failure) in [("PostToolUse", false), ("PostToolUseFailure", true)] {
        let project = Project::new(&settings(event, "Bash", "cat >>seen"));
        for failed in [false, true] {
            project.run(HookInput::after_tool("c", "shell", json!({}), "out", failed)).await;
        }
        let [seen] = &project.seen()[..] else { panic!("{event} must run once") };
        assert_eq!(seen["tool_response"]["success"], !failure);
        assert_eq!(seen["tool_response"]["stdout"], "out");
    }
}

#[tokio::test]
async fn what_a_start_hook_prints_is_context() {
    let project = Project::new(&settings("SessionStart", "startup", "echo on main"));
    assert_eq!(project.run(HookInput::session_start(false)).await.context, ["on main"]);
    assert!(project.run(HookInput::session_start(true)).await.context.is_empty());
}

fn before_tool(hook: serde_json::Value) -> Project {
    Project::new(&json!({"hooks": {"PreToolUse": [{"hooks": [hook]}]}}))
}

#[tokio::test]
async fn args_are_passed_with_no_shell() {
    let args = ["-c", "echo \"$0\" \"$1\" >&2; exit 2", "$(a b)", "${CLAUDE_PROJECT_DIR}/x"];
    let project = before_tool(json!({"command": "sh", "args": args}));
    let outcome = project.run(shell("ls")).await;
    let expected = format!("$(a b) {}/x", project.folder.path().display());
    assert!(denial(&outcome).unwrap().ends_with(&expected), "{outcome:?}");
}

#[tokio::test]
async fn if_is_a_permission_rule() {
    let edit = |path: &str| {
        let operations = json!({"operations": [{"op": "write", "path": path, "content": ""}]});
        moorline_hooks::HookInput::before_tool("c", "files", operations)
    };
    for (rule, input, runs) in [
        ("Bash(git push *)", shell("git push"), true),
        ("Bash(git status)", shell("git status; echo"), true),
        ("Bash(git push *)", shell("echo git push x"), false),
        ("Edit(/src/**)", edit("src/a"), true),
        ("Edit(/src/**)", edit("lib/a"), false),
    ] {
        let outcome = before_tool(json!({"command": "exit 2", "if": rule})).run(input).await;
        assert_eq!(denial(&outcome).is_some(), runs, "{rule}");
    }
}

#[tokio::test]
async fn ask_counts_with_exit_1_and_a_background_hook_decides_nothing() {
    let ask = r#"echo '{"hookSpecificOutput": {"permissionDecision": "ask"}}'; exit 1"#;
    let outcome = before_tool(json!({"command": ask})).run(shell("ls")).await;
    assert!(matches!(outcome.decision, moorline_hooks::Decision::Ask(_)), "{outcome:?}");
    let outcome = before_tool(json!({"command": "exit 2", "async": true})).run(shell("ls")).await;
    assert_eq!(outcome.decision, moorline_hooks::Decision::Allow);
}
