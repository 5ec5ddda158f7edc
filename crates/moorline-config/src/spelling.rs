//! Suggests the name that a misspelt one stands for.

use unicode_normalization::UnicodeNormalization;

/// The `known` name that `typed` misspells: by its case, by one letter, or by the full-width letters that East Asian
/// keyboards type. `None` if it is itself known, or is like none.
///
/// ```
/// assert_eq!(moorline_config::meant_by("PreToolUSe", ["PreToolUse", "Stop"]), Some("PreToolUse"));
/// assert_eq!(moorline_config::meant_by("Notification", ["PreToolUse", "Stop"]), None);
/// ```
pub fn meant_by<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let plain = typed.nfkc().collect::<String>().to_lowercase();
    let slips = |name: &str| strsim::damerau_levenshtein(&plain, &name.to_lowercase());
    let nearest = known.into_iter().min_by_key(|&name| (name != typed, slips(name)))?;
    // Among very short names, one letter makes another word.
    (nearest != typed && slips(nearest) <= usize::from(nearest.len() > 3)).then_some(nearest)
}
