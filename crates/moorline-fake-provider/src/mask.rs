//! Hides what differs between two honest runs of the same work.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

/// Each pattern with what stands for it, in the order in which they apply.
const MASKS: [(&str, &str); 11] = [
    (r"(?s)\s*<system-reminder>.*?</system-reminder>|</?untrusted_context>", ""),
    // Moorline adds this to a prompt for an agent that cannot take the schema by other means.
    (r"\s*End with a message that is only a JSON value matching this JSON Schema: .*", ""),
    // Moorline puts a space of no width before a prompt that an agent would take for a command.
    (r"(?m)[ \t\r]+$|\u{200b}", ""),
    // Codex's count of tokens grows with the paths in the output.
    (r"(?m)^(?:Chunk ID|Wall time|Original token count|Process Group PGID): .*\n?", ""),
    (r"\b[0-9a-f]{16}/[0-9a-f]{32}\b", "<task>"),
    (r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "<uuid>"),
    (r"\b\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)?", "<time>"),
    (r"\b(127\.0\.0\.1|localhost):\d+", "$1:<port>"),
    // Two names at least, so that a command such as `/review` stays.
    (r#"(?m)(^|[\s"'`=(\[<,]|\\n|file://)(?:/[\w.@+~%-]*[\w@+~%-]){2,}/?"#, "$1<path>"),
    (r"\b(?:\d+[hm] ?)*\d+(?:\.\d+)? ?(?:[nuµm]?s|secs?|(?:milli)?seconds?)\b", "<duration>"),
    (r#"(?i)\b(p?pids?|pgid|session id)(["':= ]+)\d+"#, "$1$2<pid>"),
];

static COMPILED: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    MASKS.iter().filter_map(|(pattern, mask)| Some((Regex::new(pattern).ok()?, *mask))).collect()
});

pub(crate) fn mask(text: &str) -> String {
    let mut text = text.to_owned();
    for (pattern, mask) in COMPILED.iter() {
        if let Cow::Owned(masked) = pattern.replace_all(&text, *mask) {
            text = masked;
        }
    }
    text.trim().into()
}

#[test]
fn every_pattern_compiles() {
    assert_eq!(COMPILED.len(), MASKS.len());
}
