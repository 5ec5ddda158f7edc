//! Parameters that only some models or accounts take.

use moorline_backend_http::Provider;
use moorline_fake_provider::{ApiError, FakeProvider, Reply};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn a_refused_parameter_is_changed_once_and_the_turn_goes_on() {
    // The model and its effort; then where the accepted requests differ, how, and the notice.
    let cases = [
        (
            Provider::Anthropic,
            "claude-opus-4-7",
            Some("9000"),
            "/output_config/effort",
            json!("medium"),
            "got medium",
        ),
        (
            Provider::Anthropic,
            "claude-haiku-4-5",
            Some("low"),
            "/thinking/budget_tokens",
            json!(4000),
            "got 4000",
        ),
        (
            Provider::Chat,
            "gpt-5.6-sol",
            None,
            "/reasoning_effort",
            json!("none"),
            "--provider openai",
        ),
        (
            Provider::Chat,
            "gpt-6-sol",
            Some("high"),
            "/reasoning_effort",
            json!("none"),
            "reasoning off",
        ),
        (Provider::OpenAi, "gpt-5.5", Some("high"), "/reasoning", json!({"effort": "high"}), ""),
    ];
    for (provider, model, effort, place, expected, notice) in cases {
        let script = [Reply::tool_calls([call("look", "a")]), Reply::text("ok")];
        let fake =
            FakeProvider::builder().script(script).unverified_organization().start().unwrap();
        let mut spec = prompt().with_model(model).with_tools(Tools::new());
        spec.effort = effort.map(String::from);
        let turn = run(&backend(&fake, provider), spec).await;
        assert_eq!((turn.answer(), fake.model_requests().len()), ("ok", 3), "{model}");
        assert_eq!(last_request(&fake).json().pointer(place), Some(&expected), "{model}");
        assert!(turn.result.notices.concat().contains(notice), "{:?}", turn.result);
    }
}

#[tokio::test]
async fn anthropic_s_output_limit_suits_the_effort_and_the_model() {
    let too_many = "max_tokens: that is more than the maximum allowed number of output tokens";
    // The effort, the user's limit and the model's; then the limits that are tried.
    let cases: [(_, _, _, &[u64]); 5] = [
        ("low", None, 128_000, &[32_000]),
        ("high", None, 128_000, &[64_000]),
        ("max", None, 20_000, &[64_000, 32_000, 16_000]),
        ("low", None, 100, &[32_000, 16_000, 8000, 4000]),
        ("high", Some(30_000), 20_000, &[30_000]),
    ];
    for (effort, chosen, most, expected) in cases {
        let fake = serve_with(move |request| match request.json()["max_tokens"].as_u64() {
            Some(limit) if limit <= most => Reply::text("ok"),
            _ => Reply::error(ApiError::status(400).message(too_many)),
        });
        let backend = backend(&fake, Provider::Anthropic);
        let backend = chosen.into_iter().fold(backend, |b, limit| b.with_max_output_tokens(limit));
        let result = run(&backend, prompt().with_effort(effort)).await.result;
        let tried: Value = fake.requests().iter().map(|r| r.json()["max_tokens"].clone()).collect();
        assert_eq!((tried, result.is_error), (json!(expected), expected.last() > Some(&most)));
    }
}
