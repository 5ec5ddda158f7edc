use std::{convert::Infallible, sync::Mutex, time::Duration};

use moorline_backend_mock::Script;
use moorline_engine::{EngineError, TaskRequest};
use moorline_store::TaskId;

use crate::support::{Fixture, HOUR, no_clean_up};

#[tokio::test]
async fn only_old_settled_tasks_that_nothing_needs_expire() {
    let fixture = Fixture::new(["done"; 4].map(Script::text));
    let [lone, continued, parent] = [
        fixture.spawn(fixture.request("a")).await,
        fixture.spawn(fixture.request("b")).await,
        fixture.spawn(fixture.request("c")).await,
    ];
    let child = fixture.spawn(fixture.request("d").child_of(parent)).await;
    for task in [lone, continued, child] {
        fixture.settle(task).await;
    }
    fixture.pass(HOUR * 2);
    let recent = fixture.spawn(fixture.request("e").continuing(continued)).await;
    fixture.settle(recent).await;
    assert_eq!(fixture.engine.expired(HOUR).await.unwrap(), [lone]);

    fixture.pass(HOUR);
    let expired = fixture.engine.expired(HOUR).await.unwrap();
    assert!(
        expired.len() == 3 && expired[0] == recent && expired.contains(&continued),
        "{expired:?}"
    );
}

async fn settled(fixture: &Fixture, request: TaskRequest) -> TaskId {
    fixture.mock.push(Script::text("done"));
    let task = fixture.spawn(request).await;
    fixture.settle(task).await;
    fixture.pass(Duration::from_secs(1));
    task
}

#[tokio::test]
async fn a_conversation_that_is_continued_during_a_collection_is_spared_whole() {
    let fixture = Fixture::new([]);
    let first = settled(&fixture, fixture.request("a")).await;
    let second = settled(&fixture, fixture.request("b").continuing(first)).await;
    for prompt in ["c", "d"] {
        settled(&fixture, fixture.request(prompt).in_context("old")).await;
    }
    let newest = settled(&fixture, fixture.request("deleted first")).await;

    let continuers = Mutex::new(Vec::new());
    let continue_both = async |_| {
        for request in
            [fixture.request("e").continuing(second), fixture.request("f").in_context("old")]
        {
            let task = fixture.spawn(request).await;
            continuers.lock().unwrap().push(task);
        }
        Ok::<_, Infallible>(())
    };
    let collection = fixture.engine.collect(Duration::ZERO, continue_both).await;
    assert_eq!(collection.unwrap().tasks, [newest]);

    let expected = [["a", "b", "e"], ["c", "d", "f"]];
    for (task, said) in continuers.into_inner().unwrap().into_iter().zip(expected) {
        fixture.mock.push(Script::text("done"));
        assert_eq!(fixture.settle(task).await.notices, [""; 0]);
        assert_eq!(fixture.said(), said);
    }
}

#[tokio::test]
async fn a_task_that_is_being_deleted_cannot_be_continued_and_its_context_starts_afresh() {
    let fixture = Fixture::new([]);
    settled(&fixture, fixture.request("a").in_context("c")).await;
    let last = settled(&fixture, fixture.request("b").in_context("c")).await;

    let late = Mutex::new(None);
    let race = async |task| {
        if task == last {
            let (engine, request) = (fixture.engine.clone(), fixture.request("x").continuing(last));
            let refused = tokio::spawn(async move { engine.spawn(request).await });
            let afresh = fixture.spawn(fixture.request("y").in_context("c")).await;
            *late.lock().unwrap() = Some((refused, afresh));
        }
        Ok::<_, Infallible>(())
    };
    let collection = fixture.engine.collect(Duration::ZERO, race).await;
    assert_eq!(collection.unwrap().tasks.len(), 2);

    let (refused, afresh) = late.into_inner().unwrap().unwrap();
    assert!(refused.await.unwrap().unwrap_err().is_not_found());
    assert_eq!(fixture.engine.task(afresh).await.unwrap().continues, None);
}

#[tokio::test]
async fn an_unreadable_task_is_reported_and_keeps_its_conversation_and_the_rest_go() {
    let fixture = Fixture::new([]);
    let earlier = settled(&fixture, fixture.request("a")).await;
    let broken = settled(&fixture, fixture.request("b").continuing(earlier)).await;
    let other = settled(&fixture, fixture.request("c")).await;
    fixture.spoil(broken, "meta.json");
    fixture.pass(HOUR);

    let collection = fixture.engine.collect(Duration::ZERO, no_clean_up).await.unwrap();
    assert_eq!(collection.tasks, [other]);
    assert!(
        matches!(collection.problems[..], [(task, EngineError::Unreadable { .. })] if task == broken)
    );

    fixture.engine.remove(broken, None, no_clean_up).await.unwrap();
    assert_eq!(fixture.engine.collect(Duration::ZERO, no_clean_up).await.unwrap().tasks, [earlier]);
}

#[tokio::test]
async fn a_task_stays_while_it_is_held_or_its_clean_up_fails() {
    let fixture = Fixture::new([]);
    let task = settled(&fixture, fixture.request("a")).await;
    let held = fixture.engine.store().try_attach(task).await.unwrap().unwrap();
    let removed = fixture.engine.remove(task, None, no_clean_up).await;
    assert!(matches!(removed, Err(EngineError::Attached(_))));
    assert_eq!(fixture.engine.collect(Duration::ZERO, no_clean_up).await.unwrap().tasks, []);
    held.detach().await;

    let failed = fixture.engine.collect(Duration::ZERO, |_| async { Err("disk on fire") }).await;
    let (_, problem) = failed.unwrap().problems.pop().unwrap();
    assert_eq!(std::error::Error::source(&problem).unwrap().to_string(), "disk on fire");
    fixture.engine.task(task).await.unwrap();
}

#[tokio::test]
async fn tasks_that_continue_each_other_are_collected_unless_a_kept_one_needs_them() {
    let fixture = Fixture::new([]);
    let first = settled(&fixture, fixture.request("a").in_context("c")).await;
    let second = settled(&fixture, fixture.request("b").in_context("c")).await;
    fixture.engine.remove(first, None, no_clean_up).await.unwrap();
    settled(&fixture, fixture.request("a").in_context("c").with_id(first)).await;
    fixture.pass(HOUR * 2);
    let recent = settled(&fixture, fixture.request("c").in_context("c")).await;
    assert_eq!(fixture.engine.expired(HOUR).await.unwrap(), []);

    fixture.pass(HOUR * 2);
    let collection = fixture.engine.collect(HOUR, no_clean_up).await.unwrap();
    assert_eq!(collection.tasks, [recent, first, second]);
}

#[tokio::test]
async fn a_task_with_a_later_releases_record_is_kept_and_reported() {
    let fixture = Fixture::new([]);
    let task = settled(&fixture, fixture.request("a")).await;
    fixture.append(task, r#"{"type":"veto"}"#).await;
    let collection = fixture.engine.collect(Duration::ZERO, no_clean_up).await.unwrap();
    assert_eq!(collection.tasks, []);
    assert!(
        matches!(collection.problems[..], [(id, EngineError::NewerRecord { .. })] if id == task)
    );
}
