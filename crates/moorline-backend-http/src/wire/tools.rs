//! Writes a request's list of tools. Their schemas are most of a short request, so they go straight to text, and are not
//! copied into the request's other members first.

use moorline_backend::ToolDefinition;
use serde_json::Value;

use crate::provider::Wire;

/// A JSON array, or `None` if there are no tools.
pub(super) fn encode(wire: Wire, tools: &[ToolDefinition]) -> Option<String> {
    let entries: Vec<_> = tools.iter().map(|tool| entry(wire, tool)).collect();
    (!entries.is_empty()).then(|| format!("[{}]", entries.join(",")))
}

fn entry(wire: Wire, tool: &ToolDefinition) -> String {
    let (name, description) = (Value::from(&*tool.name), Value::from(&*tool.description));
    let (about, schema) =
        (format!(r#""name":{name},"description":{description}"#), &tool.parameters);
    match wire {
        Wire::Chat => {
            format!(r#"{{"type":"function","function":{{{about},"parameters":{schema}}}}}"#)
        }
        // Strict mode would make every optional argument required.
        Wire::Responses | Wire::Codex => {
            format!(r#"{{"type":"function",{about},"parameters":{schema},"strict":false}}"#)
        }
        Wire::Anthropic => format!(r#"{{{about},"input_schema":{schema}}}"#),
    }
}

#[test]
fn a_description_stays_text_on_every_wire() {
    let description = "says \"}, \\ and\nmore";
    let effect = moorline_backend::ToolEffect::ReadOnly;
    let tools = ["a", "b"]
        .map(|name| ToolDefinition::new(name, description, serde_json::json!({}), effect));
    for (wire, place) in [
        (Wire::Chat, "/1/function/description"),
        (Wire::Responses, "/1/description"),
        (Wire::Anthropic, "/1/description"),
    ] {
        let list: Value = serde_json::from_str(&encode(wire, &tools).unwrap()).unwrap();
        assert_eq!(list.pointer(place).unwrap(), description);
    }
}
