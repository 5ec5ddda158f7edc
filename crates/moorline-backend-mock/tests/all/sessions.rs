use std::{
    pin::pin,
    task::{Context, Waker},
};

use moorline_backend::{
    AgentBackend, AgentSession, Approval, BackendError, EventKind, ExitStatus, SessionMode,
    SessionSpec,
};
use moorline_backend_mock::{MockBackend, Script, event};
use serde_json::json;

fn spec(id: &str) -> SessionSpec {
    SessionSpec::new(id, "/nowhere").with_prompt("go")
}

async fn next(session: &mut Box<dyn AgentSession>) -> Option<EventKind> {
    session.next_event().await.unwrap().map(|event| event.kind)
}

/// The mock waits on nothing but its own inbox, so a read that is pending after its yield is parked.
fn is_parked(session: &mut Box<dyn AgentSession>) -> bool {
    let mut read = pin!(session.next_event());
    (0..3).all(|_| read.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending())
}

#[tokio::test]
async fn scripts_are_taken_in_order_and_an_empty_queue_is_an_error() {
    let mock = MockBackend::with_scripts([Script::text("a")]);
    assert_eq!(mock.start(spec("one")).await.unwrap().session_id().as_str(), "one");
    let refusal = mock.start(spec("two")).await.err().unwrap();
    assert_eq!(refusal.to_string(), "the mock has no script for session `two`; 1 used");

    mock.push(Script::text("b").session_id("other"));
    assert_eq!(mock.remaining(), 1);
    let mut session = mock.start(spec("three")).await.unwrap();
    let init = session.next_event().await.unwrap().unwrap();
    assert!(
        matches!(init.kind, EventKind::Init { session_id, .. } if session_id.as_str() == "other")
    );
    assert_eq!(init.raw.unwrap()["session_id"], "other");
    let ids: Vec<_> = mock.sessions().into_iter().map(|record| record.spec.session_id).collect();
    assert_eq!(ids, ["one".into(), "three".into()]);
}

#[tokio::test]
async fn a_json_run_has_usage_cost_and_a_chosen_exit() {
    let mock = MockBackend::with_scripts([Script::json(json!({"ok": 1})).exit(ExitStatus::Failed)]);
    let mut session = mock.start(spec("s")).await.unwrap();
    let mut last = None;
    while let Some(event) = session.next_event().await.unwrap() {
        last = Some(event);
    }
    let last = last.unwrap();
    let EventKind::Result(result) = last.kind else { panic!("{last:?}") };
    assert_eq!((&result.text[..], result.structured), (r#"{"ok":1}"#, Some(json!({"ok": 1}))));
    assert_eq!((result.usage.total(), result.cost_usd), (120, Some(0.01)));
    assert_eq!(last.raw.unwrap()["usage"]["input_tokens"], 100);
    assert_eq!(session.exit_status(), Some(ExitStatus::Failed));
}

#[tokio::test]
async fn each_message_releases_one_batch_and_abort_drops_the_rest() {
    let script = Script::events([event::text("0")])
        .on_message([event::text("1")])
        .on_message([event::text("2"), event::text("unread")]);
    let mock = MockBackend::with_scripts([script]);
    let mut session = mock.start(spec("s").with_mode(SessionMode::Streaming)).await.unwrap();
    assert_eq!(next(&mut session).await, Some(event::text("0").kind));
    for number in ["1", "2"] {
        assert!(is_parked(&mut session));
        session.send_user_message(number.into()).await.unwrap();
        assert_eq!(next(&mut session).await, Some(event::text(number).kind));
    }
    session.control().abort();
    assert_eq!(next(&mut session).await, None);
    assert!(matches!(session.send_user_message("late".into()).await, Err(BackendError::Closed)));
    assert_eq!(mock.sessions()[0].messages, ["1".into(), "2".into()]);
}

#[tokio::test]
async fn an_approval_request_waits_for_its_answer_and_a_steer_joins_the_turn() {
    let request = event::approval_request("c", "shell", json!({}));
    let script = Script::events([event::text("t"), request, event::denial("c", "no")]);
    let mock = MockBackend::with_scripts([script]);
    let mut session = mock.start(spec("s")).await.unwrap();
    next(&mut session).await;
    next(&mut session).await;
    assert!(is_parked(&mut session));
    let control = session.control();
    assert!(control.approve(&"other".into(), Approval::Allow).is_err());
    control.approve(&"c".into(), Approval::Allow).unwrap();
    control.steer("also".into()).unwrap();
    let steered = EventKind::user_message("also".into(), true);
    assert_eq!(next(&mut session).await, Some(steered));
    assert!(
        matches!(next(&mut session).await, Some(EventKind::ToolResult { output, .. }) if output.denied)
    );
    assert_eq!(mock.sessions()[0].approvals, [("c".into(), Approval::Allow)]);
}

#[tokio::test]
async fn sessions_interleave_on_one_thread() {
    let script = Script::events([event::text("a"), event::text("b"), event::text("c")]);
    let mock = MockBackend::with_scripts([script.clone(), script]);
    let order = std::cell::RefCell::new(String::new());
    let read = async |id| {
        let mut session = mock.start(spec(id)).await.unwrap();
        while next(&mut session).await.is_some() {
            order.borrow_mut().push_str(id);
        }
    };
    tokio::join!(biased; read("x"), read("y"));
    assert_eq!(order.into_inner(), "xyxyxy");
}

#[tokio::test]
async fn a_rendezvous_holds_the_last_event_and_fails_if_the_backend_goes() {
    let script = |count| Script::events([event::text("a"), event::text("last")]).rendezvous(count);
    let mock = MockBackend::with_scripts([script(2), script(3)]);
    let mut first = mock.start(spec("1")).await.unwrap();
    next(&mut first).await;
    assert!(is_parked(&mut first));
    let (last, second) = tokio::join!(biased; next(&mut first), mock.start(spec("2")));
    assert_eq!(last, Some(event::text("last").kind));

    let mut second = second.unwrap();
    next(&mut second).await;
    drop(mock);
    let error = second.next_event().await.unwrap_err().to_string();
    assert!(error.contains("2 of the 3 sessions"), "{error}");
    assert_eq!(second.exit_status(), Some(ExitStatus::Failed));
}
