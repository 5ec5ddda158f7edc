use std::time::Duration;

use moorline_fake_provider::{FakeProvider, Reply, Script};
use moorline_gateway::{Api, Gateway, Spent, Traffic, Upstream};
use reqwest::{Client, RequestBuilder, Response, redirect};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub(crate) const KEY: &str = "sk-the-real-key";
pub(crate) const MESSAGES: &str = "/v1/messages";
pub(crate) const RESPONSES: &str = "/v1/responses";
pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const GEMINI: &str = "/v1beta/models/asked:streamGenerateContent?alt=sse";
pub(crate) const STREAMS: [&str; 4] = [MESSAGES, RESPONSES, CHAT, GEMINI];

/// Fails a test that would otherwise hang.
pub(crate) async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.unwrap()
}

pub(crate) fn fake(reply: Reply) -> FakeProvider {
    FakeProvider::builder().api_key(KEY).script(Script::new().default_reply(reply)).start().unwrap()
}

/// A gateway that sends all three APIs to `url`.
pub(crate) fn gateway_to(url: &str) -> Gateway {
    let upstream = |api| Upstream::new(api, &format!("{url}/v1")).unwrap().with_key(KEY);
    let builder = Gateway::builder().upstream(upstream(Api::Anthropic));
    builder.upstream(upstream(Api::OpenAi)).upstream(upstream(Api::Gemini)).start().unwrap()
}

pub(crate) fn client() -> Client {
    #[allow(deprecated)]
    rustls::crypto::ring::default_provider().install_default().ok();
    let builder = Client::builder().no_proxy().tls_certs_only([]);
    builder.redirect(redirect::Policy::none()).build().unwrap()
}

/// A valid request for the model `asked`, with the token where that API's clients put it.
pub(crate) fn request(gateway: &Gateway, path: &str, stream: bool) -> RequestBuilder {
    let (request, token) = (client().post(format!("{}{path}", gateway.url())), gateway.token());
    let messages = json!([{"role": "user", "content": "hi"}]);
    let mut body = json!({"model": "asked", "stream": stream});
    let request = if path.starts_with(MESSAGES) {
        (body["messages"], body["max_tokens"]) = (messages, 10.into());
        request.header("x-api-key", token).header("anthropic-version", "2023-06-01")
    } else if path.starts_with(RESPONSES) {
        body["input"] = messages;
        request.bearer_auth(token)
    } else if path == CHAT {
        body["messages"] = messages;
        if stream {
            body["stream_options"] = json!({"include_usage": true});
        }
        request.bearer_auth(token)
    } else {
        body = json!({"contents": [{"role": "user", "parts": [{"text": "hi"}]}]});
        request.header("x-goog-api-key", token)
    };
    request.header("content-type", "application/json").body(body.to_string())
}

/// Sends a request and admits it.
pub(crate) async fn admitted(gateway: &mut Gateway, request: RequestBuilder) -> Response {
    let (response, ()) = tokio::join!(in_time(request.send()), admit(gateway));
    response.unwrap()
}

pub(crate) async fn ask(gateway: &mut Gateway, path: &str) -> Response {
    let request = request(gateway, path, true);
    admitted(gateway, request).await
}

pub(crate) async fn admit(gateway: &mut Gateway) {
    match in_time(gateway.next()).await {
        Traffic::Request(pass) => pass.admit(),
        other => panic!("expected a request, not {other:?}"),
    }
}

/// The usage that is already queued.
#[track_caller]
pub(crate) fn queued(gateway: &mut Gateway) -> Spent {
    match gateway.try_next() {
        Some(Traffic::Spent(spent)) => spent,
        other => panic!("expected usage, not {other:?}"),
    }
}

pub(crate) async fn json_of(response: Response) -> Value {
    serde_json::from_slice(&response.bytes().await.unwrap()).unwrap()
}

/// Reads a reply until exactly `expected` has come.
pub(crate) async fn receive(response: &mut Response, expected: &str) {
    let mut body = Vec::new();
    while body.len() < expected.len() {
        body.extend(in_time(response.chunk()).await.unwrap().unwrap());
    }
    assert_eq!(String::from_utf8(body).unwrap(), expected);
}

pub(crate) async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

/// Reads a request, and gives its head.
pub(crate) async fn read_request(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap().into());
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    stream.read_exact(&mut vec![0; length.map_or(0, |n| n.parse().unwrap())]).await.unwrap();
    head
}

/// An admitted request whose upstream is the test itself, which has sent the head of a reply.
pub(crate) struct Exchange {
    pub(crate) gateway: Gateway,
    pub(crate) upstream: TcpStream,
    pub(crate) response: Response,
}

impl Exchange {
    pub(crate) async fn open(path: &str) -> Self {
        let (listener, url) = listen().await;
        let mut gateway = gateway_to(&url);
        let serve = async {
            let (mut upstream, _) = listener.accept().await.unwrap();
            upstream.set_nodelay(true).unwrap();
            read_request(&mut upstream).await;
            let head = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";
            upstream.write_all(head).await.unwrap();
            upstream
        };
        let (response, upstream) = tokio::join!(ask(&mut gateway, path), in_time(serve));
        Self { gateway, upstream, response }
    }

    /// Sends a piece of the body, and waits until the agent has it. An empty one ends the body.
    pub(crate) async fn pass(&mut self, text: &str) {
        self.upstream.write_all(chunk(text).as_bytes()).await.unwrap();
        receive(&mut self.response, text).await;
    }
}

pub(crate) fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

/// Waits until the other side has closed the connection.
pub(crate) async fn assert_closed(stream: &mut TcpStream) {
    assert!(matches!(in_time(stream.read(&mut [0])).await, Ok(0) | Err(_)));
}
