//! Edits on bytes, so that whatever is not touched stays exactly as it was.

use memchr::{memchr_iter, memmem};

const BOM: &str = "\u{feff}";

/// `content` with the byte-order mark and the line endings of the file that it replaces.
pub(super) fn in_style_of(old: &[u8], content: &str) -> Vec<u8> {
    let mark = if old.starts_with(BOM.as_bytes()) && !content.starts_with(BOM) { BOM } else { "" };
    let convert = is_crlf(old) == Some(true) && !content.contains('\r');
    let content = if convert { &content.replace('\n', "\r\n") } else { content };
    [mark, content].concat().into()
}

/// Whether most lines end in CRLF; none if no line ends.
fn is_crlf(bytes: &[u8]) -> Option<bool> {
    let lines = memchr_iter(b'\n', bytes).count();
    (lines > 0).then(|| memmem::find_iter(bytes, b"\r\n").count() * 2 > lines)
}

/// Replaces the one place where `old` occurs, taking LF and CRLF as the same.
pub(super) fn replace(file: &[u8], old: &str, new: &str) -> Result<Vec<u8>, String> {
    let (old, new) = (old.replace("\r\n", "\n"), new.replace("\r\n", "\n"));
    if old.is_empty() {
        return Err("`old` is empty; use `write` to set a whole file".into());
    }
    // The file without its CRs, and the place in that text of each LF that lost one.
    let (mut plain, mut shortened, mut from) = (Vec::with_capacity(file.len()), Vec::new(), 0);
    for at in memmem::find_iter(file, b"\r\n") {
        plain.extend_from_slice(&file[from..at]);
        shortened.push(plain.len());
        from = at + 1;
    }
    plain.extend_from_slice(&file[from..]);

    // Overlapping occurrences count: `aa` is ambiguous in `aaa`.
    let find = |from: usize| memmem::find(&plain[from..], old.as_bytes()).map(|at| from + at);
    let found: Vec<_> = std::iter::successors(find(0), |at| find(at + 1)).take(10).collect();
    let start = match found[..] {
        [start] => start,
        [] => return Err(not_found(&plain, &old)),
        _ => {
            let line = |&at: &usize| (memchr_iter(b'\n', &plain[..at]).count() + 1).to_string();
            let lines = found.iter().map(line).collect::<Vec<_>>().join(", ");
            return Err(format!(
                "`old` occurs more than once (lines {lines}); include more of the text around it"
            ));
        }
    };
    let in_file = |at: usize| at + shortened.partition_point(|&newline| newline < at);
    let (start, end) = (in_file(start), in_file(start + old.len()));

    let line_end = memchr::memchr(b'\n', &file[end..]).map_or(end, |at| end + at + 1);
    let crlf = [&file[start..end], &file[start..line_end], file].into_iter().find_map(is_crlf);
    let new = if crlf == Some(true) { new.replace('\n', "\r\n") } else { new };
    Ok([&file[..start], new.as_bytes(), &file[end..]].concat())
}

/// Shows the lines most like `old`, since the usual cause is whitespace or a stale memory.
fn not_found(file: &[u8], old: &str) -> String {
    let file = String::from_utf8_lossy(file);
    let lines: Vec<_> = file.lines().collect();
    let wanted: Vec<_> = old.lines().take(20).collect();
    let alike = |line: &str, wanted: &str| {
        let (mut have, want) = (line.split_whitespace(), wanted.split_whitespace());
        want.take_while(|&word| have.next() == Some(word)).map(str::len).sum::<usize>()
    };
    let score = |at: usize| {
        lines[at..].iter().zip(&wanted).map(|(line, want)| alike(line, want)).sum::<usize>()
    };
    match (0..lines.len()).rev().map(|at| (score(at), at)).max_by_key(|&(score, _)| score) {
        Some((1.., at)) => {
            let near = lines[at..].iter().take(wanted.len()).map(|line| format!("\n{line:.300}"));
            format!(
                "`old` was not found; whitespace must match. The nearest text, at line {}, is:{}",
                at + 1,
                near.collect::<String>()
            )
        }
        _ => "`old` was not found; read the file again and copy the text exactly".into(),
    }
}
