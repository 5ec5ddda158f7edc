//! Finds and replaces text as bytes, so that whatever is not touched stays exactly as it was.

use std::ops::Range;

use memchr::{memchr, memchr_iter, memmem};

const MAX_PLACES: usize = 10_000;
pub(super) const HOW_TO_CONVERT: &str =
    r#"to change line ends, `replace` "\r\n" with "\n", or the reverse, and set `replace_all`"#;

/// `content` with the line endings of the file that it replaces.
pub(super) fn with_line_ends_of(old: &[u8], content: &str) -> String {
    let convert = is_crlf(old) == Some(true) && !content.contains('\r');
    if convert { content.replace('\n', "\r\n") } else { content.into() }
}

/// Whether most lines end in CRLF; none if no line ends.
fn is_crlf(bytes: &[u8]) -> Option<bool> {
    let lines = memchr_iter(b'\n', bytes).count();
    (lines > 0).then(|| memmem::find_iter(bytes, b"\r\n").count() * 2 > lines)
}

/// The one place where `old` occurs, or `all` of them, taking LF and CRLF as the same.
pub(super) fn find(file: &[u8], old: &str, all: bool) -> Result<Vec<Range<usize>>, String> {
    let old = old.replace("\r\n", "\n");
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

    // Where one place is wanted, overlapping occurrences count: `aa` is ambiguous in `aaa`.
    let (step, enough) = if all { (old.len(), MAX_PLACES + 1) } else { (1, 10) };
    let finder = memmem::Finder::new(&old);
    let find = |from: usize| finder.find(&plain[from..]).map(|at| from + at);
    let found: Vec<_> = std::iter::successors(find(0), |at| find(at + step)).take(enough).collect();
    if found.is_empty() && old.contains('\r') {
        return Err(format!("`old` has a lone CR and was not found; {HOW_TO_CONVERT}"));
    } else if found.is_empty() {
        return Err(not_found(&plain, &old));
    } else if found.len() > MAX_PLACES {
        return Err(format!("`old` occurs over {MAX_PLACES} times; use the shell"));
    } else if found.len() > 1 && !all {
        let line = |&at: &usize| (memchr_iter(b'\n', &plain[..at]).count() + 1).to_string();
        let lines = found.iter().map(line).collect::<Vec<_>>().join(", ");
        return Err(format!(
            "`old` occurs more than once (lines {lines}); include more of the text around it, or set `replace_all`"
        ));
    }
    let in_file = |at: usize| at + shortened.partition_point(|&newline| newline < at);
    Ok(found.into_iter().map(|start| in_file(start)..in_file(start + old.len())).collect())
}

/// Puts `new` in each of the places, with the line endings that are used there, unless those are all
/// that it changes.
pub(super) fn splice(file: &[u8], places: &[Range<usize>], old: &str, new: &str) -> Vec<u8> {
    let mut lf = new.replace("\r\n", "\n");
    let (mut crlf, usually_crlf) = (lf.replace('\n', "\r\n"), is_crlf(file));
    if old != new && old.replace("\r\n", "\n") == lf {
        (lf, crlf) = (new.to_owned(), new.to_owned());
    }
    let (mut edited, mut from) = (Vec::with_capacity(file.len()), 0);
    for &Range { start, end } in places {
        let rest_of_line = || is_crlf(&file[start..=end + memchr(b'\n', &file[end..])?]);
        let wants_crlf = lf != crlf
            && is_crlf(&file[start..end]).or_else(rest_of_line).or(usually_crlf) == Some(true);
        edited.extend_from_slice(&file[from..start]);
        edited.extend_from_slice(if wants_crlf { &crlf } else { &lf }.as_bytes());
        from = end;
    }
    edited.extend_from_slice(&file[from..]);
    edited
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
