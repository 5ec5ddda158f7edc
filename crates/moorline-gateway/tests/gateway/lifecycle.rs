use moorline_fake_provider::Reply;
use moorline_gateway::{Api, Error, Gateway, Upstream};
use tokio::runtime::Handle;

use crate::support::*;

fn upstream() -> Upstream {
    Upstream::new(Api::OpenAi, "http://user:secret@127.0.0.1:1/v1?key=secret").unwrap()
}

#[tokio::test]
async fn it_starts_on_a_blocking_thread_with_a_token_of_its_own() {
    let fake = fake(Reply::text("hi"));
    let url = fake.url();
    let mut gateway = tokio::task::spawn_blocking(move || gateway_to(&url)).await.unwrap();
    assert_eq!(gateway.url(), format!("http://127.0.0.1:{}", gateway.port()));
    assert_ne!(gateway.token(), gateway_to(&fake.url()).token());
    assert_eq!(ask(&mut gateway, CHAT).await.status(), 200);
}

#[tokio::test]
async fn dropping_it_cuts_both_sides_and_ends_its_tasks() {
    let Exchange { gateway, mut upstream, mut response } = Exchange::open(MESSAGES).await;
    let mut idle = tokio::net::TcpStream::connect(("127.0.0.1", gateway.port())).await.unwrap();
    drop(gateway);
    assert_closed(&mut idle).await;
    assert_closed(&mut upstream).await;
    assert!(in_time(response.chunk()).await.is_err());
    drop(response);
    in_time(async {
        while Handle::current().metrics().num_alive_tasks() > 0 {
            tokio::task::yield_now().await;
        }
    })
    .await;
}

#[tokio::test]
async fn the_port_is_free_as_soon_as_it_is_dropped() {
    let port = Gateway::builder().upstream(upstream()).start().unwrap().port();
    assert!(std::net::TcpListener::bind(("127.0.0.1", port)).is_ok());
}

#[test]
fn bad_settings_are_errors() {
    let start = |upstream| Gateway::builder().upstream(upstream).start().unwrap_err();
    assert!(matches!(Gateway::builder().start(), Err(Error::NoUpstream)));
    assert!(matches!(start(upstream()), Error::NoRuntime(_)));
    for key in [" ", "a\nb", "é"] {
        assert!(matches!(start(upstream().with_key(key)), Error::BadKey(Api::OpenAi)));
    }
    for url in ["", "localhost:8080", "ftp://localhost", "http://"] {
        assert!(matches!(Upstream::new(Api::Gemini, url), Err(Error::BadUrl { .. })), "{url}");
    }
    let proxied = Gateway::builder()
        .upstream(Upstream::new(Api::Gemini, "https://upstream.invalid").unwrap())
        .environment(|name| (name == "HTTPS_PROXY").then(|| "http://user:secret@[".into()));
    let error = proxied.start().unwrap_err();
    assert!(matches!(error, Error::BadProxy { variable: "HTTPS_PROXY", .. }));
    assert!(!format!("{error} {error:?}").contains("secret"));
}

#[tokio::test]
async fn debug_shows_no_secret() {
    let builder = Gateway::builder().upstream(upstream().with_key("secret"));
    assert!(!format!("{builder:?}").contains("secret"));
    let gateway = builder.start().unwrap();
    assert!(!format!("{gateway:?}").contains(gateway.token()));
}
