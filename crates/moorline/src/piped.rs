use std::io::Read;

use moorline_engine::MAX_MESSAGE_BYTES;

use crate::Error;

/// The prompt or message that an argument gives: itself, or for `-` all of `stdin`. Fails if that cannot be read or is
/// over [`MAX_MESSAGE_BYTES`].
pub fn argument_or_piped(argument: &str, stdin: impl Read) -> Result<String, Error> {
    if argument != "-" {
        return Ok(argument.to_owned());
    }
    let mut bytes = Vec::new();
    stdin
        .take(MAX_MESSAGE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| Error::Invalid(format!("cannot read standard input: {error}")))?;
    if bytes.len() > MAX_MESSAGE_BYTES {
        return Err(Error::Invalid(format!(
            "standard input is over the limit of {MAX_MESSAGE_BYTES} bytes"
        )));
    }
    // A piped log or diff may hold a stray byte, which is no reason to refuse it.
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
}
