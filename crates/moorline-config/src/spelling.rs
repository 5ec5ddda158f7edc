//! Suggests the name that a misspelt one stands for.

use unicode_normalization::UnicodeNormalization;

/// The `known` name that `typed` misspells: by its case, by one letter, or by [look-alikes](ascii_form) of its letters.
/// `None` if it is itself known, or is like none.
///
/// ```
/// assert_eq!(moorline_config::meant_by("PreToolUSe", ["PreToolUse", "Stop"]), Some("PreToolUse"));
/// assert_eq!(moorline_config::meant_by("Notification", ["PreToolUse", "Stop"]), None);
/// ```
pub fn meant_by<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let plain = ascii_form(typed).as_deref().unwrap_or(typed).to_lowercase();
    let slips = |name: &str| strsim::damerau_levenshtein(&plain, &name.to_lowercase());
    let nearest = known.into_iter().min_by_key(|&name| (name != typed, slips(name)))?;
    // Among very short names, one letter makes another word.
    (nearest != typed && slips(nearest) <= usize::from(nearest.len() > 3)).then_some(nearest)
}

/// The ASCII text that `typed` only looks like, as with the full-width characters that East Asian keyboards type.
///
/// ```
/// assert_eq!(moorline_config::ascii_form("Edit｜Ｂａｓｈ").as_deref(), Some("Edit|Bash"));
/// assert_eq!(moorline_config::ascii_form("Bash"), None);
/// assert_eq!(moorline_config::ascii_form("Zoë"), None);
/// ```
pub fn ascii_form(typed: &str) -> Option<String> {
    Some(typed.nfkc().collect::<String>()).filter(|plain| plain.is_ascii() && plain != typed)
}
