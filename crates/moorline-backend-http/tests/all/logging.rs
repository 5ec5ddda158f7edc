use std::io::{Read, Seek};
use std::sync::Arc;

use moorline_backend_http::{Endpoint, HttpBackend, Provider};
use moorline_fake_provider::{ApiError, FakeProvider, Fault, Reply};
use tracing::instrument::WithSubscriber;

use crate::support::*;

#[tokio::test]
async fn each_request_has_a_span_and_its_bodies_are_logged_without_keys_or_header_values() {
    const WORKSPACE: &str = "wrkspc_private";
    let echo = format!("{KEY} {WORKSPACE}");
    let script = [
        Reply::error(ApiError::status(500).message(&echo)).with_header("request-id", "req_1"),
        Reply::chunks(["split ", &KEY[..9], &KEY[9..]]).with_fault(Fault::ErrorAfter200),
        Reply::chunks(["split ", &KEY[..9], &KEY[9..]]).with_tool_call(call("none", "a")),
        Reply::text("the answer").with_header("request-id", "req_2"),
    ];
    let fake = FakeProvider::builder().script(script).require_header("anthropic-workspace-id");
    let fake = fake.start().unwrap();
    let endpoint = Endpoint::new(Provider::Anthropic, &fake.url()).unwrap();
    let endpoint =
        endpoint.with_api_key(KEY).unwrap().with_header("Anthropic-Workspace-Id", WORKSPACE);
    let backend = HttpBackend::new(endpoint.unwrap()).with_retry(quick_retries());

    let file = Arc::new(tempfile::tempfile().unwrap());
    let subscriber = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_env_filter("trace")
        .with_writer(Arc::clone(&file));
    // With one subscriber alone, tracing would take the other tests' threads, which have none, to speak for all.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let turn = run(&backend, spec().with_prompt("the question")).with_subscriber(subscriber).await;
    let mut log = String::new();
    (&*file).rewind().and_then(|()| (&*file).read_to_string(&mut log)).unwrap();

    let logged = |words: [&str; 3]| log.lines().any(|line| words.iter().all(|w| line.contains(w)));
    assert!(logged(["request{", "request body", "the question"]), "{log}");
    assert!(logged(["req_1", "the request failed", "[redacted] [redacted]"]), "{log}");
    assert!(logged(["req_2", "response body", "the answer"]), "{log}");
    let all = format!("{log} {turn:?} {backend:?}");
    assert!(!all.contains(&KEY[..9]) && !all.contains(WORKSPACE), "{all}");
}
