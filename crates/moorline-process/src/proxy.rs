//! A loopback proxy that admits only listed hosts.

use std::{
    fmt, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::{JoinHandle, JoinSet},
    time::timeout,
};
use tracing::{Instrument, debug, warn};

use crate::Error;

const MAX_CONNECTIONS: usize = 256;
const MAX_REFUSALS: usize = 1024;
const MAX_HEAD: u64 = 16 * 1024;
/// For reading a request's head, and for connecting to its host.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);

/// A host that the proxy admits, parsed from `HOST` (any port) or `HOST:PORT`.
///
/// `*.example.com` stands for its subdomains, and an IPv6 address goes in brackets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostRule {
    host: String,
    subdomains: bool,
    port: Option<u16>,
}

impl HostRule {
    fn admits(&self, host: &str, port: u16) -> bool {
        let named = match host.strip_suffix(&self.host) {
            Some(prefix) if self.subdomains => prefix.ends_with('.'),
            prefix => prefix == Some(""),
        };
        named && self.port.is_none_or(|allowed| allowed == port)
    }
}

impl FromStr for HostRule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parent = text.strip_prefix("*.");
        let (host, port) =
            split_authority(parent.unwrap_or(text)).ok_or_else(|| Error::HostRule(text.into()))?;
        Ok(Self { host, subdomains: parent.is_some(), port })
    }
}

fn split_authority(text: &str) -> Option<(String, Option<u16>)> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port.parse().ok()?)),
        _ => (text, None),
    };
    if let Some(address) = host.strip_prefix('[') {
        let address: Ipv6Addr = address.strip_suffix(']')?.parse().ok()?;
        return Some((format!("[{address}]"), port));
    }
    let host = host.strip_suffix('.').unwrap_or(host);
    let valid = (1..=253).contains(&host.len())
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    valid.then(|| (host.to_ascii_lowercase(), port))
}

/// A destination that the proxy refused. It displays as `HOST:PORT`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Refusal {
    /// The host, in lower case.
    pub host: String,
    /// The port.
    pub port: u16,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// A loopback proxy, for CONNECT and plain HTTP, that admits only listed hosts.
///
/// A refused name is never looked up. At most 256 connections are served at once, and dropping
/// the proxy closes them.
#[derive(Debug)]
pub struct EgressProxy {
    address: SocketAddr,
    refusals: Arc<Mutex<Vec<Refusal>>>,
    listener: JoinHandle<()>,
}

struct Gate {
    allowed: Vec<HostRule>,
    refusals: Arc<Mutex<Vec<Refusal>>>,
    observer: Box<dyn Fn(&Refusal) + Send + Sync>,
}

impl EgressProxy {
    /// Listens on a free loopback port.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    ///
    /// # Errors
    /// If no loopback port can be opened.
    pub fn start(allowed: impl IntoIterator<Item = HostRule>) -> Result<Self, Error> {
        Self::start_observed(allowed, |_| {})
    }

    /// As [`start`](Self::start), calling `observer` for every refusal before its 403 is sent.
    ///
    /// # Errors
    /// If no loopback port can be opened.
    pub fn start_observed(
        allowed: impl IntoIterator<Item = HostRule>,
        observer: impl Fn(&Refusal) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let bind = || {
            let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, TcpListener::from_std(listener)?))
        };
        let (address, listener) = bind().map_err(Error::Proxy)?;
        let refusals = Arc::default();
        let gate = Gate {
            allowed: allowed.into_iter().collect(),
            refusals: Arc::clone(&refusals),
            observer: Box::new(observer),
        };
        Ok(Self {
            address,
            refusals,
            listener: tokio::spawn(accept(listener, Arc::new(gate)).in_current_span()),
        })
    }

    /// Where the proxy listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// `HTTPS_PROXY` and its kin, set so that a program sends everything through this proxy.
    pub fn environment(&self) -> Vec<(String, String)> {
        let url = format!("http://{}", self.address);
        [("HTTPS_PROXY", url.as_str()), ("HTTP_PROXY", &url), ("ALL_PROXY", &url), ("NO_PROXY", "")]
            .into_iter()
            .flat_map(|(name, value)| {
                [name.to_owned(), name.to_lowercase()].map(|name| (name, value.to_owned()))
            })
            .collect()
    }

    /// The first 1,024 distinct destinations refused, in order. Each is listed before its 403.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.refusals.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Drop for EgressProxy {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

async fn accept(listener: TcpListener, gate: Arc<Gate>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(ended) = connections.join_next() => {
                if let Err(error) = ended.unwrap_or_else(|panic| Err(io::Error::from(panic))) {
                    debug!(%error, "a proxied connection broke");
                }
            }
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((client, _)) => {
                    connections.spawn(serve(client, Arc::clone(&gate)).in_current_span());
                }
                // Most likely out of descriptors: let some close.
                Err(error) => {
                    warn!(%error, "the proxy cannot take a connection");
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            },
        }
    }
}

async fn serve(client: TcpStream, gate: Arc<Gate>) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let head = timeout(SETUP_TIMEOUT, read_head(&mut client)).await?;
    let head = head.inspect_err(|error| debug!(%error, "cannot read a request to the proxy")).ok();
    let Some(Request { host, port, forward }) = head.as_deref().and_then(Request::parse) else {
        return reject(client, "400 Bad Request", "expected CONNECT or an http:// URL").await;
    };
    if !gate.allowed.iter().any(|rule| rule.admits(&host, port)) {
        let refusal = Refusal { host, port };
        gate.record(&refusal);
        return reject(client, "403 Forbidden", &format!("{refusal} is not an allowed host")).await;
    }
    let connect = timeout(SETUP_TIMEOUT, TcpStream::connect(format!("{host}:{port}"))).await;
    let mut server = match connect.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(server) => server,
        Err(error) => return reject(client, "502 Bad Gateway", &error.to_string()).await,
    };
    server.set_nodelay(true)?;
    client.get_ref().set_nodelay(true)?;
    match forward {
        Some(head) => server.write_all(head.as_bytes()).await?,
        None => client.write_all(b"HTTP/1.1 200 Connection Established\r\n\r\n").await?,
    }
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}

impl Gate {
    fn record(&self, refusal: &Refusal) {
        let mut refusals = self.refusals.lock().unwrap_or_else(PoisonError::into_inner);
        if refusals.len() < MAX_REFUSALS && !refusals.contains(refusal) {
            refusals.push(refusal.clone());
        }
        drop(refusals);
        (self.observer)(refusal);
    }
}

async fn read_head(client: &mut BufReader<TcpStream>) -> io::Result<String> {
    let mut limited = client.take(MAX_HEAD);
    let mut head = String::new();
    while !head.ends_with("\n\r\n") && !head.ends_with("\n\n") {
        if limited.read_line(&mut head).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

struct Request {
    host: String,
    port: u16,
    /// The head to send on for plain HTTP; none for a tunnel.
    forward: Option<String>,
}

impl Request {
    fn parse(head: &str) -> Option<Self> {
        let mut lines = head.lines();
        let mut words = lines.next()?.split(' ');
        let (method, target, version) = (words.next()?, words.next()?, words.next()?);
        if method == "CONNECT" {
            let (host, port) = split_authority(target)?;
            return Some(Self { host, port: port?, forward: None });
        }
        let rest = target.strip_prefix("http://")?;
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (host, port) = split_authority(authority)?;
        // One request a connection, since the client's next may be for another host.
        let mut forward = format!("{method} /{path} {version}\r\nConnection: close\r\n");
        for line in lines {
            let lower = line.to_ascii_lowercase();
            if !lower.starts_with("proxy-") && !lower.starts_with("connection:") {
                forward.extend([line, "\r\n"]);
            }
        }
        Some(Self { host, port: port.unwrap_or(80), forward: Some(forward) })
    }
}

async fn reject(mut client: BufReader<TcpStream>, status: &str, why: &str) -> io::Result<()> {
    debug!(status, why, "the proxy refused a request");
    let length = why.len() + 1;
    let reply = format!(
        "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{why}\n"
    );
    client.write_all(reply.as_bytes()).await?;
    client.shutdown().await?;
    // Closing with unread input would reset the connection and could lose the reply.
    timeout(Duration::from_secs(1), tokio::io::copy(&mut client, &mut tokio::io::sink()))
        .await?
        .map(drop)
}
