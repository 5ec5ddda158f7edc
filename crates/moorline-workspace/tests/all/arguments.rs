//! A call does what the model meant, or says why it cannot.

use std::fs;

use moorline_backend::ToolProvider;
use moorline_workspace::{Hook, HookEvent, SessionOptions, WorkspaceHandle};
use serde_json::json;

use crate::{Scratch, assert_refused, call, files, open, read, shell, write};

#[tokio::test]
async fn an_unknown_argument_is_refused_by_name_on_every_tool() {
    let scratch = Scratch::new();
    scratch.write("root/build/f", "text");
    let session = scratch.session();
    for tool in session.tools().iter() {
        assert_refused(
            call(&session, &tool.name, json!({"dry_run": true})).await,
            "no argument `dry_run`",
        );
    }
    let edit = |operation| json!({"operations": [operation]});
    for (tool, arguments, words) in [
        (
            "shell",
            json!({"command": "rm -r build", "workdir": "web"}),
            "`workdir`; begin `command` with `cd",
        ),
        ("shell", json!({"command": "rm -r build", "timeout": 5000}), "`timeout_s`, in seconds"),
        ("shell", json!({"command": ["rm", "-r", "build"]}), "`command` must be a string"),
        ("shell", json!({"command": "true", "cmd": "rm -r build"}), "given twice"),
        ("read", json!({"path": "build/f", "offset": -5}), "`offset` must be a whole number"),
        ("files", json!({"operations": "[{\"op\":"}), "`operations` must be a JSON array"),
        ("files", edit(json!({"op": "delete", "path": "build/f", "old": "ex"})), "no field `old`"),
        (
            "files",
            edit(json!({"op": "append", "path": "build/f"})),
            "`operations[0].op` must be one of",
        ),
        (
            "files",
            edit(json!({"op": "write", "path": "build/f", "content": "", "append": true})),
            "`operations[0].append`",
        ),
    ] {
        assert_refused(call(&session, tool, arguments).await, words);
    }
    assert_eq!(scratch.read("root/build/f"), "text");
}

#[tokio::test]
async fn what_can_mean_only_one_thing_is_accepted_and_the_guards_see_that() {
    let scratch = Scratch::new();
    let options = scratch.options().environment([("HOME", scratch.at("root"))]);
    let handle = WorkspaceHandle::open(options).unwrap();
    handle.add_hook(Hook::new("h", HookEvent::BeforeTool, ["sh", "-c", "cat > ../seen"]));
    let session = handle.create_session(SessionOptions::new("s")).unwrap();
    let path = scratch.at("root/f");
    let plain = json!({"op": "write", "path": path, "content": "1\n2\n"});
    for arguments in [
        json!({"operations": json!([plain]).to_string()}),
        json!({"operations": [plain.to_string()]}),
        json!({"operations": plain, "description": "why", "mode": null}),
        json!(json!({"operations": [plain]}).to_string()),
        json!({"op": "WRITE", "file_path": "~/f", "content": "1\n2\n", "old": null}),
    ] {
        let output = call(&session, "files", arguments.clone()).await;
        assert!(!output.is_error, "{arguments}: {output:?}");
        let seen: serde_json::Value = serde_json::from_str(&scratch.read("seen")).unwrap();
        assert_eq!(seen["tool_input"], json!({"operations": [plain]}));
    }
    let window = json!({"path": "f", "offset": "2", "limit": 1.0, "line_numbers": "True"});
    assert_eq!(call(&session, "read", window).await.text, "2\t2\n");
}

#[tokio::test]
async fn a_path_is_never_taken_literally_where_a_shell_would_expand_it() {
    let scratch = Scratch::new();
    let (_, session) = open(scratch.options().environment([("HOME", scratch.at("home"))]));
    shell(&session, "out=dist").await;
    for path in ["~/.rc", "$HOME/.rc"] {
        assert_refused(write(&session, path, "").await, "home/.rc is outside the workspace");
    }
    for path in [
        "~bob/x", "$out/x", "a/${X}", "$DIR/x", "$(pwd)/x", "*.log", "x.{c,h}", "a\\ b", "'a b'",
        "x ",
    ] {
        assert_refused(write(&session, path, "").await, "does not interpret");
    }
    assert_eq!(fs::read_dir(scratch.at("root")).unwrap().count(), 0);

    assert!(!write(&session, "$TMPDIR/note", "kept").await.is_error);
    assert_eq!(shell(&session, "cat $TMPDIR/note; touch '$ODD'").await.text, "kept");
    for path in ["app/[slug].tsx", "routes/$id.tsx", "{{name}}/it's", "A$Inner.class", "$ODD"] {
        write(&session, path, "plain").await;
        assert_eq!(scratch.read(&format!("root/{path}")), "plain", "{path}");
    }
}

#[tokio::test]
async fn a_relative_path_says_where_it_led_when_the_shell_is_elsewhere() {
    let scratch = Scratch::new();
    scratch.write("root/package.json", "top");
    scratch.write("root/web/package.json", "web");
    let session = scratch.model_session(SessionOptions::new("s"));
    shell(&session, "cd web").await;
    let (root, web) = (scratch.at("root"), scratch.at("root/web"));
    let doubt = |name| {
        format!("is {}/{name}: paths here do not start at {}", root.display(), web.display())
    };

    assert_refused(write(&session, "package.json", "new").await, &doubt("package.json"));
    assert_refused(
        files(&session, json!([{"op": "delete", "path": "package.json"}])).await,
        "whole path",
    );
    assert!(write(&session, "new.js", "").await.text.contains(&doubt("new.js")));
    assert_eq!(write(&session, "web/package.json", "new").await.text, "wrote web/package.json");
    assert!(read(&session, "package.json").await.text.contains(&doubt("package.json")));
    let replace = json!([{"op": "replace", "path": "package.json", "old": "p", "new": "x"}]);
    assert_refused(files(&session, replace).await, "whole path");
    assert!(!write(&session, "$PWD/here", "web").await.is_error);
    assert_eq!([scratch.read("root/package.json"), scratch.read("root/web/here")], ["top", "web"]);
}
