//! Reads a whole file that anyone may have written.

use std::{fs, io, path::Path};

/// The content of a regular file of at most `max_mib` MiB. Links are followed.
///
/// # Errors
/// [`InvalidData`](io::ErrorKind::InvalidData) for any other file, since a pipe would block and a device never end. Also
/// if it is missing or unreadable.
pub fn read_small(path: &Path, max_mib: u64) -> io::Result<Vec<u8>> {
    let found = fs::metadata(path)?;
    if !found.is_file() || found.len().div_ceil(1 << 20) > max_mib {
        let why = format!("it is not a regular file of at most {max_mib} MiB");
        return Err(io::Error::new(io::ErrorKind::InvalidData, why));
    }
    fs::read(path)
}

#[test]
fn only_a_regular_file_within_the_limit_is_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 20).unwrap();
    assert_eq!(read_small(file.path(), 1).unwrap().len(), 1 << 20);
    file.as_file().set_len((1 << 20) + 1).unwrap();
    for path in [file.path(), Path::new("/dev/zero")] {
        assert_eq!(read_small(path, 1).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
