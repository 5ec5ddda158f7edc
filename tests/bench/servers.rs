//! The fake provider and the A2A server under load.

use std::{
    net::{TcpListener, TcpStream},
    process::Command,
    time::{Duration, Instant},
};

use moorline_e2e::{
    binary, peers,
    scene::{Running, Scene},
    served::{Served, say},
};
use moorline_fake_provider::{FakeProvider, Reply, Script};
use serde_json::json;

use crate::{
    agents::peer_file,
    load::Load,
    measure::{alone, in_turns, ms, peak_memory, row},
};

/// Starts a server, given its port as its last argument. Gives it, its address and the ms until it took a connection.
fn listen(scene: &Scene, mut command: Command) -> (Running, String, f64) {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let started = Instant::now();
    let server = scene.start(command.arg(address.port().to_string()));
    while TcpStream::connect(address).is_err() {
        assert!(started.elapsed() < Duration::from_secs(60), "{command:?} did not start");
        std::thread::sleep(Duration::from_micros(200));
    }
    (server, address.to_string(), ms(started.elapsed()))
}

pub(crate) fn fake_provider() {
    let aimock = peers::npm("aimock", &["@copilotkit/aimock@1.44.0"]).join("llmock");
    let (scene, chunks) = (Scene::new([]), ["word "; 20]);
    scene.write("script.json", json!({"default": {"chunks": chunks}}).to_string());
    scene.write("fixtures.json", json!({"fixtures": [{"match": {"userMessage": "hello"}, "response": {"content": chunks.concat()}}]}).to_string());
    let start = |program: &std::path::Path, arguments: &[&str]| {
        let mut command = scene.command(program);
        command.args(arguments).arg("--port");
        listen(&scene, command)
    };
    let ours = || start(&binary("moorline-fake-provider"), &["--script", "script.json"]);
    let theirs = || {
        start(
            &aimock,
            &["--fixtures", "fixtures.json", "--chunk-size", "5", "--log-level", "silent"],
        )
    };

    let request =
        json!({"model": "m", "stream": true, "messages": [{"role": "user", "content": "hello"}]})
            .to_string();
    let rate = |(_server, address, _): (Running, String, f64)| {
        Load {
            address: &address,
            path: "/v1/chat/completions",
            connections: 32,
            body: &|_| request.clone(),
            proof: "[DONE]",
        }
        .rate()
    };
    row(
        "fake provider, streamed 20-chunk replies, 32 connections",
        "/s",
        rate(ours()),
        "aimock",
        rate(theirs()),
    );
    let [a, b] = in_turns(11, [&mut || ours().2, &mut || theirs().2]);
    row("its start", "ms", a, "aimock", b);
}

pub(crate) fn a2a() {
    let python =
        peers::pip("a2a-server", &["a2a-sdk[http-server,sqlite]==1.4.1", "uvicorn==0.40.0"]);
    let request = |number| {
        json!({"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": say(&format!("c{number}"), "hello")}).to_string()
    };
    let rate = |address: &str| {
        Load { address, path: "/a2a", connections: 8, body: &request, proof: "completed" }.rate()
    };
    let scene = Scene::new(Script::new().default_reply(Reply::text("done")));
    let ours = rate(&Served::start(&scene, &[]).address);
    let mut peer = scene.command(python);
    peer.arg(peer_file("a2a_server.py")).arg(scene.path("tasks.sqlite"));
    let (_server, address, _) = listen(&scene, peer);
    row(
        "blocking `message/send`, fully durable, 8 connections",
        "/s",
        ours,
        "a2a-sdk with SQLite",
        rate(&address),
    );

    let scene =
        Scene::with(FakeProvider::start(Script::new().default_reply(Reply::stall())).unwrap());
    let server = Served::start(&scene, &[]);
    let _clients: Vec<_> = (0..1000)
        .map(|number| server.begin("message/send", say(&format!("c{number}"), "hello")))
        .collect();
    scene.fake.received(1000).blocking();
    alone(
        "peak memory with 1,000 tasks stalled in one server",
        "MiB",
        peak_memory(server.process.id()).unwrap(),
    );
}
