//! Signed reasoning goes back only where its signature holds.

use moorline_backend::{EventKind, SessionSpec, SystemPrompt};
use moorline_backend_http::Provider;
use moorline_fake_provider::{FakeProvider, Fault, Reply, Request};

use crate::support::*;

/// Each turn is a call and an answer, both with reasoning that names the turn.
fn thinking(request: &Request) -> Reply {
    let seen = request.conversation();
    let reply = match seen.step() {
        1 if !seen.tools.is_empty() => Reply::tool_calls([call("look", "a")]),
        _ => Reply::text("ok"),
    };
    reply.with_reasoning(seen.user_text())
}

fn thoughts(fake: &FakeProvider) -> Vec<String> {
    let messages = last_request(fake).conversation().messages.clone();
    messages.into_iter().map(|message| message.reasoning).filter(|text| !text.is_empty()).collect()
}

#[tokio::test]
async fn thinking_is_left_out_once_what_came_before_it_has_changed() {
    let changes: [fn(SessionSpec) -> SessionSpec; 3] = [
        |spec| spec.with_system_prompt(SystemPrompt::Append("A new AGENTS.md.".into())),
        |spec| SessionSpec::new("session", "/moved").with_tools(spec.tools.unwrap()),
        |_| spec(),
    ];
    for change in changes {
        let fake = serve_with(thinking);
        let (backend, mut conversation) =
            (backend(&fake, Provider::Anthropic), Conversation::default());
        conversation.say(&backend, "one").await.answer();
        conversation.say(&backend, "two").await.answer();
        assert_eq!(thoughts(&fake), ["one", "one", "two"]);

        for text in ["three", "four"] {
            let changed = change(spec().with_tools(Tools::new())).with_prompt(text);
            conversation.run(&backend, changed).await.answer();
        }
        let kept = thoughts(&fake);
        assert!(kept[0] == "three" && !kept.contains(&"two".into()), "{kept:?}");
    }
}

#[tokio::test]
async fn a_refused_signature_is_dropped_for_good_and_the_request_is_made_again() {
    // Another server's signatures stand for those of another account.
    for provider in [Provider::Anthropic, Provider::OpenAi, Provider::Codex] {
        let (first, mut conversation) = (serve_with(thinking), Conversation::default());
        conversation.say(&backend(&first, provider), "one").await.answer();
        let second = FakeProvider::builder().handler(thinking).start().unwrap();
        for text in ["two", "three"] {
            assert_eq!(conversation.say(&backend(&second, provider), text).await.answer(), "ok");
        }
        let refused = second.model_requests().into_iter().filter(|r| r.refusal().is_some());
        assert_eq!(refused.count(), 1, "{provider}");
        assert_eq!(thoughts(&second), ["two", "two", "three"], "{provider}");
    }
}

#[tokio::test]
async fn thinking_that_the_first_release_stored_has_no_digest_and_stays_behind() {
    let fake = serve_with(thinking);
    let (backend, mut conversation) =
        (backend(&fake, Provider::Anthropic), Conversation::default());
    conversation.say(&backend, "one").await.answer();
    for event in &mut conversation.events {
        if let EventKind::ReplyComplete(reply) = event {
            let state = reply.provider_state.as_mut().unwrap().as_object_mut().unwrap();
            state.retain(|key, _| ["format", "wire", "stop", "seals"].contains(&key.as_str()));
        }
    }
    conversation.say(&backend, "two").await.answer();
    assert_eq!(thoughts(&fake), ["two"]);
}

#[tokio::test]
async fn claude_through_openrouter_gets_its_signed_details_back_and_cache_markers() {
    for framing in [Fault::NoSpace, Fault::JsonBody] {
        let fake = serve_with(move |r| {
            thinking(r).with_fault(Fault::ReasoningDetails).with_fault(framing)
        });
        let spec = prompt().with_model("anthropic/claude-opus-5.6").with_tools(Tools::new());
        run(&backend(&fake, Provider::Chat), spec).await.answer();
        let request = last_request(&fake);
        let messages = &request.json()["messages"];
        let details = messages[2]["reasoning_details"].as_array().unwrap();
        assert_eq!((details.len(), &details[0]["text"]), (1, &"go".into()));
        for marked in [&messages[0], &messages[3]] {
            assert_eq!(marked["content"][0]["cache_control"]["type"], "ephemeral");
        }
        assert_eq!(body(&request).matches("cache_control").count(), 2);
    }
}

#[tokio::test]
async fn deepseek_gets_reasoning_content_on_every_reply_once_it_has_used_it() {
    let step = Reply::tool_calls([call("look", "a")]);
    let answer = Reply::text("ok").with_reasoning("last");
    let fake = serve([step.clone(), step.with_reasoning("first"), answer.clone(), answer]);
    let (backend, mut conversation) = (backend(&fake, Provider::Chat), Conversation::default());
    for _ in 0..2 {
        let spec = prompt().with_model("deepseek-v4").with_tools(Tools::new());
        conversation.run(&backend, spec).await.answer();
    }
    assert_eq!(thoughts(&fake), ["first", "last"]);
}
