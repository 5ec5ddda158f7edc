//! A client's message, in either version's shape, as what the model is given.

use base64::{
    Engine as _, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig, general_purpose::STANDARD},
};
use moorline_backend::{Image, UserMessage};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::error::RpcError;
use crate::{service::ServerNote, uploads::Upload};

const MAX_ID_BYTES: usize = 1024;
const MAX_PARTS: usize = 256;
/// Past this, the model is given the start of a text file and reads the rest with its tools.
const MAX_INLINE_TEXT_BYTES: usize = 256 << 10;
/// What providers take, less the growth of base64.
const MAX_INLINE_IMAGE_BYTES: usize = 3_750_000;
/// Keeps the message under the engine's limit.
const MAX_INLINE_TOTAL_BYTES: usize = 6 << 20;
const ANY_PADDING: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Message {
    #[serde(alias = "message_id")]
    pub(super) message_id: String,
    #[serde(alias = "context_id")]
    context_id: Option<String>,
    #[serde(alias = "task_id")]
    task_id: Option<String>,
    role: Value,
    pub(super) parts: Vec<Value>,
}

/// 0.3 nests a file's members under `file`, by other names.
#[derive(Deserialize)]
struct Part {
    text: Option<String>,
    /// It may be large, so it is used where it is and not copied.
    data: Option<IgnoredAny>,
    #[serde(alias = "bytes")]
    raw: Option<String>,
    #[serde(alias = "uri")]
    url: Option<String>,
    #[serde(alias = "name")]
    filename: Option<String>,
}

#[derive(Default)]
pub(super) struct Content {
    pub(super) message: UserMessage,
    pub(super) uploads: Vec<Upload>,
    pub(super) notices: Vec<String>,
    inline_bytes: usize,
}

impl Message {
    pub(super) fn context(&self) -> Option<&str> {
        self.context_id.as_deref().filter(|id| !id.is_empty())
    }

    pub(super) fn task(&self) -> Option<&str> {
        self.task_id.as_deref().filter(|id| !id.is_empty())
    }

    pub(super) fn content(&self) -> Result<Content, RpcError> {
        if !(self.role == "user" || self.role == "ROLE_USER" || self.role == 1) {
            return Err(RpcError::invalid("message.role must be the user's"));
        }
        if self.message_id.is_empty()
            || self.message_id.len().max(self.context().map_or(0, str::len)) > MAX_ID_BYTES
        {
            return Err(RpcError::invalid(format!(
                "messageId and contextId must have 1 to {MAX_ID_BYTES} bytes"
            )));
        }
        if !(1..=MAX_PARTS).contains(&self.parts.len()) {
            return Err(RpcError::invalid(format!(
                "message.parts must have 1 to {MAX_PARTS} parts"
            )));
        }
        let mut content = Content::default();
        for (index, part) in self.parts.iter().enumerate() {
            let members = part.get("file").unwrap_or(part);
            Part::deserialize(members)
                .map_err(|error| error.to_string())
                .and_then(|part| content.add(part, &members["data"]))
                .map_err(|why| RpcError::invalid(format!("message.parts[{index}]: {why}")))?;
        }
        Ok(content)
    }
}

impl Content {
    pub(super) fn note(&self, message: &Message) -> ServerNote {
        ServerNote {
            message_id: message.message_id.clone(),
            files: self.uploads.iter().map(|upload| upload.path.clone()).collect(),
            notices: self.notices.clone(),
            ..ServerNote::default()
        }
    }

    fn add(&mut self, part: Part, data: &Value) -> Result<(), String> {
        let name = part.filename.filter(|name| !name.is_empty()).unwrap_or("file".into());
        let section = match (part.text, part.raw, part.url, part.data) {
            (Some(text), ..) => text,
            (_, Some(raw), ..) => self.add_file(&name, decode(&raw)?),
            (_, _, Some(url), _) => {
                self.notices.push(format!(
                    "The file at {url} was not fetched: this agent takes only inline files."
                ));
                format!(
                    "The user linked a file named {name:?} at {url:?}. It was not fetched, so you have not seen it."
                )
            }
            (.., Some(IgnoredAny)) => data.to_string(),
            _ => return Err("it has no text, file or data".into()),
        };
        if !self.message.text.is_empty() {
            self.message.text.push_str("\n\n");
        }
        self.message.text.push_str(&section);
        Ok(())
    }

    /// Goes by the bytes, since clients' media types are often missing or wrong.
    fn add_file(&mut self, name: &str, bytes: Vec<u8>) -> String {
        let upload = Upload::new(name, bytes);
        let (bytes, room) =
            (&upload.bytes, MAX_INLINE_TOTAL_BYTES.saturating_sub(self.inline_bytes));
        let mut section = format!(
            "The user attached a file named {name:?} ({} bytes), saved at {}.",
            bytes.len(),
            upload.path
        );
        if bytes.is_empty() {
            section += " It is empty.";
        } else if let Some(media_type) =
            image_type(bytes).filter(|_| bytes.len() <= MAX_INLINE_IMAGE_BYTES.min(room))
        {
            self.inline_bytes += bytes.len();
            self.message.images.push(Image::new(media_type, STANDARD.encode(bytes)));
        } else if let Some(text) = as_text(bytes) {
            let shown = &text[..text.floor_char_boundary(MAX_INLINE_TEXT_BYTES.min(room))];
            self.inline_bytes += shown.len();
            let how_much = if shown.len() < text.len() { "It begins" } else { "Its content" };
            section += &format!(" {how_much}:\n<file>\n{shown}\n</file>");
        }
        self.uploads.push(upload);
        section
    }
}

/// Protobuf's JSON allows either alphabet, and mail libraries wrap lines.
fn decode(base64: &str) -> Result<Vec<u8>, String> {
    let standard = base64.replace(char::is_whitespace, "").replace('-', "+").replace('_', "/");
    ANY_PADDING.decode(standard).map_err(|error| format!("its bytes are not base64: {error}"))
}

fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

/// UTF-8, UTF-16 with a byte-order mark, or a legacy encoding that is mostly ASCII.
fn as_text(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    (!text.contains('\0') && text.matches('\u{fffd}').count() * 5 <= bytes.len()).then_some(text)
}
