use moorline_fake_provider::Reply;
use moorline_gateway::{Api, Gateway, Traffic, Upstream};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::support::*;

/// The status for a request that is written as it stands, since a client would tidy its path.
async fn status(gateway: &Gateway, line: &str, headers: &str) -> u16 {
    let mut stream = TcpStream::connect(("127.0.0.1", gateway.port())).await.unwrap();
    let head = format!("{line} HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n\r\n");
    stream.write_all(head.as_bytes()).await.unwrap();
    let mut answer = String::new();
    in_time(BufReader::new(stream).read_line(&mut answer)).await.unwrap();
    answer.split(' ').nth(1).unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_dropped_pass_refuses_in_the_vendors_shape() {
    let fake = fake(Reply::text("hi"));
    let mut gateway = gateway_to(&fake.url());
    let message = "Moorline's gateway: this session may make no more model requests";
    let anthropic =
        json!({"type": "error", "error": {"type": "billing_error", "message": message}});
    let openai = json!({"error":
        {"message": message, "type": "invalid_request_error", "param": null, "code": null}});
    let gemini = json!({"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}});
    for (path, status, body) in [
        (MESSAGES, 402, &anthropic),
        (RESPONSES, 400, &openai),
        (CHAT, 400, &openai),
        (GEMINI, 400, &gemini),
        ("/v1/models/asked:embedContent", 400, &gemini),
    ] {
        let sent = tokio::spawn(request(&gateway, path, true).send());
        assert!(matches!(in_time(gateway.next()).await, Traffic::Request(_)));
        let response = sent.await.unwrap().unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["x-should-retry"], "false");
        assert_eq!(&json_of(response).await, body);
    }
    assert!(fake.requests().is_empty() && gateway.try_next().is_none());
}

#[tokio::test]
async fn counting_needs_no_pass_and_spends_nothing() {
    let fake = fake(Reply::text("hi"));
    let mut gateway = gateway_to(&fake.url());
    for path in ["/v1/messages/count_tokens?beta=true", "/v1beta/models/asked:countTokens"] {
        let response = in_time(request(&gateway, path, false).send()).await.unwrap();
        assert_eq!(response.status(), 200);
        response.bytes().await.unwrap();
    }
    assert!(gateway.try_next().is_none());
}

#[tokio::test]
async fn a_listing_goes_to_the_api_whose_header_carries_the_token() {
    let fake = fake(Reply::text("hi"));
    let upstream = |api| Upstream::new(api, &format!("{}/{api}", fake.url())).unwrap();
    let builder = Gateway::builder().upstream(upstream(Api::Anthropic));
    let builder = builder.upstream(upstream(Api::OpenAi)).upstream(upstream(Api::Gemini));
    let gateway = builder.start().unwrap();
    for (line, headers, expected) in [
        ("GET /v1/models", "x-api-key: $", "/Anthropic/v1/models"),
        (
            "GET /v1/models",
            "authorization: Bearer $\r\nanthropic-version: 1",
            "/Anthropic/v1/models",
        ),
        ("GET /v1/models/m-1.5", "x-api-key: a\r\nauthorization: bearer $", "/OpenAI/models/m-1.5"),
        ("GET /v1/models", "x-goog-api-key: $", "/Gemini/v1/models"),
        ("GET /v1beta/models?key=$", "accept: */*", "/Gemini/v1beta/models"),
    ] {
        let [line, headers] = [line, headers].map(|text| text.replace('$', gateway.token()));
        status(&gateway, &line, &headers).await;
        let seen = fake.requests().pop().unwrap();
        assert_eq!((seen.path(), seen.query(), seen.api_key()), (expected, "", None));
    }
}

#[tokio::test]
async fn nothing_else_is_relayed() {
    let fake = fake(Reply::text("hi"));
    let mut gateway = gateway_to(&fake.url());
    let token = format!("x-api-key: {}", gateway.token());
    for line in [
        "GET /",
        "GET /v1/messages",
        "POST /v1/messages/",
        "POST //v1/messages",
        "POST /v1/messages/batches",
        "POST /v1/messages/../files",
        "POST /v1/%6dessages",
        "GET /v1/responses/resp_1",
        "DELETE /v1/models/m",
        "GET /v1/models/..",
        "GET /v1/models/%2e%2e",
        "GET /v1/models/m%2f..%2ffiles",
        "GET /v1/models/m\\..\\files",
        "GET /v1beta/models/m:generateContent",
        "POST /v1beta/models/m:batchGenerateContent",
        "POST /v1beta/models/../files:generateContent",
    ] {
        assert_eq!(status(&gateway, line, &token).await, 404, "{line}");
    }
    let short = &token[..token.len() - 1];
    for wrong in ["accept: */*", "x-api-key:", short, &format!("{short}x"), &format!("{token}0")] {
        assert_eq!(status(&gateway, "POST /v1/messages", wrong).await, 401, "{wrong}");
    }
    let upgrade = format!("{token}\r\nconnection: Upgrade\r\nupgrade: WebSocket");
    assert_eq!(status(&gateway, "GET /v1/responses", &upgrade).await, 426);
    assert!(fake.requests().is_empty() && gateway.try_next().is_none());
}

#[tokio::test]
async fn an_api_with_no_upstream_is_not_found_even_with_a_large_body() {
    let fake = fake(Reply::text("hi"));
    let upstream = Upstream::new(Api::Anthropic, &fake.url()).unwrap();
    let gateway = Gateway::builder().upstream(upstream).start().unwrap();
    let response = request(&gateway, RESPONSES, true).body(vec![b' '; 16 << 20]).send().await;
    assert_eq!(response.unwrap().status(), 404);
    assert!(fake.requests().is_empty());
}

#[tokio::test]
async fn a_request_past_the_limit_is_refused() {
    let fake = fake(Reply::text("hi"));
    let mut gateway = gateway_to(&fake.url());
    let request = request(&gateway, MESSAGES, true).body(vec![b' '; (64 << 20) + 1]);
    assert_eq!(in_time(request.send()).await.unwrap().status(), 413);
    assert!(fake.requests().is_empty() && gateway.try_next().is_none());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn more_requests_than_connections_all_get_through() {
    let fake = fake(Reply::text("hi"));
    let mut gateway = gateway_to(&fake.url());
    let mut agents = tokio::task::JoinSet::new();
    for _ in 0..150 {
        let sent = request(&gateway, MESSAGES, true).send();
        agents.spawn(async { sent.await.unwrap().text().await.unwrap() });
    }
    let mut reports = 0;
    while reports < 150 {
        match in_time(gateway.next()).await {
            Traffic::Request(pass) => pass.admit(),
            _ => reports += 1,
        }
    }
    assert!(agents.join_all().await.iter().all(|body| body.contains("message_stop")));
    assert!(gateway.try_next().is_none());
}
