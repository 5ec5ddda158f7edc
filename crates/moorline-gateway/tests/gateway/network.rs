use std::sync::Arc;

use moorline_gateway::{Api, Gateway, Upstream};
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio_rustls::TlsAcceptor;

use crate::support::*;

fn gateway_with(url: &str, variables: &[(&str, &str)]) -> Gateway {
    let env = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into());
    let upstream = Upstream::new(Api::Anthropic, url).unwrap().with_key(KEY);
    Gateway::builder().upstream(upstream).environment(env).start().unwrap()
}

/// Answers one request, and gives its head.
async fn answer(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> String {
    let head = read_request(stream).await;
    stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await.unwrap();
    stream.flush().await.unwrap();
    head
}

/// A TLS server's side, and its certificate as PEM.
fn tls(name: &str) -> (TlsAcceptor, String) {
    let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], made.signing_key.into());
    (Arc::new(config.unwrap()).into(), made.cert.pem())
}

async fn failure(gateway: &mut Gateway) -> String {
    let response = ask(gateway, MESSAGES).await;
    assert_eq!(response.status(), 502);
    let body = json_of(response).await;
    assert_eq!(body["error"]["type"], "api_error");
    body["error"]["message"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn an_unreachable_upstream_is_a_502_with_the_cause() {
    // Bound but not listening, so no other test can take the port.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let origin = format!("http://{}", socket.local_addr().unwrap());
    let message = failure(&mut gateway_with(&format!("{origin}?key=secret"), &[])).await;
    assert!(message.contains(&format!("cannot reach {origin}: Connection refused")), "{message}");
    assert!(!message.contains("secret"));
}

#[tokio::test]
async fn each_certificate_variable_is_trusted_and_read_only_when_needed() {
    let (listener, url) = listen().await;
    let url = url.replace("http:", "https:");
    let (acceptor, pem) = tls("127.0.0.1");
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            if let Ok(mut stream) = acceptor.accept(stream).await {
                answer(&mut stream).await;
            }
        }
    });
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("root.pem");
    let (folder_name, file_name) = (folder.path().to_str().unwrap(), file.to_str().unwrap());
    let gateways = [
        ("SSL_CERT_FILE", file_name),
        ("SSL_CERT_DIR", folder_name),
        ("NODE_EXTRA_CA_CERTS", file_name),
    ]
    .map(|variable| gateway_with(&url, &[variable]));

    let another = || gateway_with(&url, &[("SSL_CERT_FILE", file_name)]);
    assert!(failure(&mut another()).await.contains("no root certificate"));
    std::fs::write(&file, tls("127.0.0.1").1).unwrap();
    assert!(failure(&mut another()).await.contains("invalid peer certificate"));
    std::fs::write(&file, pem).unwrap();
    for mut gateway in gateways {
        assert_eq!(ask(&mut gateway, MESSAGES).await.status(), 200);
    }
}

#[tokio::test]
async fn https_goes_through_a_tunnel_that_hides_the_key_from_the_proxy() {
    let (listener, proxy) = listen().await;
    let (acceptor, pem) = tls("upstream.invalid");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, pem).unwrap();
    let variables = [("https_proxy", &*proxy), ("SSL_CERT_FILE", file.path().to_str().unwrap())];
    let mut gateway = gateway_with("https://upstream.invalid", &variables);
    let serve = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        let outer = answer(&mut stream).await;
        (outer, answer(&mut acceptor.accept(stream).await.unwrap()).await)
    };
    let (response, (outer, inner)) = tokio::join!(ask(&mut gateway, MESSAGES), in_time(serve));
    assert_eq!(response.status(), 200);
    assert!(outer.starts_with("CONNECT upstream.invalid:443 ") && !outer.contains(KEY));
    assert!(inner.starts_with("POST /v1/messages ") && inner.contains(KEY));
}
