use moorline_backend::{AgentBackend, EventKind};
use moorline_backend_http::Provider;
use moorline_fake_provider::{ApiError, FakeProvider, Fault, Reply, Request, ToolCall, Usage};
use serde_json::json;

use crate::support::*;

const WINDOW: usize = 20_000;

/// A model with a small window that makes `steps` calls of `bytes` each, numbered so that it can
/// tell from the request alone how far it has come.
fn small_model(steps: usize, bytes: usize, summarizes: bool) -> FakeProvider {
    serve_with(move |request| match request.conversation().tools.is_empty() {
        _ if request.body().len() > WINDOW => Reply::error(ApiError::context_overflow()),
        true if !summarizes => Reply::error(ApiError::status(400)),
        _ => work(request, steps, bytes),
    })
}

fn work(request: &Request, steps: usize, bytes: usize) -> Reply {
    let body = body(request);
    let done = (1..=steps).rev().find(|n| body.contains(&format!("<{n}>"))).unwrap_or(0);
    if request.conversation().tools.is_empty() {
        Reply::text(format!("Reached <{done}>."))
    } else if done == steps {
        Reply::text("done")
    } else {
        let arguments = json!({"say": format!("<{}>é", done + 1), "times": bytes / 5});
        Reply::tool_calls([ToolCall::new("write", arguments)]).with_reasoning("next")
    }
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
        let before = fake.model_requests().len();
        let turn =
            run(&backend, spec().with_tools(tools.clone()).with_history(stored(&events))).await;
        assert_eq!((turn.answer(), tools.ran().len()), ("done", 8));
        let resumed = &fake.model_requests()[before];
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

#[tokio::test]
async fn a_result_larger_than_the_context_is_shortened_with_the_reason_and_not_summarized() {
    for (provider, window) in PROVIDERS.into_iter().flat_map(|p| [(p, None), (p, Some(5000))]) {
        let (fake, tools) = (small_model(1, 200_000, true), Tools::new());
        let backend =
            window.into_iter().fold(backend(&fake, provider), |b, n| b.with_context_window(n));
        let turn = run(&backend, prompt().with_tools(tools.clone())).await;
        assert_eq!((turn.answer(), tools.ran().len()), ("done", 1));
        let requests = fake.model_requests();
        assert!(requests.iter().all(|request| !request.conversation().tools.is_empty()));
        assert!(window.is_none() || requests.len() == 2);
        let result = &requests.last().unwrap().conversation().tool_results()[0].content;
        assert_eq!(result.matches("too large for your context").count(), 1, "{provider}");
        assert!(result.len() > 2000 && result.ends_with("<1>é"));
    }
}

#[tokio::test]
async fn with_a_known_window_no_request_overflows() {
    for provider in PROVIDERS {
        let (fake, tools) = (small_model(20, 2000, true), Tools::new());
        let backend = backend(&fake, provider).with_context_window(WINDOW as u32 / 4);
        let turn = run(&backend, prompt().with_tools(tools.clone())).await;
        assert_eq!((turn.answer(), tools.ran().len()), ("done", 20));
        let compactions = turn.events.iter().filter(|event| is_compaction(event)).count();
        assert!((2..=6).contains(&compactions), "{provider}: {compactions}");
        assert!(fake.model_requests().iter().all(|request| request.body().len() <= WINDOW));
    }
}

#[tokio::test]
async fn a_server_that_truncates_in_silence_is_noticed_and_its_reply_is_not_acted_on() {
    let fake = serve_with(|request| match request.body().len() > WINDOW {
        true => Reply::tool_calls([call("write", "lost")]).with_usage(Usage::new(4400, 9)),
        false => work(request, 12, 3000),
    });
    let tools = Tools::new();
    let turn = run(&backend(&fake, Provider::Chat), prompt().with_tools(tools.clone())).await;
    assert_eq!((turn.answer(), tools.ran().len()), ("done", 12));
    assert!(turn.result.notices[0].contains("--context-window"), "{:?}", turn.result);
    let too_large = fake.model_requests().into_iter().filter(|r| r.body().len() > WINDOW).count();
    assert_eq!(too_large, 1, "the window is learnt from the first");
}

#[tokio::test]
async fn a_reply_cut_by_a_full_context_leads_to_a_compaction_and_its_tokens_count() {
    for provider in [Provider::Chat, Provider::OpenAi, Provider::Anthropic] {
        let fake = serve_with(|request| match request.body().len() > WINDOW {
            true => Reply::text("I").out_of_tokens().with_usage(Usage::new(5119, 1)),
            false => work(request, 12, 3000),
        });
        let tools = Tools::new();
        let turn = run(&backend(&fake, provider), prompt().with_tools(tools.clone())).await;
        assert_eq!((turn.answer(), tools.ran().len(), turn.retry_delays()), ("done", 12, vec![0]));
        let tokens = |request: &Request| match request.body().len() {
            bytes if bytes > WINDOW => 5119,
            bytes => bytes.div_ceil(4) as u64,
        };
        let read: u64 = fake.model_requests().iter().map(tokens).sum();
        assert_eq!(turn.result.usage.input_tokens, read);
    }
}

#[tokio::test]
async fn what_follows_a_compaction_suits_strict_templates_and_deepseek() {
    for model in ["gemma-3", "deepseek-v4"] {
        let fake = small_model(12, 3000, true);
        let spec = prompt().with_model(model).with_tools(Tools::new());
        let turn = run(&backend(&fake, Provider::Chat), spec).await;
        assert!(turn.answer() == "done" && turn.events.iter().any(is_compaction));
    }
}

#[tokio::test]
async fn a_small_picture_is_not_taken_for_truncation() {
    let fake =
        serve([2000, 2030].map(|tokens| Reply::text("ok").with_usage(Usage::new(tokens, 1))));
    let backend = backend(&fake, Provider::Chat);
    let first = run(&backend, spec().with_prompt("word ".repeat(1500))).await;
    let look = moorline_backend::UserMessage::new("look").with_image(picture());
    let second = run(&backend, spec().with_history(stored(&first.events)).with_prompt(look)).await;
    assert_eq!((second.answer(), &second.result.notices[..]), ("ok", &[][..]));
}

#[tokio::test]
async fn the_default_output_limit_fits_a_small_window() {
    let fake = serve([Reply::text("ok")]);
    run(&backend(&fake, Provider::Anthropic).with_context_window(8000), prompt()).await;
    assert_eq!(last_request(&fake).json()["max_tokens"], 2000);
}
