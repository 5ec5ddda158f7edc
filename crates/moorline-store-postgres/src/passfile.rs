//! libpq's password file, whose lines read `host:port:database:user:password`.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::Path,
};

const MAX_BYTES: u64 = 1 << 20;

/// The password on the first line that matches one of `targets`. Like libpq, this passes over a
/// file that it cannot or must not use, since the server may want no password at all.
pub(crate) fn password(file: &Path, targets: &[[&str; 4]]) -> Option<String> {
    let text = match read(file) {
        Ok(text) => text,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
        Err(error) => {
            tracing::warn!(file = %file.display(), %error, "the password file is not used");
            return None;
        }
    };
    let mut lines = text.lines().filter(|line| !line.starts_with('#')).map(fields);
    lines.find_map(|fields| {
        let password = fields.get(4)?;
        let matches = |target: &[&str; 4]| {
            target.iter().zip(&fields).all(|(wanted, field)| field == "*" || field == wanted)
        };
        targets.iter().any(matches).then(|| password.clone())
    })
}

fn read(file: &Path) -> io::Result<String> {
    let metadata = fs::metadata(file)?;
    if !metadata.is_file() || metadata.permissions().mode() & 0o077 != 0 {
        return Err(io::Error::other("it must be a plain file that only its owner can read"));
    }
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            '\\' => field.push(characters.next().unwrap_or('\\')),
            ':' => fields.push(std::mem::take(&mut field)),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}
