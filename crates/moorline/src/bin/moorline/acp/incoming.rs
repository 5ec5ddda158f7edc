//! From the editor's bytes to JSON-RPC messages.

use std::{fmt, io};

use agent_client_protocol_schema::v1::{Error, ErrorCode};
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use super::errors::{error, invalid_request};

/// Room for the largest prompt, with its escapes.
const MAX_LINE_BYTES: u64 = 16 << 20;

pub(super) enum Incoming {
    Request { id: Value, method: String, params: Value },
    Notification { method: String, params: Value },
    Response { id: Value, answer: Result<Value, String> },
    Bad { id: Value, error: Error },
}

pub(super) struct Messages<R> {
    input: R,
    /// The last line was refused before its end, and the rest is still to be passed over.
    is_within_long_line: bool,
}

impl<R: AsyncBufRead + Unpin> Messages<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input, is_within_long_line: false }
    }

    /// `None` at the end of the input.
    pub(super) async fn next(&mut self) -> io::Result<Option<Incoming>> {
        let mut line = Vec::new();
        while self.is_within_long_line {
            self.is_within_long_line = read_piece(&mut self.input, &mut line).await?;
        }
        line.clear();
        while line.trim_ascii().is_empty() {
            self.is_within_long_line = read_piece(&mut self.input, &mut line).await?;
            if self.is_within_long_line {
                let why = format!("a message may have at most {} MiB", MAX_LINE_BYTES >> 20);
                return Ok(Some(unreadable(&line, invalid_request(why))));
            } else if line.is_empty() {
                return Ok(None);
            }
        }
        Ok(Some(parse(&line)))
    }
}

fn parse(line: &[u8]) -> Incoming {
    if let Err(limit) = moorline_protocol::check_intricacy(line) {
        return unreadable(line, invalid_request(format!("the message is {limit}")));
    }
    match serde_json::from_slice(line) {
        Ok(message) => classify(message),
        Err(cause) => unreadable(line, error(ErrorCode::ParseError, format!("not JSON: {cause}"))),
    }
}

/// Says whether the line goes on past the limit.
async fn read_piece(
    input: &mut (impl AsyncBufRead + Unpin),
    piece: &mut Vec<u8>,
) -> io::Result<bool> {
    piece.clear();
    let length = input.take(MAX_LINE_BYTES + 1).read_until(b'\n', piece).await?;
    Ok(length as u64 > MAX_LINE_BYTES && !piece.ends_with(b"\n"))
}

fn is_id(id: &Value) -> bool {
    id.is_string() || id.is_i64() || id.is_null()
}

fn classify(message: Value) -> Incoming {
    let bad = |id: Option<Value>, why: &str| Incoming::Bad {
        id: id.filter(is_id).unwrap_or_default(),
        error: invalid_request(why),
    };
    let Value::Object(mut message) = message else {
        return bad(None, "a message must be one JSON object");
    };
    let mut take = |key: &str| message.remove(key);
    let (id, params) = (take("id"), take("params").unwrap_or_default());
    if take("jsonrpc").is_none_or(|version| version != "2.0") {
        return bad(id, "`jsonrpc` must be \"2.0\"");
    }
    match (take("method"), id) {
        (_, Some(id)) if !is_id(&id) => bad(None, "`id` must be a string or a whole number"),
        (Some(Value::String(method)), Some(id)) => Incoming::Request { id, method, params },
        (Some(Value::String(method)), None) => Incoming::Notification { method, params },
        (None, Some(id)) => match (take("result"), take("error")) {
            (_, Some(error @ Value::Object(_))) => {
                let answer = Err(error["message"].as_str().unwrap_or("an error").into());
                Incoming::Response { id, answer }
            }
            (Some(result), _) => Incoming::Response { id, answer: Ok(result) },
            _ => bad(Some(id), "a message needs a `method`, a `result` or an `error`"),
        },
        (_, id) => bad(id, "`method` must be a string"),
    }
}

/// Whoever waits for this message's answer must not wait for ever, so its id is taken from what can be read of it.
fn unreadable(line: &[u8], error: Error) -> Incoming {
    let mut head = Head::default();
    // It may well fail, and `head` keeps what came before.
    let _ = serde_json::Deserializer::from_slice(line).deserialize_map(&mut head);
    match (head.id.filter(is_id), head.is_request) {
        (Some(id), Some(true)) => Incoming::Bad { id, error },
        (Some(id), Some(false)) => Incoming::Response { id, answer: Err(error.message) },
        _ => Incoming::Bad { id: Value::Null, error },
    }
}

#[derive(Default)]
struct Head {
    id: Option<Value>,
    is_request: Option<bool>,
}

impl<'de> Visitor<'de> for &mut Head {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut members: M) -> Result<(), M::Error> {
        while let Some(key) = members.next_key::<String>()? {
            match &*key {
                "id" => {
                    self.id = Some(members.next_value()?);
                    continue;
                }
                "method" | "params" => self.is_request = Some(true),
                "result" | "error" => self.is_request = Some(false),
                _ => {}
            }
            members.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_message_past_a_limit_is_refused_under_its_id_and_an_endless_one_before_its_end() {
    let refusal = |incoming| match incoming {
        Some(Incoming::Bad { id, error }) => format!("{id} {}", error.message),
        _ => "not refused".into(),
    };
    let start = r#"{"jsonrpc":"2.0","id":7,"method":"m","params":["#;
    let intricate = format!("{start}{}0]}}\n", "{},".repeat(100_000));
    let endless = intricate.as_bytes().chain(start.as_bytes()).chain(tokio::io::repeat(b'1'));
    let mut messages = Messages::new(tokio::io::BufReader::new(endless));
    let first = refusal(messages.next().await.unwrap());
    assert!(first.starts_with("7 the message is over the limit of 500000 JSON values"), "{first}");
    assert_eq!(refusal(messages.next().await.unwrap()), "7 a message may have at most 16 MiB");
}
