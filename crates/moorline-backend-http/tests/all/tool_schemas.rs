//! No tool can make a request invalid.

use std::sync::Arc;

use moorline_backend::*;
use moorline_backend_http::Provider;
use moorline_fake_provider::{ApiError, Reply};
use serde_json::{Value, json};

use crate::support::*;

struct Offering(Arc<[ToolDefinition]>);

#[async_trait]
impl ToolProvider for Offering {
    fn tools(&self) -> Arc<[ToolDefinition]> {
        Arc::clone(&self.0)
    }

    async fn call(&self, call: &ToolCall) -> ToolOutput {
        ToolOutput::ok(&call.name)
    }
}

fn offering<N: Into<String>>(tools: impl IntoIterator<Item = (N, Value)>) -> SessionSpec {
    let define =
        |(name, schema)| ToolDefinition::new(name, "Does it.", schema, ToolEffect::ReadOnly);
    prompt().with_tools(Arc::new(Offering(tools.into_iter().map(define).collect())))
}

/// The tool with this schema as the strict fake was offered it, if it was, and the notices.
async fn offer(provider: Provider, schema: Value) -> (Option<(Value, String)>, String) {
    let fake = serve([Reply::text("ok")]);
    let turn = run(&backend(&fake, provider), offering([("mcp__s__t", schema)])).await;
    assert_eq!(turn.answer(), "ok");
    let request = last_request(&fake);
    let sent = request.json()["tools"].get(0).map(|tool| {
        let tool = tool.get("function").unwrap_or(tool);
        let schema = tool.get("input_schema").unwrap_or(&tool["parameters"]);
        (schema.clone(), tool["description"].as_str().unwrap().to_owned())
    });
    (sent, turn.result.notices.concat())
}

fn object(properties: Value) -> Value {
    json!({"type": "object", "properties": properties})
}

#[tokio::test]
async fn a_schema_is_loosened_until_every_wire_takes_it() {
    let (text, number) = (json!({"type": "string"}), json!({"type": "number"}));
    let requiring = |names: Value, properties: Value| json!({"type": "object", "properties": properties, "required": names});
    let defined = json!({"A": requiring(json!(["a"]), json!({"a": text}))});
    let mut inlined = defined["A"].clone();
    inlined["$defs"] = defined.clone();
    let cases = [
        (json!(null), object(json!({}))),
        (json!({"type": ["object", "null"], "not": {}}), object(json!({}))),
        (json!({"$ref": "#/$defs/A", "$defs": defined}), inlined),
        (
            json!({"allOf": [requiring(json!(["a"]), json!({"a": text})), object(json!({"b": text}))]}),
            requiring(json!(["a"]), json!({"a": text, "b": text})),
        ),
        (
            json!({"oneOf": [
                requiring(json!(["id", "a"]), json!({"id": text, "a": text})),
                requiring(json!(["id"]), json!({"id": number})),
            ]}),
            requiring(json!(["id"]), json!({"id": {"anyOf": [text, number]}, "a": text})),
        ),
        (
            object(json!({"a": {"type": "array"}, "b": {"type": "array", "items": [text]}})),
            object(json!({
                "a": {"type": "array", "items": {}},
                "b": {"type": "array", "items": {"anyOf": [text]}},
            })),
        ),
        (
            object(
                json!({"type": {"type": "int", "required": true, "$ref": "#/gone"}, "b": "string"}),
            ),
            object(json!({"type": {}, "b": {}})),
        ),
    ];
    for provider in PROVIDERS {
        for (given, expected) in &cases {
            let (sent, notices) = offer(provider, given.clone()).await;
            let (schema, description) = sent.unwrap();
            assert_eq!((&schema, &*notices), (expected, ""), "{provider}");
            assert_eq!(description.ends_with("(id, a) or (id)."), given.get("oneOf").is_some());
        }
    }
}

#[tokio::test]
async fn what_cannot_be_adapted_is_left_out_with_a_notice() {
    for provider in PROVIDERS {
        for (schema, why) in
            [(json!({"type": "string"}), "not an object"), (json!({"$ref": "#"}), "itself")]
        {
            let (sent, notices) = offer(provider, schema).await;
            assert!(sent.is_none() && notices.contains("`mcp__s__t`") && notices.contains(why));
        }
        let fake = serve([Reply::text("ok")]);
        let names =
            ["a.b", "", &"n".repeat(65), "twice", "twice"].map(|name| (name.to_owned(), json!({})));
        let turn = run(&backend(&fake, provider), offering(names)).await;
        assert_eq!(last_request(&fake).conversation().tools, ["twice"]);
        assert_eq!(turn.result.notices.len(), 4);
    }
}

#[tokio::test]
async fn only_anthropic_loses_an_argument_for_its_name() {
    let mut schema = object(json!({"$top": {}, "query": {}}));
    assert_eq!(offer(Provider::OpenAi, schema.clone()).await.0.unwrap().0, schema);
    let (sent, notices) = offer(Provider::Anthropic, schema.clone()).await;
    assert_eq!(sent.unwrap().0, object(json!({"query": {}})));
    assert!(notices.contains("without `$top`"));
    schema["required"] = json!(["$top"]);
    let (sent, notices) = offer(Provider::Anthropic, schema).await;
    assert!(sent.is_none() && notices.contains("needs the argument `$top`"));
}

#[tokio::test]
async fn chat_gets_128_tools_with_the_host_s_own_first() {
    let names = (0..129).map(|n| format!("mcp__s__t{n}")).chain(["read".into()]);
    let fake = serve([Reply::text("ok")]);
    let turn = run(&backend(&fake, Provider::Chat), offering(names.map(|n| (n, json!({}))))).await;
    assert_eq!(last_request(&fake).conversation().tools[0], "read");
    assert!(turn.result.notices[0].ends_with("left out: mcp__s__t127, mcp__s__t128"));
}

#[tokio::test]
async fn a_tool_that_the_provider_refuses_all_the_same_is_left_out_if_it_is_from_a_server() {
    let cases: [(_, &[&str]); 6] = [
        ("a function has a schema that is not supported", &["read"]),
        ("tools.2.custom.input_schema: JSON schema is invalid", &["read", "mcp__s__a"]),
        ("Invalid schema for function 'mcp__s__b': bad", &["read", "mcp__s__a"]),
        ("request.tools[0].function_declarations[2].parameters: bad", &["read", "mcp__s__a"]),
        ("JSON schema conversion failed", &["read"]),
        (
            "tools.0.custom.input_schema: JSON schema is invalid",
            &["read", "mcp__s__a", "mcp__s__b"],
        ),
    ];
    for (complaint, left) in cases {
        let fake =
            serve([Reply::error(ApiError::status(400).message(complaint)), Reply::text("ok")]);
        let tools = ["read", "mcp__s__a", "mcp__s__b"].map(|name| (name, json!({})));
        let result = run(&backend(&fake, Provider::Chat), offering(tools)).await.result;
        assert_eq!(last_request(&fake).conversation().tools, left);
        assert_eq!(result.is_error, left.len() == 3);
        assert!([result.text, result.notices.concat()].concat().contains(complaint));
    }
}
