use std::sync::Arc;

use moorline_backend::{
    Action, AgentBackend, Approval, Capability, EventKind, Outcome, SessionSpec, ToolCall, Verdict,
};
use moorline_backend_mock::{MockBackend, Script, event};
use serde_json::json;

/// Plays one command, answers any request with `answer`, and gives whether it asked and how the call ended.
async fn play(spec: SessionSpec, answer: Approval) -> (bool, Outcome) {
    let script = Script::turn([
        event::tool_use_doing("c", "shell", json!({}), Action::run("make")),
        event::reply_complete(),
        event::tool_started("c"),
        event::tool_result("c", "ok"),
        event::text_result("done"),
    ]);
    let mut session = MockBackend::with_scripts([script]).start(spec).await.unwrap();
    let (mut asked, mut started, mut outcomes) = (false, false, Vec::new());
    while let Some(event) = session.next_event().await.unwrap() {
        match event.kind {
            EventKind::ApprovalRequest { call, .. } => {
                asked = true;
                session.control().approve(&call.id, answer.clone()).unwrap();
            }
            EventKind::ToolStarted { .. } => started = true,
            EventKind::ToolResult { output, .. } => outcomes.push(output.outcome()),
            _ => {}
        }
    }
    assert_eq!((outcomes.len(), started), (1, outcomes[0] == Outcome::Done));
    (asked, outcomes[0])
}

#[tokio::test]
async fn a_scripted_call_is_held_to_the_guard_and_the_capability() {
    let spec = || SessionSpec::new("s", "/nowhere").with_prompt("go");
    let guarded =
        |verdict: Verdict| spec().with_guard(Arc::new(move |_: &ToolCall| verdict.clone()));
    let (yes, no) = (Approval::Allow, Approval::Deny { reason: "no".into() });
    for (spec, answer, expected) in [
        (guarded(Verdict::Pass), &no, (false, Outcome::Done)),
        (guarded(Verdict::Deny("no".into())), &yes, (false, Outcome::Denied)),
        (guarded(Verdict::Ask("?".into())), &yes, (true, Outcome::Done)),
        (guarded(Verdict::Ask("?".into())), &no, (true, Outcome::Denied)),
        (spec().with_capability(Capability::ReadWrite), &yes, (false, Outcome::Denied)),
    ] {
        assert_eq!(play(spec, answer.clone()).await, expected);
    }
}

#[tokio::test]
async fn a_denial_with_no_reason_is_given_one() {
    let script = Script::turn([event::tool_use("c", "shell", json!({})), event::tool_started("c")]);
    let guard = Arc::new(|_: &ToolCall| Verdict::Ask("?".into()));
    let spec = SessionSpec::new("s", "/nowhere").with_prompt("go").with_guard(guard);
    let mut session = MockBackend::with_scripts([script]).start(spec).await.unwrap();
    loop {
        match session.next_event().await.unwrap().unwrap().kind {
            EventKind::ApprovalRequest { call, .. } => {
                session.control().approve(&call.id, Approval::Deny { reason: " ".into() }).unwrap();
            }
            EventKind::ToolResult { output, .. } => {
                break assert_eq!(output.text, "The user denied this call.");
            }
            _ => {}
        }
    }
}

#[tokio::test]
async fn a_reader_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let spec = SessionSpec::new("s", folder.path())
        .with_prompt("go")
        .with_capability(Capability::ReadOnly);
    MockBackend::with_scripts([Script::text("done").write("a", "1")]).start(spec).await.unwrap();
    assert!(!folder.path().join("a").exists());
}

#[tokio::test]
async fn an_answer_is_held_to_the_output_schema() {
    for (script, structured) in [
        (Script::json(json!({"n": 1})), Some(json!({"n": 1}))),
        (Script::text(r#"{"n": 2}"#), Some(json!({"n": 2}))),
        (Script::json(json!({"m": 1})), None),
        (Script::text("prose"), None),
    ] {
        let mut spec = SessionSpec::new("s", "/nowhere").with_prompt("go");
        spec.output_schema = Some(json!({"type": "object", "required": ["n"]}));
        let mut session = MockBackend::with_scripts([script]).start(spec).await.unwrap();
        let mut results = Vec::new();
        while let Some(event) = session.next_event().await.unwrap() {
            if let EventKind::Result(result) = event.kind {
                results.push((result.is_error, result.structured));
            }
        }
        assert_eq!(results, [(structured.is_none(), structured)]);
    }
}

#[tokio::test]
async fn a_question_is_put_although_the_script_never_completes_its_reply() {
    let ask = event::tool_use("c", "ask_user", json!({"question": "Which?"}));
    let mock = MockBackend::with_scripts([Script::turn([ask, event::text_result("done")])]);
    let spec = SessionSpec::new("s", ".").with_prompt("go").with_questions(true);
    let mut session = mock.start(spec).await.unwrap();
    loop {
        match session.next_event().await.unwrap().unwrap().kind {
            EventKind::ApprovalRequest { call, .. } => break assert!(call.action.is_question()),
            event => assert!(!matches!(event, EventKind::Result(_))),
        }
    }
}
