//! Replies that are empty, cut, refused, stuck or not what the schema asks for.

use moorline_backend::{AgentBackend, EventKind};
use moorline_backend_http::Provider;
use moorline_fake_provider::{Fault, Reply, Script, ToolCall};
use serde_json::json;

use crate::support::*;

fn step(say: &str) -> Reply {
    Reply::tool_calls([call("write", say)])
}

#[tokio::test]
async fn an_empty_reply_is_asked_for_again_and_is_never_a_success() {
    let empties = [Reply::default(), Reply::text(" \n"), Reply::default().with_reasoning("hm")];
    let cases =
        PROVIDERS.into_iter().flat_map(|p| empties.clone().map(|reply| (p, reply, "empty")));
    let malformed = Reply::text("I will write it.").with_fault(Fault::MalformedFunctionCall);
    for (provider, empty, word) in cases.chain([(Provider::Chat, malformed, "malformed")]) {
        let twice = [empty.clone(), empty.clone()];
        let fake = serve([&twice[..], &[step("a")], &twice, &[Reply::text("ok")]].concat());
        let turn = run(&backend(&fake, provider), prompt().with_tools(Tools::new())).await;
        assert_eq!((turn.answer(), turn.result.num_turns), ("ok", 6), "{provider}");
        assert!(body(&fake.model_requests()[1]).contains(&format!("was {word}")));

        let fake = serve(Script::new().reply(step("a")).default_reply(empty));
        let result = run(&backend(&fake, provider), prompt().with_tools(Tools::new())).await.result;
        assert!(result.is_error && result.text.contains(word), "{result:?}");
        assert_eq!(fake.model_requests().len(), 4);
    }
}

#[tokio::test]
async fn the_model_hears_that_a_cut_call_was_too_long() {
    // Some servers close the JSON of what they cut.
    let cut = [json!("{\"say\": \"the start of a long"), json!({"say": "the start"})];
    for (provider, arguments) in PROVIDERS.into_iter().flat_map(|p| cut.clone().map(|a| (p, a))) {
        let reply = step("whole").with_tool_call(ToolCall::new("write", arguments)).out_of_tokens();
        let (fake, tools) = (serve([reply, Reply::text("ok")]), Tools::new());
        run(&backend(&fake, provider), prompt().with_tools(tools.clone())).await.answer();
        assert_eq!(tools.ran(), ["whole"]);
        let request = last_request(&fake);
        let told = &request.conversation().tool_results()[1].content;
        assert!(told.contains("too long") && !told.contains("JSON"), "{provider}: {told}");
    }
}

#[tokio::test]
async fn a_whole_call_beside_a_malformed_one_is_asked_for_again() {
    let malformed = step("a").with_fault(Fault::MalformedFunctionCall);
    let (fake, tools) = (serve([malformed, step("b"), Reply::text("ok")]), Tools::new());
    run(&backend(&fake, Provider::Chat), prompt().with_tools(tools.clone())).await.answer();
    assert_eq!(tools.ran(), ["b"]);
    assert!(body(&fake.model_requests()[1]).contains("was malformed"));
}

#[tokio::test]
async fn a_whole_call_in_a_refused_reply_does_not_run() {
    for provider in PROVIDERS {
        let (fake, tools) = (serve([step("a").with_reasoning("why").refused()]), Tools::new());
        let turn = run(&backend(&fake, provider), prompt().with_tools(tools.clone())).await;
        assert!(turn.result.is_error && turn.result.text.contains("refused"), "{provider}");
        assert!(!turn.events.iter().any(|event| matches!(event, EventKind::ToolUse { .. })));
        assert!(tools.ran().is_empty());
    }
}

#[tokio::test]
async fn nor_does_one_that_the_first_release_stored_before_it_was_killed() {
    let state = json!({"format": 1, "wire": "anthropic", "stop": "refused", "seals": []});
    let events = json!([
        {"type": "user_message", "message": {"text": "go"}},
        {"type": "tool_use", "call": {"id": "a", "name": "write", "arguments": {"say": "a"}}},
        {"type": "reply_complete", "provider_state": state},
    ]);
    let history = stored(&serde_json::from_value::<Vec<_>>(events).unwrap());
    let (fake, tools) = (serve([]), Tools::new());
    let spec = spec().with_history(history).with_tools(tools.clone());
    let result = run(&backend(&fake, Provider::Anthropic), spec).await.result;
    assert!(result.text.contains("refused") && tools.ran().is_empty(), "{result:?}");
}

#[tokio::test]
async fn the_same_failing_call_is_warned_of_and_then_stopped_even_across_kills() {
    // On its own; with a read in between; with a read beside it; unknown; cut off each time.
    let cycles = [
        vec![step("fail")],
        vec![step("fail"), step("read")],
        vec![step("read").with_tool_call(call("write", "fail"))],
        vec![Reply::tool_call("nonesuch", json!({}))],
        vec![step("long").out_of_tokens()],
    ];
    for (provider, cycle) in PROVIDERS.into_iter().flat_map(|p| cycles.clone().map(|c| (p, c))) {
        let fake = serve(cycle.iter().cycle().take(40).cloned().collect::<Vec<_>>());
        let (backend, mut results) = (backend(&fake, provider), 0);
        let mut session = backend.start(prompt().with_tools(Tools::new())).await.unwrap();
        let events = read_until(&mut *session, |event| {
            results += usize::from(matches!(event, EventKind::ToolResult { .. }));
            results == 4
        })
        .await;
        drop(session);
        let turn =
            run(&backend, spec().with_tools(Tools::new()).with_history(stored(&events))).await;
        assert!(turn.result.is_error && turn.result.text.contains("8 times"), "{:?}", turn.result);
        assert!(fake.model_requests().len() <= 9 * cycle.len());
        assert!(body(&last_request(&fake)).contains("same call 3 times"));
    }
}

#[tokio::test]
async fn a_call_may_keep_failing_while_the_model_makes_progress() {
    let attempts = (0..12).flat_map(|n| [step(&format!("edit {n}")), step("fail")]);
    let fake = serve(attempts.chain([Reply::text("ok")]).collect::<Vec<_>>());
    let turn = run(&backend(&fake, Provider::Chat), prompt().with_tools(Tools::new())).await;
    assert!(turn.answer() == "ok" && !body(&last_request(&fake)).contains("Warning"));
}

#[tokio::test]
async fn an_answer_that_misses_the_schema_is_mended_twice_at_most_even_across_a_kill() {
    let schema = json!({"type": "object", "required": ["approve"]});
    for provider in PROVIDERS {
        for (last, mended) in [(r#"{"approve": true}"#, true), ("Yes.", false)] {
            let fake = serve([r#"Looks good! {"approve": true}"#, "{}", last].map(Reply::text));
            let (backend, spec) =
                (backend(&fake, provider), spec().with_output_schema(schema.clone()));
            let mut session = backend.start(spec.clone().with_prompt("go")).await.unwrap();
            let events =
                read_until(&mut *session, |e| matches!(e, EventKind::ReplyComplete(_))).await;
            drop(session);
            let result = run(&backend, spec.with_history(stored(&events))).await.result;
            assert_eq!(result.structured, mended.then(|| json!({"approve": true})), "{provider}");
            assert_eq!((result.is_error, result.num_turns), (!mended, 3));
            let requests = fake.model_requests();
            assert!(requests[1].conversation().user_text().contains("not the JSON"));
            assert!(requests[2].conversation().user_text().contains("\"approve\" is a required"));
        }
    }
}
