use std::time::Duration;

use moorline_backend::{AgentBackend, EventKind, Trouble};
use moorline_backend_http::{Provider, RetryPolicy};
use moorline_fake_provider::{ApiError, Fault, Reply, Script};

use crate::support::*;

#[tokio::test]
async fn transient_failures_are_asked_again_and_their_text_is_void() {
    let broken =
        |fault| Reply::tool_calls([call("write", "void")]).with_text("void").with_fault(fault);
    let failures = [
        broken(Fault::Truncate),
        broken(Fault::CutAt(400)),
        broken(Fault::EndAfter(0)),
        broken(Fault::Disconnect),
        broken(Fault::ErrorAfter200),
        broken(Fault::ErrorAfter200).with_fault(Fault::JsonBody),
        Reply::error(ApiError::overloaded()),
        Reply::raw(200, "<html>a proxy's page</html>"),
        Reply::error(ApiError::status(400)).with_header("x-should-retry", "true"),
    ];
    for provider in PROVIDERS {
        for failure in &failures {
            let (fake, tools) = (serve([failure.clone(), Reply::text("ok")]), Tools::new());
            let turn = run(&backend(&fake, provider), prompt().with_tools(tools.clone())).await;
            assert_eq!(
                (turn.answer(), turn.retry_delays().len()),
                ("ok", 1),
                "{provider} {failure:?}"
            );
            assert!(tools.ran().is_empty());
        }
    }
}

#[tokio::test]
async fn each_failure_ends_the_turn_in_its_own_way_after_a_bounded_number_of_requests() {
    let error = Reply::error;
    let cases = [
        (error(ApiError::auth()), Some(Trouble::Auth), 1, "MOORLINE_API_KEY"),
        (error(ApiError::quota()), Some(Trouble::Quota), 1, "quota"),
        (
            error(ApiError::quota()).with_fault(Fault::ErrorAfter200),
            Some(Trouble::Quota),
            1,
            "quota",
        ),
        (error(ApiError::status(500)), Some(Trouble::Provider), 3, "attempt 3"),
        (
            error(ApiError::status(500)).with_header("x-should-retry", "false"),
            Some(Trouble::Provider),
            1,
            "500",
        ),
        (
            error(ApiError::rate_limit().retry_after(Duration::from_secs(121))),
            Some(Trouble::Provider),
            1,
            "121 s",
        ),
        (error(ApiError::status(404).message("no such model")), None, 1, "no such model"),
        (error(ApiError::context_overflow()), None, 1, "context"),
        (Reply::raw(307, "").with_header("location", "/v1/messages"), None, 1, "307"),
        (Reply::text("half").out_of_tokens(), None, 1, "output tokens"),
    ];
    for provider in PROVIDERS {
        for (reply, trouble, requests, word) in &cases {
            let fake = serve(Script::new().default_reply(reply.clone()));
            let result = run(&backend(&fake, provider), prompt()).await.result;
            assert!(result.is_error && result.text.contains(word), "{provider}: {result:?}");
            assert_eq!(
                (result.trouble, fake.model_requests().len()),
                (*trouble, *requests),
                "{provider}: {result:?}"
            );
        }
    }
}

#[tokio::test]
async fn each_form_of_retry_after_sets_the_delay() {
    let cases = [
        (Fault::RetryAfterSeconds, 99_500..=99_500),
        (Fault::RetryAfterMs, 99_500..=99_500),
        (Fault::RetryAfterDate, 10_000..=99_500),
    ];
    for (form, expected) in cases {
        let limit = ApiError::rate_limit().retry_after(Duration::from_millis(99_500));
        let fake = serve([Reply::error(limit).with_fault(form)]);
        let mut session = backend(&fake, Provider::Chat).start(prompt()).await.unwrap();
        let event = read_until(&mut *session, |e| matches!(e, EventKind::Retry { .. })).await.pop();
        let asked = matches!(event, Some(EventKind::Retry { attempt: 1, delay_ms, .. }) if expected.contains(&delay_ms));
        assert!(asked, "{form:?}: {event:?}");
    }
}

#[tokio::test]
async fn silence_times_out_before_the_head_and_in_the_stream() {
    for fault in [Fault::Stall, Fault::StallAfter(2)] {
        let fake = serve(Script::new().default_reply(Reply::text("a").with_fault(fault)));
        let backend = backend(&fake, Provider::Chat).with_idle_timeout(Duration::from_millis(30));
        let turn = run(&backend, prompt()).await;
        assert_eq!((turn.result.trouble, turn.retry_delays().len()), (Some(Trouble::Provider), 2));
        assert!(turn.result.text.contains("sent nothing"), "{:?}", turn.result);
    }
}

#[tokio::test]
async fn the_key_is_in_no_event_even_when_it_is_echoed() {
    for provider in PROVIDERS {
        let fake = serve([
            Reply::error(ApiError::status(500).message(format!("bad {KEY}"))),
            Reply::chunks(["is ", &KEY[..5], &KEY[5..], ", sk-"])
                .with_reasoning(KEY)
                .with_tool_call(call("look", KEY).with_id(KEY)),
            Reply::error(ApiError::auth().message(format!("bad {KEY}"))),
        ]);
        let backend = backend(&fake, provider);
        // With its reasoning masked, this reply is no longer what the strict fake wants back.
        let mut session = backend.start(prompt().with_tools(Tools::new())).await.unwrap();
        let mut events =
            read_until(&mut *session, |e| matches!(e, EventKind::ToolResult { .. })).await;
        let Some(EventKind::ToolResult { output, .. }) = events.last() else { panic!() };
        assert!(output.is_error && output.text.contains("held the provider's key"), "{output:?}");
        let turn = run(&backend, prompt()).await;
        events.extend(turn.events);
        let all = Turn { events, result: turn.result };
        assert!(!format!("{all:?} {backend:?}").contains(KEY), "{all:?}");
        assert_eq!(all.streamed(), "is [redacted], sk-");
        assert!(all.result.text.contains("bad [redacted]"));
    }
}

#[tokio::test]
async fn an_error_names_the_provider_s_request_id() {
    for provider in PROVIDERS {
        let name = if provider == Provider::Anthropic { "request-id" } else { "x-request-id" };
        let refusal = Reply::error(ApiError::status(400)).with_header(name, "req_77");
        for reply in [refusal.clone(), refusal.with_fault(Fault::ErrorAfter200)] {
            let result = run(&backend(&serve([reply]), provider), prompt()).await.result;
            assert!(result.text.contains("[request id req_77]"), "{provider}: {result:?}");
        }
    }
}

#[tokio::test]
async fn a_rate_limit_gets_more_retries_than_an_outage() {
    let policy = RetryPolicy::default().with_backoff(Duration::ZERO, Duration::ZERO);
    for (error, requests) in [(ApiError::rate_limit(), 9), (ApiError::status(500), 5)] {
        let fake = serve(Script::new().default_reply(Reply::error(error)));
        let turn = run(&backend(&fake, Provider::Chat).with_retry(policy), prompt()).await;
        assert_eq!(
            (turn.result.trouble, fake.requests().len()),
            (Some(Trouble::Provider), requests)
        );
    }
}

#[tokio::test]
async fn a_wait_that_is_given_only_in_the_body_sets_the_delay() {
    let error = serde_json::json!([{"error": {"code": 429, "details": [{"retryDelay": "12s"}]}}]);
    let fake = serve([Reply::json(429, error)]);
    let mut session = backend(&fake, Provider::Chat).start(prompt()).await.unwrap();
    let event = read_until(&mut *session, |e| matches!(e, EventKind::Retry { .. })).await.pop();
    assert!(matches!(event, Some(EventKind::Retry { delay_ms: 12_000, .. })), "{event:?}");
}
