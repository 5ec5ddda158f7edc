//! A glance at a long task gives what reading all of it gives, from the journal's end alone.

use moorline_backend::{Approval, Event, EventKind, Reply, Usage};
use moorline_backend_mock::{Script, event};
use moorline_engine::{Delivery, Outcome, Record, WaitOptions};
use moorline_store::TaskId;
use serde_json::json;

use crate::support::Fixture;

/// Replies that cost a quarter each. Their sum is exact.
fn replies(count: usize, bytes: usize) -> Vec<Event> {
    let reply = || Reply::new(Usage::new(1, 1)).with_cost(Some(0.25));
    let one = |_| [event::text("x".repeat(bytes)), EventKind::ReplyComplete(reply()).into()];
    (0..count).flat_map(one).collect()
}

async fn drive_until_it_asks(fixture: &Fixture, task: TaskId) {
    let mut follower = fixture.engine.follower(task);
    let has_asked = async move {
        while !matches!(
            follower.next().await.unwrap().unwrap().record,
            Record::Agent(EventKind::ApprovalRequest { .. })
        ) {}
    };
    let outcome = fixture.engine.wait(task, WaitOptions::new().until(has_asked)).await.unwrap();
    assert!(!matches!(outcome, Outcome::Settled(_)), "{outcome:?}");
}

#[tokio::test]
async fn a_glance_at_a_long_task_has_its_cost_and_waiting_call_without_reading_its_start() {
    for (count, bytes) in [(3000, 1), (300, 1000), (8, 150 << 10)] {
        let asking = [
            event::tool_use("c", "shell", json!({})),
            event::approval_request("c", "shell", json!({})),
        ];
        let fixture = Fixture::new([
            Script::turn([replies(count, bytes), vec![event::text_result("first")]].concat()),
            Script::events([vec![event::init()], replies(count, bytes), asking.into()].concat()),
        ]);
        let task = fixture.spawn(fixture.request("go")).await;
        fixture.engine.send(task, "more", Delivery::Queued).await.unwrap();
        drive_until_it_asks(&fixture, task).await;

        let view = fixture.engine.inspect(task).await.unwrap();
        assert_eq!((view.cost_usd, view.pending_approvals.len()), (Some(count as f64 / 2.0), 1));
        let journal = std::fs::read(fixture.file(task, "events.jsonl")).unwrap();
        fixture.spoil(task, "events.jsonl");
        assert!(fixture.engine.inspect(task).await.is_err());
        let glance = fixture.engine.glance(task).await.unwrap();
        assert_eq!(
            (glance.cost_usd, glance.waiting_calls),
            (view.cost_usd, view.pending_approvals)
        );

        std::fs::write(fixture.file(task, "events.jsonl"), journal).unwrap();
        fixture.engine.approve(task, &"c".into(), Approval::Allow).await.unwrap();
        assert_eq!(fixture.engine.glance(task).await.unwrap().waiting_calls, []);
    }
}

#[tokio::test]
async fn a_long_journal_with_no_recap_near_its_end_is_read_whole() {
    let asking = [
        event::tool_use("c", "shell", json!({})),
        event::approval_request("c", "shell", json!({})),
    ];
    let fixture = Fixture::new([Script::events(
        [vec![event::init()], replies(40, 1), asking.into()].concat(),
    )]);
    let task = fixture.spawn(fixture.request("go")).await;
    drive_until_it_asks(&fixture, task).await;
    for _ in 0..4 {
        let notice = json!({"type": "notice", "text": "x".repeat(100 << 10)});
        fixture.append(task, &notice.to_string()).await;
    }
    let glance = fixture.engine.glance(task).await.unwrap();
    assert_eq!((glance.cost_usd, glance.waiting_calls.len()), (Some(10.0), 1));
}
