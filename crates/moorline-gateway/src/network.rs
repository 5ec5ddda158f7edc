//! The HTTP client for an upstream, with the proxies and certificates of a passed-in environment.

use std::error::Error as StdError;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::client::proxy::matcher::Matcher;
use reqwest::{Client, Proxy, redirect};
use rustls::{ClientConfig, RootCertStore};
use rustls_native_certs::{load_certs_from_paths, load_native_certs};
use tokio::sync::OnceCell;
use url::{Host, Url};

use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_IDLE_CONNECTIONS: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error("{}", root_cause(.0))]
    Http(#[source] reqwest::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error("no root certificate was found; check SSL_CERT_FILE and SSL_CERT_DIR")]
    NoCertificates,
    #[error("the client was not set up: {0}")]
    Interrupted(#[from] tokio::task::JoinError),
}

impl From<reqwest::Error> for NetworkError {
    fn from(error: reqwest::Error) -> Self {
        // The URL's query may hold a key.
        Self::Http(error.without_url())
    }
}

/// The innermost cause. The layers above it only say that a request failed.
fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn StdError), |&cause| cause.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

#[derive(Default)]
pub struct Network {
    http_proxy: Option<ProxyVariable>,
    https_proxy: Option<ProxyVariable>,
    no_proxy: String,
    certificates: Certificates,
}

struct ProxyVariable {
    name: &'static str,
    url: String,
}

impl Network {
    pub fn from_env(env: impl Fn(&str) -> Option<String>) -> Self {
        let get = |name: &str| env(name).filter(|value| !value.trim().is_empty());
        let either_case = |name: &str| get(name).or_else(|| get(&name.to_ascii_lowercase()));
        let proxy = |name| either_case(name).map(|url| ProxyVariable { name, url });
        let folders = get("SSL_CERT_DIR").map(|list| std::env::split_paths(&list).collect());
        Self {
            http_proxy: proxy("HTTP_PROXY").or_else(|| proxy("ALL_PROXY")),
            https_proxy: proxy("HTTPS_PROXY").or_else(|| proxy("ALL_PROXY")),
            no_proxy: either_case("NO_PROXY").unwrap_or_default(),
            certificates: Certificates {
                file: get("SSL_CERT_FILE").map(PathBuf::from),
                folders: folders.unwrap_or_default(),
                extra_file: get("NODE_EXTRA_CA_CERTS").map(PathBuf::from),
            },
        }
    }

    pub fn client(&self, url: &Url) -> Result<LazyClient, Error> {
        let variable = self.proxy_for(url);
        let proxy = variable.map(|variable| {
            Proxy::all(variable.url.trim()).map_err(|error| Error::BadProxy {
                variable: variable.name,
                source: NetworkError::from(error).into(),
            })
        });
        let is_secure = |url: &str| Url::parse(url).is_ok_and(|url| url.scheme() == "https");
        let uses_tls = url.scheme() == "https" || variable.is_some_and(|to| is_secure(&to.url));
        Ok(LazyClient {
            proxy: proxy.transpose()?,
            certificates: uses_tls.then(|| self.certificates.clone()),
            client: OnceCell::new(),
        })
    }

    fn proxy_for(&self, url: &Url) -> Option<&ProxyVariable> {
        let proxy = if url.scheme() == "https" { &self.https_proxy } else { &self.http_proxy };
        proxy.as_ref().filter(|_| !is_loopback(url) && !self.is_exempt(url))
    }

    fn is_exempt(&self, url: &Url) -> bool {
        // The matcher reads `NO_PROXY` only beside a proxy, though any will do. A lone `*` is
        // checked here so that it covers addresses as well as names.
        let matcher =
            Matcher::builder().all("http://localhost").no(self.no_proxy.clone()).build_lossy();
        let origin = url.origin().ascii_serialization().parse();
        self.no_proxy.trim() == "*" || origin.is_ok_and(|uri| matcher.intercept(&uri).is_none())
    }
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain(name)) => name == "localhost",
        None => false,
    }
}

#[derive(Clone, Default)]
struct Certificates {
    file: Option<PathBuf>,
    folders: Vec<PathBuf>,
    extra_file: Option<PathBuf>,
}

impl Certificates {
    fn load(&self) -> Result<RootCertStore, NetworkError> {
        let files = self.file.iter().chain(&self.extra_file);
        let from_files = files.map(|file| load_certs_from_paths(Some(file), None));
        let from_folders = self.folders.iter().map(|path| load_certs_from_paths(None, Some(path)));
        let from_system = (self.file.is_none() && self.folders.is_empty()).then(load_native_certs);

        let mut roots = RootCertStore::empty();
        for loaded in from_files.chain(from_folders).chain(from_system) {
            for error in loaded.errors {
                tracing::warn!(%error, "could not load some root certificates");
            }
            roots.add_parsable_certificates(loaded.certs);
        }
        if roots.is_empty() { Err(NetworkError::NoCertificates) } else { Ok(roots) }
    }
}

/// A client that is built on first use, since loading certificates takes many milliseconds.
pub struct LazyClient {
    proxy: Option<Proxy>,
    /// `None` if neither the upstream nor its proxy uses TLS.
    certificates: Option<Certificates>,
    client: OnceCell<Client>,
}

impl LazyClient {
    pub async fn get(&self) -> Result<&Client, NetworkError> {
        self.client.get_or_try_init(|| self.build()).await
    }

    async fn build(&self) -> Result<Client, NetworkError> {
        let roots = match self.certificates.clone() {
            Some(certificates) => {
                tokio::task::spawn_blocking(move || certificates.load()).await??
            }
            None => RootCertStore::empty(),
        };
        let tls = ClientConfig::builder_with_provider(Arc::new(ring_provider()))
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut builder = Client::builder()
            .tls_backend_preconfigured(tls)
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .tcp_nodelay(true)
            // A redirect could carry the key elsewhere.
            .redirect(redirect::Policy::none())
            .no_proxy();
        if let Some(proxy) = &self.proxy {
            builder = builder.proxy(proxy.clone());
        }
        Ok(builder.build()?)
    }
}

#[allow(deprecated, reason = "ring builds in seconds and needs no cmake")]
fn ring_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

#[test]
fn the_proxy_goes_by_scheme_and_spares_loopback_and_no_proxy() {
    let chosen = |no_proxy: &str, url: &str| {
        let network = Network::from_env(|name| match name {
            "https_proxy" | "ALL_PROXY" => Some("http://localhost:1".into()),
            "HTTP_PROXY" => Some(String::new()),
            "no_proxy" => Some(no_proxy.into()),
            _ => None,
        });
        network.proxy_for(&Url::parse(url).unwrap()).map(|variable| variable.name)
    };
    assert_eq!(chosen("", "https://api.test"), Some("HTTPS_PROXY"));
    assert_eq!(chosen("pi.test", "http://api.test"), Some("ALL_PROXY"));
    assert_eq!(chosen("other.test, .api.test", "https://eu.api.test:8443/v1"), None);
    assert_eq!(chosen("192.0.2.0/24", "https://192.0.2.1"), None);
    assert_eq!(chosen("*", "https://192.0.2.1"), None);
    assert_eq!(chosen("", "https://localhost"), None);
    assert_eq!(chosen("", "http://[::1]:8080"), None);
}
