use moorline_backend::*;
use moorline_backend_http::{Prices, Provider};
use moorline_fake_provider::{self as fake, Reply};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn the_spec_reaches_every_wire_and_usage_comes_back_priced() {
    let efforts =
        ["/reasoning_effort", "/reasoning/effort", "/output_config/effort", "/reasoning/effort"];
    for (provider, effort) in PROVIDERS.into_iter().zip(efforts) {
        let fake =
            serve([Reply::chunks(["a", "b"]).with_usage(fake::Usage::new(1, 2).with_cache(3, 4))]);
        let backend = backend(&fake, provider)
            .with_prices(Prices::new(1e6, 1e7).with_cache(1e8, 1e9))
            .with_max_output_tokens(500);
        let spec = spec()
            .with_prompt(UserMessage::new("see").with_image(Image::new("image/png", "QUJD")))
            .with_model("gpt-5-named")
            .with_effort("high")
            .with_system_prompt(SystemPrompt::Append("Be brief.".into()))
            .with_tools(Tools::new());
        let turn = run(&backend, spec).await;
        assert_eq!((turn.answer(), &*turn.streamed()), ("ab", "ab"));
        assert_eq!(turn.result.usage, Usage::new(1, 2).with_cache(3, 4));
        assert_eq!(turn.result.cost_usd, Some(4321.0));
        assert_eq!(turn.result.notices.concat().contains("no limit"), provider == Provider::Codex);

        let request = &fake.model_requests()[0];
        let seen = request.conversation();
        assert_eq!((&*seen.model, seen.user_text(), seen.tools.len()), ("gpt-5-named", "see", 3));
        assert!(seen.system.contains("/project") && seen.system.ends_with("Be brief."));
        let image = seen.images().next().unwrap();
        assert_eq!((&*image.media_type, &*image.data), ("image/png", "QUJD"));
        assert_eq!(request.json().pointer(effort), Some(&json!("high")));
        assert_eq!(request.header("content-length"), Some(&*request.body().len().to_string()));
    }
}

#[tokio::test]
async fn anthropic_cache_markers_sit_on_the_system_prompt_and_the_latest_block() {
    let step = Reply::tool_calls([call("look", "a")]);
    let fake = serve([step.clone(), step, Reply::text("ok")]);
    let spec = prompt().with_tools(Tools::new()).with_model("claude-opus-4-5").with_effort("40000");
    run(&backend(&fake, Provider::Anthropic), spec).await;
    for request in fake.model_requests() {
        let body = request.json();
        let latest = &body["messages"].as_array().unwrap().last().unwrap()["content"][0];
        assert!(
            latest["cache_control"].is_object() && body["system"][0]["cache_control"].is_object()
        );
        assert_eq!(body.to_string().matches("cache_control").count(), 2);
        assert_eq!(body["thinking"]["budget_tokens"], 40000);
    }
}

#[tokio::test]
async fn blank_replies_and_prompts_leave_the_conversation_valid() {
    for provider in PROVIDERS {
        let blank = Reply::text(" ").with_reasoning("only this");
        let fake = serve([blank, Reply::text("first"), Reply::text("ok")]);
        let backend = backend(&fake, provider);
        let first = run(&backend, spec().with_prompt(" ")).await;
        let bare = prompt().with_system_prompt(SystemPrompt::Replace(String::new()));
        assert_eq!(run(&backend, bare.with_history(stored(&first.events))).await.answer(), "ok");
    }
}

#[tokio::test]
async fn structured_output_is_validated() {
    let schema =
        json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let answers = [
        ("{\"n\": 1}", None),
        ("Here:\n```json\n{\"n\": 1}\n```", None),
        ("{\"n\": \"one\"}", Some("#/n")),
        ("```sh\nls\n```\n```json\n{\"n\": 1}\n```", None),
        ("one", Some("not the JSON")),
    ];
    for provider in PROVIDERS {
        for (answer, complaint) in answers {
            let fake = serve(vec![Reply::text(answer); 3]);
            let result =
                run(&backend(&fake, provider), prompt().with_output_schema(schema.clone()))
                    .await
                    .result;
            assert_eq!(result.structured, complaint.is_none().then(|| json!({"n": 1})));
            assert_eq!(result.is_error, complaint.is_some());
            assert!(result.text.contains(complaint.unwrap_or("{\"n\": 1}")), "{result:?}");
            assert!(fake.model_requests()[0].conversation().system.contains(&schema.to_string()));
        }
    }
    let broken = prompt().with_output_schema(json!({"type": 5}));
    let refusal = backend(&serve([]), Provider::Chat).start(broken).await.err();
    assert!(matches!(refusal, Some(BackendError::Invalid(why)) if why.contains("schema")));
}

#[tokio::test]
async fn clones_share_their_connections() {
    let fake = serve(vec![Reply::text("ok"); 10]);
    let backend = backend(&fake, Provider::Chat);
    for clone in vec![backend; 10] {
        run(&clone, prompt()).await;
    }
    // A connection goes back to the pool in the background, so a request may just miss it.
    let mut clients: Vec<_> = fake.model_requests().iter().map(fake::Request::client).collect();
    clients.dedup();
    assert!(clients.len() < 10, "{clients:?}");
}

#[tokio::test]
async fn a_picture_in_a_tool_result_reaches_every_wire() {
    for provider in PROVIDERS {
        let calls = Reply::tool_calls([call("look", "picture"), call("look", "words")]);
        let fake = serve([calls, Reply::text("seen")]);
        run(&backend(&fake, provider), prompt().with_tools(Tools::new())).await.answer();
        let request = last_request(&fake);
        let seen = request.conversation();
        let images: Vec<_> = seen.images().map(|i| (&*i.media_type, &*i.data)).collect();
        let results: Vec<_> = seen.tool_results().iter().map(|r| &*r.content).collect();
        assert_eq!((images, results), (vec![("image/png", "QUJD")], vec!["picture", "words"]));
    }
}

#[tokio::test]
async fn the_system_prompt_is_short_and_the_same_in_every_request_of_a_conversation() {
    let fake = serve([Reply::tool_calls([call("look", "a")]), Reply::text("1"), Reply::text("2")]);
    let (backend, mut conversation) = (backend(&fake, Provider::OpenAi), Conversation::default());
    conversation.say(&backend, "one").await;
    let other_session = SessionSpec::new("another", "/project").with_prompt("two");
    conversation.run(&backend, other_session).await;

    let requests = fake.model_requests();
    let opening = |request: &fake::Request| {
        (request.conversation().system.clone(), request.json()["prompt_cache_key"].clone())
    };
    let (system, cache_key) = opening(&requests[0]);
    assert!(requests.iter().all(|request| opening(request) == opening(&requests[0])));
    assert!(system.len() < 2048 && system.contains("Verify") && system.contains("push"));
    assert!(cache_key.is_string());
}
