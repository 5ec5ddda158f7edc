//! What cannot be read: damage, and the records of later releases.

use moorline_backend::EventKind;
use moorline_backend_mock::{Script, event};
use moorline_engine::{Delivery, Ending, EngineError, Outcome, PauseCode, Record, State};

use crate::support::{Fixture, no_clean_up, stalled};

#[tokio::test]
async fn a_damaged_task_pauses_until_it_is_cancelled_and_takes_its_children_along() {
    for file in ["events.jsonl", "inbox.jsonl", "meta.json"] {
        let fixture = Fixture::new([stalled(), Script::text("next")]);
        let task = fixture.spawn(fixture.request("go").in_context("c")).await;
        fixture.engine.send(task, "more", Delivery::Queued).await.unwrap();
        let child = fixture.spawn(fixture.request("help").child_of(task)).await;
        fixture.begin(task).await;
        fixture.spoil(task, file);
        let damaged = std::fs::read(fixture.file(task, file)).unwrap();

        let paused = fixture.wait(task).await.unwrap();
        assert!(matches!(paused, Outcome::Paused(pause) if pause.code == PauseCode::Corrupt));
        assert_eq!(fixture.engine.damaged_tasks().await.unwrap()[0].0, task);
        fixture.engine.cancel(task, None).await.unwrap();
        let end = fixture.settle(task).await;
        assert!(end.state == Ending::Cancelled && end.damage.is_some(), "{file}: {end:?}");
        assert_eq!(fixture.settle(task).await, end);
        assert!(std::fs::read(fixture.file(task, file)).unwrap().starts_with(&damaged));
        assert_eq!(fixture.engine.state(child).await.unwrap(), State::Settled(Ending::Cancelled));

        let next = fixture.spawn(fixture.request("again").in_context("c")).await;
        assert_eq!(fixture.settle(next).await.result.as_deref(), Some("next"), "{file}");
    }
}

#[tokio::test]
async fn damage_behind_a_live_driver_is_given_up_by_a_cancel_too() {
    for file in ["events.jsonl", "meta.json"] {
        let fixture = Fixture::new([stalled(), Script::text("next")]);
        let task = fixture.spawn(fixture.request("go").in_context("c")).await;
        let spoil_and_cancel = async {
            let mut follower = fixture.engine.follower(task);
            let is_init = |record| matches!(record, Record::Agent(EventKind::Init { .. }));
            while !is_init(follower.next().await.unwrap().unwrap().record) {}
            fixture.spoil(task, file);
            fixture.engine.cancel(task, None).await.unwrap();
        };
        let (end, ()) = tokio::join!(fixture.settle(task), spoil_and_cancel);
        assert!(end.state == Ending::Cancelled && end.damage.is_some(), "{file}: {end:?}");
        assert_eq!(fixture.settle(task).await, end);

        let next = fixture.spawn(fixture.request("again").in_context("c")).await;
        assert_eq!(fixture.settle(next).await.result.as_deref(), Some("next"), "{file}");
    }
}

#[tokio::test]
async fn a_task_whose_journal_was_deleted_does_not_start_over() {
    let fixture = Fixture::new([stalled()]);
    let task = fixture.spawn(fixture.request("go")).await;
    fixture.begin(task).await;
    std::fs::remove_file(fixture.file(task, "events.jsonl")).unwrap();
    for _ in 0..2 {
        let paused = fixture.wait(task).await.unwrap();
        assert!(matches!(paused, Outcome::Paused(pause) if pause.code == PauseCode::Corrupt));
    }
    assert!(fixture.engine.damaged_tasks().await.unwrap()[0].1.contains("is missing"));
    fixture.engine.cancel(task, None).await.unwrap();
    assert!(fixture.settle(task).await.damage.is_some());
    assert_eq!(fixture.mock.sessions().len(), 1);
}

#[tokio::test]
async fn a_task_whose_request_was_deleted_is_found_cancelled_and_removed() {
    let fixture = Fixture::new([stalled(), Script::text("next")]);
    let task = fixture.spawn(fixture.request("go").in_context("c")).await;
    fixture.begin(task).await;
    std::fs::remove_file(fixture.file(task, "meta.json")).unwrap();
    let damaged = fixture.engine.damaged_tasks().await.unwrap();
    assert!(damaged[0].0 == task && damaged[0].1.contains("is missing"), "{damaged:?}");
    fixture.engine.cancel(task, None).await.unwrap();
    assert_eq!(fixture.settle(task).await.state, Ending::Cancelled);

    let next = fixture.spawn(fixture.request("again").in_context("c")).await;
    assert_eq!(fixture.settle(next).await.result.as_deref(), Some("next"));
    fixture.engine.remove(task, None, no_clean_up).await.unwrap();
    assert!(fixture.engine.task(task).await.unwrap_err().is_not_found());
}

#[tokio::test]
async fn a_call_whose_record_is_lost_to_damage_counts_as_started() {
    let call = event::tool_use("c1", "shell", serde_json::json!({}));
    let turn = [call, event::reply_complete(), event::tool_started("c1"), event::text_result("ok")];
    let fixture = Fixture::new([Script::turn(turn), Script::text("next")]);
    let task = fixture.spawn(fixture.request("go").in_context("c")).await;
    fixture.settle(task).await;
    std::fs::remove_file(fixture.file(task, "terminal.json")).unwrap();
    let journal = fixture.file(task, "events.jsonl");
    let spoiled =
        std::fs::read_to_string(&journal).unwrap().replace("tool_started", "tool_starteD");
    std::fs::write(journal, spoiled).unwrap();
    fixture.engine.cancel(task, None).await.unwrap();
    assert_eq!(fixture.settle(task).await.state, Ending::Cancelled);

    let next = fixture.spawn(fixture.request("again").in_context("c")).await;
    assert!(fixture.settle(next).await.notices[0].contains("is damaged"));
    let history = fixture.mock.sessions().pop().unwrap().spec.history;
    assert!(history.events().contains(&EventKind::tool_started("c1".into(), false)));
    assert!(fixture.said()[1].contains("before you repeat"));
}

#[tokio::test]
async fn a_task_whose_journal_cannot_be_opened_is_listed_and_removed() {
    let fixture = Fixture::new([stalled()]);
    let task = fixture.spawn(fixture.request("go")).await;
    fixture.begin(task).await;
    std::fs::remove_file(fixture.file(task, "events.jsonl")).unwrap();
    std::fs::create_dir(fixture.file(task, "events.jsonl")).unwrap();
    assert_eq!(fixture.engine.damaged_tasks().await.unwrap()[0].0, task);
    fixture.engine.remove(task, None, no_clean_up).await.unwrap();
    assert!(fixture.engine.task(task).await.unwrap_err().is_not_found());
}

#[tokio::test]
async fn a_record_of_a_later_release_is_skipped_only_if_it_says_so() {
    let fixture = Fixture::new([stalled(), Script::text("done")]);
    let task = fixture.spawn(fixture.request("go")).await;
    fixture.begin(task).await;
    let harmless = r#"{"type":"weather","skippable":true,"sky":"blue"}"#;
    fixture.append(task, harmless).await;
    fixture.engine.store().post(task, harmless.as_bytes()).await.unwrap();
    assert_eq!(fixture.settle(task).await.result.as_deref(), Some("done"));

    let (mut follower, mut unknown) = (fixture.engine.follower(task), Vec::new());
    while let Some(entry) = follower.next().await.unwrap() {
        if let Record::Unknown { kind, .. } = &entry.record {
            unknown.push((kind.clone(), entry.json().contains("blue")));
        }
    }
    assert_eq!(unknown, [("weather".to_owned(), true)]);
}

#[tokio::test]
async fn any_other_unknown_record_refuses_the_task_by_name_and_changes_nothing() {
    let records = [
        (r#"{"type":"veto"}"#, "veto", false),
        (r#"{"type":"veto"}"#, "veto", true),
        (r#"{"type":"paused","code":"eclipse","error":""}"#, "paused", false),
    ];
    for (record, name, is_mail) in records {
        let fixture = Fixture::new([]);
        let task = fixture.spawn(fixture.request("go")).await;
        match is_mail {
            true => fixture.engine.store().post(task, record.as_bytes()).await.unwrap(),
            false => fixture.append(task, record).await,
        }
        let journal = std::fs::read(fixture.file(task, "events.jsonl")).unwrap();
        for refusal in
            [fixture.wait(task).await.unwrap_err(), fixture.engine.inspect(task).await.unwrap_err()]
        {
            assert!(
                matches!(&refusal, EngineError::NewerRecord { kind, .. } if kind == name),
                "{refusal}"
            );
            assert!(std::error::Error::source(&refusal).is_some());
        }
        assert_eq!(std::fs::read(fixture.file(task, "events.jsonl")).unwrap(), journal);
    }
}

#[tokio::test]
async fn a_task_gets_format_2_only_if_it_needs_it() {
    let fixture = Fixture::new([]);
    for (required, format) in [(vec![], 1), (vec!["later_guard".to_owned()], 2)] {
        let mut options = moorline_engine::TaskOptions::default();
        options.required = required;
        let task = fixture.spawn(fixture.request("go").options(options)).await;
        let meta = fixture.engine.store().meta(task).await.unwrap();
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&meta).unwrap()["format"], format);
    }
}
