//! A bare HTTP client, so that tests see exactly what was written.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use moorline_fake_provider::{FakeProvider, Wire};
use serde_json::{Value, json};

pub(crate) const WIRES: [Wire; 5] =
    [Wire::Chat, Wire::Responses, Wire::Anthropic, Wire::Codex, Wire::Gemini];
pub(crate) const HEADERS: &str =
    "Authorization: Bearer sk-secret\r\nanthropic-version: 2023-06-01\r\n";

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) head: String,
    pub(crate) body: String,
    pub(crate) chunks: usize,
    pub(crate) complete: bool,
}

impl Answer {
    pub(crate) fn read(mut socket: impl Read) -> Self {
        let mut bytes = Vec::new();
        socket.read_to_end(&mut bytes).unwrap();
        let split = bytes.windows(4).position(|w| w == b"\r\n\r\n").unwrap() + 4;
        let head = String::from_utf8(bytes[..split].to_vec()).unwrap();
        let (mut rest, mut body, mut chunks) = (&bytes[split..], Vec::new(), 0);
        let mut complete = !head.contains("chunked");
        if complete {
            body = rest.to_vec();
        }
        while !complete
            && let Ok(httparse::Status::Complete((at, size))) = httparse::parse_chunk_size(rest)
        {
            let end = at + size as usize;
            body.extend_from_slice(&rest[at..end]);
            (rest, chunks, complete) =
                (&rest[end + 2..], chunks + usize::from(size > 0), size == 0);
        }
        let (status, body) = (head[9..12].parse().unwrap(), String::from_utf8(body).unwrap());
        Self { status, head, body, chunks, complete }
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub(crate) fn events(&self) -> Vec<Value> {
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter(|data| *data != "[DONE]").map(|d| serde_json::from_str(d).unwrap()).collect()
    }
}

pub(crate) fn connect(to: SocketAddr, bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(to).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.write_all(bytes.as_bytes()).unwrap();
    socket
}

pub(crate) fn begin(to: SocketAddr, line: &str, headers: &str, body: &str) -> TcpStream {
    let length = body.len();
    connect(
        to,
        &format!(
            "{line} HTTP/1.1\r\nconnection: close\r\n{headers}content-length: {length}\r\n\r\n{body}"
        ),
    )
}

pub(crate) fn send(to: SocketAddr, line: &str, headers: &str, body: &str) -> Answer {
    Answer::read(begin(to, line, headers, body))
}

pub(crate) fn line(wire: Wire, body: &Value) -> &'static str {
    match wire {
        Wire::Chat => "POST /v1/chat/completions",
        Wire::Responses => "POST /v1/responses",
        Wire::Anthropic => "POST /v1/messages?beta=true",
        Wire::Codex => "POST /backend-api/codex/responses",
        _ if body["stream"] == true => "POST /v1beta/models/m1:streamGenerateContent?alt=sse",
        _ => "POST /v1beta/models/m1:generateContent",
    }
}

pub(crate) fn post(fake: &FakeProvider, wire: Wire, body: &Value) -> Answer {
    send(fake.address(), line(wire, body), HEADERS, &body.to_string())
}

/// The smallest valid streamed request.
pub(crate) fn prompt(wire: Wire, text: &str) -> Value {
    let messages = json!([{"role": "user", "content": text}]);
    match wire {
        Wire::Chat => json!({"model": "m1", "stream": true, "messages": messages}),
        Wire::Anthropic => {
            json!({"model": "m1", "stream": true, "max_tokens": 2000, "messages": messages})
        }
        Wire::Gemini => {
            json!({"stream": true, "contents": [{"role": "user", "parts": [{"text": text}]}]})
        }
        _ => json!({"model": "m1", "stream": true, "store": false, "input": messages}),
    }
}

pub(crate) fn ask(fake: &FakeProvider, wire: Wire) -> Answer {
    post(fake, wire, &prompt(wire, "hi"))
}

pub(crate) fn begin_chat(to: SocketAddr) -> TcpStream {
    begin(to, "POST /v1/chat/completions", HEADERS, &prompt(Wire::Chat, "hi").to_string())
}

pub(crate) fn merged(mut body: Value, changes: Value) -> Value {
    body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    body
}
