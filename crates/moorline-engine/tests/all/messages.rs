use moorline_backend_mock::Script;
use moorline_engine::{Delivery, EngineError, Message, WaitOptions};
use moorline_store::StoreError;
use tokio::task::JoinSet;

use crate::support::Fixture;

#[tokio::test]
async fn only_messages_that_still_wait_fill_the_inbox() {
    let fixture = Fixture::new([Script::text("first"), Script::text("second")]);
    let task = fixture.spawn(fixture.request("go")).await;
    // Written in one piece, since ten thousand posts are as many syncs.
    let mut inbox = String::new();
    for number in 1..10_000 {
        let mail = format!(
            r#"{{"type":"message","id":"{number}","message":{{"text":"hi"}},"steer":false}}"#
        );
        let record = moorline_store::Record::seal(inbox.len() as u64 + 1, mail.as_bytes()).unwrap();
        inbox.extend([record.json(), "\n"]);
    }
    std::fs::write(fixture.file(task, "inbox.jsonl"), inbox).unwrap();

    let send = || fixture.engine.send(task, "one more", Delivery::Queued);
    send().await.unwrap();
    assert!(matches!(send().await, Err(EngineError::InboxFull(_))));
    fixture.engine.wait(task, WaitOptions::new().message("1".into())).await.unwrap();
    send().await.unwrap();
    assert!(matches!(send().await, Err(EngineError::InboxFull(_))));

    fixture.engine.cancel(task, None).await.unwrap();
    fixture.settle(task).await;
    let refusal = send().await;
    assert!(
        matches!(refusal, Err(EngineError::Store(moorline_store::StoreError::Closed(_)))),
        "{refusal:?}"
    );
}

#[tokio::test]
async fn copies_of_a_message_are_one_turn_and_are_accepted_even_after_the_end() {
    let fixture = Fixture::new(["first", "second"].map(Script::text));
    let task = fixture.spawn(fixture.request("go")).await;
    let copy = || Message::new("once").with_id("mine");
    let mut senders = JoinSet::new();
    for engine in std::iter::repeat_n(fixture.engine.clone(), 8) {
        senders.spawn(async move { engine.send_message(task, copy()).await.unwrap() });
    }
    assert_eq!(senders.join_all().await, vec!["mine".into(); 8]);

    fixture.settle(task).await;
    assert_eq!(fixture.said(), ["go", "once"]);
    assert_eq!(fixture.engine.inspect(task).await.unwrap().messages.len(), 1);
    fixture.engine.send_message(task, copy()).await.unwrap();
    let late = fixture.engine.send_message(task, Message::new("new").with_id("late")).await;
    assert!(matches!(late, Err(EngineError::Store(StoreError::Closed(_)))), "{late:?}");
}

#[tokio::test]
async fn of_different_messages_with_one_id_only_the_one_that_runs_is_accepted() {
    let fixture = Fixture::new(["first", "second"].map(Script::text));
    let task = fixture.spawn(fixture.request("go")).await;
    let mut senders = JoinSet::new();
    for (number, engine) in (0..8).zip(std::iter::repeat(fixture.engine.clone())) {
        let message = Message::new(format!("text {number}")).with_id("mine");
        senders.spawn(async move { engine.send_message(task, message).await.map(|_| number) });
    }
    let (accepted, refused): (Vec<_>, Vec<_>) =
        senders.join_all().await.into_iter().partition(Result::is_ok);
    assert!(refused.iter().all(|sent| matches!(sent, Err(EngineError::MessageIdTaken(..)))));

    fixture.settle(task).await;
    let accepted: Vec<_> =
        accepted.iter().flatten().map(|number| format!("text {number}")).collect();
    assert_eq!(fixture.said()[1..], accepted);
}

#[tokio::test]
async fn an_id_must_be_printable_and_short() {
    let fixture = Fixture::new([]);
    let task = fixture.spawn(fixture.request("go")).await;
    for id in ["", "two\nlines", &"x".repeat(1025)] {
        let sent = fixture.engine.send_message(task, Message::new("hi").with_id(id)).await;
        assert!(matches!(sent, Err(EngineError::BadMessageId)), "{id:?}");
    }
}

#[tokio::test]
async fn sending_does_not_read_the_start_of_a_long_inbox() {
    let fixture = Fixture::new([]);
    let task = fixture.spawn(fixture.request("go")).await;
    for _ in 0..40 {
        fixture.engine.send(task, "hi", Delivery::Queued).await.unwrap();
    }
    // Whoever reads this now gets an error.
    fixture.spoil(task, "inbox.jsonl");
    assert!(fixture.engine.inspect(task).await.is_err());

    fixture.engine.send(task, "hi", Delivery::Queued).await.unwrap();
    for _ in 0..2 {
        fixture.engine.send_message(task, Message::new("hi").with_id("mine")).await.unwrap();
    }
}

#[tokio::test]
async fn annotations_are_read_from_further_back_than_messages_are() {
    let fixture = Fixture::new([]);
    let task = fixture.spawn(fixture.request("go")).await;
    // Two of these are more than `received` keeps.
    let large = "x".repeat(9 << 20);
    let messages = [
        Message::new(large.as_str()).annotated("first".into()),
        Message::new("plain"),
        Message::new(large.as_str()).annotated("last".into()),
    ];
    for message in messages {
        fixture.engine.send_message(task, message).await.unwrap();
    }

    assert_eq!(fixture.engine.received(task).await.unwrap().len(), 2);
    assert_eq!(fixture.engine.received_annotations(task).await.unwrap(), ["first", "last"]);
}
