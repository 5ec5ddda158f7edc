use std::time::Duration;

use moorline_backend::{Approval, ApprovalMode, EventKind, Trouble};
use moorline_backend_mock::{Script, event};
use moorline_engine::{
    Cancellation, Ending, Outcome, Record, Run, Runner, RunnerError, State, TaskOptions,
};
use serde_json::json;

use crate::support::{Fixture, no_clean_up, stalled};

async fn answer(mut run: Run) -> String {
    match run.next_stop().await.unwrap() {
        Outcome::Settled(settlement) => settlement.result.unwrap(),
        other => panic!("{other:?}"),
    }
}

async fn until_event(fixture: &Fixture, run: &Run, is_it: fn(&EventKind) -> bool) {
    let mut follower = fixture.engine.follower(run.task().id);
    while !matches!(follower.next().await.unwrap().unwrap().record, Record::Agent(event) if is_it(&event))
    {
    }
}

async fn until_begun(fixture: &Fixture, run: &Run) {
    until_event(fixture, run, |event| matches!(event, EventKind::Init { .. })).await;
}

#[tokio::test]
async fn a_parked_task_holds_no_place_and_queues_again_once_answered() {
    let asking = [event::approval_request("c", "shell", json!({})), event::text_result("allowed")];
    let fixture = Fixture::new([Script::turn(asking), stalled()]);
    let runner = Runner::builder(fixture.engine.clone()).capacity(1, 9).build();
    let mut options = TaskOptions::default();
    options.approve = ApprovalMode::Prompt;
    let parked = runner.spawn(fixture.request("ask").options(options)).await.unwrap();
    until_event(&fixture, &parked, |event| matches!(event, EventKind::ApprovalRequest { .. }))
        .await;

    let busy = runner.spawn(fixture.request("stall")).await.unwrap();
    until_begun(&fixture, &busy).await;
    fixture.engine.approve(parked.task().id, &"c".into(), Approval::Allow).await.unwrap();
    assert_eq!((runner.stats().unsettled, runner.stats().running), (2, 1));

    let cancelled = runner.cancel(busy.task().id).await.unwrap();
    assert!(matches!(cancelled, Cancellation::Settled(end) if end.state == Ending::Cancelled));
    assert_eq!(answer(parked).await, "allowed");
}

#[tokio::test]
async fn a_task_that_another_process_holds_takes_no_place() {
    let fixture = Fixture::new(["free", "held"].map(Script::text));
    let runner = Runner::builder(fixture.engine.clone()).capacity(1, 9).build();
    let task = fixture.spawn(fixture.request("held")).await;
    let held = fixture.engine.store().try_attach(task).await.unwrap().unwrap();
    let following = runner.drive(&fixture.engine.task(task).await.unwrap()).unwrap();

    assert_eq!(answer(runner.spawn(fixture.request("free")).await.unwrap()).await, "free");
    held.detach().await;
    assert_eq!(answer(following).await, "held");
}

#[tokio::test]
async fn a_full_or_draining_runner_stores_nothing_and_leaves_its_tasks_resumable() {
    let fixture = Fixture::new([stalled()]);
    let runner = Runner::builder(fixture.engine.clone()).capacity(1, 0).build();
    let mut run = runner.spawn(fixture.request("stall")).await.unwrap();
    let task = run.task().id;
    until_begun(&fixture, &run).await;
    assert!(matches!(runner.spawn(fixture.request("more")).await, Err(RunnerError::Full(1))));
    runner.spawn(fixture.request("a copy").with_id(task)).await.unwrap();

    runner.drain(Duration::ZERO).await;
    assert!(matches!(run.next_stop().await, Err(RunnerError::Draining)));
    assert!(matches!(runner.spawn(fixture.request("late")).await, Err(RunnerError::Draining)));
    assert_eq!(fixture.engine.tasks(task.workspace(), false).await.unwrap(), [task]);
    assert_eq!(
        (fixture.engine.state(task).await.unwrap(), runner.stats().refused),
        (State::Resumable, 1)
    );
}

#[tokio::test]
async fn driving_a_paused_task_gives_the_result_of_a_new_try() {
    let pause = || Script::turn([event::troubled_result(Trouble::Quota, "no credit")]);
    let fixture = Fixture::new([pause(), Script::text("paid")]);
    let runner = Runner::builder(fixture.engine.clone()).build();
    let mut run = runner.spawn(fixture.request("go")).await.unwrap();
    assert!(matches!(run.next_stop().await, Ok(Outcome::Paused(_))));
    assert_eq!(answer(runner.drive(run.task()).unwrap()).await, "paid");
}

#[tokio::test]
async fn a_task_that_is_removed_is_let_go() {
    let fixture = Fixture::new([]);
    let runner = Runner::builder(fixture.engine.clone()).build();
    let task = fixture.engine.task(fixture.spawn(fixture.request("go")).await).await.unwrap();
    fixture.engine.remove(task.id, None, no_clean_up).await.unwrap();
    let stop = runner.drive(&task).unwrap().next_stop().await;
    assert!(matches!(stop, Err(RunnerError::Engine(error)) if error.is_not_found()));
}

#[tokio::test]
async fn only_its_own_abandoned_tasks_are_adopted_past_one_that_is_unreadable() {
    let fixture = Fixture::new([Script::text("adopted")]);
    let mut tasks = Vec::new();
    for prompt in ["broken", "someone else's", "ours"] {
        tasks.push(fixture.spawn(fixture.request(prompt)).await);
    }
    fixture.spoil(tasks[0], "meta.json");
    let runner = Runner::builder(fixture.engine.clone()).build();
    runner.adopt(tasks[0].workspace(), |task| task.prompt == "ours");

    let mut follower = fixture.engine.follower(tasks[2]);
    while follower.next().await.unwrap().is_some() {}
    assert_eq!(fixture.engine.state(tasks[1]).await.unwrap(), State::Resumable);
    assert_eq!(runner.stats().adoption_errors, 1);
}
