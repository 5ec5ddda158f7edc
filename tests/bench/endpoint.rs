//! A Chat Completions endpoint that answers at once without parsing what it is sent, so that its own cost is no part of a figure.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    time::Instant,
};

use serde_json::{Value, json};

use crate::measure::{median, ms};

/// Gives the tool and the arguments to call for the Nth request, from 0, or `None` to answer.
type Model = dyn Fn(usize) -> Option<(&'static str, Value)> + Send + Sync;

#[derive(Clone, Copy)]
pub(crate) struct Exchange {
    asked: Instant,
    pub(crate) answered: Instant,
}

pub(crate) struct Endpoint {
    pub(crate) url: String,
    exchanges: Arc<Mutex<Vec<Exchange>>>,
}

impl Endpoint {
    /// Its threads last as long as the process.
    pub(crate) fn start(
        model: impl Fn(usize) -> Option<(&'static str, Value)> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = Self {
            url: format!("http://{}/v1", listener.local_addr().unwrap()),
            exchanges: Arc::default(),
        };
        let (model, exchanges) = (Arc::new(model), Arc::clone(&endpoint.exchanges));
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let (model, exchanges) = (Arc::clone(&model), Arc::clone(&exchanges));
                std::thread::spawn(move || serve(connection, &*model, &exchanges));
            }
        });
        endpoint
    }

    pub(crate) fn exchanges(&self) -> Vec<Exchange> {
        self.exchanges.lock().unwrap().clone()
    }

    /// The mean time from one request to the next, in ms, which leaves out a peer's start-up.
    pub(crate) fn step(&self, steps: usize) -> f64 {
        let exchanges = self.exchanges();
        assert_eq!(exchanges.len(), steps + 1, "the loop did not make one request a step");
        ms(exchanges[steps].asked - exchanges[0].asked) / steps as f64
    }

    /// The median time from a reply to the first byte of the next request, over the last hundred steps, in ms.
    pub(crate) fn late_step_without_sending(&self) -> f64 {
        median(self.pauses().into_iter().rev().take(100))
    }

    /// The time from each reply to the first byte of the next request, in ms.
    pub(crate) fn pauses(&self) -> Vec<f64> {
        self.exchanges().windows(2).map(|pair| ms(pair[1].asked - pair[0].answered)).collect()
    }
}

fn serve(connection: TcpStream, model: &Model, exchanges: &Mutex<Vec<Exchange>>) -> io::Result<()> {
    connection.set_nodelay(true)?;
    let mut reader = BufReader::with_capacity(1 << 20, &connection);
    while !reader.fill_buf()?.is_empty() {
        let (asked, mut head) = (Instant::now(), String::new());
        while reader.read_line(&mut head)? > 2 {}
        let length = head
            .to_lowercase()
            .lines()
            .find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
        io::copy(&mut reader.by_ref().take(length.unwrap_or(0)), &mut io::sink())?;
        if !head.starts_with("POST") {
            (&connection).write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")?;
            continue;
        }
        let number = exchanges.lock().unwrap().len();
        let body = reply(number, model(number));
        let response = format!(
            "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        exchanges.lock().unwrap().push(Exchange { asked, answered: Instant::now() });
        (&connection).write_all(response.as_bytes())?;
    }
    Ok(())
}

fn reply(number: usize, call: Option<(&str, Value)>) -> String {
    let (delta, finish) = match call {
        Some((name, arguments)) => {
            let function = json!({"name": name, "arguments": arguments.to_string()});
            (
                json!({"role": "assistant", "tool_calls": [{"index": 0, "id": format!("call_{number}"), "type": "function", "function": function}]}),
                "tool_calls",
            )
        }
        None => (json!({"role": "assistant", "content": "done"}), "stop"),
    };
    let chunk = |delta, finish| json!({"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]});
    format!(
        "data: {}\n\ndata: {}\n\ndata: [DONE]\n\n",
        chunk(delta, None),
        chunk(json!({}), Some(finish))
    )
}
