//! The library, as a program that links it uses it. The command is tested end to end in the workspace's `tests` package.
#![allow(clippy::unwrap_used)]

mod builder;
mod flow_agents;
mod flow_steps;
mod progress;
mod world;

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

#[tokio::test]
async fn checkpoints_are_counted_even_if_they_were_asked_for_before_the_server() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let write = json!({"operations": [{"op": "create", "path": "a.txt", "content": "hello"}]});
    let fake =
        FakeProvider::start([Reply::tool_call("files", write), Reply::text("done")]).unwrap();
    let (home, project) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let environment =
        Environment::default().with("HOME", home.path()).with("MOORLINE_BASE_URL", fake.url());
    let moorline = Moorline::open(environment).await.unwrap();
    moorline.checkpoints();
    let agent = moorline.agent(project.path(), Settings::default()).unwrap();
    let (builder, _hosting) = moorline.server(&agent).unwrap();
    let server = builder.start().unwrap();
    let task = moorline.spawn(agent.request("go")).await.unwrap();
    moorline.engine().wait(task, WaitOptions::new()).await.unwrap();

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    tokio::spawn(moorline::server::Connections::new().serve(
        listener,
        server.router(),
        std::future::pending(),
    ));
    client.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    let mut metrics = String::new();
    client.read_to_string(&mut metrics).await.unwrap();
    let is_counted = |line: &str| {
        line.starts_with("moorline_") && line.contains("checkpoint") && !line.ends_with(" 0")
    };
    assert!(metrics.lines().any(is_counted), "{metrics}");
}
