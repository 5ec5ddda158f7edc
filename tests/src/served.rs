//! A running `moorline serve`, and an HTTP client plain enough to say anything to it.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    time::Duration,
};

use moorline_fake_provider::Wire;
use serde_json::{Value, json};

use crate::scene::{Running, Scene};

/// A server. Dropping it is `kill -9`.
#[derive(Debug)]
pub struct Served {
    /// The process.
    pub process: Running,
    /// `HOST:PORT`.
    pub address: String,
}

/// An HTTP response whose body is still to be read.
#[derive(Debug)]
pub struct Response {
    /// The status.
    pub status: u16,
    /// The head, in lower case.
    pub head: String,
    body: BufReader<TcpStream>,
}

impl Response {
    /// Reads the head from a connection.
    pub fn from(connection: TcpStream) -> Self {
        let (mut body, mut head) = (BufReader::new(connection), String::new());
        while body.read_line(&mut head).unwrap() > 2 {}
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body }
    }

    /// The body.
    pub fn text(mut self) -> String {
        let mut text = String::new();
        self.body.read_to_string(&mut text).unwrap();
        text
    }

    /// The body as JSON.
    pub fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    /// The `result` of each server-sent event.
    pub fn events(self) -> impl Iterator<Item = Value> {
        let data = self
            .body
            .lines()
            .filter_map(|line| Some(line.unwrap().strip_prefix("data:")?.to_owned()));
        data.map(|data| serde_json::from_str::<Value>(&data).unwrap()["result"].take())
    }
}

/// The `params` of a blocking A2A 0.3 `message/send`.
pub fn message(context: &str, id: &str, parts: Value) -> Value {
    json!({
        "message": {"kind": "message", "role": "user", "messageId": id, "contextId": context, "taskId": null, "parts": parts},
        "configuration": {"acceptedOutputModes": ["text/plain"], "blocking": true},
    })
}

/// As [`message`], with one text part that is also its id.
pub fn say(context: &str, text: &str) -> Value {
    message(context, text, json!([{"kind": "text", "text": text}]))
}

impl Served {
    /// Starts one on a free port, pointed at the scene's provider.
    pub fn start(scene: &Scene, flags: &[&str]) -> Self {
        Self::start_at(scene, "127.0.0.1:0", flags)
    }

    /// Starts one at an address.
    pub fn start_at(scene: &Scene, address: &str, flags: &[&str]) -> Self {
        let mut command = scene.moorline(&[
            "serve",
            "--listen",
            address,
            "--base-url",
            &scene.fake.base_url(Wire::Chat),
        ]);
        let (process, stdout) = scene.start_piped(command.args(flags));
        let line =
            BufReader::new(stdout).lines().next().expect("the server ended at once").unwrap();
        Self { process, address: line.strip_prefix("listening on http://").unwrap().to_owned() }
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Sends a request without waiting for the answer. HTTP/1.0, so that a body ends with the connection.
    pub fn open(&self, line: &str, headers: &[&str], body: &str) -> TcpStream {
        let defaults = [
            format!("Host: {}", self.address),
            "Content-Type: application/json".into(),
            format!("Content-Length: {}", body.len()),
        ];
        let is_given = |default: &&String| {
            headers.iter().any(|header| header.split(':').next() == default.split(':').next())
        };
        let all = defaults
            .iter()
            .filter(|default| !is_given(default))
            .map(String::as_str)
            .chain(headers.iter().copied());
        let head: String = all.flat_map(|header| [header, "\r\n"]).collect();
        let mut connection = TcpStream::connect(&self.address).unwrap();
        connection.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        connection.write_all(format!("{line} HTTP/1.0\r\n{head}\r\n{body}").as_bytes()).unwrap();
        connection
    }

    /// Sends a request.
    pub fn request(&self, line: &str, headers: &[&str], body: &str) -> Response {
        Response::from(self.open(line, headers, body))
    }

    /// Starts an A2A call, in the version that the method belongs to.
    pub fn begin(&self, method: &str, params: Value) -> TcpStream {
        let headers: &[&str] = if method.contains('/') { &[] } else { &["A2A-Version: 1.0"] };
        self.open(
            "POST /a2a",
            headers,
            &json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}).to_string(),
        )
    }

    /// The whole JSON-RPC response to an A2A call.
    pub fn call(&self, method: &str, params: Value) -> Value {
        Response::from(self.begin(method, params)).json()
    }

    /// The result of an A2A call that must succeed.
    #[track_caller]
    pub fn result(&self, method: &str, params: Value) -> Value {
        let mut response = self.call(method, params);
        assert!(response["id"] == 7 && response["result"].is_object(), "{response}");
        response["result"].take()
    }

    /// The whole response to a bare MCP `tools/call`.
    pub fn tool(&self, name: &str, arguments: Value) -> Value {
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}});
        self.request("POST /mcp", &["Accept: */*"], &call.to_string()).json()
    }
}

/// A task's text, from everywhere that clients look.
pub fn reply_text(task: &Value) -> String {
    let holders = [task]
        .into_iter()
        .chain(task["artifacts"].as_array().into_iter().flatten())
        .chain([&task["status"]["message"]]);
    holders
        .filter_map(|holder| holder["parts"].as_array())
        .flatten()
        .filter_map(|part| part["text"].as_str())
        .collect()
}
