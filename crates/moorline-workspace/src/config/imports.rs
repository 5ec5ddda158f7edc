//! Finds the `@path` words with which one file of instructions takes in another.

use pulldown_cmark::{Event, Parser, Tag};

/// The paths that `text` names outside its code. A space in one is written `\ `.
pub(super) fn named_in(text: &str) -> Vec<String> {
    if !text.contains('@') {
        return Vec::new();
    }
    let is_code =
        |event: &Event<'_>| matches!(event, Event::Code(_) | Event::Start(Tag::CodeBlock(_)));
    let events = Parser::new(text).into_offset_iter();
    let code: Vec<_> = events.filter(|(event, _)| is_code(event)).map(|(_, range)| range).collect();
    let mut paths = Vec::new();
    for (at, _) in text.match_indices('@') {
        // In the middle of a word it is an address.
        let starts_word =
            text[..at].chars().next_back().is_none_or(|c| c.is_whitespace() || "(*".contains(c));
        if starts_word && !code.iter().any(|range| range.contains(&at)) {
            let rest = &text[at + 1..];
            let ends_word = |&(end, c): &(usize, char)| {
                c == '#' || (c.is_whitespace() && !rest[..end].ends_with('\\'))
            };
            let word = rest.char_indices().find(ends_word).map_or(rest, |(end, _)| &rest[..end]);
            let path = word.trim_end_matches(|c| ".,;:!?)*".contains(c));
            if !path.is_empty() {
                paths.push(path.replace("\\ ", " "));
            }
        }
    }
    paths
}

#[test]
fn code_and_addresses_import_nothing() {
    let text = "@a.md and (@docs/b_c.md), see @~/d.md#top.\nme@example.com `@no.md` @\n\n```\n@no.md\n```\n- **@e.md**";
    assert_eq!(named_in(text), ["a.md", "docs/b_c.md", "~/d.md", "e.md"]);
    assert_eq!(named_in(r"@my\ file.md now"), ["my file.md"]);
}
