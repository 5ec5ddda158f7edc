//! Finds the words of common commands, such as `cat` and `rm`, that name files. Some agents read and edit with nothing
//! else.

use crate::wrappers::program;

#[rustfmt::skip]
const READERS: &[&str] = &[
    ".", "base64", "bat", "cat", "cmp", "cut", "diff", "head", "hexdump", "less", "more", "nl", "od", "paste", "rev",
    "sort", "source", "strings", "tac", "tail", "uniq", "wc", "xxd",
];
/// Their first operand is a pattern or a program.
const FILTERS: &[&str] = &["awk", "egrep", "fgrep", "grep", "jq", "rg", "sed"];
const WRITERS: &[&str] =
    &["mkdir", "mv", "rm", "rmdir", "shred", "tee", "touch", "truncate", "unlink"];

/// The files that a command reads, and those that it changes.
pub(crate) fn files_of(words: &[String]) -> (Vec<&str>, Vec<&str>) {
    let (options, mut operands): (Vec<_>, Vec<_>) =
        words.iter().skip(1).map(String::as_str).partition(|word| word.starts_with('-'));
    match program(words) {
        name if READERS.contains(&name) => (operands, Vec::new()),
        name if WRITERS.contains(&name) => (Vec::new(), operands),
        name if FILTERS.contains(&name) => {
            let is_in_place =
                |option: &&str| option.starts_with("-i") || option.starts_with("--in-place");
            let files = operands.into_iter().skip(1).collect();
            if name == "sed" && options.iter().any(is_in_place) {
                (Vec::new(), files)
            } else {
                (files, Vec::new())
            }
        }
        "git" if matches!(operands.first(), Some(&("mv" | "rm"))) => {
            (Vec::new(), operands.split_off(1))
        }
        "git" if matches!(operands.first(), Some(&("diff" | "show" | "blame"))) => {
            (operands.split_off(1), Vec::new())
        }
        "find" if options.contains(&"-delete") => (
            Vec::new(),
            words[1..]
                .iter()
                .map(String::as_str)
                .take_while(|word| !word.starts_with('-'))
                .collect(),
        ),
        "perl"
            if options
                .iter()
                .any(|option| ["-i", "-pi"].iter().any(|it| option.starts_with(it))) =>
        {
            (Vec::new(), operands.into_iter().skip(1).collect())
        }
        "cp" => {
            let target = operands.pop();
            (operands, Vec::from_iter(target))
        }
        _ => (Vec::new(), Vec::new()),
    }
}
