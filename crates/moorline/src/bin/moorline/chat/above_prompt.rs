//! While a line is being edited, all output goes above it.

use std::io;

use anstream::{AutoStream, ColorChoice};
use parking_lot::Mutex;
use rustyline::ExternalPrinter;

use crate::{output::end_of_columns, view::width_for};

static SCREEN: Mutex<Option<Screen>> = Mutex::new(None);

struct Screen {
    printer: Box<dyn ExternalPrinter + Send>,
    has_colour: bool,
    /// The editor prints only whole lines, so streamed text waits here until it fills one.
    unfinished: String,
}

pub(super) fn start(printer: impl ExternalPrinter + Send + 'static) {
    let has_colour = AutoStream::choice(&io::stderr()) != ColorChoice::Never;
    *SCREEN.lock() =
        Some(Screen { printer: Box::new(printer), has_colour, unfinished: String::new() });
}

pub(super) fn stop() {
    SCREEN.lock().take();
}

pub(crate) fn is_on() -> bool {
    SCREEN.lock().is_some()
}

/// False if no line is being edited, and the text is the caller's to print.
pub(crate) fn print(text: &str) -> bool {
    let mut screen = SCREEN.lock();
    let Some(Screen { printer, has_colour, unfinished }) = &mut *screen else { return false };
    match has_colour {
        true => unfinished.push_str(text),
        false => unfinished.extend(anstream::adapter::strip_str(text)),
    }
    let lines = take_lines(unfinished, width_for(io::stdin()));
    if !lines.is_empty() {
        // With the terminal gone, a hang-up is on its way.
        let _ = printer.print(lines);
    }
    true
}

/// The whole lines, and as many more as the rest fills, each broken at a space.
fn take_lines(text: &mut String, width: usize) -> String {
    let mut lines = String::from_iter(text.drain(..text.rfind('\n').map_or(0, |end| end + 1)));
    while let Some(full) = end_of_columns(text, width)
        && let Some(space) = text[..full]
            .rfind(' ')
            .filter(|&at| at > 0)
            .or_else(|| Some(full + text[full..].find(' ')?))
    {
        lines.extend([&text[..space], "\n"]);
        text.drain(..=space);
    }
    lines
}

#[test]
fn streamed_text_is_broken_between_words() {
    let mut text = "done\none two three unbreakable-word fo".to_owned();
    assert_eq!(take_lines(&mut text, 9), "done\none two\nthree\nunbreakable-word\n");
    assert_eq!(text, "fo");
}
