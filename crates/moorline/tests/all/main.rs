//! The library, as a program that links it uses it. The command is tested end to end in the workspace's `tests` package.

use moorline::{Environment, Moorline, Settings};
use moorline_engine::{Outcome, WaitOptions};
use moorline_fake_provider::{FakeProvider, Reply};
use serde_json::json;

#[tokio::test]
async fn a_wait_that_was_dropped_can_be_made_again_in_the_same_process() {
    let write = json!({"operations": [{"op": "create", "path": "a.txt", "content": "hello"}]});
    let fake = FakeProvider::start([
        Reply::tool_call("files", write),
        Reply::stall(),
        Reply::text("done"),
    ])
    .unwrap();
    let (home, project) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let environment =
        Environment::default().with("HOME", home.path()).with("MOORLINE_BASE_URL", fake.url());
    let moorline = Moorline::open(environment).await.unwrap();
    let engine = moorline.engine();
    let task = engine
        .spawn(moorline.agent(project.path(), Settings::default()).unwrap().request("go"))
        .await
        .unwrap();

    tokio::select! {
        outcome = engine.wait(task, WaitOptions::new()) => panic!("{outcome:?}"),
        () = fake.received(2).into_future() => {}
    }
    let Outcome::Settled(settlement) = engine.wait(task, WaitOptions::new()).await.unwrap() else {
        panic!()
    };
    assert_eq!(settlement.result.as_deref(), Some("done"));
    assert_eq!(std::fs::read_to_string(project.path().join("a.txt")).unwrap(), "hello");
}
