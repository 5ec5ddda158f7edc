//! The host's tools in a form that the provider takes.
//!
//! One schema that a provider refuses fails the whole request, and MCP servers ship all sorts. A
//! schema is only ever loosened here: the tool itself still checks its arguments.

use moorline_backend::ToolDefinition;
use serde_json::{Map, Value, json};

use crate::provider::Wire;
use crate::wire::{MAX_NAME_BYTES, is_claude, is_name_byte, list};

const MAX_CHAT_TOOLS: usize = 128;
/// Bounds the work on a root whose references lead in circles.
const MAX_ROOT_PARTS: usize = 256;
const TYPES: [&str; 7] = ["array", "boolean", "integer", "null", "number", "object", "string"];
const COMBINATORS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// Providers refuse these at the root, and take them further down.
const NOT_AT_ROOT: [&str; 10] =
    ["$ref", "$schema", "allOf", "anyOf", "oneOf", "not", "enum", "if", "then", "else"];

pub(crate) struct ToolList {
    pub(crate) tools: Vec<ToolDefinition>,
    /// What the user should know of the tools and arguments that the model is not offered.
    pub(crate) notices: Vec<String>,
}

impl ToolList {
    /// `refused` names the tools that this provider has turned down.
    pub(crate) fn new(all: &[ToolDefinition], wire: Wire, model: &str, refused: &[String]) -> Self {
        let mut list = Self { tools: Vec::new(), notices: Vec::new() };
        let plain_names = wire == Wire::Anthropic || is_claude(model);
        for tool in all.iter().filter(|tool| !refused.contains(&tool.name)) {
            if let Err(why) = list.add(tool, plain_names) {
                list.notices.push(format!("the tool `{}` was left out: {why}", tool.name));
            }
        }
        if wire == Wire::Chat && list.tools.len() > MAX_CHAT_TOOLS {
            list.tools.sort_by_key(is_from_mcp);
            let surplus = list.tools.split_off(MAX_CHAT_TOOLS);
            let names: Vec<_> = surplus.into_iter().map(|tool| tool.name).collect();
            list.notices.push(format!(
                "Chat Completions takes {MAX_CHAT_TOOLS} tools at most, so these were left out: {}",
                names.join(", ")
            ));
        }
        list
    }

    fn add(&mut self, tool: &ToolDefinition, plain_names: bool) -> Result<(), String> {
        if !(1..=MAX_NAME_BYTES).contains(&tool.name.len()) || !tool.name.bytes().all(is_name_byte)
        {
            return Err("a name must be 1 to 64 letters, digits, `_` or `-`".into());
        }
        if self.tools.iter().any(|other| other.name == tool.name) {
            return Err("another tool has the same name".into());
        }
        let mut root = FlatSchema::of(&tool.parameters)?;
        for name in root.properties.keys().filter(|name| plain_names && !is_plain(name)) {
            let why = "the provider refuses that name";
            if root.required.contains(name) {
                return Err(format!("it needs the argument `{name}`, and {why}"));
            }
            self.notices.push(format!("`{}` is offered without `{name}`: {why}", tool.name));
        }
        root.properties.retain(|name, _| !plain_names || is_plain(name));
        let mut description = tool.description.clone();
        if root.has_alternatives {
            description.push_str(&root.describe_alternatives());
        }
        let mut schema = root.into_schema(&tool.parameters);
        // Only references look at the whole, and most schemas have none.
        let whole = if has_references(&schema) { schema.clone() } else { Value::Null };
        mend(&mut schema, &whole);
        self.tools.push(ToolDefinition::new(&tool.name, description, schema, tool.effect));
        Ok(())
    }
}

pub(crate) fn is_from_mcp(tool: &ToolDefinition) -> bool {
    tool.name.starts_with("mcp__")
}

fn is_plain(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(|b| is_name_byte(b) || b == b'.')
}

/// A schema's root as one object, with the properties of all that it refers to or combines.
#[derive(Default)]
struct FlatSchema {
    properties: Map<String, Value>,
    required: Vec<String>,
    /// What each branch of an `anyOf` or `oneOf` requires.
    alternatives: Vec<Vec<String>>,
    has_alternatives: bool,
    parts: usize,
}

impl FlatSchema {
    fn of(schema: &Value) -> Result<Self, String> {
        let is_object = |name: &Value| name == "object";
        match &schema["type"] {
            Value::Null => {}
            Value::Array(names) if names.iter().any(is_object) => {}
            name if is_object(name) => {}
            other => return Err(format!("its arguments are of the type {other}, not an object")),
        }
        let mut root = Self::default();
        root.required = root.gather(schema, schema);
        if root.parts > MAX_ROOT_PARTS {
            return Err("its schema refers to itself, or has too many parts".into());
        }
        Ok(root)
    }

    /// Takes the properties of `part`, and returns the names that it requires whichever way it is met.
    fn gather(&mut self, part: &Value, whole: &Value) -> Vec<String> {
        self.parts += 1;
        if self.parts > MAX_ROOT_PARTS {
            return Vec::new();
        }
        for (name, schema) in part["properties"].as_object().into_iter().flatten() {
            match self.properties.get_mut(name) {
                None => _ = self.properties.insert(name.clone(), schema.clone()),
                Some(known) if known == schema => {}
                Some(known) => match known.get_mut("anyOf") {
                    Some(Value::Array(forms)) => forms.push(schema.clone()),
                    _ => *known = json!({"anyOf": [known.take(), schema]}),
                },
            }
        }
        let names = list(&part["required"]).iter().filter_map(Value::as_str);
        let mut required: Vec<_> = names.map(String::from).collect();
        for conjunct in list(&part["allOf"]).iter().chain(referent(part, whole)) {
            required.extend(self.gather(conjunct, whole));
        }
        for keyword in ["anyOf", "oneOf"] {
            let branches: Vec<_> =
                list(&part[keyword]).iter().map(|b| self.gather(b, whole)).collect();
            let in_all = |name: &&String| branches.iter().all(|branch| branch.contains(name));
            required.extend(branches.iter().flatten().filter(in_all).cloned());
            self.has_alternatives |= branches.iter().any(|branch| *branch != branches[0]);
            self.alternatives.extend(branches);
        }
        let mut seen = std::collections::HashSet::new();
        required.retain(|name| seen.insert(name.clone()));
        required
    }

    fn describe_alternatives(&self) -> String {
        let sets: Vec<_> =
            self.alternatives.iter().map(|set| format!("({})", set.join(", "))).collect();
        format!("\n\nGive one of these sets of arguments: {}.", sets.join(" or "))
    }

    fn into_schema(self, original: &Value) -> Value {
        let mut schema = Map::new();
        for (keyword, value) in original.as_object().into_iter().flatten() {
            if keyword == "properties" {
                // Filled in below; this keeps their place.
                schema.insert(keyword.clone(), Value::Null);
            } else if keyword != "required" && !NOT_AT_ROOT.contains(&keyword.as_str()) {
                schema.insert(keyword.clone(), value.clone());
            }
        }
        schema.insert("type".into(), "object".into());
        schema.insert("properties".into(), self.properties.into());
        if !self.required.is_empty() {
            schema.insert("required".into(), self.required.into());
        }
        schema.into()
    }
}

fn has_references(schema: &Value) -> bool {
    match schema {
        Value::Object(members) => {
            members.contains_key("$ref") || members.values().any(has_references)
        }
        Value::Array(items) => items.iter().any(has_references),
        _ => false,
    }
}

/// What the `$ref` of `part` points to, if that is within `whole`.
fn referent<'a>(part: &Value, whole: &'a Value) -> Option<&'a Value> {
    whole.pointer(part["$ref"].as_str()?.strip_prefix('#')?)
}

/// Removes what older drafts of JSON Schema allowed, or no draft did, and adds what OpenAI insists on.
fn mend(schema: &mut Value, whole: &Value) {
    let resolves = referent(schema, whole).is_some();
    let Value::Object(members) = schema else {
        if !schema.is_boolean() {
            *schema = json!({});
        }
        return;
    };
    let is_type = |name: &Value| name.as_str().is_some_and(|name| TYPES.contains(&name));
    members.retain(|keyword, value| match (keyword.as_str(), &*value) {
        ("$ref", _) => resolves,
        ("type", Value::Array(names)) => !names.is_empty() && names.iter().all(is_type),
        ("type", name) => is_type(name),
        ("required" | "enum" | "examples" | "prefixItems", value) => value.is_array(),
        ("minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum", n) => n.is_number(),
        ("minLength" | "maxLength" | "minItems" | "maxItems", count) => count.is_u64(),
        ("minProperties" | "maxProperties", count) => count.is_u64(),
        ("multipleOf", n) => n.as_f64().is_some_and(|n| n > 0.0),
        ("uniqueItems", flag) => flag.is_boolean(),
        ("$id", id) => id.as_str().is_some_and(|id| !id.contains('#')),
        ("description" | "title" | "pattern" | "format", text) => text.is_string(),
        ("properties" | "patternProperties" | "$defs" | "definitions", map) => map.is_object(),
        (keyword, value) if COMBINATORS.contains(&keyword) => !list(value).is_empty(),
        _ => true,
    });
    if let Some(items) = members.get_mut("items").filter(|items| !list(items).is_empty()) {
        *items = json!({"anyOf": items.take()});
    }
    let kind = members.get("type").unwrap_or(&Value::Null);
    if kind == "array" || list(kind).iter().any(|name| name == "array") {
        members.entry("items").or_insert_with(|| json!({}));
    }
    for (keyword, value) in members {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(map)) => {
                for inner in map.values_mut() {
                    mend(inner, whole);
                }
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(branches)) => {
                for inner in branches {
                    mend(inner, whole);
                }
            }
            ("required" | "type", Value::Array(names)) => {
                let mut seen = std::collections::HashSet::new();
                names.retain(|name| name.as_str().is_some_and(|name| seen.insert(name.to_owned())));
            }
            ("items" | "additionalProperties" | "not" | "if" | "then" | "else", inner) => {
                mend(inner, whole);
            }
            _ => {}
        }
    }
}

#[test]
fn what_no_draft_allows_is_left_out_of_a_schema() {
    let mut schema = json!({
        "$id": "#/properties/a", "type": ["string", "string"], "required": ["a", "a"],
        "minLength": "1", "maxLength": null, "maxItems": -1, "minItems": 1,
    });
    mend(&mut schema, &Value::Null);
    assert_eq!(schema, json!({"type": ["string"], "required": ["a"], "minItems": 1}));
}
