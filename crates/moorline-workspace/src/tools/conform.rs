//! Fits a model's arguments to a tool's schema.
//!
//! What can mean only one thing is accepted. Anything else is refused by name: a tool that dropped an
//! argument would do something other than what was meant, and report success.

use moorline_backend::ToolDefinition;
use serde_json::{Map, Value, json};

/// Other agents' names for our arguments. Each counts only for a tool that has ours and lacks theirs.
const ALIASES: &[(&[&str], &str)] = &[
    (&["file_path", "filePath", "filename", "file"], "path"),
    (&["old_string", "old_str", "old_text", "oldText"], "old"),
    (&["new_string", "new_str", "new_text", "newText"], "new"),
    (&["all", "replaceAll"], "replace_all"),
    (&["contents", "file_text"], "content"),
    (&["cmd"], "command"),
    (&["run_in_background"], "background"),
    (&["task_id"], "task_ids"),
    (&["pattern"], "query"),
    (&["query"], "pattern"),
    (&["skill"], "name"),
];

/// Words for the reader, which ask nothing of the tool.
const REMARKS: [&str; 3] = ["description", "explanation", "justification"];

/// What to send in the place of an argument, to a tool that has the one named second.
const ADVICE: &[(&[&str], &str, &str)] = &[
    (
        &["workdir", "cwd", "dir", "directory", "path"],
        "command",
        "begin `command` with `cd FOLDER &&`",
    ),
    (&["timeout", "timeout_ms"], "timeout_s", "give `timeout_s`, in seconds"),
    (&["env"], "command", "set the variables in `command`"),
];

/// With any of these, an object may have members that `properties` does not list.
const OPEN_ENDED: [&str; 9] = [
    "if",
    "dependentSchemas",
    "dependencies",
    "patternProperties",
    "unevaluatedProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
];

pub(super) fn require_object(tool: &str, arguments: &Value) -> Result<(), String> {
    match arguments {
        Value::Object(_) | Value::Null => Ok(()),
        other => Err(format!(
            "the arguments of `{tool}` are not a JSON object: {:.200}",
            other.to_string()
        )),
    }
}

/// The arguments, fitted to the tool's schema. For an MCP tool only unknown names are refused, since only its server
/// knows the rest of its schema.
pub(super) fn arguments(
    tool: &ToolDefinition,
    arguments: Value,
    is_builtin: bool,
) -> Result<Value, String> {
    let mut arguments = match arguments {
        Value::Null => json!({}),
        Value::String(text) => serde_json::from_str(&text).unwrap_or(Value::String(text)),
        other => other,
    };
    require_object(&tool.name, &arguments)?;
    if is_builtin
        && tool.name == "files"
        && arguments.get("operations").is_none()
        && arguments.get("op").is_some()
    {
        arguments = json!({"operations": [arguments]});
    }
    let fitted = Fitter { is_builtin }.value(&tool.parameters, arguments, "");
    fitted.map_err(|why| format!("bad arguments for `{}`, so it did not run: {why}", tool.name))
}

struct Fitter {
    is_builtin: bool,
}

impl Fitter {
    /// `at` names the value, as in `operations[0].path`.
    fn value(&self, schema: &Value, value: Value, at: &str) -> Result<Value, String> {
        let Some(wanted) = schema["type"].as_str() else { return Ok(value) };
        let value = match (wanted, convert(wanted, value)) {
            ("object", Value::Object(members)) => return self.object(schema, members, at),
            ("array", Value::Array(items)) => {
                let fit =
                    |(index, item)| self.value(&schema["items"], item, &format!("{at}[{index}]"));
                return items.into_iter().enumerate().map(fit).collect();
            }
            (_, value) if !self.is_builtin => return Ok(value),
            (_, value) => value,
        };
        let (fits, must_be) = match wanted {
            "string" => (value.is_string(), "a string"),
            "boolean" => (value.is_boolean(), "true or false"),
            "number" => (value.is_number(), "a number"),
            "integer" => (value.is_u64(), "a whole number, not below 0"),
            "array" => (false, "a JSON array"),
            _ => (false, "a JSON object"),
        };
        if !fits {
            return Err(format!("`{at}` must be {must_be}, not {:.100}", value.to_string()));
        }
        let Some(choices) = schema["enum"].as_array() else { return Ok(value) };
        let spelling = |value: &Value| value.to_string().to_lowercase().replace('_', "-");
        let choice = choices.iter().find(|choice| spelling(choice) == spelling(&value));
        choice.cloned().ok_or_else(|| {
            format!("`{at}` must be one of {}, not {:.100}", schema["enum"], value.to_string())
        })
    }

    fn object(&self, schema: &Value, given: Map<String, Value>, at: &str) -> Result<Value, String> {
        let Some(properties) = schema["properties"].as_object() else { return Ok(given.into()) };
        let is_closed = match &schema["additionalProperties"] {
            Value::Null => {
                !properties.is_empty() && OPEN_ENDED.iter().all(|key| schema.get(key).is_none())
            }
            more => *more == false && schema.get("patternProperties").is_none(),
        };
        let path =
            |name: &str| if at.is_empty() { name.to_owned() } else { format!("{at}.{name}") };
        let is_required = |name: &str| {
            schema["required"].as_array().is_some_and(|names| names.iter().any(|n| n == name))
        };
        let mut members = Map::new();
        for (name, value) in given {
            let ours = self.our_name(properties, &name);
            // Models fill in what they mean to leave out.
            let says_nothing = value.is_null() || value == "";
            let value = match properties.get(ours) {
                Some(_) if value.is_null() && self.is_builtin => continue,
                Some(property)
                    if value == ""
                        && self.is_builtin
                        && (property["type"] != "string" || property["enum"].is_array()) =>
                {
                    continue;
                }
                Some(property) => self.value(property, value, &path(ours))?,
                None if !is_closed || is_required(ours) => value,
                None if says_nothing || (self.is_builtin && REMARKS.contains(&ours)) => continue,
                None => return Err(self.unknown(&path(ours), ours, properties)),
            };
            if members.get(ours).is_some_and(|earlier| *earlier != value) {
                return Err(format!("`{}` is given twice, under two names", path(ours)));
            }
            members.insert(ours.to_owned(), value);
        }
        let mut required =
            schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        match required.find(|name| self.is_builtin && !members.contains_key(*name)) {
            Some(name) => Err(format!("missing field `{}`", path(name))),
            None => Ok(members.into()),
        }
    }

    fn our_name<'a>(&self, properties: &Map<String, Value>, name: &'a str) -> &'a str {
        let stands_for = |(theirs, ours): &&(&[&str], &str)| {
            theirs.contains(&name) && properties.contains_key(*ours)
        };
        match ALIASES.iter().find(stands_for) {
            Some((_, ours)) if self.is_builtin && !properties.contains_key(name) => ours,
            _ => name,
        }
    }

    fn unknown(&self, path: &str, name: &str, properties: &Map<String, Value>) -> String {
        let applies = |(theirs, ours, _): &&(&[&str], &str, &str)| {
            theirs.contains(&name) && properties.contains_key(*ours)
        };
        match ADVICE.iter().find(applies) {
            Some((.., advice)) if self.is_builtin => {
                format!("there is no argument `{path}`; {advice}")
            }
            _ => format!(
                "there is no argument `{path}`; it takes only {}",
                json!(Vec::from_iter(properties.keys()))
            ),
        }
    }
}

/// The value as the `wanted` type, if it can be read as that in one way only; else as it is.
fn convert(wanted: &str, value: Value) -> Value {
    match (wanted, value) {
        ("string", Value::Number(number)) if !number.is_f64() => number.to_string().into(),
        ("integer", Value::Number(number)) => match number.as_f64() {
            Some(float) if number.is_f64() && float.fract() == 0.0 && float.abs() < 1e15 => {
                (float as i64).into()
            }
            _ => number.into(),
        },
        ("boolean", Value::String(text)) => {
            text.trim().to_lowercase().parse().map_or(text.into(), Value::Bool)
        }
        ("integer" | "number" | "object", Value::String(text)) => match serde_json::from_str(&text)
        {
            Ok(inner @ (Value::Number(_) | Value::Object(_))) => convert(wanted, inner),
            _ => text.into(),
        },
        ("array", Value::String(text)) if text.trim_start().starts_with('[') => {
            serde_json::from_str(&text).unwrap_or(text.into())
        }
        // One text may as well be a list in some other notation.
        ("array", Value::String(text))
            if text.contains([',', ' ', '\n']) && !text.starts_with('{') =>
        {
            text.into()
        }
        ("array", item @ (Value::String(_) | Value::Object(_))) => json!([item]),
        (_, value) => value,
    }
}

#[test]
fn a_server_gets_the_arguments_that_its_schema_names_outside_its_properties() {
    let (properties, given) = (json!({"a": {}}), json!({"a": 1, "b": 2}));
    let conform = |schema| {
        arguments(
            &ToolDefinition::new("t", "", schema, moorline_backend::ToolEffect::Mutating),
            given.clone(),
            false,
        )
    };
    assert!(conform(json!({"type": "object", "properties": properties})).is_err());
    for schema in [
        json!({"type": "object", "properties": properties, "required": ["b"]}),
        json!({"type": "object", "properties": properties, "if": {}, "then": {"properties": {"b": {}}}}),
    ] {
        assert_eq!(conform(schema).unwrap(), given);
    }
}
