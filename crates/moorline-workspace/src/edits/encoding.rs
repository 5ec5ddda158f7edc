//! Keeps a file in the one encoding that it has. Only a byte-order mark says which; nothing is guessed.

use encoding_rs::{Encoding, UTF_8, UTF_16BE};

use super::text;

const BOM: &str = "\u{feff}";
const HOW_ELSE: &str = "keep to ASCII, or convert the file with `iconv` first";

/// The bytes of a file that held `file` and is to hold `content`.
pub(super) fn write(file: &[u8], content: &str) -> Result<Vec<u8>, String> {
    let (old, encoding, is_damaged) = UTF_8.decode(file);
    if is_damaged && encoding == UTF_8 && !content.is_ascii() {
        return Err(format!(
            "it is not UTF-8, so other characters cannot be written in its encoding; {HOW_ELSE}"
        ));
    }
    if encoding != UTF_8 && old.starts_with('\0') {
        return Err("it is UTF-32, which cannot be written; convert it with `iconv` first".into());
    }
    let content = text::with_line_ends_of(old.as_bytes(), content);
    let is_marked = Encoding::for_bom(file).is_some();
    Ok(if is_marked { marked(&content, encoding) } else { content.into() })
}

/// The file after the replacement, and how many places it changed.
pub(super) fn replace(
    file: &[u8],
    old: &str,
    new: &str,
    all: bool,
) -> Result<(Vec<u8>, usize), String> {
    let (decoded, encoding, is_damaged) = UTF_8.decode(file);
    if decoded.contains('\0') {
        return Err("it is binary, or UTF-16 with no byte-order mark".into());
    }
    if encoding != UTF_8 {
        if is_damaged {
            return Err(format!(
                "it is not valid {}, so it cannot be edited faithfully",
                encoding.name()
            ));
        }
        let places = text::find(decoded.as_bytes(), old, all)?;
        let edited = text::splice(decoded.as_bytes(), &places, old, new);
        return Ok((marked(&String::from_utf8_lossy(&edited), encoding), places.len()));
    }
    let places = text::find(file, old, all).map_err(|why| match is_damaged && !old.is_ascii() {
        true => format!("it is not UTF-8, so `old` can match only its ASCII parts; {HOW_ELSE}"),
        false => why,
    })?;
    // In Shift JIS, GBK and Big5 the second byte of a character may look like a letter.
    let may_split = |at: usize| {
        file[at] >= b'@'
            && file[..at].last().is_some_and(|byte| !byte.is_ascii())
            && &file[..at] != BOM.as_bytes()
    };
    if is_damaged && places.iter().any(|place| may_split(place.start)) {
        return Err(
            "it is not UTF-8, and `old` may begin inside a character; begin it elsewhere".into()
        );
    }
    if is_damaged && !new.is_ascii() {
        return Err(format!(
            "it is not UTF-8, so `new` would leave it in two encodings; {HOW_ELSE}"
        ));
    }
    Ok((text::splice(file, &places, old, new), places.len()))
}

/// With one byte-order mark. `encoding_rs` writes no UTF-16.
fn marked(text: &str, encoding: &'static Encoding) -> Vec<u8> {
    let text = [BOM, text.trim_start_matches(BOM)].concat();
    if encoding == UTF_8 {
        return text.into();
    }
    let bytes = if encoding == UTF_16BE { u16::to_be_bytes } else { u16::to_le_bytes };
    text.encode_utf16().flat_map(bytes).collect()
}
