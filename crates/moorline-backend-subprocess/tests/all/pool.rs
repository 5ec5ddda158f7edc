//! Which agents are kept between turns, and for whom.

use moorline_backend::{AgentBackend, History, SessionSpec};
use moorline_backend_subprocess::{AgentPool, Claude};

use crate::support::{INIT, Stub, result_of};

/// Answers each message with its own process id, and notes that id when its input ends.
fn agent(pool: &AgentPool) -> Stub {
    let reply = r#"echo '{"type":"assistant","uuid":"u","message":{"content":[]}}'"#;
    let result = r#"echo "{\"type\":\"result\",\"result\":\"$$\"}""#;
    let script = format!("while read -r _; do {INIT}; {reply}; {result}; done; echo $$ >> ended");
    Stub::new(Claude, &script).with(|backend| backend.with_pool(pool.clone()))
}

/// Runs a turn on `history`, and returns the id of the process that took it.
async fn turn(stub: &Stub, spec: SessionSpec, history: &mut History) -> String {
    let events = stub.events(spec.with_history(history.clone())).await.unwrap();
    let process = result_of(&events).text;
    events.into_iter().for_each(|event| history.push(event));
    process
}

fn of_session(stub: &Stub, id: &str) -> SessionSpec {
    let mut spec = stub.spec();
    spec.session_id = id.into();
    spec
}

#[tokio::test]
async fn an_agent_takes_only_the_next_turn_with_the_same_settings() {
    let (stub, mut history) = (agent(&AgentPool::new()), History::new());
    let first = turn(&stub, stub.spec(), &mut history).await;
    let mut earlier = history.clone();
    assert_eq!(turn(&stub, stub.spec(), &mut history).await, first);

    let second = turn(&stub, stub.spec(), &mut earlier).await;
    let third = turn(&stub, stub.spec().with_model("other"), &mut earlier).await;
    stub.backend.let_go(&"s".into(), true).await;
    assert_eq!(stub.read("ended"), format!("{first}\n{second}\n{third}\n"));
}

#[tokio::test]
async fn another_session_gets_the_agent_only_once_the_first_is_over() {
    let pool = AgentPool::new().across_sessions();
    let (stub, mut history) = (agent(&pool), History::new());
    let first = turn(&stub, stub.spec(), &mut history).await;
    assert_ne!(turn(&stub, of_session(&stub, "early"), &mut history.clone()).await, first);
    stub.backend.let_go(&"s".into(), true).await;
    assert_eq!(turn(&stub, of_session(&stub, "next"), &mut history).await, first);

    stub.backend.let_go(&"next".into(), false).await;
    assert_eq!(stub.read("ended"), format!("{first}\n"));
    pool.close().await;
    assert_eq!(stub.read("ended").lines().count(), 2);
}

#[tokio::test]
async fn the_longest_waiting_agent_makes_room_and_is_gone_before_its_next_turn() {
    let stub = agent(&AgentPool::new().with_capacity(1));
    let (mut history, mut other) = (History::new(), History::new());
    let first = turn(&stub, stub.spec(), &mut history).await;
    let kept = turn(&stub, of_session(&stub, "other"), &mut other).await;
    assert_eq!(turn(&stub, of_session(&stub, "other"), &mut other).await, kept);
    assert_ne!(turn(&stub, stub.spec(), &mut history).await, first);
    assert!(stub.read("ended").starts_with(&format!("{first}\n")));
}
