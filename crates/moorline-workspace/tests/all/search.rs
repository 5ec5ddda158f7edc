use std::{os::unix::fs::symlink, sync::mpsc, time::Duration};

use moorline_workspace::{SessionOptions, search::FindOptions};
use serde_json::json;

use crate::{Scratch, call, open};

#[tokio::test]
async fn find_and_search_give_short_ordered_answers() {
    let scratch = Scratch::new();
    scratch.write("root/.gitignore", "out");
    scratch.write("root/out/made.rs", "boat");
    scratch.write("root/src/a.rs", "one\nboat(\ntwo\nthree\nfour\nBoat\n");
    scratch.write("root/src/b.md", "boat\nboat\n");
    let (handle, session) = open(scratch.options());
    for (tool, arguments, expected) in [
        ("find", json!({"query": "**/*.rs"}), "src/a.rs"),
        ("find", json!({"query": "made"}), "[no path matches]"),
        ("find", json!({"query": "made", "ignored": true}), "out/made.rs"),
        ("find", json!({"query": "src", "limit": 1}), "src/\n[1 of 3 shown]"),
        (
            "find",
            json!({"query": "a", "path": "no"}),
            "cannot search no: No such file or directory (os error 2)",
        ),
        (
            "search",
            json!({"pattern": "boat", "limit": 2}),
            "src/a.rs:2:boat(\nsrc/b.md:1:boat\n[2 of 3 shown]",
        ),
        ("search", json!({"pattern": "boat", "files_only": true}), "src/a.rs\nsrc/b.md"),
        ("search", json!({"pattern": "boat(", "literal": true}), "src/a.rs:2:boat("),
        ("search", json!({"pattern": "ship"}), "[no match in 3 files]"),
        (
            "search",
            json!({"pattern": "boat", "ignore_case": true, "glob": "*.rs", "context": 1, "limit": 1}),
            "src/a.rs-1-one\nsrc/a.rs:2:boat(\nsrc/a.rs-3-two\n[1 of 2 shown]",
        ),
    ] {
        assert_eq!(call(&session, tool, arguments.clone()).await.text, expected, "{arguments}");
    }
    let bad = call(&session, "search", json!({"pattern": "boat("})).await;
    assert!(bad.is_error && bad.text.contains("set `literal`"));
    let below = handle.create_session(SessionOptions::new("below").folder("src")).unwrap();
    assert_eq!(call(&below, "search", json!({"pattern": "one"})).await.text, "a.rs:1:one");

    scratch.write("root/big", format!("{}\n", "z".repeat(300)).repeat(6000));
    let flood = call(&session, "search", json!({"pattern": "zz", "limit": 99999})).await.text;
    assert!(flood.len() < 34_000 && flood.contains("of 5000 shown]\n[the search stopped there"));
}

#[tokio::test]
async fn nothing_hidden_or_outside_the_root_is_found() {
    let scratch = Scratch::new();
    for path in ["out/f.py", "root/data/f.py", "root/config/f.py", "root/keys/f.py", "root/f.py"] {
        scratch.write(path, "def f(): pass");
    }
    symlink(scratch.at("out"), scratch.at("root/away")).unwrap();
    symlink(scratch.at("root/data/f.py"), scratch.at("root/link.py")).unwrap();
    let server = json!({"x": {"command": "false", "extensionToLanguage": {".x": "x"}}});
    scratch.write("root/config/lsp.json", server.to_string());
    let options = scratch.options().home(scratch.at("root/data")).hide("keys").confined(false);
    let (_handle, session) = open(options.config_dir(scratch.at("root/config")));
    for (tool, mut arguments, expected) in [
        ("find", json!({"query": "f.py", "ignored": true}), "f.py"),
        ("search", json!({"pattern": "def", "ignored": true}), "f.py:1:def f(): pass"),
        #[cfg(feature = "symbols")]
        ("symbols", json!({"name": "f"}), "f.py:1:5: function: def f(): pass"),
        #[cfg(feature = "lsp")]
        (
            "lsp",
            json!({"action": "diagnostics", "path": "f.py"}),
            "no language server is configured for f.py; use the other search tools, or the user can add one to .moorline/lsp.json",
        ),
    ] {
        assert_eq!(call(&session, tool, arguments.clone()).await.text, expected);
        for path in ["..", "away", "data", "keys/f.py", "link.py"] {
            arguments["path"] = path.into();
            assert!(call(&session, tool, arguments.clone()).await.denied, "{tool} {path}");
        }
    }
}

#[tokio::test]
async fn a_live_search_is_tagged_and_ends_with_its_session() {
    let scratch = Scratch::new();
    scratch.write("root/harbour", "");
    let ((handle, session), (sender, batches)) = (open(scratch.options()), mpsc::channel());
    let searches = handle.file_searches();
    searches.set_sink(move |batch| drop(sender.send(batch.clone())));
    let id = session.open_file_search("window", FindOptions::new()).unwrap();
    searches.set_query(id, "hbr").unwrap();
    let batch = batches.recv_timeout(Duration::from_secs(60)).unwrap();
    assert_eq!((&*batch.owner.session, &*batch.owner.client, batch.search), ("main", "window", id));
    assert_eq!(batch.found.total, 1);
    session.end().await;
    assert!(
        searches.poll(id).is_err() && session.open_file_search("w", FindOptions::new()).is_err()
    );
}

#[cfg(feature = "symbols")]
#[tokio::test]
async fn sessions_of_one_root_share_an_index_that_follows_the_shell() {
    use moorline_workspace::WorkspaceEventKind;

    let scratch = Scratch::new();
    scratch.write("root/a.go", "package a\nfunc Sail() {}\n");
    scratch.write("root/.git/HEAD", "ref: refs/heads/a");
    scratch.write("other/b.rs", "fn Sail() {}");
    let (handle, session) = open(scratch.options());
    handle.add_root("other", &scratch.at("other")).unwrap();
    let elsewhere = handle.create_session(SessionOptions::new("o").root("other")).unwrap();
    let neighbour = handle.create_session(SessionOptions::new("n")).unwrap();
    let defined = call(&elsewhere, "symbols", json!({"name": "a.Sail"})).await.text;
    assert_eq!(defined, "b.rs:1:4: function: fn Sail() {}");
    let outline = call(&session, "symbols", json!({"path": "a.go"})).await.text;
    assert_eq!(outline, "a.go:2:6: function: func Sail() {}");

    crate::shell(&session, "echo 'var x = Sail()' >> a.go").await;
    scratch.write("root/.git/HEAD", "ref: refs/heads/moved");
    let mut bus = handle.subscribe();
    let used = call(&neighbour, "symbols", json!({"name": "Sail", "references": true})).await;
    assert_eq!(used.text, "a.go:3:9: var x = Sail()");
    let [_, head, files] = [(); 3].map(|()| bus.try_recv().unwrap().kind);
    assert_eq!(head, WorkspaceEventKind::HeadMoved);
    assert!(
        matches!(files, WorkspaceEventKind::FilesChanged { paths, count: 1, .. } if paths == ["a.go"])
    );
}

#[cfg(feature = "lsp")]
#[tokio::test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
async fn a_server_is_sandboxed_starts_again_and_dies_with_the_workspace() {
    // Answers the greeting, and gives up once it is shown a file.
    const SERVER: &str = r#"cat ../data/private > seen; echo "$MOORLINE_API_KEY" >> seen
        touch ../escaped; read -r header; echo $$ > pid
        printf 'Content-Length: 20\r\n\r\n{"id":1,"result":{}}'
        until [ "${text#*textDocument/didOpen}" != "$text" ]; do read -r text; done; echo worn out >&2"#;
    let scratch = Scratch::new();
    let server =
        json!({"command": "sh", "args": ["-c", SERVER], "extensionToLanguage": {".x": "x"}});
    scratch.write("config/lsp.json", json!({"x": server}).to_string());
    scratch.write("data/private", "private");
    scratch.write("root/a.x", "a");
    let options = scratch.options().home(scratch.at("data")).config_dir(scratch.at("config"));
    let (handle, session) = open(options.environment([("MOORLINE_API_KEY", "dummy-key-012345")]));
    let start = async || session.language_server("a.x".as_ref()).await.unwrap();

    start().await;
    assert_eq!((scratch.read("root/seen"), scratch.at("escaped").exists()), ("\n".into(), false));
    let first = scratch.read("root/pid");
    let hover =
        call(&session, "lsp", json!({"action": "hover", "path": "a.x", "symbol": "a"})).await;
    assert!(
        hover.text.contains("`x` has stopped") && hover.text.ends_with("worn out"),
        "{hover:?}"
    );

    start().await;
    let second = scratch.read("root/pid");
    assert!(second != first && crate::alive(&second));
    drop((handle, session));
    crate::until(|| !crate::alive(&second)).await;
}

#[tokio::test]
async fn a_search_of_a_folder_shows_no_line_of_a_file_that_a_rule_denies() {
    let scratch = Scratch::new();
    scratch.write("root/src/open.py", "def key(): return 1\n");
    scratch.write("root/src/private.py", "def key(): return 'hunter2'\n");
    scratch.write("root/src/secret.py", "def key(): return 'hunter2'\n");
    let (handle, _) = open(scratch.options());
    let rules = moorline_policy::Rules::new()
        .deny("Read(/src/secret.py)".parse().unwrap())
        .ask("Read(private.py)".parse().unwrap());
    let session =
        handle.create_session(SessionOptions::new("s").folder("src").add_rules(rules)).unwrap();
    let mut searches = vec![("search", json!({"pattern": "key"}))];
    searches.extend(cfg!(feature = "symbols").then(|| ("symbols", json!({"name": "key"}))));
    for (tool, arguments) in searches {
        let text = call(&session, tool, arguments.clone()).await.text;
        assert!(text.contains("return 1") && !text.contains("hunter2"), "{text}");
        assert!(text.contains("a rule guards") && !text.contains("shown"), "{text}");
        // More hits than any limit, and a line too long to index.
        for content in ["def key(): pass\n".repeat(6000), "key ".repeat(5000)] {
            scratch.write("root/src/private.py", &content);
            assert_eq!(call(&session, tool, arguments.clone()).await.text, text);
        }
    }
    let guess = async |pattern| call(&session, "search", json!({"pattern": pattern})).await.text;
    assert_eq!(guess("hunter2").await, guess("hunter3").await);
}
