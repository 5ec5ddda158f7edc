use moorline_fake_provider::Reply;
use moorline_gateway::{Api, Gateway, Upstream};

use crate::support::*;

#[tokio::test]
async fn the_key_takes_the_tokens_place() {
    let fake = fake(Reply::text("hi"));
    let mut gateway = gateway_to(&fake.url());
    let bearer = format!("Bearer {KEY}");
    for (path, name, value) in [
        (MESSAGES, "x-api-key", KEY),
        (RESPONSES, "authorization", &bearer),
        (GEMINI, "x-goog-api-key", KEY),
    ] {
        let token = gateway.token().to_owned();
        let request = request(&gateway, path, true).header("x-api-key", &token).bearer_auth(&token);
        admitted(&mut gateway, request).await.bytes().await.unwrap();
        queued(&mut gateway);
        let seen = fake.requests().pop().unwrap();
        let secrets = seen.headers().iter().filter(|(_, v)| v.contains(KEY) || v.contains(&token));
        assert_eq!(secrets.collect::<Vec<_>>(), [&(name.to_owned(), value.to_owned())]);
    }
}

#[tokio::test]
async fn a_bearer_token_goes_in_authorization() {
    let fake = fake(Reply::text("hi"));
    let upstream = Upstream::new(Api::Anthropic, &fake.url()).unwrap().with_bearer(KEY);
    let mut gateway = Gateway::builder().upstream(upstream).start().unwrap();
    assert_eq!(ask(&mut gateway, MESSAGES).await.status(), 200);
    let seen = fake.requests().remove(0);
    assert_eq!(seen.header("authorization"), Some(&*format!("Bearer {KEY}")));
    assert_eq!(seen.header("x-api-key"), None);
}

#[tokio::test]
async fn bodies_and_end_to_end_headers_pass_both_ways() {
    let before = std::time::SystemTime::now();
    let reply = Reply::raw(429, *b"\xff not JSON sk-the").with_header("retry-after", "7");
    let fake = fake(reply.with_header("keep-alive", "timeout=5"));
    let mut gateway = gateway_to(&fake.url());
    let request = request(&gateway, "/v1/messages?beta=true", true)
        .header("anthropic-beta", "one")
        .header("accept-encoding", "gzip")
        .header("connection", "x-private")
        .header("x-private", "1");
    let sent = request.try_clone().unwrap().build().unwrap();
    let response = admitted(&mut gateway, request).await;
    assert_eq!(response.status(), 429);
    assert_eq!(response.headers()["retry-after"], "7");
    assert!(!response.headers().contains_key("keep-alive"));
    assert_eq!(&response.bytes().await.unwrap()[..], b"\xff not JSON sk-the");
    let Some(moorline_gateway::Traffic::LimitedUntil(end)) = gateway.try_next() else {
        panic!("no limit was told of")
    };
    assert!(
        (before..=std::time::SystemTime::now())
            .contains(&(end - std::time::Duration::from_secs(7)))
    );
    assert!(gateway.try_next().is_none());

    let seen = fake.requests().remove(0);
    assert_eq!((seen.query(), Some(seen.body())), ("beta=true", sent.body().unwrap().as_bytes()));
    assert_eq!(
        ["anthropic-beta", "accept-encoding", "x-private", "host"].map(|name| seen.header(name)),
        [Some("one"), Some("identity"), None, Some(&*fake.address().to_string())]
    );
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let elsewhere = fake(Reply::text("hi"));
    let fake = fake(Reply::raw(307, "").with_header("location", elsewhere.url() + MESSAGES));
    let mut gateway = gateway_to(&fake.url());
    assert_eq!(ask(&mut gateway, MESSAGES).await.status(), 307);
    assert!(elsewhere.requests().is_empty());
}

#[tokio::test]
async fn an_echoed_key_is_masked() {
    let fake = fake(Reply::raw(401, format!("bad key {KEY}.")).with_header("x-seen", KEY));
    let mut gateway = gateway_to(&fake.url());
    let response = ask(&mut gateway, MESSAGES).await;
    assert_eq!(response.headers()["x-seen"], "[redacted]");
    assert_eq!(response.text().await.unwrap(), "bad key [redacted].");

    fake.push(Reply::raw(401, KEY).with_header("content-encoding", "gzip"));
    let response = ask(&mut gateway, MESSAGES).await;
    assert_eq!(response.status(), 401);
    assert!(json_of(response).await["error"]["message"].to_string().contains("withheld"));
}

#[tokio::test]
async fn hanging_up_before_the_reply_begins_cancels_upstream() {
    let (listener, url) = listen().await;
    let mut gateway = gateway_to(&url);
    let agent = tokio::spawn(request(&gateway, MESSAGES, true).send());
    admit(&mut gateway).await;
    let (mut upstream, _) = in_time(listener.accept()).await.unwrap();
    read_request(&mut upstream).await;
    agent.abort();
    assert_closed(&mut upstream).await;
    assert!(gateway.try_next().is_none());
}
