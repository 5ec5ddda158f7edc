//! Reads the `---` header of a Markdown file.

/// The header's lines and the body's; `None` if the header is never closed.
pub(super) fn split(text: &str) -> Option<(Vec<&str>, Vec<&str>)> {
    let mut lines: Vec<_> = text.trim_start().lines().map(str::trim_end).collect();
    if lines.first() != Some(&"---") {
        return Some((Vec::new(), lines));
    }
    let end = lines.iter().skip(1).position(|&line| line == "---")?;
    let body = lines.split_off(end + 2);
    Some((lines, body))
}

/// A top-level value on one line or several. Not a YAML parser: headers in the wild often hold
/// an unquoted colon, which one would reject.
pub(super) fn field(header: &[&str], key: &str) -> Option<String> {
    let mut lines = header.iter();
    let first =
        lines.find_map(|line| line.strip_prefix(key)?.trim_start().strip_prefix(':'))?.trim();
    let first = if first.len() <= 2 && first.starts_with(['>', '|']) { "" } else { first };
    let more = lines.take_while(|line| {
        line.is_empty() || line.starts_with([' ', '\t']) || line.starts_with("- ")
    });
    let words: Vec<_> =
        [&first].into_iter().chain(more).flat_map(|line| line.split_whitespace()).collect();
    let value = words.join(" ");
    let unquoted = ['"', '\''].into_iter().find_map(|q| value.strip_prefix(q)?.strip_suffix(q));
    Some(unquoted.unwrap_or(&value).to_owned()).filter(|value| !value.is_empty())
}
