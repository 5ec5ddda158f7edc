//! Content blocks, from the editor and for it.

use agent_client_protocol_schema::v1::{ContentBlock, EmbeddedResourceResource, Error};
use base64::{Engine, engine::general_purpose::STANDARD};
use moorline_backend::{Image, UserMessage};
use serde_json::{Value, json};

use super::errors::invalid_params;

/// A link stands where it was in the text. What is embedded is named there too, and follows the text.
pub(super) fn message(blocks: Vec<ContentBlock>) -> Result<UserMessage, Error> {
    let (mut message, mut embedded) = (UserMessage::default(), String::new());
    for block in blocks {
        match block {
            ContentBlock::Text(it) => append(&mut message.text, &it.text),
            ContentBlock::Image(it) => message.images.push(picture(&it.mime_type, it.data)?),
            ContentBlock::ResourceLink(it) => {
                append(&mut message.text, &format!("[{}]({})", it.name, place(&it.uri)));
            }
            ContentBlock::Resource(it) => match it.resource {
                EmbeddedResourceResource::TextResourceContents(it) => {
                    let place = place(&it.uri);
                    append(&mut message.text, &place);
                    embedded += &format!("\n\n{place}:\n{}", fenced("", &it.text));
                }
                EmbeddedResourceResource::BlobResourceContents(it) => {
                    let media_type = it.mime_type.as_deref().unwrap_or("of no known type");
                    message.images.push(picture(media_type, it.blob)?);
                }
                _ => return Err(invalid_params("a resource must be text or a picture")),
            },
            _ => return Err(invalid_params("a prompt may hold text, pictures and resources")),
        }
    }
    message.text += &embedded;
    Ok(message)
}

/// Some editors cut a sentence into blocks at each mention, and others send a block a paragraph.
fn append(text: &mut String, more: &str) {
    let is_word = |end: Option<char>| end.is_some_and(|c| !c.is_whitespace());
    let is_punctuation = more.starts_with([',', '.', ';', ':', '?', '!', ')']);
    if is_word(text.chars().next_back()) && is_word(more.chars().next()) && !is_punctuation {
        text.push('\n');
    }
    text.push_str(more);
}

/// A file is named by its path, which is what the agent's tools take. A fragment says which lines are meant.
fn place(uri: &str) -> String {
    let as_path = || {
        let url = url::Url::parse(uri).ok().filter(|url| url.scheme() == "file")?;
        let lines = url.fragment().map(|lines| format!("#{lines}")).unwrap_or_default();
        Some(format!("{}{lines}", url.to_file_path().ok()?.to_str()?))
    };
    as_path().unwrap_or_else(|| uri.into())
}

fn picture(media_type: &str, base64: String) -> Result<Image, Error> {
    let bytes = STANDARD.decode(base64.replace(char::is_whitespace, ""));
    let bytes =
        bytes.map_err(|error| invalid_params(format!("an attachment is not base64: {error}")))?;
    moorline::workspace::picture_of(&bytes).map_err(invalid_params)?.ok_or_else(|| {
        invalid_params(format!(
            "an attachment that is {media_type} is no PNG, JPEG, GIF or WebP picture"
        ))
    })
}

pub(super) fn text(text: impl Into<String>) -> Value {
    json!({"type": "text", "text": text.into()})
}

pub(super) fn image(image: &Image) -> Value {
    json!({"type": "image", "mimeType": image.media_type, "data": image.base64})
}

/// Editors render Markdown, so this keeps text as it is, whatever it holds.
pub(super) fn fenced(language: &str, text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}{language}\n{}\n{fence}", text.strip_suffix('\n').unwrap_or(text))
}

/// A notice, set apart from what the agent says.
pub(super) fn quoted(notice: &str) -> String {
    format!("> Moorline: {}", notice.trim().replace('\n', "\n> "))
}

/// At most about `limit` bytes from the end, where a test's verdict is.
pub(super) fn end_of(text: &str, limit: usize) -> String {
    match text.ceil_char_boundary(text.len().saturating_sub(limit)) {
        0 => text.into(),
        start => format!("[{start} bytes left out]\n{}", &text[start..]),
    }
}
