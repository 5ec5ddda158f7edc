use std::io::Read;

use moorline_fake_provider::{FakeProvider, Fault, Reply, ToolCall, Wire};
use serde_json::json;

use crate::client::*;

fn faulty(wire: Wire, fault: Fault) -> Answer {
    let calls = ["f", "g"].map(|name| ToolCall::new(name, json!({})));
    let reply = Reply::tool_calls(calls).with_text("hello").with_fault(fault);
    ask(&FakeProvider::start([reply]).unwrap(), wire)
}

#[test]
fn each_quirk_adds_or_removes_what_it_names() {
    let cases = [
        (Wire::Chat, Fault::ByteOrderMark, "\u{feff}data: ", true),
        (Wire::Chat, Fault::Crlf, "}\r\n\r\n", true),
        (Wire::Chat, Fault::BareCr, "\n", false),
        (Wire::Chat, Fault::NoSpace, "data: ", false),
        (Wire::Chat, Fault::KeepAlives, "data: : ping", true),
        (Wire::Chat, Fault::NoFinalBlankLine, "[DONE]\n", false),
        (Wire::Chat, Fault::JsonBody, "data:", false),
        (Wire::Chat, Fault::CallsWithoutIndex, "\"index\":1", false),
        (Wire::Chat, Fault::CallsAllIndexZero, "\"index\":1", false),
        (Wire::Chat, Fault::CallsWithoutId, "\"call_", false),
        (Wire::Chat, Fault::BlankIdOnContinuation, "\"name\":\"\"", true),
        (Wire::Chat, Fault::StopWithToolCalls, "\"stop\"", true),
        (Wire::Chat, Fault::EmptyChoices, "\"choices\":[]", true),
        (Wire::Chat, Fault::NoDelta, "\"delta\":{}", false),
        (Wire::Chat, Fault::NoDone, "[DONE]", false),
        (Wire::Chat, Fault::NoFinishReason, "\"finish_reason\":\"", false),
        (Wire::Chat, Fault::EndAfter(1), "hello", false),
        (Wire::Chat, Fault::ErrorAfter200, "server_is_overloaded", true),
        (Wire::Anthropic, Fault::ErrorAfter200, "event: error", true),
        (Wire::Anthropic, Fault::Truncate, "message_stop", false),
        (Wire::Responses, Fault::Truncate, "response.completed", false),
        (Wire::Responses, Fault::NoIndexes, "_index", false),
        (Wire::Responses, Fault::EmptyFinalOutput, "\"output\":[{", false),
    ];
    for (wire, fault, text, present) in cases {
        let (with, without) = (faulty(wire, fault), faulty(wire, Fault::DripMs(0)));
        assert!(with.status == 200 && with.complete, "{fault:?}");
        let found = (with.body.contains(text), without.body.contains(text));
        assert_eq!(found, (present, !present), "{fault:?}");
    }
}

#[test]
fn writes_are_cut_and_split_exactly() {
    let cut = faulty(Wire::Chat, Fault::CutAt(17));
    assert_eq!((cut.body.len(), cut.complete), (17, false));
    let bytes = faulty(Wire::Chat, Fault::OneByteWrites);
    assert_eq!(bytes.chunks, bytes.body.len());
    let drip = faulty(Wire::Anthropic, Fault::DripMs(1));
    assert_eq!(drip.chunks, drip.events().len());

    let fake = FakeProvider::start([Reply::text("a").with_fault(Fault::Disconnect)]).unwrap();
    assert_eq!(begin_chat(fake.address()).read(&mut [0]).unwrap(), 0);
}

#[test]
fn rate_limits_come_with_each_form_of_retry_after() {
    let [seconds, millis, date] =
        [Fault::RetryAfterSeconds, Fault::RetryAfterMs, Fault::RetryAfterDate]
            .map(|form| faulty(Wire::Chat, form));
    assert_eq!((seconds.status, seconds.header("retry-after")), (429, Some("1")));
    assert_eq!((millis.status, millis.header("retry-after-ms")), (429, Some("1000")));
    assert!(httpdate::parse_http_date(date.header("retry-after").unwrap()).is_ok());
}
