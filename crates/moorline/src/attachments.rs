//! Prompts and attachments that come from files and pipes.

use std::io::Read;

use moorline_backend::UserMessage;
use moorline_engine::MAX_MESSAGE_BYTES;

use crate::Error;

/// The prompt or message that an argument gives: itself, or for `-` all of `stdin`.
///
/// # Errors
/// If `stdin` cannot be read, or is over [`MAX_MESSAGE_BYTES`].
pub fn argument_or_piped(argument: &str, stdin: impl Read) -> Result<String, Error> {
    match argument {
        "-" => Ok(text_of(&read_all("standard input", stdin)?)),
        text => Ok(text.to_owned()),
    }
}

/// Adds all of `content` to a message: as a picture if it is one, and else as text under this name.
///
/// # Errors
/// If it cannot be read, takes the message over [`MAX_MESSAGE_BYTES`], or is neither text nor a picture that providers take.
pub fn attach(
    mut message: UserMessage,
    name: &str,
    content: impl Read,
) -> Result<UserMessage, Error> {
    let bytes = read_all(name, content)?;
    let refuse =
        |why: &dyn std::fmt::Display| Error::Invalid(format!("cannot attach {name}: {why}"));
    if let Some(image) = moorline_workspace::picture_of(&bytes).map_err(|why| refuse(&why))? {
        message = message.with_image(image);
    } else {
        let text = text_of(&bytes);
        if text.contains('\0') || text.starts_with("%PDF-") {
            return Err(refuse(&"it is neither text nor a PNG, JPEG, GIF or WebP picture"));
        }
        let name = serde_json::json!(name);
        message.text += &format!("\n\n<attachment name={name}>\n{text}\n</attachment>");
    }
    if message.size_in_bytes() > MAX_MESSAGE_BYTES {
        return Err(refuse(&format_args!(
            "with it the message is over the limit of {MAX_MESSAGE_BYTES} bytes"
        )));
    }
    Ok(message)
}

fn read_all(name: &str, source: impl Read) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    source
        .take(MAX_MESSAGE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| Error::Invalid(format!("cannot read {name}: {error}")))?;
    if bytes.len() > MAX_MESSAGE_BYTES {
        return Err(Error::Invalid(format!(
            "{name} is over the limit of {MAX_MESSAGE_BYTES} bytes"
        )));
    }
    Ok(bytes)
}

/// A log or a diff may hold a stray byte, which is no reason to refuse it.
fn text_of(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.trim_end_matches(['\r', '\n']).to_owned()
}

#[test]
fn the_attachment_that_takes_a_message_over_the_limit_is_refused() {
    let half = "x".repeat(MAX_MESSAGE_BYTES / 2);
    let message = attach("look".into(), "first", half.as_bytes()).unwrap();
    let error = attach(message, "second", half.as_bytes()).unwrap_err().to_string();
    assert!(error.starts_with("cannot attach second: with it the message is over"), "{error}");
}
