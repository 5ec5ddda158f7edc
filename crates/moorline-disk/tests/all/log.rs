use std::io::Write;

use moorline_disk::log::{self, Line, LogReader, Tear};

/// Where the records end, or `None` for damage. The only record is `ok`, and a line has at most eight bytes.
fn end_of(bytes: &[u8], tear: Tear) -> Option<u64> {
    let is_record = |line: &[u8]| line == b"ok";
    let mut reader = LogReader::new(bytes).max_line_bytes(8);
    loop {
        match reader.next_line(|line| is_record(line).then_some(())).unwrap() {
            Line::Record(()) => {}
            Line::Bad if !reader.is_torn_tail(tear, is_record).unwrap() => return None,
            Line::Bad | Line::End => return Some(reader.record_bytes()),
        }
    }
}

#[test]
fn a_torn_tail_is_told_from_damage() {
    for (bytes, with_zero_fill, with_any_bytes) in [
        ("", Some(0), Some(0)),
        ("ok\nok\n", Some(6), Some(6)),
        ("ok\nok", Some(3), Some(3)),
        ("ok\no\0\0", Some(3), Some(3)),
        ("ok\n\0\0k\nbad\nok", Some(3), Some(3)),
        ("ok\n\0\0\0\0\0\0\0\0\0\0\0\0", Some(3), Some(3)),
        ("ok\nbad\n", None, Some(3)),
        ("ok\nok\0ok\n", None, Some(3)),
        ("ok\nfar too long", None, Some(3)),
        ("ok\nbad\nok\n", None, None),
        ("\0\0\nbad\nok\n", None, None),
    ] {
        let found = [Tear::ZeroFill, Tear::AnyBytes].map(|tear| end_of(bytes.as_bytes(), tear));
        assert_eq!(found, [with_zero_fill, with_any_bytes], "{bytes:?}");
    }
}

#[test]
fn a_log_that_is_cut_at_any_byte_keeps_its_whole_lines() {
    let whole = log::json_lines(&["one", "t\nwo"]).unwrap();
    assert_eq!(whole, b"\"one\"\n\"t\\nwo\"\n");
    for cut in 0..=whole.len() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&whole[..cut]).unwrap();
        let end = [0, 6, 14].into_iter().rfind(|&end| end <= cut as u64).unwrap();
        let read: usize = log::whole_lines(&whole[..cut]).map(|line| line.len() + 1).sum();
        assert_eq!(read as u64, end);
        assert_eq!(log::length_if_whole(&file).unwrap(), (end == cut as u64).then_some(end));
        log::cut_torn_tail(&file, end).unwrap();
        assert_eq!(log::length_if_whole(&file).unwrap(), Some(end));
    }
}
