use moorline_backend::Usage;
use moorline_fake_provider::{self as provider, Fault, Reply};
use moorline_gateway::{Shortfall, Traffic};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::support::*;

const START: &str = r#"event: message_start
data: {"type":"message_start","message":{"model":"told","usage":{"input_tokens":7,"output_tokens":1}}}

"#;

fn reply() -> Reply {
    let usage = provider::Usage::new(100, 20).with_cache(30, 0).with_reasoning(5);
    Reply::chunks(["a", "b"]).with_usage(usage)
}

async fn check(reply: Reply, path: &str, stream: bool, expected: Usage) {
    let case = format!("{path}, stream: {stream}, {reply:?}");
    let fake = fake(reply);
    let mut gateway = gateway_to(&fake.url());
    let request = request(&gateway, path, stream);
    let response = admitted(&mut gateway, request).await;
    assert_eq!(response.status(), 200, "{case}");
    response.bytes().await.unwrap();
    let spent = queued(&mut gateway);
    assert_eq!((spent.model.as_deref(), spent.usage), (Some("asked"), expected), "{case}");
    assert!(gateway.try_next().is_none(), "{case}");
}

#[tokio::test]
async fn every_wire_reports_once_in_every_framing() {
    use Fault::*;
    let expected = Usage::new(100, 20).with_cache(30, 0);
    let framings =
        [OneByteWrites, ByteOrderMark, Crlf, BareCr, NoSpace, KeepAlives, NoFinalBlankLine, NoDone];
    for path in STREAMS {
        check(reply(), path, true, expected).await;
        for fault in framings {
            check(reply().with_fault(fault), path, true, expected).await;
        }
    }
    for path in [MESSAGES, RESPONSES, CHAT, "/v1beta/models/asked:generateContent"] {
        check(reply(), path, false, expected).await;
    }
}

#[tokio::test]
async fn cache_writes_are_not_also_counted_as_input() {
    for path in [MESSAGES, RESPONSES] {
        let reply = Reply::text("a").with_usage(provider::Usage::new(9, 2).with_cache(30, 40));
        check(reply, path, true, Usage::new(9, 2).with_cache(30, 40)).await;
    }
}

#[tokio::test]
async fn a_reply_far_larger_than_the_buffer_is_counted() {
    let reply = Reply::text("x".repeat(5 << 20)).with_usage(provider::Usage::new(1, 2));
    check(reply, RESPONSES, false, Usage::new(1, 2)).await;
}

#[tokio::test]
async fn usage_is_queued_before_the_last_bytes_arrive() {
    let gemini = r#"{"usageMetadata":{"promptTokenCount":7}}"#;
    let gemini_end = r#"{"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":4,"toolUsePromptTokenCount":3,"candidatesTokenCount":1}}"#;
    let usage = r#""usage":{"input_tokens":7,"output_tokens":1}"#;
    let chat = r#"data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":1}}"#;
    for (path, opening, ending) in [
        (MESSAGES, START.into(), r#"data: {"type":"message_stop"}"#.into()),
        (MESSAGES, START.into(), r#"data: {"type":"error","error":{}}"#.into()),
        (
            RESPONSES,
            format!(r#"data: {{"type":"response.completed","response":{{{usage}}}"#),
            "}".into(),
        ),
        (
            RESPONSES,
            format!(r#"data: {{"type":"response.incomplete","response":{{{usage}}}"#),
            "}".into(),
        ),
        ("/v1/responses/compact", format!("{{{usage}"), "}".into()),
        (CHAT, format!("{chat}\n\n"), "data: [DONE]".into()),
        (GEMINI, format!("data: {gemini}\r\n\r\n"), format!("data: {gemini_end}")),
        (GEMINI, format!("[{gemini},"), String::from(gemini_end)),
    ] {
        let mut exchange = Exchange::open(path).await;
        exchange.pass(&opening).await;
        assert!(exchange.gateway.try_next().is_none(), "{opening}");
        exchange.pass(&ending).await;
        assert_eq!(queued(&mut exchange.gateway).usage, Usage::new(7, 1), "{opening}");
        exchange.pass("").await;
        assert_eq!(exchange.response.chunk().await.unwrap(), None);
        assert!(exchange.gateway.try_next().is_none(), "{opening}");
    }
}

#[tokio::test]
async fn hour_long_cache_writes_and_the_replys_model_are_told() {
    let usage = json!({"input_tokens": 3, "cache_creation_input_tokens": 50,
        "cache_creation": {"ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 40}});
    let fake = fake(Reply::events([
        json!({"type": "message_start", "message": {"model": "told", "usage": usage}}),
        json!({"type": "message_delta", "usage": {"input_tokens": null, "output_tokens": 8}}),
        json!({"type": "message_stop"}),
    ]));
    let mut gateway = gateway_to(&fake.url());
    ask(&mut gateway, MESSAGES).await.bytes().await.unwrap();
    let spent = queued(&mut gateway);
    assert_eq!(
        (spent.model.as_deref(), spent.usage, spent.hour_cache_write_tokens),
        (Some("told"), Usage::new(3, 8).with_cache(0, 50), 40)
    );
}

#[tokio::test]
async fn a_reply_that_names_no_model_has_the_requests() {
    let body = json!({"usage": {"input_tokens": 2}, "usageMetadata": {"promptTokenCount": 2}});
    for path in [MESSAGES, GEMINI] {
        check(Reply::json(200, body.clone()), path, false, Usage::new(2, 0)).await;
    }
}

#[tokio::test]
async fn a_cut_stream_is_cut_for_the_agent_and_reports_what_it_told() {
    let Exchange { mut gateway, mut upstream, mut response } = Exchange::open(MESSAGES).await;
    upstream.write_all(chunk(START).as_bytes()).await.unwrap();
    drop(upstream);
    receive(&mut response, START).await;
    assert!(in_time(response.chunk()).await.is_err());
    assert_eq!(queued(&mut gateway).usage, Usage::new(7, 1));
    assert!(gateway.try_next().is_none());
}

#[tokio::test]
async fn hanging_up_cancels_upstream_and_reports_what_was_told() {
    let mut exchange = Exchange::open(MESSAGES).await;
    exchange.pass(START).await;
    drop(exchange.response);
    assert_closed(&mut exchange.upstream).await;
    let traffic = in_time(exchange.gateway.next()).await;
    assert!(matches!(traffic, Traffic::Spent(spent) if spent.usage == Usage::new(7, 1)));
    assert!(exchange.gateway.try_next().is_none());
}

#[tokio::test]
async fn a_gemini_reply_is_whole_only_if_the_model_finished_it() {
    let ending = |reason| json!({"candidates": [{"finishReason": reason}], "usageMetadata": {"promptTokenCount": 1}});
    for (event, shortfall) in [
        (ending("STOP"), None),
        (ending("MALFORMED_FUNCTION_CALL"), Some(Shortfall::MalformedCall)),
        (ending("OTHER"), Some(Shortfall::Stopped)),
        (ending("A_REASON_YET_TO_COME"), Some(Shortfall::Stopped)),
        (json!({"promptFeedback": {"blockReason": "OTHER"}}), Some(Shortfall::Refused)),
    ] {
        let fake = fake(Reply::events([event.clone()]));
        let mut gateway = gateway_to(&fake.url());
        let request = request(&gateway, "/v1beta/models/asked:streamGenerateContent?alt=sse", true);
        admitted(&mut gateway, request).await.bytes().await.unwrap();
        assert_eq!(queued(&mut gateway).shortfall, shortfall, "{event}");
    }
}
