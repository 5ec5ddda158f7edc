//! The HTTP client for remote servers, and the older SSE transport.

use std::{collections::BTreeMap, io};

use futures_util::StreamExt;
use reqwest::{
    Client, NoProxy, Proxy, RequestBuilder, Response, Url, header::HeaderMap, redirect::Policy,
};
use sse_stream::SseStream;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, debug, warn};

use super::connection::with_causes;
use crate::ServerConfig;

const MAX_EVENT: usize = 16 << 20;
const MAX_POSTS: usize = 64;

/// A client that sends the server's headers, and takes its proxy from `env` alone.
pub(crate) async fn client(
    config: &ServerConfig,
    url: &str,
    env: &BTreeMap<String, String>,
) -> Result<Client, String> {
    let url = Url::parse(url).map_err(|error| format!("its URL is not valid: {error}"))?;
    let mut headers = HeaderMap::new();
    for (name, value) in &config.headers {
        let parsed =
            name.parse::<reqwest::header::HeaderName>().ok().zip(value.trim().parse().ok());
        let (name, value) = parsed.ok_or_else(|| format!("its header `{name}` is not valid"))?;
        headers.insert(name, value);
    }
    let mut roots = rustls::RootCertStore::empty();
    if url.scheme() == "https" {
        let loaded = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await;
        let loaded = loaded.map_err(|error| with_causes(&error))?;
        for error in &loaded.errors {
            warn!(%error, "cannot read some of the system's certificates");
        }
        roots.add_parsable_certificates(loaded.certs);
    }
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without cmake")]
    let tls = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::ring::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .map_err(|error| with_causes(&error))?
    .with_root_certificates(roots)
    .with_no_client_auth();

    // A redirect elsewhere would carry the headers, which hold tokens.
    let origin = url.origin();
    let redirects = Policy::custom(move |attempt| {
        let follow = attempt.url().origin() == origin && attempt.previous().len() < 5;
        if follow { attempt.follow() } else { attempt.stop() }
    });
    let mut builder = Client::builder()
        .tls_backend_preconfigured(tls)
        .default_headers(headers)
        .redirect(redirects)
        .no_proxy();
    let variable = |name: &str| env.get(name).or_else(|| env.get(&name.to_uppercase()));
    if let Some(proxy) = variable(&format!("{}_proxy", url.scheme())).filter(|p| !p.is_empty()) {
        let direct =
            format!("localhost,127.0.0.0/8,::1,{}", variable("no_proxy").map_or("", |v| v));
        let proxy = Proxy::all(proxy).map_err(|error| with_causes(&error))?;
        builder = builder.proxy(proxy.no_proxy(NoProxy::from_string(&direct)));
    }
    builder.build().map_err(|error| with_causes(&error))
}

/// Presents a server on the older SSE transport, which rmcp lacks, as a stream of JSON lines.
pub(crate) async fn bridge_sse(
    client: Client,
    url: &str,
) -> Result<(DuplexStream, AbortOnDropHandle<()>), String> {
    let response = client.get(url).header("accept", "text/event-stream").send().await;
    let response =
        response.and_then(|r| r.error_for_status()).map_err(|e| with_causes(&e.without_url()))?;
    let base = response.url().clone();
    let mut pending = 0;
    // Without the URL, whose query may hold a token.
    let chunks = response.bytes_stream().map(|chunk| chunk.map_err(reqwest::Error::without_url));
    let bounded = chunks.take_while(move |chunk| {
        let chunk = chunk.as_deref().unwrap_or_default();
        let ends_event = chunk.windows(2).any(|pair| pair == b"\n\n" || pair == b"\n\r");
        pending = if ends_event { 0 } else { pending + chunk.len() };
        std::future::ready(pending <= MAX_EVENT)
    });
    let mut events = Box::pin(SseStream::from_bytes_stream(bounded));
    let endpoint = loop {
        let event = events.next().await.ok_or("it named no endpoint")?;
        let event =
            event.map_err(|error| format!("it named no endpoint: {}", with_causes(&error)))?;
        if event.event.as_deref() == Some("endpoint") {
            let endpoint = base.join(event.data.unwrap_or_default().trim()).ok();
            break endpoint
                .filter(|e| e.origin() == base.origin())
                .ok_or("its endpoint is on another host")?;
        }
    };

    let (near, far) = tokio::io::duplex(64 * 1024);
    let (outgoing, mut incoming) = tokio::io::split(far);
    let receive = async move {
        while let Some(event) = events.next().await {
            let data = event.map_err(io::Error::other)?.data.unwrap_or_default();
            incoming.write_all((data.replace('\n', " ") + "\n").as_bytes()).await?;
        }
        Ok(())
    };
    let send = async move {
        let (mut lines, mut posts) = (BufReader::new(outgoing).lines(), JoinSet::new());
        loop {
            tokio::select! {
                Some(posted) = posts.join_next() => posted??,
                line = lines.next_line(), if posts.len() < MAX_POSTS => {
                    let Some(line) = line? else { return Ok(()) };
                    let is_call = line.contains(r#""tools/call""#);
                    let post = post(client.post(endpoint.clone()).body(line));
                    // The handshake must keep its order; a slow call must not hold up its cancellation.
                    if is_call { drop(posts.spawn(post)) } else { post.await? }
                }
            }
        }
    };
    let bridge = async move {
        let ended: io::Result<()> = tokio::select! { end = receive => end, end = send => end };
        if let Err(error) = ended {
            debug!(cause = with_causes(&error), "the event stream broke");
        }
    };
    Ok((near, AbortOnDropHandle::new(tokio::spawn(bridge.in_current_span()))))
}

async fn post(request: RequestBuilder) -> io::Result<()> {
    let response = request.header("content-type", "application/json").send().await;
    let response = response.and_then(Response::error_for_status);
    response.map(drop).map_err(|error| io::Error::other(error.without_url()))
}
