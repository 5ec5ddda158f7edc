//! Guesses at the files that a command line is about. A wrong guess costs a hint or a check, and allows nothing.

/// The programs that models read files with.
const READERS: [&str; 9] = ["awk", "bat", "cat", "grep", "head", "nl", "rg", "sed", "tail"];

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || "'\"<>|&;()=".contains(c)).filter(|w| !w.is_empty())
}

/// The words that look like paths into a folder.
pub(crate) fn paths(command: &str) -> impl Iterator<Item = &str> {
    words(command).filter(|word| word.contains('/'))
}

/// The words that may name files whose text the command prints.
pub(crate) fn files_shown(command: &str) -> impl Iterator<Item = &str> {
    let only_reads = |part: &&str| {
        words(part).next().is_some_and(|program| READERS.contains(&program))
            && !part.replace("2>", "").contains('>')
            && !part.trim_start().starts_with("sed -i")
    };
    let readers = command.split(['|', '&', ';', '\n']).filter(only_reads);
    readers.flat_map(|part| words(part).skip(1)).filter(|word| !word.starts_with('-'))
}
