//! Bounds the memory that a client's JSON takes once it is parsed.

/// Parsed, a small object takes a hundred times its text, so a limit on the text's size is not enough.
const MAX_CONTAINERS: usize = 100_000;
const MAX_VALUES: usize = 500_000;

/// JSON that has too many parts to be parsed.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("over the limit of {MAX_VALUES} JSON values, or of {MAX_CONTAINERS} objects and arrays")]
#[non_exhaustive]
pub struct TooIntricate;

/// Counts the parts of a JSON text without parsing it. Whether it is JSON at all is for the parser to say.
///
/// # Errors
/// If it has over 500,000 values, or over 100,000 objects and arrays.
pub fn check_intricacy(json: &[u8]) -> Result<(), TooIntricate> {
    let (mut containers, mut commas, mut in_string) = (0, 0, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => _ = bytes.next(),
            (false, b'{' | b'[') => containers += 1,
            (false, b',') => commas += 1,
            _ => {}
        }
    }
    if containers > MAX_CONTAINERS || containers + commas > MAX_VALUES {
        Err(TooIntricate)
    } else {
        Ok(())
    }
}
