use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use moorline_workspace::SessionOptions;
use serde_json::json;

use crate::{Scratch, call, files, open, shell};

#[tokio::test]
async fn paths_that_leave_are_refused() {
    let scratch = Scratch::new();
    for file in ["secret", "root/sub/f", "root/data/f"] {
        scratch.write(file, "text");
    }
    let absolute = scratch.at("root/sub");
    for (link, target) in [
        ("out", ".."),
        ("chain", "out"),
        ("dangling", "../new"),
        ("broken", "nothing"),
        ("loop", "loop"),
        ("in", absolute.to_str().unwrap()),
    ] {
        symlink(target, scratch.at("root").join(link)).unwrap();
    }
    let (_, session) = open(scratch.options().hide("data"));
    let secret = scratch.at("secret");
    for path in [
        "",
        "../secret",
        "no/../../secret",
        secret.to_str().unwrap(),
        "out/secret",
        "chain/new",
        "dangling",
        "broken",
        "loop",
        "data/f",
    ] {
        assert!(call(&session, "read", json!({"path": path})).await.denied, "{path}");
        assert!(call(&session, "list", json!({"path": path})).await.denied, "{path}");
        for op in ["write", "create"] {
            assert!(
                files(&session, json!([{"op": op, "path": path, "content": "x"}])).await.denied,
                "{op} {path}"
            );
        }
    }
    assert!(scratch.read("secret") == "text" && !scratch.at("new").exists());
    for path in ["sub/../sub/f", "in/f", absolute.join("f").to_str().unwrap()] {
        assert_eq!(call(&session, "read", json!({"path": path})).await.text, "text");
    }
    let (_, free) = open(scratch.options().confined(false));
    assert_eq!(call(&free, "read", json!({"path": "../secret"})).await.text, "text");
}

#[tokio::test]
async fn a_named_root_confines_its_sessions() {
    let scratch = Scratch::new();
    scratch.write("tree/f", "tree");
    let (handle, _) = open(scratch.options());
    handle.add_root("tree", &scratch.at("tree")).unwrap();
    let session = handle.create_session(SessionOptions::new("t").root("tree")).unwrap();
    assert_eq!(call(&session, "read", json!({"path": "f"})).await.text, "tree");
    assert!(call(&session, "list", json!({"path": "../root"})).await.denied);
    assert!(
        !shell(&session, "touch a").await.is_error
            && shell(&session, "touch ../root/a").await.is_error
    );
}

#[tokio::test]
async fn git_hook_and_mcp_configuration_is_not_written() {
    let scratch = Scratch::new();
    scratch.write("root/.git/config", "");
    scratch.write("root/servers.json", "{}");
    symlink(".git", scratch.at("root/alias")).unwrap();
    symlink("servers.json", scratch.at("root/.mcp.json")).unwrap();
    let session = scratch.session();
    for path in [
        ".git/config",
        "sub/.GIT/x",
        "alias/config",
        ".moorline/hooks.json",
        ".moorline/plugins/p/x",
        ".claude/settings.json",
        ".mcp.json",
        "servers.json",
    ] {
        assert!(
            files(&session, json!([{"op": "write", "path": path, "content": "x"}])).await.denied,
            "{path}"
        );
        assert!(files(&session, json!([{"op": "delete", "path": path}])).await.denied, "{path}");
    }
    assert!(
        !files(&session, json!([{"op": "write", "path": ".gitignore", "content": ""}]))
            .await
            .is_error
    );
}

#[tokio::test]
async fn edits_keep_everything_that_they_do_not_name() {
    let scratch = Scratch::new();
    let session = scratch.session();
    let replace = |old, new| json!([{"op": "replace", "path": "f", "old": old, "new": new}]);
    for (before, operation, after) in [
        (&b"a\r\nb\r\nc\r\n"[..], replace("a\nb", "1\n2\n3"), &b"1\r\n2\r\n3\r\nc\r\n"[..]),
        (b"a\r\nb\r\nc", replace("\nb\n", "\n"), b"a\r\nc"),
        (b"a\nb\r\nc\n", replace("b", "1\n2"), b"a\n1\r\n2\r\nc\n"),
        (b"a\nb\n", replace("a\r\nb", "1\r\n2"), b"1\n2\n"),
        (b"\xEF\xBB\xBFa \xE9\xFF", replace("a", "b"), b"\xEF\xBB\xBFb \xE9\xFF"),
        (
            b"\xEF\xBB\xBFa\r\n",
            json!([{"op": "write", "path": "f", "content": "b\n"}]),
            b"\xEF\xBB\xBFb\r\n",
        ),
    ] {
        scratch.write("root/f", before);
        fs::set_permissions(scratch.at("root/f"), fs::Permissions::from_mode(0o751)).unwrap();
        assert!(!files(&session, operation).await.is_error);
        assert_eq!(fs::read(scratch.at("root/f")).unwrap(), after);
        assert_eq!(scratch.at("root/f").metadata().unwrap().permissions().mode() & 0o777, 0o751);
    }
}

#[tokio::test]
async fn operations_apply_all_or_none() {
    let scratch = Scratch::new();
    scratch.write("root/a", "\tlet x = 1;\nsame\nsame\n");
    scratch.write("root/b", "B");
    let session = scratch.session();
    let tree = async || shell(&session, "find . | sort; grep -r . | sort").await.text;
    let before = tree().await;
    for (last, why) in [
        (json!({"op": "create", "path": "a", "content": ""}), "already exists"),
        (json!({"op": "replace", "path": "a", "old": "same", "new": ""}), "lines 2, 3"),
        (
            json!({"op": "replace", "path": "a", "old": "  let x = 2;", "new": ""}),
            "at line 1, is:\n\tlet x = 1; ",
        ),
        (json!({"op": "delete", "path": "b"}), "does not exist"),
        (json!({"op": "write", "path": "a"}), "missing field `content`"),
        // Found only on disk, after the others have been put in place.
        (json!({"op": "create", "path": "new", "content": ""}), "cannot change new"),
    ] {
        let edit = json!({"op": "replace", "path": "a", "old": "1;", "new": "1; "});
        let output =
            files(&session, json!([edit, {"op": "move", "path": "b", "to": "new/b"}, last])).await;
        assert!(output.is_error && output.text.contains(why), "{}", output.text);
        assert_eq!(tree().await, before);
    }
    let step = |from, to| json!({"op": "move", "path": from, "to": to});
    let edit = json!({"op": "replace", "path": "a", "old": "B", "new": "C"});
    files(&session, json!([step("a", "t"), step("b", "a"), step("t", "d/b"), edit])).await;
    assert_eq!(tree().await, ".\n./a\n./d\n./d/b\na:C\nd/b:\tlet x = 1;\nd/b:same\nd/b:same\n");
}

#[tokio::test]
async fn read_and_list_page_and_bad_calls_name_their_cause() {
    let scratch = Scratch::new();
    scratch.write("root/d/f", "1\n2\n3\n");
    scratch.write("root/bin", "\0");
    let session = scratch.session();
    shell(&session, "mkfifo pipe").await;
    for (tool, arguments, expected) in [
        (
            "read",
            json!({"path": "d/f", "offset": 2, "limit": 1}),
            "2\n[there is more: go on with offset 3]",
        ),
        ("list", json!({}), "bin\nd/\npipe"),
        ("read", json!({"path": "d/f", "offset": 9}), "only 3 lines"),
        ("read", json!({"path": "d"}), "is a folder"),
        ("read", json!({"path": "bin"}), "binary"),
        ("read", json!({"path": "pipe"}), "not a regular file"),
        ("read", json!({}), "missing field `path`"),
        ("read", json!("{\"path"), "not a JSON object"),
        ("fly", json!({}), "unknown tool `fly`; the tools are: read, list"),
    ] {
        let text = call(&session, tool, arguments).await.text;
        assert!(text.contains(expected), "{text}");
    }
}
