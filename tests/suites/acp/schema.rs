//! Checks each message against the definition that the official schema has for its method.

use std::{
    collections::HashMap,
    fs,
    sync::{Arc, LazyLock, Mutex},
};

use jsonschema::Validator;
use serde_json::{Value, json};

/// The stable schema as it is. Then the one that also has a prompt's `usage`, closed so that a misspelt key fails.
static SCHEMAS: LazyLock<[Value; 2]> = LazyLock::new(|| {
    let [stable, mut all] = ["schema.json", "schema.unstable.json"].map(|name| {
        let path = super::CLIENTS.0.join("@agentclientprotocol/sdk/schema/v1").join(name);
        serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap()["$defs"].take()
    });
    close(&mut all);
    [stable, all]
});

static VALIDATORS: LazyLock<Mutex<HashMap<String, Arc<[Validator; 2]>>>> =
    LazyLock::new(Mutex::default);

fn close(schema: &mut Value) {
    let close_member = |member: &mut Value| {
        if member.to_string().contains("\"$ref\"") && member.is_object() {
            member["unevaluatedProperties"] = false.into();
        }
    };
    match schema {
        Value::Array(items) => items.iter_mut().for_each(close),
        Value::Object(keywords) => {
            for (keyword, value) in keywords {
                match (&**keyword, value) {
                    ("properties", Value::Object(members)) => members.values_mut().for_each(|it| {
                        close(it);
                        close_member(it);
                    }),
                    ("items", items) => close_member(items),
                    (_, value) => close(value),
                }
            }
        }
        _ => {}
    }
}

fn validate(definition: &str, value: &Value) -> Result<(), String> {
    let compile = || {
        let [stable, all] = &*SCHEMAS;
        let reference = format!("#/$defs/{definition}");
        let schemas = [
            json!({"$defs": stable, "$ref": reference}),
            json!({"$defs": all, "$ref": reference, "unevaluatedProperties": false}),
        ];
        Arc::new(schemas.map(|schema| jsonschema::draft202012::new(&schema).unwrap()))
    };
    let validators =
        Arc::clone(VALIDATORS.lock().unwrap().entry(definition.into()).or_insert_with(compile));
    let check = |validator: &Validator| validator.validate(value).map_err(|it| it.to_string());
    validators.iter().try_for_each(check).map_err(|why| format!("not a {definition}: {why}"))
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Side {
    Agent,
    Client,
}

impl Side {
    fn other(self) -> Self {
        if self == Self::Agent { Self::Client } else { Self::Agent }
    }

    /// The name of a definition for a method that this side serves.
    fn definition(self, method: &str, kind: &str) -> Result<&'static str, String> {
        let side = if self == Self::Agent { "agent" } else { "client" };
        let found = SCHEMAS[0].as_object().unwrap().iter().find(|(name, it)| {
            let is_served = it["x-side"] == side || it["x-side"] == "protocol";
            it["x-method"] == method && is_served && name.ends_with(kind)
        });
        found.map(|(name, _)| &**name).ok_or(format!("the {side} has no {kind} for {method}"))
    }
}

/// Follows one connection, since only its request says what a response must be.
#[derive(Default)]
pub(super) struct Checker {
    /// The method of each request that has no response yet.
    open: HashMap<(Side, String), String>,
}

impl Checker {
    /// Lets a request that is wrong on purpose get its response.
    pub(super) fn expect_response(&mut self, from: Side, id: &Value, method: &str) {
        self.open.insert((from, id.to_string()), method.into());
    }

    pub(super) fn check(&mut self, from: Side, message: &Value) -> Result<(), String> {
        if message["jsonrpc"] != "2.0" {
            return Err("not JSON-RPC 2.0".into());
        }
        match (message["method"].as_str(), message.get("id")) {
            (Some(method), None) => {
                validate(from.other().definition(method, "Notification")?, &message["params"])
            }
            (Some(method), Some(id)) => {
                validate("RequestId", id)?;
                self.expect_response(from, id, method);
                validate(from.other().definition(method, "Request")?, &message["params"])
            }
            (None, Some(Value::Null)) => validate("Error", &message["error"]),
            (None, Some(id)) => {
                let method = self.open.remove(&(from.other(), id.to_string()));
                let method = method.ok_or("a response to no open request")?;
                match (message.get("result"), message.get("error")) {
                    (Some(result), None) => validate(from.definition(&method, "Response")?, result),
                    (None, Some(error)) => validate("Error", error),
                    _ => Err("a response needs a result or an error".into()),
                }
            }
            (None, None) => Err("neither a method nor an id".into()),
        }
    }

    #[track_caller]
    pub(super) fn require(&mut self, from: Side, message: &Value) {
        if let Err(why) = self.check(from, message) {
            panic!("{why}\nin {message}");
        }
    }
}

#[test]
fn the_check_can_fail() {
    let update = |update: Value| {
        let params = json!({"sessionId": "s", "update": update});
        let message = json!({"jsonrpc": "2.0", "method": "session/update", "params": params});
        Checker::default().check(Side::Agent, &message).is_ok()
    };
    let call = |key: &str, value: Value| {
        update(json!({"sessionUpdate": "tool_call", "toolCallId": "c", "title": "t", key: value}))
    };
    assert!(call("kind", json!("edit")));
    assert!(!call("kind", json!("write")));
    assert!(!call("kinds", json!("edit")));
    assert!(!call("content", json!([{"type": "diff", "path": "/a"}])));
    assert!(!call("content", json!([{"type": "diff", "path": "/a", "newText": "", "old": ""}])));
    assert!(!update(json!({"sessionUpdate": "usage_update", "used": 1})));

    let response = |method: &str, result: Value| {
        let mut checker = Checker::default();
        checker.expect_response(Side::Client, &json!(1), method);
        checker.check(Side::Agent, &json!({"jsonrpc": "2.0", "id": 1, "result": result})).is_ok()
    };
    assert!(response("session/prompt", json!({"stopReason": "end_turn"})));
    assert!(!response("session/prompt", json!({"stopReason": "done"})));
    assert!(!response("session/new", json!({"stopReason": "end_turn"})));
}
