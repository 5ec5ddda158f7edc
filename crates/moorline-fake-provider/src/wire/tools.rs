//! What providers refuse in the schema of a tool's arguments.

use serde_json::Value;

use super::{list, text};
use crate::ApiError;

const TYPES: [&str; 7] = ["array", "boolean", "integer", "null", "number", "object", "string"];

pub(super) fn check_anthropic(tools: &[Value]) -> Result<(), ApiError> {
    for (index, tool) in tools.iter().enumerate() {
        let schema = &tool["input_schema"];
        let is_plain = |name: &String| {
            (1..=64).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
        };
        let mut names = schema["properties"].as_object().into_iter().flat_map(|map| map.keys());
        let fault = if tools[..index].iter().any(|other| other["name"] == tool["name"]) {
            Some("tool names must be unique")
        } else if !names.all(is_plain) {
            Some("property keys should match the pattern ^[a-zA-Z0-9_.-]{1,64}$")
        } else {
            root_fault(schema, &["oneOf", "anyOf", "allOf"])
                .or_else(|| inner_fault(schema, ArrayItems::Optional))
        };
        if let Some(fault) = fault {
            return Err(ApiError::invalid("tools", format!("tools.{index}.input_schema: {fault}")));
        }
    }
    Ok(())
}

/// `function` holds the `name` and the `parameters`, and `param` says where it is in the request.
pub(super) fn check_openai(function: &Value, param: String) -> Result<(), ApiError> {
    let schema = &function["parameters"];
    let fault = root_fault(schema, &["oneOf", "anyOf", "allOf", "enum", "not"]);
    fault.or_else(|| inner_fault(schema, ArrayItems::Required)).map_or(Ok(()), |fault| {
        let why = format!("Invalid schema for function '{}': {fault}.", text(&function["name"]));
        Err(ApiError::invalid(param, why).code("invalid_function_parameters"))
    })
}

fn root_fault(schema: &Value, forbidden: &[&str]) -> Option<&'static str> {
    if forbidden.iter().any(|keyword| schema.get(keyword).is_some()) {
        Some("a schema must not combine others at its top level")
    } else {
        let says_nothing = schema.as_object().is_none_or(serde_json::Map::is_empty);
        (!says_nothing && schema["type"] != "object").then_some("a schema must be of type object")
    }
}

/// Whether a provider takes the schema of an array that has no `items`.
#[derive(Clone, Copy, PartialEq)]
enum ArrayItems {
    Optional,
    Required,
}

fn inner_fault(schema: &Value, items: ArrayItems) -> Option<&'static str> {
    let misspelt = schema["type"].as_str().is_some_and(|name| !TYPES.contains(&name));
    let of_an_old_draft = schema["required"].is_boolean()
        || schema["exclusiveMinimum"].is_boolean()
        || schema["items"].is_array();
    if misspelt || of_an_old_draft {
        return Some("this is not a valid JSON Schema of draft 2020-12");
    }
    if items == ArrayItems::Required && schema["type"] == "array" && schema.get("items").is_none() {
        return Some("array schema missing items");
    }
    let properties = schema["properties"].as_object().into_iter().flat_map(|map| map.values());
    let mut inner = properties.chain(list(&schema["anyOf"])).chain(schema.get("items"));
    inner.find_map(|inner| inner_fault(inner, items))
}
