use moorline_fake_provider::{ApiError, FakeProvider, Reply, Role, Script, ToolCall, Usage, Wire};
use serde_json::{Value, json};

use crate::client::*;

fn always(reply: Reply) -> FakeProvider {
    FakeProvider::start(Script::new().default_reply(reply)).unwrap()
}

#[test]
fn one_reply_streams_on_every_wire_and_echoes_the_model() {
    let pieces = ["a \"quoted\"\n", "語"];
    let fake = always(Reply::chunks(pieces).with_usage(Usage::new(5, 7).with_cache(10, 0)));
    for wire in WIRES {
        let body = merged(prompt(wire, "hi"), json!({"stream_options": {"include_usage": true}}));
        let answer = post(&fake, wire, &body);
        let (text, input, tokens) = match wire {
            Wire::Chat => ("/choices/0/delta/content", "/usage/prompt_tokens", 15),
            Wire::Anthropic => ("/delta/text", "/message/usage/input_tokens", 5),
            Wire::Gemini => {
                ("/candidates/0/content/parts/0/text", "/usageMetadata/promptTokenCount", 15)
            }
            _ => ("/delta", "/response/usage/input_tokens", 15),
        };
        let events = answer.events();
        let texts =
            events.iter().filter_map(|e| e.pointer(text)?.as_str()).filter(|t| !t.is_empty());
        assert_eq!(texts.collect::<Vec<_>>(), pieces, "{wire:?}");
        assert_eq!(events.iter().find_map(|e| e.pointer(input)), Some(&json!(tokens)), "{wire:?}");
        assert!(answer.body.contains("\"m1\"") && answer.complete, "{answer:?}");
        assert_eq!(answer.chunks, 1, "with no gate or fault, a reply is one write");
        assert_eq!(answer.header("content-type").is_none(), wire == Wire::Codex);
    }
}

#[test]
fn codex_streams_custom_calls_and_leaves_the_final_output_empty() {
    let fake = always(Reply::tool_calls([ToolCall::custom("apply_patch", "*** Begin")]));
    let events = ask(&fake, Wire::Codex).events();
    let [.., done, completed] = events.as_slice() else { panic!("{events:?}") };
    assert_eq!(done["item"]["type"], "custom_tool_call");
    assert_eq!(done["item"]["input"], "*** Begin");
    assert_eq!(completed["response"]["output"], json!([]));
    assert!(events.iter().enumerate().all(|(n, event)| event["sequence_number"] == n));
}

#[test]
fn gemini_gets_its_own_reply_back_and_refuses_an_altered_one() {
    let fake = always(Reply::tool_call("ls", json!({"path": "."})).with_reasoning("hm"));
    let mut body = merged(prompt(Wire::Gemini, "hi"), json!({"stream": false}));
    let said = post(&fake, Wire::Gemini, &body).json()["candidates"][0]["content"].take();
    let result = json!({"functionResponse": {"name": "ls", "response": {"output": "a.txt"}}});
    body["contents"]
        .as_array_mut()
        .unwrap()
        .extend([said, json!({"role": "user", "parts": [result]})]);
    assert_eq!(post(&fake, Wire::Gemini, &body).status, 200);
    let seen = fake.requests()[1].conversation().clone();
    assert_eq!((seen.step(), seen.tool_results()[0].content.as_str()), (2, "a.txt"));
    assert_eq!(seen.messages[1].tool_calls[0].arguments, json!({"path": "."}));
    assert_eq!(seen.messages[1].reasoning, "hm");

    body["contents"][1]["parts"][1]["thoughtSignature"] = "Zm9yZ2Vk".into();
    assert_eq!(post(&fake, Wire::Gemini, &body).json()["error"]["status"], "INVALID_ARGUMENT");
}

#[test]
fn errors_take_the_shape_of_the_wire() {
    let cases = [
        (ApiError::quota(), Wire::Chat, 429, "/error/type", "insufficient_quota"),
        (ApiError::quota(), Wire::Codex, 429, "/error/type", "usage_limit_reached"),
        (ApiError::quota(), Wire::Anthropic, 402, "/error/type", "billing_error"),
        (ApiError::status(401), Wire::Responses, 401, "/error/code", "invalid_api_key"),
        (ApiError::overloaded(), Wire::Anthropic, 529, "/error/type", "overloaded_error"),
        (ApiError::context_overflow(), Wire::Chat, 400, "/error/code", "context_length_exceeded"),
        (ApiError::rate_limit(), Wire::Gemini, 429, "/error/status", "RESOURCE_EXHAUSTED"),
    ];
    for (error, wire, status, pointer, value) in cases {
        let answer = ask(&always(Reply::error(error)), wire);
        assert_eq!((answer.status, answer.json().pointer(pointer)), (status, Some(&json!(value))));
    }
}

#[test]
fn raw_replies_are_sent_as_given() {
    let fake = FakeProvider::start([
        Reply::events([json!({"type": "ping"}), json!("[DONE]")]),
        Reply::json(418, json!({"a": 1})),
        Reply::raw(502, "<html>").with_header("x-note", "1"),
    ])
    .unwrap();
    let [events, json, raw] = [(); 3].map(|()| ask(&fake, Wire::Chat));
    assert_eq!(events.body, "event: ping\ndata: {\"type\":\"ping\"}\n\ndata: [DONE]\n\n");
    assert_eq!((json.status, json.json()), (418, json!({"a": 1})));
    assert_eq!((raw.status, raw.body.as_str(), raw.header("x-note")), (502, "<html>", Some("1")));
}

#[test]
fn side_routes_answer_without_using_a_reply() {
    let fake = FakeProvider::start([]).unwrap();
    let key = "authorization: Bearer k\r\n";
    let cases = [
        ("GET /v1/models", key, 200, "/data/0/owned_by"),
        ("GET /v1/models", HEADERS, 200, "/data/0/display_name"),
        ("GET /backend-api/codex/models?client_version=1", key, 200, "/models/0/slug"),
        ("GET /backend-api/codex/models", key, 400, "/detail"),
        ("GET /v1beta/models", "", 200, "/models/0/name"),
        ("POST /v1/messages/count_tokens?beta=true", HEADERS, 200, "/input_tokens"),
        ("POST /v1beta/models/m:countTokens", "", 200, "/totalTokens"),
        ("GET /v1/responses", "upgrade: websocket\r\n", 426, "/error"),
        ("POST /v1/v1/responses", "", 404, "/error"),
    ];
    for (line, headers, status, pointer) in cases {
        let answer = send(fake.address(), line, headers, "");
        assert!(answer.status == status && answer.json().pointer(pointer).is_some(), "{answer:?}");
    }
    assert_eq!((fake.requests().len(), fake.model_requests().len()), (cases.len(), 0));
}

fn view(wire: Wire, changes: Value) -> moorline_fake_provider::Conversation {
    let fake = always(Reply::text("ok"));
    let answer = post(&fake, wire, &merged(prompt(wire, "hi"), changes));
    assert_eq!(answer.status, 200, "{answer:?}");
    fake.requests()[0].conversation().clone()
}

#[test]
fn the_view_sees_through_what_claude_code_adds() {
    let reminder = json!({"type": "text", "text": "<system-reminder>note</system-reminder>\n"});
    let image = json!({"type": "image", "source": {"media_type": "image/png", "data": "QUJD"}});
    let result =
        json!({"type": "tool_result", "tool_use_id": "t", "content": "no", "is_error": true});
    let seen = view(
        Wire::Anthropic,
        json!({"system": "base", "tools": [{"name": "Bash"}], "messages": [
            {"role": "user", "content": [reminder, {"type": "text", "text": "fix it"}, image]},
            {"role": "system", "content": "late"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "Bash", "input": {}}]},
            {"role": "user", "content": [result, reminder]},
        ]}),
    );
    assert_eq!((seen.user_text(), seen.step()), ("fix it", 2));
    assert_eq!(seen.tools, ["Bash"]);
    assert!(["base", "late", "note"].iter().all(|text| seen.system.contains(text)));
    assert!(seen.tool_results()[0].is_error);
    assert_eq!(seen.images().map(|image| &*image.data).collect::<Vec<_>>(), ["QUJD"]);
}

#[test]
fn the_view_groups_response_items_into_messages() {
    let seen = view(
        Wire::Responses,
        json!({"input": [
            {"type": "additional_tools", "tools": [{"type": "namespace", "tools": [{"name": "exec"}]}]},
            {"role": "user", "content": [{"type": "input_text", "text": "go"}]},
            {"type": "custom_tool_call", "call_id": "a", "name": "exec", "input": "ls"},
            {"type": "function_call", "call_id": "b", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call_output", "call_id": "a", "output": [{"text": "one"}]},
            {"type": "function_call_output", "call_id": "b", "output": "two"},
        ]}),
    );
    let roles: Vec<_> = seen.messages.iter().map(|message| message.role).collect();
    assert_eq!(roles, [Role::User, Role::Assistant, Role::Tool]);
    assert_eq!((seen.step(), seen.tool_results().len(), &*seen.tools[0]), (2, 2, "exec"));
}
