use moorline_backend::{EventKind, Feature, Features, Trouble};
use moorline_backend_mock::{MockBackend, Script, event};
use moorline_engine::{
    Bound, Delivery, Ending, EngineError, MAX_MESSAGE_BYTES, Outcome, PauseCode, Record, State,
    TaskOptions, WaitOptions,
};
use serde_json::json;

use crate::support::{Fixture, HOUR, stalled};

#[tokio::test]
async fn each_message_is_a_turn_between_boundaries_and_usage_adds_up() {
    let fixture = Fixture::new([Script::error("no"), Script::text("yes")]);
    let task = fixture.spawn(fixture.request("first")).await;
    let blocked = fixture.engine.send(task, "forbidden", Delivery::Queued).await.unwrap();
    fixture.engine.send(task, "needs context", Delivery::Queued).await.unwrap();

    let settlement = fixture.settle(task).await;
    assert_eq!(
        (settlement.result.as_deref(), settlement.usage.total()),
        (Some("yes"), 2 * event::usage().total())
    );
    assert_eq!(
        *fixture.boundaries.0.lock().unwrap(),
        ["begin 1", "Failed", "begin 2", "Failed", "begin 3", "Completed"]
    );
    assert_eq!(fixture.said(), ["first", "Context.\n\nneeds context"]);
    let reply = fixture.engine.wait(task, WaitOptions::new().message(blocked)).await.unwrap();
    assert!(
        matches!(reply, Outcome::Settled(reply) if reply.error.as_deref() == Some("not allowed"))
    );
}

#[tokio::test]
async fn a_detached_or_paused_turn_is_resumed_with_no_new_prompt() {
    let fixture = Fixture::new([
        stalled(),
        Script::turn([event::troubled_result(Trouble::Quota, "no credit")]),
        Script::text("done"),
    ]);
    let task = fixture.spawn(fixture.request("go")).await;
    fixture.begin(task).await;
    let paused = fixture.engine.wait(task, WaitOptions::new()).await.unwrap();
    assert!(matches!(paused, Outcome::Paused(pause) if pause.code == PauseCode::Quota));
    assert_eq!(fixture.engine.state(task).await.unwrap(), State::Paused);

    fixture.settle(task).await;
    assert_eq!(
        (fixture.mock.sessions()[2].spec.prompt.clone(), fixture.said()),
        (None, vec!["go".to_owned()])
    );
    assert_eq!(
        *fixture.boundaries.0.lock().unwrap(),
        ["begin 1", "detached", "resume 1", "paused", "resume 1", "Completed"]
    );
}

#[tokio::test]
async fn a_deadline_that_passes_between_attaches_still_closes_the_turn() {
    let fixture = Fixture::new([stalled()]);
    let task = fixture.spawn(fixture.request("go").deadline(HOUR)).await;
    fixture.begin(task).await;
    fixture.pass(HOUR);
    assert_eq!(fixture.settle(task).await.stopped_by, Some(Bound::Deadline));
    assert_eq!(*fixture.boundaries.0.lock().unwrap(), ["begin 1", "detached", "deadline"]);
}

#[tokio::test]
async fn what_a_backend_cannot_do_is_queued_or_fails_by_name() {
    let features = Features::all().without(Feature::Steering).without(Feature::Effort);
    let fixture = Fixture::with(
        MockBackend::with_scripts(["one", "two"].map(Script::text)).with_features(features),
    );
    let task = fixture.spawn(fixture.request("go")).await;
    fixture.engine.send(task, "steer", Delivery::Steer).await.unwrap();
    assert_eq!(fixture.settle(task).await.result.as_deref(), Some("two"));

    let mut options = TaskOptions::default();
    options.effort = Some("high".into());
    let settlement =
        fixture.settle(fixture.spawn(fixture.request("go").options(options)).await).await;
    assert!(settlement.state == Ending::Failed && settlement.error.unwrap().contains("effort"));
}

#[tokio::test]
async fn secrets_are_not_stored_and_oversized_input_is_refused() {
    let fixture = Fixture::new([Script::text("the key is sk-secret-key")]);
    let task = fixture.spawn(fixture.request("go")).await;
    let oversized =
        fixture.engine.send(task, "x".repeat(MAX_MESSAGE_BYTES + 1), Delivery::Queued).await;
    assert!(matches!(oversized, Err(EngineError::TooLarge { .. })));
    assert_eq!(fixture.settle(task).await.result.as_deref(), Some("the key is [redacted]"));
    let mut follower = fixture.engine.follower(task);
    while let Some(entry) = follower.next().await.unwrap() {
        assert!(!entry.json().contains("sk-secret"), "{entry:?}");
    }
}

#[tokio::test]
async fn a_key_reaches_no_record_wherever_the_agent_puts_it() {
    let key = "sk-secret-key";
    let deltas = ["a sk-", "secret", "-key or sk"]
        .map(|text| EventKind::TextDelta { text: text.into() }.into());
    let events = [
        EventKind::Reasoning { text: format!("I saw {key}") }.into(),
        event::tool_use("c", "shell", json!({"command": format!("curl -H {key}")})),
        event::reply_complete(),
        event::tool_result("c", key),
        EventKind::compaction(format!("it was {key}"), None).into(),
        event::json_result(json!({"found": [key]})),
    ];
    let fixture = Fixture::new([Script::turn(deltas.into_iter().chain(events))]);
    let task = fixture.spawn(fixture.request("go")).await;
    assert_eq!(fixture.settle(task).await.structured, Some(json!({"found": ["[redacted]"]})));

    let (mut follower, mut streamed) = (fixture.engine.follower(task), String::new());
    while let Some(entry) = follower.next().await.unwrap() {
        assert!(!entry.json().contains("secret"), "{entry:?}");
        if let Record::Agent(EventKind::TextDelta { text }) = entry.record {
            streamed += &text;
        }
    }
    assert_eq!(streamed, "a [redacted] or sk");
}
