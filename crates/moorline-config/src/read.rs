//! Reads text, JSON and TOML files as people type them.

use std::{fs, io::ErrorKind, path::Path};

use jsonc_parser::ParseOptions;
use serde::de::DeserializeOwned;

use crate::ConfigError;

const MAX_BYTES: u64 = 16 << 20;

/// Reads a text file of up to 16 MiB, in UTF-8 or marked UTF-16, without its byte-order mark.
///
/// # Errors
/// If it is unreadable, is no regular file, is larger, or is in another encoding. A missing file is `None`.
pub fn read_text(path: impl AsRef<Path>) -> Result<Option<String>, ConfigError> {
    let path = path.as_ref();
    // Looked at before it is opened: opening a pipe would block.
    match fs::metadata(path) {
        Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(ConfigError::new(path, error)),
        Ok(file) if !file.is_file() => Err(ConfigError::new(path, "it is not a regular file")),
        Ok(file) if file.len() > MAX_BYTES => Err(ConfigError::new(path, "it is over 16 MiB")),
        Ok(_) => decode(path, &fs::read(path).map_err(|e| ConfigError::new(path, e))?).map(Some),
    }
}

fn decode(path: &Path, bytes: &[u8]) -> Result<String, ConfigError> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    tracing::debug!(?path, encoding = encoding.name(), "read a configuration file");
    if is_damaged {
        let message = format!("invalid {}; save the file as UTF-8", encoding.name());
        let place = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        return Err(ConfigError::new(path, message).at(&text, place));
    }
    Ok(text.into_owned())
}

/// Reads a JSON file as [`parse_json`] does. A missing or blank file is `None`.
///
/// # Errors
/// As [`read_text`] and [`parse_json`].
pub fn read_json<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<Option<T>, ConfigError> {
    read_text(&path)?.map_or(Ok(None), |text| parse_json(path, &text))
}

/// Reads a TOML file. A missing file is `None`.
///
/// # Errors
/// As [`read_text`] and [`parse_toml`].
pub fn read_toml<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<Option<T>, ConfigError> {
    read_text(&path)?.map(|text| parse_toml(path, &text)).transpose()
}

/// Parses JSON that may have comments, trailing commas, single quotes and bare keys.
/// `path` is only for the error.
///
/// # Errors
/// If the text is malformed or is no `T`. The error gives the place in the text.
pub fn parse_json<T: DeserializeOwned>(
    path: impl AsRef<Path>,
    text: &str,
) -> Result<T, ConfigError> {
    let text = text.trim_start_matches('\u{feff}');
    // A missing comma may as well be a misplaced quote, so it is not guessed at.
    let options = ParseOptions { allow_missing_commas: false, ..ParseOptions::default() };
    jsonc_parser::parse_to_serde_value(text, &options).map_err(|error| {
        let (message, start) = (error.kind().to_string(), error.range().start);
        let key = unknown_key(&message).and_then(|key| text.get(start..)?.find(&key));
        ConfigError::new(path.as_ref(), message).at(text, start + key.unwrap_or(0))
    })
}

/// The quoted key that an "unknown field" error names. The parser gives only the start of its object, which may be a
/// page away.
fn unknown_key(message: &str) -> Option<String> {
    let (key, _) = message.strip_prefix("unknown field `")?.split_once('`')?;
    Some(format!("\"{key}\""))
}

/// Parses TOML. `path` is only for the error.
///
/// # Errors
/// If the text is malformed or is no `T`. The error gives the place in the text.
pub fn parse_toml<T: DeserializeOwned>(
    path: impl AsRef<Path>,
    text: &str,
) -> Result<T, ConfigError> {
    let text = text.trim_start_matches('\u{feff}');
    toml::from_str(text).map_err(|error| {
        let whole = ConfigError::new(path.as_ref(), error.message().trim_end());
        match error.span() {
            Some(span) => whole.at(text, span.start),
            None => whole,
        }
    })
}
