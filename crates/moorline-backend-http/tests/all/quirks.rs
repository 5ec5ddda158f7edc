//! Streams that real servers have sent, each served whole and one byte a write.

use moorline_backend_http::Provider;
use moorline_fake_provider::{ApiError, Fault, Reply, Request};
use serde_json::{Value, json};

use crate::support::*;

/// Plays `reply` and then "ok", and checks the turn, the calls that ran and the requests.
async fn play(provider: Provider, reply: Reply, check: impl Fn(&Turn, &[String], &[Request])) {
    for reply in [reply.clone(), reply.with_fault(Fault::OneByteWrites)] {
        let (fake, tools) = (serve([reply, Reply::text("ok")]), Tools::new());
        let turn = run(&backend(&fake, provider), prompt().with_tools(tools.clone())).await;
        check(&turn, &tools.ran(), &fake.model_requests());
    }
}

async fn runs(provider: Provider, reply: Reply, expected: &[&str]) {
    play(provider, reply.clone(), |turn, ran, _| {
        assert!(
            ran == expected && turn.retry_delays().is_empty(),
            "{provider}: {ran:?} from {reply:?}"
        );
        assert_eq!(turn.answer(), "ok");
    })
    .await;
}

#[tokio::test]
async fn named_quirks_change_neither_text_nor_calls() {
    use Fault::*;
    let framing = [
        ByteOrderMark,
        Crlf,
        BareCr,
        NoSpace,
        KeepAlives,
        NoFinalBlankLine,
        NoContentType,
        JsonBody,
    ];
    let chat = [
        CallsWithoutIndex,
        CallsAllIndexZero,
        CallsWithoutId,
        BlankIdOnContinuation,
        StopWithToolCalls,
        EmptyChoices,
        NoDelta,
        NoDone,
        NoFinishReason,
        ThoughtSignature,
    ];
    let cases = (PROVIDERS.into_iter().flat_map(|provider| framing.map(|fault| (provider, fault))))
        .chain(chat.map(|fault| (Provider::Chat, fault)))
        .chain([EmptyFinalOutput, NoIndexes].map(|fault| (Provider::OpenAi, fault)));
    for (provider, fault) in cases {
        let text = Reply::chunks(["é 語", " 🌍"]).with_fault(fault);
        play(provider, text, |turn, _, _| {
            assert_eq!(turn.answer(), "é 語 🌍", "{provider} {fault:?}")
        })
        .await;
        let calls =
            Reply::tool_calls([call("write", "a"), call("write", "b")]).with_reasoning("why");
        runs(provider, calls.with_fault(fault), &["a", "b"]).await;
    }
}

#[tokio::test]
async fn failures_under_200_are_retried_or_final_as_their_cause_demands() {
    let numeric = json!({"choices": [], "error": {"code": 502, "message": "no capacity"}});
    let failed =
        json!({"type": "response.failed", "response": {"error": {"code": "server_error"}}});
    let retried = [
        (Provider::Chat, Reply::events([numeric, json!("[DONE]")])),
        (
            Provider::Chat,
            Reply::events([json!({"choices": [{"finish_reason": "error"}]}), json!("[DONE]")]),
        ),
        (Provider::Chat, Reply::events([json!("{\"choices\": [{\"del"), json!("[DONE]")])),
        (Provider::Chat, Reply::events([json!("[DONE]")])),
        (Provider::Chat, Reply::text("part").with_fault(Fault::Truncate)),
        (Provider::Anthropic, Reply::text("part").with_fault(Fault::ErrorAfter200)),
        (Provider::OpenAi, Reply::events([failed])),
    ];
    for (provider, reply) in retried {
        play(provider, reply, |turn, _, requests| {
            assert_eq!((turn.answer(), requests.len()), ("ok", 2))
        })
        .await;
    }
    let overflow = Reply::error(ApiError::context_overflow()).with_fault(Fault::ErrorAfter200);
    for reply in [overflow.clone(), overflow.with_fault(Fault::NestedError)] {
        play(Provider::OpenAi, reply, |turn, _, requests| {
            assert_eq!(
                (turn.result.is_error, turn.result.trouble, requests.len()),
                (true, None, 1)
            );
        })
        .await;
    }
}

#[tokio::test]
async fn chat_call_fragments_in_every_arrangement() {
    let piece = |index: Value, id: Value, name: Value, arguments: Value| {
        let call =
            json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
        json!({"choices": [{"delta": {"tool_calls": [call]}}]})
    };
    let (a, b, open) = (r#"{"say":"a"}"#, r#"{"say":"b"}"#, r#"{"say":"#);
    let arrangements = [
        // Interleaved.
        json!([
            [0, "x", "write", open],
            [1, "y", "write", open],
            [0, null, null, "\"a\"}"],
            [1, null, null, "\"b\"}"]
        ]),
        // The id and the name on every fragment.
        json!([[0, "x", "write", open], [0, "x", "write", "\"a\"}"], [1, "y", "write", b]]),
        // A new id on every fragment.
        json!([[0, "x", "write", open], [0, "z", null, "\"a\"}"], [1, "y", "write", b]]),
        // One id, or none, for both calls.
        json!([[0, "x", "write", a], [1, "x", "write", b]]),
        json!([[null, null, "write", a], [null, null, "write", b]]),
        // The name after the id.
        json!([[0, "x", null, ""], [0, null, "write", a], [1, "y", "write", b]]),
        // A placeholder first; the whole arguments again at the end.
        json!([
            [0, "x", "write", "{}"],
            [0, null, null, a],
            [1, "y", "write", b],
            [1, null, null, b]
        ]),
        json!([[0, "x", "write", a], [0, "x", "write", a], [1, "y", "write", b]]),
        // Arguments as an object, and encoded twice.
        json!([[0, "x", "write", {"say": "a"}], [1, "y", "write", json!(b).to_string()]]),
    ];
    for fragments in arrangements {
        let fragments: Vec<[Value; 4]> = serde_json::from_value(fragments).unwrap();
        let events = fragments
            .into_iter()
            .map(|[index, id, name, arguments]| piece(index, id, name, arguments));
        runs(Provider::Chat, Reply::events(events.chain([json!("[DONE]")])), &["a", "b"]).await;
    }
}

#[tokio::test]
async fn chat_text_survives_odd_framing() {
    let chunk = |text| json!({"error": null, "choices": [{"delta": {"content": text}}]});
    let (a, b) = (chunk(json!("a")), chunk(json!([{"type": "text", "text": "b"}])));
    let bodies = [
        format!("data: {a}\ndata: {b}\ndata: [DONE]\n"),
        format!(
            "data: ping\n\ndata: {a}\n\nevent: other\ndata: {{}}\n\ndata: {b}\n\ndata: [DONE] \n\njunk"
        ),
        format!("{a}\n{b}\n[DONE]\n"),
        format!("\n\n[{a},\n\n{b}, {{\"choices\": [{{\"finish_reason\": \"stop\"}}]}}]"),
    ];
    for body in bodies {
        play(Provider::Chat, Reply::raw(200, body), |turn, _, _| assert_eq!(turn.answer(), "ab"))
            .await;
    }
}

#[tokio::test]
async fn anthropic_blocks_go_back_unchanged_and_in_order() {
    let blocks = json!([
        {"type": "thinking", "thinking": "", "signature": "c2lnLTE="},
        {"type": "text", "text": "first"},
        {"type": "redacted_thinking", "data": "ZGF0YQ=="},
        {"type": "thinking", "thinking": "then", "signature": "c2lnLTI="},
        {"type": "tool_use", "id": "t1", "name": "write", "input": {}},
        {"type": "tool_use", "id": "t2", "name": "write", "input": {"say": "a"}},
    ]);
    let starts = blocks
        .as_array()
        .unwrap()
        .iter()
        .map(|b| json!({"type": "content_block_start", "content_block": b}));
    let ends = [json!({"type": "something_new"}), json!({"type": "message_stop"})];
    play(Provider::Anthropic, Reply::events(starts.chain(ends)), |_, ran, requests| {
        assert_eq!(ran, ["", "a"]);
        assert_eq!(requests[1].json()["messages"][1]["content"], blocks);
    })
    .await;
}

#[tokio::test]
async fn response_items_go_back_as_they_were_when_done() {
    let summary = ["one\n\né", "two"].map(|text| json!({"type": "summary_text", "text": text}));
    let reasoning =
        json!({"type": "reasoning", "id": "rs", "summary": summary, "encrypted_content": "whole"});
    let call = json!({"type": "function_call", "id": "fc", "call_id": "c", "name": "write"});
    let events = [
        json!({"type": "response.output_item.added", "item": {"type": "reasoning", "encrypted_content": "wh"}}),
        json!({"type": "response.output_item.done", "item": reasoning}),
        // This call is never sent whole.
        json!({"type": "response.output_item.added", "item": call}),
        json!({"type": "response.function_call_arguments.delta", "delta": "{\"say\":\"a\"}"}),
        json!({"type": "response.completed", "response": {}}),
    ];
    play(Provider::Codex, Reply::events(events), |_, ran, requests| {
        let input = &requests[1].json()["input"];
        assert_eq!(ran, ["a"]);
        assert_eq!((&input[1], &input[2]["id"]), (&reasoning, &call["id"]));
    })
    .await;
}

#[tokio::test]
async fn half_a_surrogate_pair_does_not_fail_the_reply() {
    let content = r"\ud83c\udf0d \\ud83c \udf0d \ud83c";
    let body = format!(r#"{{"choices": [{{"message": {{"content": "{content}"}}}}]}}"#);
    let expected = "🌍 \\ud83c \u{fffd} \u{fffd}";
    play(Provider::Chat, Reply::raw(200, body), |turn, _, _| assert_eq!(turn.answer(), expected))
        .await;
}

#[tokio::test]
async fn a_reply_that_ends_for_an_unknown_reason_or_without_its_call_is_no_answer() {
    let said = "I will now edit the";
    let chat = |reason: &str| {
        let choice = json!({"delta": {"content": said}, "finish_reason": reason});
        (Provider::Chat, Reply::events([json!({"choices": [choice]}), json!("[DONE]")]))
    };
    let anthropic = |reason: &str| {
        let content = json!([{"type": "text", "text": said}]);
        let message = json!({"role": "assistant", "content": content, "stop_reason": reason});
        (Provider::Anthropic, Reply::json(200, message))
    };
    let cut = ["network_error", "OTHER", "tool_calls"].map(chat);
    for (provider, reply) in cut.into_iter().chain(["pause_turn", "tool_use"].map(anthropic)) {
        runs_on_to("ok", provider, reply).await;
    }
    for (provider, reply) in [chat("eos_token"), chat("STOP"), anthropic("stop_sequence")] {
        runs_on_to(said, provider, reply).await;
    }
}

async fn runs_on_to(answer: &str, provider: Provider, reply: Reply) {
    play(provider, reply.clone(), |turn, _, _| assert_eq!(turn.answer(), answer, "{reply:?}"))
        .await;
}
