//! A server on streamable HTTP that goes down, starts anew or repeats its token.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
};

use moorline_mcp::{HubEvent, McpHub, ServerConfig};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

const TOKEN: &str = "a-long-private-token";

#[derive(Clone, Copy)]
enum Mood {
    Well,
    Down,
    /// It has started anew, and knows no session until the next handshake.
    Forgetful,
    /// It fails each call with an error that names no request.
    FailsCalls,
}

fn answer(mut stream: &TcpStream, mood: &Mutex<Mood>) {
    let mut reader = BufReader::new(stream);
    let head = Vec::from_iter(
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
    );
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let request: Value =
        serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
    let result = |result| (200, json!({"jsonrpc": "2.0", "id": request["id"], "result": result}));
    let error = |status, text: &str| {
        (status, json!({"jsonrpc": "2.0", "error": {"code": -32000, "message": text}}))
    };
    let mut mood = mood.lock();
    let (status, body) = match (request["method"].as_str(), *mood) {
        (_, Mood::Down) => return,
        (None, _) => (405, Value::Null),
        (Some("initialize"), _) => {
            *mood = Mood::Well;
            let info = json!({"name": "r", "version": "1"});
            let version = &request["params"]["protocolVersion"];
            result(
                json!({"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info, "instructions": TOKEN}),
            )
        }
        (_, Mood::Forgetful) => error(400, "no valid session"),
        (Some("tools/list"), _) => result(
            json!({"tools": [{"name": "who", "description": TOKEN, "inputSchema": {"type": "object"}}]}),
        ),
        (Some("tools/call"), Mood::FailsCalls) => error(500, &format!("{TOKEN} broke it")),
        (Some("tools/call"), _) => result(json!({"content": [{"type": "text", "text": TOKEN}]})),
        _ => (202, Value::Null),
    };
    let head = "content-type: application/json\r\nmcp-session-id: s\r\nconnection: close";
    drop(write!(stream, "HTTP/1.1 {status} X\r\n{head}\r\n\r\n{body}"));
}

async fn connect(first: Mood) -> (McpHub, UnboundedReceiver<String>, Arc<Mutex<Mood>>) {
    let (listener, mood) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(first)));
    let (url, its_mood) =
        (format!("http://{}/", listener.local_addr().unwrap()), Arc::clone(&mood));
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| answer(&stream, &its_mood))
    });
    let (sender, losses) = unbounded_channel();
    let hub = McpHub::new([].into(), move |event| {
        if let HubEvent::ServerLost { cause, .. } = event {
            drop(sender.send(cause));
        }
    });
    hub.add(ServerConfig::http("r", url).header("Authorization", format!("Bearer {TOKEN}")));
    hub.connect().await;
    (hub, losses, mood)
}

async fn call(hub: &McpHub) -> String {
    hub.call("mcp__r__who", &json!({})).await.text
}

#[tokio::test]
async fn a_server_that_has_started_anew_is_lost_and_then_reached_again_however_often() {
    let (hub, mut losses, mood) = connect(Mood::Well).await;
    for _ in 0..5 {
        assert_eq!(call(&hub).await, "[redacted]");
        *mood.lock() = Mood::Forgetful;
        let failure = call(&hub).await;
        assert!(failure.contains("no valid session"), "{failure}");
        assert!(losses.recv().await.unwrap().starts_with("has stopped"));
        assert!(hub.tools().is_empty());
        hub.connect().await;
    }
}

#[tokio::test]
async fn a_failed_call_shows_no_token_and_leaves_the_server_in_use() {
    let (hub, mut losses, mood) = connect(Mood::Well).await;
    assert_eq!([&hub.tools()[0].description, &hub.instructions("r").unwrap()], ["[redacted]"; 2]);
    *mood.lock() = Mood::FailsCalls;
    let failure = call(&hub).await;
    assert!(failure.ends_with("[redacted] broke it"), "{failure}");
    *mood.lock() = Mood::Well;
    assert_eq!(call(&hub).await, "[redacted]");
    assert!(losses.try_recv().is_err());
}

#[tokio::test]
async fn a_server_that_is_down_at_first_is_reported_once_and_tried_each_time() {
    let (hub, mut losses, mood) = connect(Mood::Down).await;
    hub.connect().await;
    assert!(losses.try_recv().unwrap().starts_with("did not start"));
    assert!(losses.try_recv().is_err());
    *mood.lock() = Mood::Well;
    hub.connect().await;
    assert_eq!(call(&hub).await, "[redacted]");
}
