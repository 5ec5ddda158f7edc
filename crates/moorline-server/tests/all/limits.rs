use moorline_backend_mock::Script;
use moorline_server::Connections;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::support::{Fixture, asking, post, request, say, send};

#[tokio::test]
async fn parked_tasks_leave_room_for_another_context() {
    let fixture = Fixture::new([asking(&["call"]), asking(&["call"]), Script::text("done")]);
    let server = fixture.server("work").capacity(2, 8).start().unwrap();
    for (context, state) in [("a", "input-required"), ("b", "input-required"), ("c", "completed")] {
        assert_eq!(send(&server, say(context, &Value::Null, "go")).await["status"]["state"], state);
    }
}

#[tokio::test]
async fn json_that_would_swell_in_memory_is_refused_and_the_same_as_text_is_not() {
    let fixture = Fixture::new([Script::text("done")]);
    let server = fixture.server("work").start().unwrap();
    for data in [json!(vec![json!({}); 100_001]), json!(vec![0; 500_001])] {
        let mut params = say("c", &Value::Null, "go");
        params["message"]["parts"] = json!([{"kind": "data", "data": {"rows": data}}]);
        for path in ["/a2a", "/mcp"] {
            let (status, body) = post(&server, path, request("message/send", params.clone())).await;
            assert!(status == 413 && body.contains("as a file"), "{status} {body}");
        }
    }
    let mut params = say("c", &Value::Null, "go");
    params["message"]["parts"][0]["text"] = r#"\"{},"#.repeat(500_001).into();
    params["configuration"] = json!({"historyLength": 0});
    assert_eq!(send(&server, params).await["status"]["state"], "completed");
}

#[tokio::test]
async fn a_mounted_router_gets_the_limit_on_connections() {
    let fixture = Fixture::new([]);
    let server = fixture.server("work").start().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, app) =
        (listener.local_addr().unwrap(), axum::Router::new().nest("/agent", server.router()));
    tokio::spawn(Connections::new().limit(1).serve(listener, app, std::future::pending()));

    let mut open = Vec::new();
    for expected in ["HTTP/1.1 200", "HTTP/1.1 503"] {
        let mut client = TcpStream::connect(address).await.unwrap();
        client.write_all(b"GET /agent/healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();
        let mut status = [0; 12];
        client.read_exact(&mut status).await.unwrap();
        assert_eq!(status, expected.as_bytes());
        open.push(client);
    }
}
