use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use moorline_workspace::SessionOptions;
use serde_json::json;

use crate::{Scratch, assert_refused, call, files, open, read, shell, write};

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
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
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

#[tokio::test]
async fn an_edit_that_the_model_has_not_seen_is_not_thrown_away() {
    let scratch = Scratch::new();
    scratch.write("root/f", "one\n");
    let session = scratch.session();
    read(&session, "f").await;
    scratch.write("root/f", "one\nthe user's\n");
    assert_refused(write(&session, "f", "two\n").await, "`read` it again");
    assert_refused(
        files(&session, json!([{"op": "delete", "path": "f"}])).await,
        "`read` it again",
    );
    // This keeps the user's line, and does not count as having seen it.
    files(&session, json!([{"op": "replace", "path": "f", "old": "one", "new": "1"}])).await;
    assert_refused(write(&session, "f", "two\n").await, "`read` it again");
    assert_eq!(read(&session, "f").await.text, "1\nthe user's\n");

    scratch.write("root/f", "1\nthe user's\n");
    for content in ["two", "three"] {
        assert!(!write(&session, "f", content).await.is_error);
    }
    scratch.write("root/f", "again");
    assert_refused(write(&session, "f", "four").await, "`read` it again");
}

#[tokio::test]
async fn neither_reading_a_part_nor_moving_the_file_counts_as_seeing_an_edit() {
    let scratch = Scratch::new();
    scratch.write("root/f", "one\n");
    let session = scratch.session();
    read(&session, "f").await;
    scratch.write("root/f", "one\nthe user's\n");
    call(&session, "read", json!({"path": "f", "limit": 1})).await;
    assert_refused(write(&session, "f", "two\n").await, "`read` it again");
    files(&session, json!([{"op": "move", "path": "f", "to": "g"}])).await;
    assert_refused(write(&session, "g", "two\n").await, "`read` it again");
}

#[tokio::test]
async fn line_ends_are_converted_when_asked_and_an_edit_that_changes_nothing_says_so() {
    let scratch = Scratch::new();
    scratch.write("root/f", "a\r\nb\r\n");
    let session = scratch.session();
    let replace = async |old: &str, new: &str| {
        let edit =
            json!({"op": "replace", "path": "f", "old": old, "new": new, "replace_all": true});
        files(&session, json!([edit])).await
    };
    assert!(write(&session, "f", "a\nb\n").await.text.contains("f is unchanged"));
    assert!(replace("a", "a").await.text.contains("f is unchanged"));
    assert_refused(replace("\r", "").await, "to change line ends");
    replace("\r\n", "\n").await;
    assert_eq!(scratch.read("root/f"), "a\nb\n");
    replace("\n", "\r\n").await;
    assert_eq!(scratch.read("root/f"), "a\r\nb\r\n");
}

#[tokio::test]
async fn a_file_is_read_and_edited_in_its_encoding_or_left_alone() {
    let scratch = Scratch::new();
    let replace = |old, new| json!([{"op": "replace", "path": "f", "old": old, "new": new}]);
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let utf16 = |text: &str| {
            format!("\u{feff}{text}").encode_utf16().flat_map(unit).collect::<Vec<_>>()
        };
        let session = scratch.session();
        scratch.write("root/f", utf16("é 😀\r\nb\r\n"));
        assert_eq!(read(&session, "f").await.text, "é 😀\r\nb\r\n");
        files(&session, replace("😀\nb", "ü\nc")).await;
        assert_eq!(fs::read(scratch.at("root/f")).unwrap(), utf16("é ü\r\nc\r\n"));
        write(&session, "f", "ß\n").await;
        assert_eq!(fs::read(scratch.at("root/f")).unwrap(), utf16("ß\r\n"));
    }
    let session = scratch.session();
    for (before, operations, words) in [
        (&b"caf\xE9 a"[..], replace(" a", " ü"), "two encodings"),
        (b"caf\xE9 a", replace("caf\u{fffd}", "x"), "not UTF-8"),
        (
            b"caf\xE9 a",
            json!([{"op": "write", "path": "f", "content": "caf\u{fffd} b"}]),
            "not UTF-8",
        ),
        (b"\xFF\xFE\0\0a\0\0\0", json!([{"op": "write", "path": "f", "content": "b"}]), "UTF-32"),
        (b"\x95\x5C", replace("\\", "/"), "inside a character"),
        (b"a\0b\0", replace("a", "xy"), "no byte-order mark"),
        (b"\xFF\xFEa\0\0\xD8", replace("a", "b"), "not valid UTF-16LE"),
    ] {
        scratch.write("root/f", before);
        assert_refused(files(&session, operations).await, words);
        assert_eq!(fs::read(scratch.at("root/f")).unwrap(), before);
    }
}

#[tokio::test]
async fn every_match_is_replaced_on_request() {
    let scratch = Scratch::new();
    scratch.write("root/f", "aaa\r\naa\n");
    let all =
        json!([{"op": "replace", "path": "f", "old": "aa", "new": "aa\n", "replace_all": true}]);
    assert_eq!(files(&scratch.session(), all).await.text, "edited f in 2 places");
    assert_eq!(scratch.read("root/f"), "aa\r\na\r\naa\n\n");
}

#[tokio::test]
async fn a_model_gets_line_numbers_and_pictures() {
    let scratch = Scratch::new();
    scratch.write("root/f", "a\n\nb");
    let session = scratch.model_session(SessionOptions::new("s"));
    assert_eq!(read(&session, "f").await.text, "1\ta\n2\t\n3\tb");
    assert_eq!(read(&scratch.session(), "f").await.text, "a\n\nb");

    let gif = |side: u16| [&b"GIF89a"[..], &side.to_le_bytes(), b"\x01\0\0\0\0;"].concat();
    scratch.write("root/misnamed.png", gif(2));
    let shown = read(&session, "misnamed.png").await;
    assert_eq!(shown.text, "[image/gif, 2 by 1 pixels]");
    assert_eq!(shown.images, [moorline_backend::Image::new("image/gif", "R0lGODlhAgABAAAAADs=")]);
    scratch.write("root/wide.gif", gif(9000));
    assert_refused(read(&session, "wide.gif").await, "from 1 to 8000");
    scratch.write("root/large.gif", [gif(2), vec![0; 4_000_000]].concat());
    assert_refused(read(&session, "large.gif").await, "smaller copy");
}
