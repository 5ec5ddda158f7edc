//! HTTP clients, and small helpers around them.

use std::error::Error;
use std::time::Duration;

use reqwest::{Client, NoProxy, Response, redirect};
use url::{Host, Url};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_SMALL_BODY: usize = 1 << 20;

/// The proxy settings of a passed-in environment.
#[derive(Clone, Default)]
pub(crate) struct Proxies {
    http: Option<String>,
    https: Option<String>,
    except: String,
}

impl Proxies {
    pub(crate) fn from_env(env: &impl Fn(&str) -> Option<String>) -> Self {
        let get = |name: &str| {
            env(name).or_else(|| env(&name.to_ascii_lowercase())).filter(|value| !value.is_empty())
        };
        Self {
            http: get("HTTP_PROXY").or_else(|| get("ALL_PROXY")),
            https: get("HTTPS_PROXY").or_else(|| get("ALL_PROXY")),
            except: get("NO_PROXY").unwrap_or_default(),
        }
    }

    /// A client for the origin of `url`. It follows no redirect, which could carry a key elsewhere.
    pub(crate) fn client(&self, url: &Url) -> Result<Client, String> {
        #[allow(deprecated, reason = "ring builds in seconds and needs no cmake")]
        if rustls::crypto::ring::default_provider().install_default().is_err() {
            tracing::trace!("the program has chosen its own TLS provider");
        }
        let mut builder = Client::builder()
            .user_agent(concat!("moorline/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(redirect::Policy::none())
            .no_proxy();
        let secure = url.scheme() == "https";
        let proxy = if secure { &self.https } else { &self.http };
        if let Some(proxy) = proxy.as_ref().filter(|_| !is_loopback(url)) {
            let proxy = reqwest::Proxy::all(proxy)
                .map_err(|error| format!("the proxy URL is not valid: {}", describe(error)))?;
            builder = builder.proxy(proxy.no_proxy(NoProxy::from_string(&self.except)));
        } else if !secure {
            // Loading the system's root certificates takes many milliseconds.
            builder = builder.tls_certs_only([]);
        }
        builder.build().map_err(describe)
    }
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

/// Whether the server is on this machine or its own network, going by its address alone.
pub(crate) fn is_local(url: &Url) -> bool {
    is_loopback(url)
        || match url.host() {
            Some(Host::Ipv4(address)) => address.is_private(),
            Some(Host::Ipv6(address)) => address.is_unique_local(),
            Some(Host::Domain(name)) => {
                !name.contains('.')
                    || [".local", ".lan", ".internal"].iter().any(|end| name.ends_with(end))
            }
            None => false,
        }
}

/// A URL without the parts that may hold a secret.
pub(crate) fn shown(url: &Url) -> String {
    url.origin().ascii_serialization() + url.path()
}

/// The root cause of an error; the layers above it only say that a request failed.
pub(crate) fn describe(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&cause| cause.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

/// As much of an error or token response as arrives in time, up to about 1 MiB.
pub(crate) async fn small_body(response: Response, timeout: Duration) -> Vec<u8> {
    body_up_to(MAX_SMALL_BODY, response, timeout).await
}

pub(crate) async fn body_up_to(limit: usize, mut response: Response, timeout: Duration) -> Vec<u8> {
    let mut body = Vec::new();
    let read = async {
        while body.len() < limit
            && let Some(chunk) = response.chunk().await?
        {
            body.extend_from_slice(&chunk);
        }
        Ok(())
    };
    match tokio::time::timeout(timeout, read).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::debug!(error = describe(error), "a response broke off"),
        Err(_) => tracing::debug!(?timeout, "a response did not end in time"),
    }
    body
}
