//! Writing to the two streams. Colour follows the terminal and `NO_COLOR`, and a closed pipe is never a panic.

use std::{
    borrow::Cow,
    fmt::Display,
    io::{self, IsTerminal, Write},
    os::fd::AsFd,
    sync::OnceLock,
};

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use unicode_width::UnicodeWidthChar;

use crate::chat::above_prompt;

pub(crate) const BAD: Style = AnsiColor::Red.on_default().bold();
pub(crate) const GOOD: Style = AnsiColor::Green.on_default();
pub(crate) const REMOVED: Style = AnsiColor::Red.on_default();
pub(crate) const WARN: Style = AnsiColor::Yellow.on_default();
pub(crate) const ACCENT: Style = AnsiColor::Cyan.on_default();
pub(crate) const STRONG: Style = Style::new().bold();
pub(crate) const FAINT: Style = Style::new().dimmed();

pub(crate) fn styled(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// The first write to stdout that failed for any reason but its reader having left.
pub(crate) static LOST_OUTPUT: OnceLock<io::Error> = OnceLock::new();

fn delivered(written: io::Result<()>) -> bool {
    let Err(error) = written else { return true };
    if error.kind() != io::ErrorKind::BrokenPipe {
        let _ = LOST_OUTPUT.set(error);
    }
    false
}

/// Bytes for a program to read, exactly as they are. False once nobody reads.
pub(crate) fn raw(bytes: impl AsRef<[u8]>) -> bool {
    let mut stdout = io::stdout().lock();
    delivered(stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()))
}

pub(crate) fn json(value: &impl Serialize) -> bool {
    match serde_json::to_string(value) {
        Ok(text) => raw(text + "\n"),
        Err(error) => delivered(Err(error.into())),
    }
}

/// Styled text for a person, on stdout. False once nobody reads.
pub(crate) fn text(text: impl Display) -> bool {
    let text = text.to_string();
    if io::stdout().is_terminal() && above_prompt::print(&text) {
        return true;
    }
    let mut stdout = anstream::stdout().lock();
    delivered(stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()))
}

pub(crate) fn line(line: impl Display) -> bool {
    text(format_args!("{line}\n"))
}

/// A styled line on stderr.
pub(crate) fn note(line: impl Display) {
    let line = format!("{line}\n");
    if !(io::stderr().is_terminal() && above_prompt::print(&line)) {
        let _ = anstream::stderr().lock().write_all(line.as_bytes());
    }
}

pub(crate) fn log(line: &str) {
    note(safe(line));
}

pub(crate) fn notice(text: &str) {
    note(format_args!("{} {}", styled(WARN, "notice:"), safe(text)));
}

/// Models and tools must not be able to move the cursor or redraw an approval prompt.
pub(crate) fn safe(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| {
        (c.is_control() && !matches!(c, '\n' | '\t'))
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if text.contains(is_unsafe) {
        text.replace("\r\n", "\n").replace(is_unsafe, "\u{fffd}").into()
    } else {
        text.into()
    }
}

/// A file's name, on one line whatever it holds.
pub(crate) fn path(path: &std::path::Path) -> String {
    safe(&path.to_string_lossy()).replace('\n', "\\n")
}

/// `None` unless the stream is a terminal that knows its size.
pub(crate) fn width_of(stream: impl AsFd) -> Option<usize> {
    let size = rustix::termios::tcgetwinsize(stream).ok()?;
    Some(size.ws_col.into()).filter(|&columns| columns > 0)
}

pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The start of `text` on one line of at most `width` columns.
pub(crate) fn excerpt(text: &str, width: usize) -> String {
    let words = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    clip(&String::from_iter(words.take(4 * width + 1)), width)
}

/// A line, cut to at most `width` columns.
pub(crate) fn clip(line: &str, width: usize) -> String {
    let line = safe(line).replace('\t', "    ");
    match end_of_columns(&line, width) {
        None => line,
        Some(_) => {
            format!("{}…", &line[..end_of_columns(&line, width.saturating_sub(1)).unwrap_or(0)])
        }
    }
}

/// Where the first character that does not fit in `width` columns begins.
pub(crate) fn end_of_columns(line: &str, width: usize) -> Option<usize> {
    let mut used = 0;
    let overflows = |(_, c): &(usize, char)| {
        used += c.width().unwrap_or(1).max(1);
        used > width
    };
    line.char_indices().find(overflows).map(|(at, _)| at)
}
