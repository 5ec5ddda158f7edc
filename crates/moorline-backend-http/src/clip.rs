//! Shortens long text for a model or a message.

use std::borrow::Cow;

/// Text of about `limit` bytes at most, with its middle left out.
pub(crate) fn clip(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let head = &text[..text.floor_char_boundary(limit / 2)];
    let tail = &text[text.ceil_char_boundary(text.len() - limit / 2)..];
    format!("{head} [...] {tail}").into()
}
