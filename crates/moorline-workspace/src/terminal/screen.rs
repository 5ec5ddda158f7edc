//! Turns what a program prints into what a terminal would show.

use std::collections::VecDeque;

use anstyle_parse::{Params, Parser, Perform};
use encoding_rs::{Decoder, UTF_8};

/// How far up a program can move to redraw.
const MAX_ROWS: usize = 100;
/// A longer line can no longer be redrawn.
const MAX_COLUMNS: usize = 16 * 1024;
/// How far right a program can jump.
const WIDTH: usize = 512;
/// An escape sequence that is longer is not one.
const MAX_SEQUENCE: usize = 4096;
const ESCAPE: u8 = 0x1b;
const BACKSPACE: u8 = 0x08;
const BELL: u8 = 0x07;

pub(super) struct Screen {
    decoder: Decoder,
    /// The last line so far, while the output is plain. Most is, and only passes through.
    plain: String,
    emulation: Option<(Box<Parser>, Grid)>,
}

impl Screen {
    pub(super) fn new() -> Self {
        let decoder = UTF_8.new_decoder_without_bom_handling();
        Self { decoder, plain: String::new(), emulation: None }
    }

    /// Takes the next bytes, and returns the text that can no longer change.
    pub(super) fn push(&mut self, bytes: &[u8]) -> String {
        let last = false;
        self.feed(bytes, last)
    }

    /// Returns the rest of the text, once the output has ended.
    pub(super) fn finish(&mut self) -> String {
        let last = true;
        self.feed(&[], last)
    }

    fn feed(&mut self, bytes: &[u8], last: bool) -> String {
        let mut text = std::mem::take(&mut self.plain);
        // With this much room the decoder takes all of the bytes.
        text.reserve(3 * bytes.len() + 4);
        let (_input_empty, ..) = self.decoder.decode_to_string(bytes, &mut text, last);
        if self.emulation.is_none() && memchr::memchr3(b'\r', ESCAPE, BACKSPACE, bytes).is_none() {
            let line = memchr::memrchr(b'\n', text.as_bytes()).map_or(0, |end| end + 1);
            if !last && text.len() - line < MAX_COLUMNS {
                self.plain = text.split_off(line);
            }
            return text;
        }
        let (parser, grid) = self.emulation.get_or_insert_default();
        for byte in text.bytes() {
            // A stray escape must not swallow the rest.
            if grid.swallowed > MAX_SEQUENCE || (byte == b'\n' && grid.swallowed > 0) {
                (**parser, grid.swallowed) = (Parser::default(), 0);
            }
            grid.swallowed += 1;
            parser.advance(grid, byte);
        }
        if last {
            grid.finish();
        }
        std::mem::take(&mut grid.done)
    }
}

#[derive(Default)]
struct Grid {
    above: VecDeque<Vec<char>>,
    line: Vec<char>,
    /// The nearest last.
    below: Vec<Vec<char>>,
    column: usize,
    /// Bytes since the last one that had an effect.
    swallowed: usize,
    done: String,
}

impl Grid {
    fn down(&mut self) {
        let next = self.below.pop().unwrap_or_default();
        self.above.push_back(std::mem::replace(&mut self.line, next));
        if self.above.len() > MAX_ROWS {
            self.done.extend(self.above.pop_front().into_iter().flatten().chain(['\n']));
        }
    }

    fn up(&mut self, rows: usize) {
        for line in self.above.split_off(self.above.len().saturating_sub(rows)).into_iter().rev() {
            self.below.push(std::mem::replace(&mut self.line, line));
        }
    }

    /// Gives up the rows down to the cursor's.
    fn give_up_rows(&mut self) {
        for line in self.above.drain(..) {
            self.done.extend(line.into_iter().chain(['\n']));
        }
        self.done.extend(self.line.drain(..));
        self.column = 0;
    }

    fn finish(&mut self) {
        while self.below.iter().any(|line| !line.is_empty()) {
            self.down();
        }
        // What a progress bar leaves when it wipes itself out with spaces.
        if self.column == 0 && self.line.iter().all(|&cell| cell == ' ') {
            self.line.clear();
        }
        self.give_up_rows();
    }
}

impl Perform for Grid {
    fn print(&mut self, character: char) {
        self.swallowed = 0;
        if self.column >= MAX_COLUMNS {
            self.give_up_rows();
        }
        if self.line.len() <= self.column {
            self.line.resize(self.column + 1, ' ');
        }
        self.line[self.column] = character;
        self.column += 1;
    }

    fn execute(&mut self, byte: u8) {
        self.swallowed = 0;
        match byte {
            b'\n' => {
                self.down();
                self.column = 0;
            }
            b'\r' => self.column = 0,
            BACKSPACE => self.column = self.column.saturating_sub(1),
            // With those that switch character sets.
            BELL | 0x0e | 0x0f => {}
            other => self.print(other.into()),
        }
    }

    fn csi_dispatch(&mut self, params: &Params, _: &[u8], _: bool, action: u8) {
        self.swallowed = 0;
        let first = params.iter().flatten().next().map_or(0, |&number| usize::from(number));
        let count = first.clamp(1, WIDTH);
        match (action, first) {
            (b'A' | b'F', _) => self.up(count),
            (b'B' | b'E', _) => (0..count.min(self.below.len().max(1))).for_each(|_| self.down()),
            (b'C', _) => self.column = (self.column + count).min(self.line.len() + WIDTH),
            (b'D', _) => self.column = self.column.saturating_sub(count),
            (b'G', _) => self.column = count - 1,
            (b'K', 0) => self.line.truncate(self.column),
            (b'K', 1) => self.line.iter_mut().take(self.column + 1).for_each(|cell| *cell = ' '),
            (b'K', _) => self.line.clear(),
            (b'J', 0) => {
                self.line.truncate(self.column);
                self.below.clear();
            }
            // A new screen goes under the old one, which may hold an error.
            (b'J' | b'H', _) if !self.line.is_empty() => self.execute(b'\n'),
            _ => {}
        }
        if matches!(action, b'E' | b'F') {
            self.column = 0;
        }
    }
}

#[test]
fn it_shows_what_a_terminal_would_however_the_bytes_are_cut() {
    for (printed, shown) in [
        (&b"plain\ttext \xc3\xa9\0\xff!\nend"[..], "plain\ttext é\0\u{fffd}!\nend"),
        (b"\x1b[1;31merror\x1b[0m: \xc3\xa9 \xe9 x\r\n", "error: é \u{fffd} x\n"),
        (b"1%\r50%\r\x1b[Kfailed\n99%\r100%\n", "failed\n100%\n"),
        (b"abcdef\rxy\n|\x08/\x08done", "xycdef\ndone"),
        (b"\x1b[?25la 1\nb 1\n\x1b[2A\x1b[2Ka 2\n\x1b[2Kb 2\n", "a 2\nb 2\n"),
        (b"ok\nbar\r   \r", "ok\n"),
        (b"\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\\n\x1b]never closed\nnext", "link\n\nnext"),
        (b"error\n\x1b[H\x1b[2Jagain\x1b[1Gx", "error\nxgain"),
    ] {
        for size in 1..=printed.len() {
            let mut screen = Screen::new();
            let text: String = printed.chunks(size).map(|piece| screen.push(piece)).collect();
            assert_eq!(text + &screen.finish(), shown, "in pieces of {size}");
        }
    }
}
