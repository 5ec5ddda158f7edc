//! What the gateway adds to the wait for a streamed reply.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Instant,
};

use moorline_gateway::{Api, Gateway, Traffic, Upstream};
use serde_json::json;

use crate::{
    endpoint::Endpoint,
    measure::{alone, in_turns, ms},
};

/// Gives its address and its token. Its thread admits every request, and lasts as long as the process.
fn start_gateway(upstream: &str) -> (String, String) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let builder = Gateway::builder().upstream(Upstream::new(Api::OpenAi, upstream).unwrap());
    let mut gateway = runtime.block_on(async { builder.start() }).unwrap();
    let reached_by = (format!("127.0.0.1:{}", gateway.port()), gateway.token().to_owned());
    std::thread::spawn(move || {
        runtime.block_on(async {
            loop {
                if let Traffic::Request(pass) = gateway.next().await {
                    pass.admit();
                }
            }
        })
    });
    reached_by
}

/// From the start of a request until the first event of its reply, in ms, on a connection that is kept alive.
fn first_event(connection: &mut TcpStream, request: &str) -> f64 {
    let (started, mut reply, mut first) = (Instant::now(), String::new(), None);
    connection.write_all(request.as_bytes()).unwrap();
    // The gateway sends the body in chunks, and the endpoint does not.
    while !reply.ends_with("[DONE]\n\n") && !reply.ends_with("\r\n0\r\n\r\n") {
        let mut buffer = [0; 4096];
        let length = connection.read(&mut buffer).unwrap();
        assert!(length > 0, "{reply}");
        reply.push_str(str::from_utf8(&buffer[..length]).unwrap());
        if first.is_none() && reply.contains("data:") {
            first = Some(started.elapsed());
        }
    }
    ms(first.unwrap())
}

pub(crate) fn first_byte() {
    let endpoint = Endpoint::start(|_| None);
    let (gateway, token) = start_gateway(&endpoint.url);
    let direct = endpoint.url.trim_start_matches("http://").trim_end_matches("/v1");
    let [mut direct, mut relayed] = [direct, &gateway].map(|address| {
        let connection = TcpStream::connect(address).unwrap();
        connection.set_nodelay(true).unwrap();
        connection
    });
    for kilobytes in [1, 100, 1000] {
        let message = json!({"role": "user", "content": "some words ".repeat(90)});
        let body = json!({"model": "m", "stream": true, "messages": vec![message; kilobytes]});
        let body = body.to_string();
        let request = format!(
            "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let [without, with] = in_turns(
            501,
            [&mut || first_event(&mut direct, &request), &mut || {
                first_event(&mut relayed, &request)
            }],
        );
        let work =
            format!("what the gateway adds to the first byte, for a request of {kilobytes} KB");
        alone(&work, "µs", (with - without) * 1000.0);
    }
}
