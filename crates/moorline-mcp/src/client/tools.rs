//! Turns a server's tools and results into what a model is given.

use moorline_backend::{Image, ToolDefinition, ToolEffect, ToolOutput};
use rmcp::model::{CallToolResult, Tool};
use serde_json::{Value, json};

const MAX_NAME: usize = 64;
const MAX_DESCRIPTION: usize = 4096;

/// `mcp__SERVER__TOOL` where providers take that. Any other name is cut to fit and ends in a hash of
/// the original, so that it is the same in every process and differs from its neighbours.
fn offered_name(server: &str, tool: &str) -> String {
    let valid = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    let plain = format!("mcp__{server}__{tool}");
    if plain.len() <= MAX_NAME && plain.chars().all(valid) && !server.contains("__") {
        return plain;
    }
    let hash = crc32fast::hash(format!("{server}\0{tool}").as_bytes());
    let server: String = server.chars().take(20).collect();
    let name = format!("mcp__{server}__{tool}").replace(|c| !valid(c), "_");
    format!("{}_{hash:08x}", &name[..name.len().min(MAX_NAME - 9)])
}

pub(crate) fn definition(server: &str, tool: &Tool) -> ToolDefinition {
    let mut schema = (*tool.input_schema).clone();
    // Providers reject a schema that lacks either.
    schema.entry("type").or_insert(json!("object"));
    schema.entry("properties").or_insert(json!({}));
    let description = tool.description.as_deref().unwrap_or(&tool.name);
    let read_only = tool.annotations.as_ref().and_then(|hints| hints.read_only_hint) == Some(true);
    ToolDefinition::new(
        offered_name(server, &tool.name),
        &description[..description.floor_char_boundary(MAX_DESCRIPTION)],
        schema.into(),
        if read_only { ToolEffect::ReadOnly } else { ToolEffect::Mutating },
    )
}

pub(crate) fn output(result: &CallToolResult) -> ToolOutput {
    let blocks: Vec<_> = result.content.iter().map(|block| json!(block)).collect();
    let mut texts: Vec<_> = blocks.iter().map(block_text).collect();
    if let Some(structured) = &result.structured_content {
        // Servers are asked to repeat it as text. Many give a sentence instead.
        let repeats = |text: &String| {
            // The Python SDK wraps a plain value as `{"result": value}`.
            let is_wrapped = |value: Value| *structured == json!({"result": value});
            is_wrapped(text.as_str().into())
                || serde_json::from_str(text)
                    .is_ok_and(|value: Value| value == *structured || is_wrapped(value))
        };
        if !texts.iter().any(repeats) {
            texts.retain(|text| !text.is_empty());
            texts.push(structured.to_string());
        }
    }
    let mut output = ToolOutput::ok(texts.join("\n"));
    output.is_error = result.is_error == Some(true);
    output.images = blocks.iter().filter_map(block_image).collect();
    output
}

/// An image block, or an embedded resource that is an image.
fn block_image(block: &Value) -> Option<Image> {
    let (holder, key) =
        if block["type"] == "image" { (block, "data") } else { (&block["resource"], "blob") };
    let media_type = holder["mimeType"].as_str().filter(|name| name.starts_with("image/"))?;
    Some(Image::new(media_type, holder[key].as_str()?))
}

fn block_text(block: &Value) -> String {
    let field = |key: &str| block[key].as_str().or(block["resource"][key].as_str());
    field("text").map(Into::into).unwrap_or_else(|| {
        let about: Vec<_> = ["type", "mimeType", "uri"].into_iter().filter_map(field).collect();
        format!("[{}]", about.join(" "))
    })
}
