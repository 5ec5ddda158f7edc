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
