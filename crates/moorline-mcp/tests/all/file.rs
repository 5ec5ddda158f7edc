use std::{fs, path::Path, time::Duration};

use moorline_mcp::{ServerConfig, ServerFile};

fn load(text: &str) -> ServerFile {
    let folder = tempfile::tempdir().unwrap();
    let env_file = folder.path().join("env");
    fs::write(&env_file, "# note\r\nexport K=\"tok\" # why\r\n").unwrap();
    let path = folder.path().join(".mcp.json");
    fs::write(&path, text.replace("ENV_FILE", env_file.to_str().unwrap())).unwrap();
    let env = [("TOKEN", "tok"), ("EMPTY", "")].map(|(k, v)| (k.into(), v.into())).into();
    ServerFile::load(&path, Path::new("/p"), &env)
}

fn check(expected: &ServerConfig, entries: &[&str]) {
    for entry in entries {
        for wrapper in [
            "\u{feff}{\"mcpServers\": {\r\n// why\r\n\"s\": ENTRY,},}",
            r#"{"inputs": [], "servers": {"s": ENTRY}}"#,
            r#"{"s": ENTRY, "off": {"command": "${UNSET}", "disabled": true}}"#,
        ] {
            let file = load(&wrapper.replace("ENTRY", entry));
            assert_eq!((file.servers, file.errors), (vec![expected.clone()], vec![]), "{entry}");
        }
    }
}

#[test]
fn the_ways_to_write_a_stdio_server_agree() {
    check(
        &ServerConfig::stdio("s", "run", ["/p", "8", "$X"]).env("K", "tok").current_dir("/p"),
        &[
            r#"{"command": "run", "args": ["/p", 8, "$X"], "env": {"K": "${TOKEN}"}, "tools": ["*"]}"#,
            r#"{"type": "stdio", "command": "${EMPTY:-run}", "args": ["${workspaceFolder}", "${N:-8}", "$X"],
                "env": {"K": "${env:TOKEN}"}, "cwd": "/p", "description": "d"}"#,
            r#"{"type": "local", "command": ["run", "/p", "8", "$X"], "env": {"K": "${input:token}"}}"#,
            r#"{"transport": {"command": "run", "args": ["/p", "8", "$X"]}, "envFile": "ENV_FILE"}"#,
        ],
    );
}

#[test]
fn the_ways_to_write_an_http_server_agree() {
    let minute = Duration::from_secs(60);
    let server =
        ServerConfig::http("s", "http://localhost/").header("A", "b tok").current_dir("/p");
    check(
        &server.call_timeout(minute).start_timeout(minute),
        &[
            r#"{"url": "http://localhost/", "headers": {"A": "b ${TOKEN}"}, "timeout": 60}"#,
            r#"{"type": "streamableHTTP", "baseUrl": "http://localhost/", "headers": {"A": "b tok"}, "timeout": 60000}"#,
            r#"{"transport": "streamable-http", "url": "http://localhost/", "headers": {"A": "b tok"}, "timeout": 60}"#,
        ],
    );
}

#[test]
fn a_bad_entry_names_its_line_and_spares_the_rest() {
    for (entry, cause) in [
        ("{}", "needs a `command` or a `url`"),
        (r#"{"command": "${UNSET}"}"#, "variable UNSET"),
        (r#"{"type": "pigeon"}"#, "`pigeon` is unknown"),
        (r#"{"command": "a", "args": "b"}"#, "expected a sequence"),
        (r#"{"command": "a", "timeout": -1}"#, "positive"),
    ] {
        let file = load(&format!("{{\"good\": {{\"command\": \"bad\"}},\n\"bad\": {entry}}}"));
        let error = file.errors[0].to_string();
        assert!(error.contains(".mcp.json:2:1: server `bad`") && error.contains(cause), "{error}");
        assert_eq!(file.servers.len(), 1);
    }
    assert_eq!(load("{\n\"a\": }").errors[0].line, Some(2));
}
