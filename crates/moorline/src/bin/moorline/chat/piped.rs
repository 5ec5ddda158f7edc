//! Reads a chat's lines from a pipe or a file. The line editor could too, but it takes a line of any length.

use std::io::{self, BufRead, Read};

use moorline_engine::MAX_MESSAGE_BYTES;

/// The next line, joined with those that follow it after a backslash. `None` at the end of the input.
pub(super) fn next_line(input: &mut impl BufRead) -> io::Result<Option<String>> {
    // Room for the line's ending too.
    let mut input = input.take(MAX_MESSAGE_BYTES as u64 + 3);
    let mut line = Vec::new();
    while input.read_until(b'\n', &mut line)? > 0 {
        if input.limit() == 0 {
            let why = format!("a line is over the limit of {MAX_MESSAGE_BYTES} bytes");
            return Err(io::Error::other(why));
        }
        line.pop_if(|byte| *byte == b'\n');
        line.pop_if(|byte| *byte == b'\r');
        if line.pop_if(|byte| *byte == b'\\').is_none() {
            return text_of(line).map(Some);
        }
        line.push(b'\n');
    }
    (!line.is_empty()).then(|| text_of(line)).transpose()
}

fn text_of(line: Vec<u8>) -> io::Result<String> {
    let text = String::from_utf8(line).map_err(io::Error::other)?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

#[test]
fn lines_are_joined_after_a_backslash_and_an_endless_one_is_refused() {
    let mut input = &b"\xef\xbb\xbfone\r\n\ntwo\\\nthree\nlast"[..];
    let lines = Vec::from_iter(std::iter::from_fn(|| next_line(&mut input).unwrap()));
    assert_eq!(lines, ["one", "", "two\nthree", "last"]);

    let error = next_line(&mut io::BufReader::new(io::repeat(b'x'))).unwrap_err();
    assert!(error.to_string().contains("over the limit"), "{error}");
}
