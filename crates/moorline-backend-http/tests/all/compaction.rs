use moorline_backend::{AgentBackend, EventKind};
use moorline_fake_provider::{ApiError, FakeProvider, Fault, Reply, Request, ToolCall};
use serde_json::json;

use crate::support::*;

const WINDOW: usize = 20_000;

/// A model with a small window that makes `steps` calls of `bytes` each, numbered so that it can
/// tell from the request alone how far it has come.
fn small_model(steps: usize, bytes: usize, summarizes: bool) -> FakeProvider {
    let handler = move |request: &Request| {
        let body = String::from_utf8_lossy(request.body());
        let done = (1..=steps).rev().find(|n| body.contains(&format!("<{n}>"))).unwrap_or(0);
        match request.conversation().tools.is_empty() {
            _ if body.len() > WINDOW => Reply::error(ApiError::context_overflow()),
            true if summarizes => Reply::text(format!("Reached <{done}>.")),
            true => Reply::error(ApiError::status(400)),
            false if done == steps => Reply::text("done"),
            false => {
                let arguments = json!({"say": format!("<{}>é", done + 1), "times": bytes / 5});
                Reply::tool_calls([ToolCall::new("write", arguments)]).with_reasoning("next")
            }
        }
    };
    FakeProvider::builder().handler(handler).expect_no_refusals().start().unwrap()
}

fn is_compaction(event: &EventKind) -> bool {
    matches!(event, EventKind::Compaction { .. })
}

#[tokio::test]
async fn the_turn_goes_on_after_an_overflow() {
    for provider in PROVIDERS {
        // Many small results; one that is too large by itself; a model that will not summarize.
        for (steps, bytes, summarizes) in [(12, 3000, true), (2, 200_000, true), (12, 3000, false)]
        {
            let (fake, tools) = (small_model(steps, bytes, summarizes), Tools::new());
            let turn = run(&backend(&fake, provider), prompt().with_tools(tools.clone())).await;
            assert_eq!((turn.answer(), tools.ran().len()), ("done", steps), "{provider}");
            assert!(turn.events.iter().any(is_compaction));
            assert_eq!(fake.model_requests().pop().unwrap().conversation().user_text(), "go");
        }
    }
}

#[tokio::test]
async fn a_compaction_survives_a_kill() {
    for provider in PROVIDERS {
        let (fake, tools) = (small_model(8, 3000, true), Tools::new());
        let backend = backend(&fake, provider);
        let mut session = backend.start(prompt().with_tools(tools.clone())).await.unwrap();
        let events = read_until(&mut *session, is_compaction).await;
        let before = fake.requests().len();
        let turn =
            run(&backend, spec().with_tools(tools.clone()).with_history(stored(&events))).await;
        assert_eq!((turn.answer(), tools.ran().len()), ("done", 8));
        let resumed = &fake.requests()[before];
        assert!(resumed.body().len() < WINDOW / 2);
        assert!(resumed.conversation().messages[0].text.contains("Reached <"));
    }
}

#[tokio::test]
async fn text_streamed_before_an_overflow_is_declared_void() {
    let overflow = Reply::text("void")
        .with_error(ApiError::context_overflow())
        .with_fault(Fault::ErrorAfter200);
    let fake = serve([Reply::text("one"), overflow, Reply::text("summary"), Reply::text("two")]);
    let backend = backend(&fake, PROVIDERS[1]);
    let first = run(&backend, prompt()).await;
    let turn = run(&backend, prompt().with_history(stored(&first.events))).await;
    assert_eq!(
        (turn.answer(), turn.retry_delays(), &*turn.streamed()),
        ("two", vec![0], "voidtwo")
    );
}
