use std::sync::mpsc;

use moorline_process::{EgressProxy, HostRule};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

async fn echo_server() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let (mut from, mut to) = stream.split();
            tokio::io::copy(&mut from, &mut to).await.unwrap();
        }
    });
    port
}

async fn exchange(proxy: &EgressProxy, request: &str) -> String {
    let mut stream = TcpStream::connect(proxy.address()).await.unwrap();
    stream.write_all(request.as_bytes()).await.unwrap();
    stream.shutdown().await.unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    reply
}

#[tokio::test]
async fn an_allowed_host_is_tunnelled_or_forwarded() {
    let port = echo_server().await;
    let proxy = EgressProxy::start(["LocalHost".parse().unwrap()]).unwrap();
    assert_eq!(
        exchange(&proxy, &format!("CONNECT localhost:{port} HTTP/1.1\r\n\r\nearly")).await,
        "HTTP/1.1 200 Connection Established\r\n\r\nearly"
    );
    let get = format!("GET http://localhost:{port}/a?b HTTP/1.1\r\nProxy-X: 1\r\nHost: h\r\n\r\n");
    assert_eq!(
        exchange(&proxy, &get).await,
        "GET /a?b HTTP/1.1\r\nConnection: close\r\nHost: h\r\n\r\n"
    );
    assert_eq!(proxy.refusals(), []);
    assert!(
        proxy
            .environment()
            .contains(&("HTTPS_PROXY".into(), format!("http://{}", proxy.address())))
    );
}

#[tokio::test]
async fn a_refusal_is_recorded_before_its_403() {
    let (allowed, other) = (echo_server().await, echo_server().await);
    let (seen, observed) = mpsc::channel();
    let rules = [format!("127.0.0.1:{allowed}"), "*.localhost".into()].map(|r| r.parse().unwrap());
    let proxy =
        EgressProxy::start_observed(rules, move |r| seen.send(r.to_string()).unwrap()).unwrap();
    let targets = [format!("127.0.0.1:{other}"), format!("localhost:{allowed}")];
    for target in targets.iter().chain(&targets) {
        let reply = exchange(&proxy, &format!("CONNECT {target} HTTP/1.1\r\n\r\n")).await;
        assert!(reply.starts_with("HTTP/1.1 403"), "{reply}");
        assert_eq!(&observed.try_recv().unwrap(), target);
    }
    assert_eq!(proxy.refusals().iter().map(ToString::to_string).collect::<Vec<_>>(), targets);
}

#[tokio::test]
async fn nonsense_is_a_bad_request() {
    let proxy = EgressProxy::start([]).unwrap();
    for request in ["hello\r\n\r\n", "CONNECT localhost HTTP/1.1\r\n\r\n", &"x".repeat(20_000)] {
        assert!(exchange(&proxy, request).await.starts_with("HTTP/1.1 400"));
    }
}

#[test]
fn rules_are_checked_when_parsed() {
    for good in ["example.com", "*.example.com:443", "[::1]", "[::1]:80", "example.com."] {
        good.parse::<HostRule>().unwrap();
    }
    for bad in ["", "*", "https://example.com", "example.com:http", "a:70000", "a b", "::1"] {
        assert!(bad.parse::<HostRule>().is_err(), "{bad}");
    }
}
