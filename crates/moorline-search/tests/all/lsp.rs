//! Servers that misbehave. Real ones are in the end-to-end suite.

use std::path::Path;

use moorline_process::Command;
use moorline_search::{LanguageServerConfig, LanguageServers};
use serde_json::json;

use crate::Tree;

#[test]
fn a_bad_entry_spoils_no_other() {
    let text = "{a: {command: 'a'}, b: {command: 'b', extensionToLanguage: {'.b': 'b'}}, // c\n}";
    let tree = Tree::new(&[("lsp.json", text), ("broken.json", "{\n[")]);
    let [bad, good] = LanguageServerConfig::load(&tree.at("lsp.json")).try_into().unwrap();
    assert_eq!(
        bad.unwrap_err().message,
        "language server `a`: missing field `extensionToLanguage`"
    );
    assert_eq!(good.unwrap().name(), "b");
    let [broken] = LanguageServerConfig::load(&tree.at("broken.json")).try_into().unwrap();
    assert_eq!(broken.unwrap_err().line, Some(2));
    assert!(LanguageServerConfig::load(&tree.at("missing.json")).is_empty());
}

#[tokio::test]
async fn a_failing_server_is_an_error_that_names_the_cause() {
    for (script, timeout, expected) in [
        ("echo no licence >&2", 60, "has stopped: no licence"),
        ("yes", 60, "broke the protocol: no Content-Length"),
        (r"printf 'Content-Length: 99999999\r\n\r\n'; sleep 99", 60, "is over 32 MiB"),
        ("sleep 99", 0, "did not answer in 0ns"),
    ] {
        let entry = json!({
            "command": "sh", "args": ["-c", script],
            "extensionToLanguage": {".x": "x"}, "timeout_s": timeout,
        });
        let tree = Tree::new(&[("lsp.json", &json!({"odd": entry}).to_string())]);
        let configs = LanguageServerConfig::load(&tree.at("lsp.json")).into_iter().flatten();
        let servers = LanguageServers::new(tree.scope(), configs);
        let prepare = |command: Command| Ok::<_, String>(command.env("PATH", env!("PATH")));
        let error = servers.for_file(Path::new("a.x"), prepare).await.unwrap_err().to_string();
        assert!(error.starts_with("language server `odd`") && error.contains(expected), "{error}");
    }
}
