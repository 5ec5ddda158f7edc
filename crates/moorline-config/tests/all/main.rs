#![allow(clippy::unwrap_used, missing_docs)]

use std::{fs, path::Path};

use moorline_config::{ConfigError, config_dir, data_dir, parse_json, read_json, read_toml};

#[derive(Debug, PartialEq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    url: String,
    ports: Vec<u16>,
}

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Option<Settings>, ConfigError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    if name.ends_with("json") { read_json(path) } else { read_toml(path) }
}

#[test]
fn typed_files_read_the_same_however_they_were_saved() {
    let json = "// top\n{\"url\": \"http://é/*x*/\", /* why */\n \"ports\": [1, 2,],\n}\n";
    let toml = "# top\nurl = \"http://é/*x*/\" # why\nports = [1, 2,]\n";
    for (name, text) in [("a.json", json), ("a.toml", toml)] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let little: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), windows.as_bytes(), &little, &big] {
            let expected = Settings { url: "http://é/*x*/".into(), ports: vec![1, 2] };
            assert_eq!(read(name, bytes).unwrap(), Some(expected));
        }
    }
}

#[test]
fn errors_name_the_file_line_and_cause() {
    for (name, text, line, cause) in [
        ("a.json", &b"{\n\"url\": \"u\"\n\"ports\": []}"[..], 2, "comma"),
        ("a.json", b"{\"url\": \"u\",\n\n\"ports\": [\"x\"]}", 3, "expected u16"),
        ("a.json", b"{\"url\": \"u\",\n\"prots\": []}", 2, "unknown field `prots`"),
        ("a.json", b"\n\n{\"url\": \"u\"}", 3, "missing field `ports`"),
        ("a.json", b"{\n\"url\": \"\xE9\"}", 2, "UTF-8"),
        ("a.toml", b"url = 'u'\r\nports = [70000]", 2, "u16"),
        ("a.toml", b"\nurl = u", 2, "quoted"),
    ] {
        let error = read(name, text).unwrap_err().to_string();
        assert!(error.contains(&format!("{name}:{line}:")) && error.contains(cause), "{error}");
    }
}

#[test]
fn missing_or_blank_is_nothing_and_a_folder_is_an_error() {
    assert_eq!(read_json::<Settings>("/no/such/file"), Ok(None));
    assert_eq!(read("a.json", " // nothing yet\n"), Ok(None));
    assert!(read_toml::<Settings>("/").unwrap_err().message.contains("not a regular file"));
}

#[test]
fn deep_nesting_is_an_error_and_not_a_crash() {
    assert!(parse_json::<serde::de::IgnoredAny>("a", &"[".repeat(200_000)).is_err());
}

#[test]
fn folders_follow_the_environment() {
    let env = |pairs: &'static [(&str, &str)]| {
        move |name: &str| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1)
    };
    for (pairs, expected) in [
        (&[("HOME", "/h")][..], "/h/.local/share/moorline"),
        (&[("HOME", "/h"), ("XDG_DATA_HOME", "relative")], "/h/.local/share/moorline"),
        (&[("XDG_DATA_HOME", "/x"), ("MOORLINE_DATA_DIR", "")], "/x/moorline"),
        (&[("XDG_DATA_HOME", "/x"), ("MOORLINE_DATA_DIR", "/d")], "/d"),
    ] {
        assert_eq!(data_dir(env(pairs)).unwrap(), Path::new(expected));
    }
    assert_eq!(config_dir(env(&[("XDG_CONFIG_HOME", "/x")])).unwrap(), Path::new("/x/moorline"));
    assert!(config_dir(env(&[])).unwrap_err().to_string().contains("MOORLINE_CONFIG_DIR"));
}
