use std::path::Path;

use moorline_backend::{AgentBackend, SessionSpec};
use moorline_backend_mock::{MockBackend, Script};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

async fn start(folder: &Path, script: Script) -> Result<(), String> {
    let spec = SessionSpec::new("s", folder).with_prompt("go");
    let started = MockBackend::with_scripts([script]).start(spec).await;
    started.map(drop).map_err(|error| error.to_string())
}

#[cfg(feature = "git")]
#[tokio::test]
async fn effects_run_as_write_commit_remove_whatever_the_order_of_the_calls() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let head_has = |path: &str| {
        let repository = git2::Repository::open(folder).unwrap();
        let head = repository.head().unwrap().peel_to_commit().unwrap();
        (head.parent_count(), head.tree().unwrap().get_path(path.as_ref()).is_ok())
    };
    start(folder, Script::text("").remove("a/b").commit("one").write("a/b", "x")).await.unwrap();
    assert_eq!((head_has("a/b"), folder.join("a/b").exists()), ((0, true), false));
    start(folder, Script::text("").commit("two")).await.unwrap();
    assert_eq!(head_has("a/b"), (1, false));
    start(folder, Script::text("").remove(".git")).await.unwrap();
    assert!(!folder.join(".git").exists());
}

#[tokio::test]
async fn paths_stay_under_the_folder() {
    let outer = tempfile::tempdir().unwrap();
    let (folder, empty) = (outer.path().join("inner"), || Script::text(""));
    let absolute = outer.path().join("x");
    for script in [empty().write("../x", ""), empty().write(&absolute, ""), empty().remove(".")] {
        assert!(start(&folder, script).await.unwrap_err().contains("not a path under"));
    }
    assert!(!absolute.exists());
}

#[tokio::test]
async fn connect_goes_through_the_proxy_and_needs_one() {
    let script = Script::text("").connect("example.invalid");
    let error = start("/nowhere".as_ref(), script.clone()).await.unwrap_err();
    assert!(error.contains("sets no HTTPS_PROXY"), "{error}");

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let proxy = async {
        let mut stream = BufReader::new(listener.accept().await.unwrap().0);
        let mut line = String::new();
        stream.read_line(&mut line).await.unwrap();
        stream.write_all(b"HTTP/1.1 403 Forbidden\r\nVia: test\r\n\r\n").await.unwrap();
        (line, stream)
    };
    let mock = MockBackend::with_scripts([script]);
    let spec = SessionSpec::new("s", "/nowhere").with_prompt("go").with_env("HTTPS_PROXY", url);
    let ((line, _open), started) = tokio::join!(proxy, mock.start(spec));
    started.unwrap();
    assert_eq!(line, "CONNECT example.invalid:443 HTTP/1.1\r\n");
    assert_eq!(mock.sessions()[0].connections, [("example.invalid:443".into(), 403)]);
}
