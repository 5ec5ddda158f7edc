//! What a provider has refused fails its own turn, and no later one.

use moorline_backend::{EventKind, TurnResult, UserMessage};
use moorline_fake_provider::{ApiError, FakeProvider, Fault, Reply};

use crate::support::*;

/// Gives `refusal` to any request that holds `poison`, and calls `look` with what follows `look at `.
fn intolerant(poison: &'static str, refusal: Reply) -> FakeProvider {
    serve_with(move |request| {
        let seen = request.conversation();
        match seen.user_text().strip_prefix("look at ") {
            _ if body(request).contains(poison) => refusal.clone(),
            Some(what) if seen.step() == 1 => {
                let arguments = serde_json::json!({"say": what, "times": 2});
                Reply::tool_call("look", arguments).with_reasoning("first look")
            }
            _ => Reply::text("fine").with_reasoning("nothing wrong"),
        }
    })
}

fn bad_request() -> Reply {
    Reply::error(ApiError::status(400))
}

#[tokio::test]
async fn a_message_with_a_refused_picture_fails_alone() {
    for provider in PROVIDERS {
        let fake = intolerant("QUJD", bad_request());
        let (backend, mut conversation) = (backend(&fake, provider), Conversation::default());
        conversation.say(&backend, "hello").await.answer();
        let message = UserMessage::new("what is this?").with_image(picture());
        assert!(conversation.say(&backend, message).await.result.is_error);
        assert_eq!(conversation.say(&backend, "never mind").await.answer(), "fine");
        assert_eq!(fake.model_requests().len(), 3);
        assert!(body(&last_request(&fake)).contains("what is this?\\n\\n[A picture was left out"));
    }
}

#[tokio::test]
async fn a_conversation_that_the_first_release_left_poisoned_goes_on() {
    let failure = EventKind::Result(TurnResult::error("HTTP 400: bad image"));
    let said = |message| EventKind::user_message(message, false);
    let poisoned = UserMessage::new("see").with_image(picture());
    let events = vec![said(poisoned), failure.clone(), said("hello?".into()), failure];
    for provider in PROVIDERS {
        let fake = intolerant("QUJD", bad_request());
        let mut conversation = Conversation { events: events.clone() };
        assert_eq!(conversation.say(&backend(&fake, provider), "now?").await.answer(), "fine");
    }
}

#[tokio::test]
async fn refused_words_in_a_message_or_a_result_are_left_out_from_the_next_turn_on() {
    let policy = ApiError::status(400).code("bio_policy");
    let refusals = [
        bad_request(),
        Reply::error(policy).with_fault(Fault::ErrorAfter200),
        Reply::text("I was about to").refused(),
    ];
    for (provider, refusal) in PROVIDERS.into_iter().flat_map(|p| refusals.clone().map(|r| (p, r)))
    {
        // The second is harmless itself, and its tool says the word twice.
        for message in ["badbad", "look at bad"] {
            let fake = intolerant("badbad", refusal.clone());
            let (backend, mut conversation) = (backend(&fake, provider), Conversation::default());
            let refused = conversation.say(&backend, message).await.result;
            assert!(refused.is_error && refused.trouble.is_none(), "{provider}: {refused:?}");
            let next = conversation.say(&backend, "next").await;
            assert_eq!((next.answer(), next.result.notices.len()), ("fine", 1));

            let before = fake.model_requests().len();
            assert_eq!(conversation.say(&backend, "last").await.answer(), "fine");
            assert_eq!(fake.model_requests().len(), before + 1, "it is refused only once more");
            assert!(!body(&last_request(&fake)).contains("about to"));
        }
    }
}

#[tokio::test]
async fn a_message_that_failed_for_another_reason_stays_in_the_conversation() {
    let fake = intolerant("misspelt", Reply::error(ApiError::status(404)));
    let (backend, mut conversation) = (backend(&fake, PROVIDERS[0]), Conversation::default());
    for text in ["rename the crate", "go on"] {
        let wrong = spec().with_prompt(text).with_model("misspelt");
        assert!(conversation.run(&backend, wrong).await.result.is_error);
    }
    conversation.say(&backend, "try again").await.answer();
    assert!(body(&last_request(&fake)).contains("rename the crate"));
}

#[tokio::test]
async fn a_model_that_cannot_see_goes_on_without_a_tool_s_picture() {
    for provider in PROVIDERS {
        let fake = intolerant("QUJD", bad_request());
        let turn = Conversation::default().say(&backend(&fake, provider), "look at picture").await;
        assert!(turn.answer() == "fine" && turn.result.notices[0].contains("pictures"));
        let request = last_request(&fake);
        assert!(request.conversation().tool_results()[0].content.contains("left out"));
    }
}

#[tokio::test]
async fn pictures_that_one_model_took_do_not_bar_the_way_to_another() {
    let (seeing, blind) = (serve([Reply::text("a cat")]), intolerant("QUJD", bad_request()));
    let mut conversation = Conversation::default();
    let message = UserMessage::new("what is this?").with_image(picture());
    conversation.say(&backend(&seeing, PROVIDERS[2]), message).await.answer();
    assert_eq!(conversation.say(&backend(&blind, PROVIDERS[0]), "thanks").await.answer(), "fine");
}

#[tokio::test]
async fn a_message_too_large_for_the_context_fails_alone() {
    let fake = serve_with(|request| match request.body().len() {
        ..20_000 => Reply::text("fine"),
        _ => Reply::error(ApiError::context_overflow()),
    });
    let (backend, mut conversation) = (backend(&fake, PROVIDERS[0]), Conversation::default());
    assert!(conversation.say(&backend, "long ".repeat(20_000)).await.result.is_error);
    assert_eq!(conversation.say(&backend, "short").await.answer(), "fine");
}
