use std::sync::Arc;

use moorline_backend::{
    AgentBackend, AgentSession, BackendError, EventKind, Features, History, SessionSpec,
    async_trait,
};
use moorline_backend_mock::{MockBackend, Script};
use moorline_engine::{Engine, Rig};
use moorline_store::TaskId;

use crate::support::{Fixture, no_clean_up};

#[tokio::test]
async fn waiting_on_the_last_task_of_a_context_runs_the_earlier_ones_first() {
    let fixture = Fixture::new(["1", "2"].map(Script::text));
    let mut tasks = Vec::new();
    for prompt in ["one", "cancelled", "three"] {
        tasks.push(fixture.spawn(fixture.request(prompt).in_context("c")).await);
    }
    fixture.engine.cancel(tasks[1], None).await.unwrap();
    fixture.settle(tasks[1]).await;
    assert_eq!(fixture.settle(tasks[2]).await.result.as_deref(), Some("2"));
    assert_eq!(fixture.said(), ["one", "three"]);
}

async fn talk(fixture: &Fixture, numbers: std::ops::Range<usize>) -> Vec<TaskId> {
    let mut tasks = Vec::new();
    for number in numbers {
        fixture.mock.push(Script::text("ok"));
        let task = fixture.spawn(fixture.request(&number.to_string()).in_context("c")).await;
        fixture.settle(task).await;
        tasks.push(task);
    }
    tasks
}

fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

fn caches(fixture: &Fixture, tasks: &[TaskId]) -> Vec<std::path::PathBuf> {
    let blobs =
        tasks.iter().flat_map(|&task| std::fs::read_dir(fixture.file(task, "blobs"))).flatten();
    blobs
        .flatten()
        .filter(|blob| blob.metadata().unwrap().len() > 0)
        .map(|blob| blob.path())
        .collect()
}

#[tokio::test]
async fn a_message_reads_only_the_latest_tasks_and_one_cache_is_kept() {
    let fixture = Fixture::new([]);
    let tasks = talk(&fixture, 0..30).await;
    assert_eq!(caches(&fixture, &tasks).len(), 1);
    for &task in &tasks[..20] {
        fixture.spoil(task, "events.jsonl");
        fixture.spoil(task, "meta.json");
    }
    talk(&fixture, 30..31).await;
    assert_eq!(fixture.said(), numbers(0..31));
}

#[tokio::test]
async fn a_spoiled_cache_is_made_again_from_the_journals() {
    let fixture = Fixture::new([]);
    let tasks = talk(&fixture, 0..10).await;
    let cache = caches(&fixture, &tasks).pop().unwrap();
    let spoiled =
        std::fs::read_to_string(&cache).unwrap().replace(r#""text":"3""#, r#""text":"4""#);
    std::fs::write(cache, spoiled).unwrap();
    talk(&fixture, 10..11).await;
    assert_eq!(fixture.said(), numbers(0..11));
}

/// Needs only the last turn.
struct Forgetful(Arc<MockBackend>);

#[async_trait]
impl AgentBackend for Forgetful {
    fn name(&self) -> &str {
        "forgetful"
    }

    fn features(&self) -> Features {
        self.0.features()
    }

    async fn start(&self, spec: SessionSpec) -> Result<Box<dyn AgentSession>, BackendError> {
        self.0.start(spec).await
    }

    fn shorten(&self, history: &mut History) {
        let is_message = |event: &EventKind| matches!(event, EventKind::UserMessage { .. });
        let last_turn = history.events().iter().rposition(is_message).unwrap_or(0);
        history.replace(history.events()[last_turn..].to_vec());
    }
}

#[tokio::test]
async fn what_one_backend_drops_another_still_gets() {
    let mut fixture = Fixture::new([]);
    let thorough = fixture.engine.clone();
    let forgetful = Rig::new(Arc::new(Forgetful(Arc::clone(&fixture.mock))));
    fixture.engine = Engine::new(Arc::clone(thorough.store()), Arc::new(forgetful));
    talk(&fixture, 0..17).await;
    assert_eq!(fixture.said(), numbers(15..17));

    fixture.engine = thorough;
    talk(&fixture, 17..18).await;
    assert_eq!(fixture.said(), numbers(0..18));
}

#[tokio::test]
async fn a_conversation_goes_on_when_a_task_of_it_is_removed() {
    let fixture = Fixture::new([]);
    let tasks = talk(&fixture, 0..4).await;
    fixture.engine.remove(tasks[3], None, no_clean_up).await.unwrap();
    talk(&fixture, 4..5).await;
    assert_eq!(fixture.said(), ["0", "1", "2", "4"]);

    fixture.engine.remove(tasks[1], None, no_clean_up).await.unwrap();
    let last = talk(&fixture, 5..6).await[0];
    assert_eq!(fixture.said(), ["2", "4", "5"]);
    assert!(fixture.settle(last).await.notices[0].contains(&tasks[1].to_string()));
}
