use moorline_fake_provider::{FakeProvider, Fault, Reply, Script, Wire};
use serde_json::{Value, json};

use crate::client::*;

/// Each case changes a valid request, and names a word of the reason for its refusal.
fn check(wire: Wire, headers: &str, cases: &[(Value, u16, &str)]) {
    let script = Script::new().default_reply(Reply::text("ok"));
    let strict = FakeProvider::start(script.clone()).unwrap();
    let lenient = FakeProvider::builder().script(script).lenient().start().unwrap();
    for (changes, status, word) in cases {
        let body = merged(prompt(wire, "hi"), changes.clone());
        let to = |fake: &FakeProvider| {
            send(fake.address(), line(wire, &body), headers, &body.to_string())
        };
        let answer = to(&strict);
        assert!(answer.status == *status && answer.body.contains(word), "{changes}: {answer:?}");
        assert_eq!(strict.requests().last().unwrap().refusal().is_some(), *status != 200);
        assert_eq!(to(&lenient).status, 200, "{changes}");
    }
}

fn user() -> Value {
    json!({"role": "user", "content": "hi"})
}

fn with_property(name: &str, schema: Value) -> Value {
    json!({"type": "object", "properties": {name: schema}})
}

#[test]
fn chat() {
    let call = json!({"id": "a", "function": {"name": "f", "arguments": "{}"}});
    let calls = json!({"role": "assistant", "tool_calls": [call]});
    let result = json!({"role": "tool", "tool_call_id": "a", "content": "r"});
    let thought = json!({"role": "assistant", "content": "a", "reasoning_content": "b"});
    let tool = |schema: Value| json!({"function": {"name": "f", "parameters": schema}});
    let cases = [
        (json!({"messages": [user(), calls, result]}), 200, "ok"),
        (json!({"messages": [user(), calls]}), 400, "Unanswered: a"),
        (json!({"messages": [user(), calls, user(), result]}), 400, "Unanswered: a"),
        (json!({"messages": [user(), result]}), 400, "messages.[1].role"),
        (json!({"messages": [{"role": "assistant", "tool_calls": []}]}), 400, "empty array"),
        (json!({"messages": []}), 400, "at least one"),
        (json!({"model": null}), 400, "model"),
        (json!({"tools": [{"function": {"name": "a.b"}}]}), 400, "a.b"),
        (json!({"tools": [{"function": {"name": "a".repeat(65)}}]}), 400, "1,64"),
        (json!({"stream": false, "stream_options": {}}), 400, "stream_options"),
        (json!({"model": "gpt-5", "max_tokens": 5}), 400, "max_completion_tokens"),
        (json!({"tools": vec![tool(json!({})); 129]}), 400, "128"),
        (json!({"tools": [tool(json!({"type": "object", "anyOf": []}))]}), 400, "top level"),
        (json!({"tools": [tool(with_property("a", json!({"type": "array"})))]}), 400, "items"),
        (json!({"model": "gpt-5.6-sol", "tools": [tool(json!({}))]}), 400, "reasoning_effort"),
        (
            json!({"model": "gpt-6", "tools": [tool(json!({}))], "reasoning_effort": "none"}),
            200,
            "ok",
        ),
        (json!({"model": "gemma-3", "messages": [user(), user()]}), 400, "alternate"),
        (
            json!({"model": "deepseek-v4", "messages": [user(), thought, user(), calls, result]}),
            400,
            "every",
        ),
    ];
    check(Wire::Chat, HEADERS, &cases);
}

#[test]
fn responses_and_codex() {
    let call = json!({"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"});
    let result = json!({"type": "function_call_output", "call_id": "a", "output": "r"});
    let bare = json!({"type": "reasoning", "id": "rs_1", "summary": []});
    let forged = merged(bare.clone(), json!({"encrypted_content": "Zm9yZ2Vk"}));
    let cases = [
        (json!({"input": [user(), call, result]}), 200, "ok"),
        (json!({"input": [user(), result]}), 400, "No tool call"),
        (json!({"input": [user(), call]}), 400, "No tool output"),
        (json!({"store": true, "input": [bare, user()]}), 400, "following item"),
        (json!({"input": [user(), bare, call, result]}), 404, "not found"),
        (json!({"input": [user(), forged, call, result]}), 400, "invalid_encrypted_content"),
        (json!({"tools": [{"type": "function", "function": {"name": "f"}}]}), 400, "tools[0].name"),
    ];
    check(Wire::Responses, HEADERS, &cases);
    let cases = [
        (json!({"stream": false}), 400, r#"{"detail":"Stream"#),
        (json!({"store": true}), 400, r#"{"detail":"Store"#),
        (json!({"max_output_tokens": 9}), 400, r#"{"detail":"Unsupported"#),
        (json!({"input": [user(), call]}), 400, "No tool output"),
        (json!({"model": "fake-lite-model"}), 400, "Responses Lite"),
    ];
    check(Wire::Codex, HEADERS, &cases);
    check(Wire::Codex, "", &[(json!({}), 401, "bearer")]);
}

#[test]
fn anthropic() {
    let said = |role: &str, blocks: Value| json!({"role": role, "content": blocks});
    let call = |id: &str| {
        said("assistant", json!([{"type": "tool_use", "id": id, "name": "f", "input": {}}]))
    };
    let block = json!({"type": "tool_result", "tool_use_id": "a", "content": "r"});
    let (result, text) = (said("user", json!([block])), json!({"type": "text", "text": "t"}));
    let thinking =
        said("assistant", json!([{"type": "thinking", "thinking": "t", "signature": ""}]));
    let tool = |schema: Value| json!({"tools": [{"name": "f", "input_schema": schema}]});
    let marked = merged(text.clone(), json!({"cache_control": {"type": "ephemeral"}}));
    let cases = [
        (json!({"messages": [user(), user(), call("a"), result], "temperature": 1}), 200, "ok"),
        (json!({"max_tokens": null}), 400, "max_tokens"),
        (json!({"messages": []}), 400, "at least one"),
        (json!({"messages": [user(), call("a"), user()]}), 400, "no `tool_result`"),
        (
            json!({"messages": [user(), call("a"), said("user", json!([text, block]))]}),
            400,
            "no `tool_result`",
        ),
        (json!({"messages": [result]}), 400, "no `tool_use`"),
        (json!({"messages": [user(), call("a"), result, call("a"), result]}), 400, "unique"),
        (json!({"messages": [user(), call("a:1")]}), 400, "must match"),
        (
            json!({"messages": [said("user", json!([{"type": "text", "text": ""}]))]}),
            400,
            "non-empty",
        ),
        (json!({"messages": [user(), thinking, user()]}), 400, "signature"),
        (json!({"thinking": {"budget_tokens": 1023}}), 400, "budget_tokens"),
        (json!({"thinking": {"budget_tokens": 2000}}), 400, "budget_tokens"),
        (json!({"system": vec![marked; 5]}), 400, "cache_control"),
        (tool(json!({"type": "object", "oneOf": []})), 400, "tools.0.input_schema"),
        (tool(with_property("$top", json!({}))), 400, "property keys"),
        (tool(with_property("a", json!({"required": true}))), 400, "2020-12"),
        (json!({"model": "claude-opus-4-7", "thinking": {"type": "enabled"}}), 400, "adaptive"),
        (
            json!({"model": "claude-haiku-4-5-20251001", "thinking": {"type": "adaptive"}}),
            400,
            "adaptive",
        ),
    ];
    check(Wire::Anthropic, HEADERS, &cases);
    check(Wire::Anthropic, "x-api-key: k\r\n", &[(json!({}), 400, "anthropic-version")]);
    let cited = merged(text, json!({"citations": [{}]}));
    let cases = [
        (json!({}), 200, "ok"),
        (json!({"top_k": 1}), 400, "top_k"),
        (
            json!({"messages": [user(), said("assistant", json!([{"type": "document"}]))]}),
            400,
            "document",
        ),
        (json!({"messages": [said("user", json!([cited]))]}), 400, "citations"),
    ];
    check(Wire::Anthropic, "anthropic-version: 2026-10-21\r\n", &cases);
}

#[test]
fn a_signature_holds_only_for_its_text_and_its_server() {
    let start =
        || FakeProvider::start(Script::new().default_reply(Reply::text("a").with_reasoning("b")));
    let (fake, other) = (start().unwrap(), start().unwrap());
    let mut body = merged(prompt(Wire::Anthropic, "hi"), json!({"stream": false}));
    let content = post(&fake, Wire::Anthropic, &body).json()["content"].take();
    body["messages"] = json!([user(), {"role": "assistant", "content": content}, user()]);
    assert_eq!(post(&fake, Wire::Anthropic, &body).status, 200);
    assert_eq!(post(&other, Wire::Anthropic, &body).status, 400);
    body["messages"][1]["content"][0]["thinking"] = "edited".into();
    assert_eq!(post(&fake, Wire::Anthropic, &body).status, 400);
}

#[test]
fn a_newer_model_s_signature_holds_only_in_its_conversation() {
    let fake =
        FakeProvider::start(Script::new().default_reply(Reply::text("a").with_reasoning("b")));
    let fake = fake.unwrap();
    let changes = json!({"stream": false, "model": "claude-opus-5-6", "system": "s", "tools": []});
    let mut body = merged(prompt(Wire::Anthropic, "hi"), changes);
    for _ in 0..3 {
        let content = post(&fake, Wire::Anthropic, &body).json()["content"].take();
        let reply = json!({"role": "assistant", "content": content});
        body["messages"].as_array_mut().unwrap().extend([reply, user()]);
    }
    let without_thinking = json!("a");
    let marked = json!([{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}]);
    let edits = [
        ("/messages/0/content", marked, 200),
        ("/messages/1/content", without_thinking.clone(), 200),
        ("/messages/3/content", without_thinking, 400),
        ("/messages/0/content", json!("other"), 400),
        ("/system", json!("other"), 400),
        ("/tools", json!([{"name": "f"}]), 400),
    ];
    for (place, value, status) in edits {
        let mut edited = body.clone();
        *edited.pointer_mut(place).unwrap() = value;
        let answer = post(&fake, Wire::Anthropic, &edited);
        assert_eq!(answer.status, status, "{place}: {answer:?}");
        assert_eq!(answer.body.contains("different conversation"), status == 400);
    }
}

#[test]
fn chat_reasoning_and_thought_signatures_must_come_back() {
    let reply =
        Reply::tool_call("f", json!({})).with_reasoning("why").with_fault(Fault::ThoughtSignature);
    let fake = FakeProvider::start(Script::new().default_reply(reply)).unwrap();
    let mut body = merged(prompt(Wire::Chat, "hi"), json!({"stream": false}));
    let said = post(&fake, Wire::Chat, &body).json()["choices"][0]["message"].take();
    let result =
        json!({"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": ""});
    body["messages"] = json!([user(), said, result]);
    assert_eq!(post(&fake, Wire::Chat, &body).status, 200);
    for member in ["/messages/1/reasoning_content", "/messages/1/tool_calls/0/extra_content"] {
        let mut without = body.clone();
        without.pointer_mut(member).unwrap().take();
        assert_eq!(post(&fake, Wire::Chat, &without).status, 400, "{member}");
    }
}

#[test]
fn a_required_key_is_taken_from_any_key_header() {
    let script = Script::new().default_reply(Reply::text("ok"));
    let fake = FakeProvider::builder().script(script).api_key("k").start().unwrap();
    let body = prompt(Wire::Anthropic, "hi").to_string();
    for (key, status) in
        [("x-api-key: k", 200), ("authorization: Bearer k", 200), ("x-api-key: no", 401)]
    {
        let headers = format!("{key}\r\nanthropic-version: 2023-06-01\r\n");
        assert_eq!(send(fake.address(), "POST /v1/messages", &headers, &body).status, status);
    }
}
