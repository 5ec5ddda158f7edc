//! A collector on loopback, whose requests the official `opentelemetry-proto` decodes.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering},
        mpsc,
    },
};

use moorline_e2e::{
    peers,
    scene::{Json, Scene, json_lines},
};
use serde_json::Value;

/// In place of a status: no answer, ever.
pub(crate) const SILENCE: u16 = 0;

pub(crate) struct Request {
    pub(crate) head: String,
    pub(crate) body: Vec<u8>,
}

pub(crate) struct Collector {
    pub(crate) url: String,
    pub(crate) requests: mpsc::Receiver<Request>,
    status: Arc<AtomicU16>,
}

impl Collector {
    /// Every later run of the scene is pointed at it.
    pub(crate) fn of(scene: &mut Scene) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        scene.set_env("OTEL_EXPORTER_OTLP_ENDPOINT", &url);
        let ((sender, requests), status) = (mpsc::channel(), Arc::new(AtomicU16::new(200)));
        let answer = Arc::clone(&status);
        std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut connection in listener.incoming().flatten() {
                // Its sender may have been killed.
                let Some(request) = read(BufReader::new(&connection)) else { continue };
                let status = answer.load(Ordering::SeqCst);
                let _ = sender.send(request);
                match status {
                    SILENCE => unanswered.push(connection),
                    _ => drop(write!(
                        connection,
                        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
                    )),
                }
            }
        });
        Self { url, requests, status }
    }

    pub(crate) fn answer_with(&self, status: u16) {
        self.status.store(status, Ordering::SeqCst);
    }

    /// The spans that have come since the last call, by id.
    pub(crate) fn spans(&self, scene: &Scene) -> Vec<Value> {
        decode(scene, self.requests.try_iter())
    }
}

fn read(mut connection: impl BufRead) -> Option<Request> {
    let mut head = String::new();
    while connection.read_line(&mut head).ok()? > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "))?;
    let mut body = vec![0; length.parse().ok()?];
    connection.read_exact(&mut body).ok()?;
    Some(Request { head, body })
}

pub(crate) fn decode(scene: &Scene, requests: impl IntoIterator<Item = Request>) -> Vec<Value> {
    let mut decoder = scene.command(peers::pip("otlp", &["opentelemetry-proto==1.46.2"]));
    decoder.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("suites/traces/decode.py"));
    for (number, Request { head, body }) in requests.into_iter().enumerate() {
        assert!(
            head.starts_with("POST /v1/traces ") && head.contains("application/x-protobuf"),
            "{head}"
        );
        let file = format!("../request-{number}");
        scene.write(&file, body);
        decoder.arg(file);
    }
    let mut spans = json_lines(&scene.finish(&mut decoder).exited(0).stdout);
    spans.sort_by_key(|span| span.text("id"));
    spans
}

/// Each span as the path of names that leads to it, sorted. All must be of one trace, each once, and hang from `caller`.
pub(crate) fn tree(spans: &[Value], caller: &str) -> Vec<String> {
    assert!(
        spans
            .windows(2)
            .all(|two| two[0]["trace"] == two[1]["trace"] && two[0]["id"] != two[1]["id"]),
        "{spans:#?}"
    );
    let path = |span: &Value| {
        let (mut path, mut parent) = (span.text("name"), span.text("parent"));
        while parent != caller {
            let above = spans
                .iter()
                .find(|it| it["id"] == *parent)
                .unwrap_or_else(|| panic!("no parent of {span}"));
            (path, parent) = (format!("{} > {path}", above.text("name")), above.text("parent"));
        }
        path
    };
    let mut paths = Vec::from_iter(spans.iter().map(path));
    paths.sort();
    paths
}
