//! Why a gateway could not be set up.

use std::io;

use crate::Api;

/// Why a gateway could not be set up. No message holds a key, or a URL, which may hold one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A base URL cannot be used.
    #[error(
        "the base URL for {api} is not an http:// or https:// URL{}",
        source.map(|source| format!(": {source}")).unwrap_or_default()
    )]
    #[non_exhaustive]
    BadUrl {
        /// Whose base URL it is.
        api: Api,
        /// Why it could not be parsed; `None` if only its scheme is wrong.
        source: Option<url::ParseError>,
    },
    /// A key cannot be sent in a header.
    #[error("the key for {0} is blank, or holds a line break or another character that no key has")]
    BadKey(Api),
    /// A proxy variable cannot be used.
    #[error("{variable} is not the URL of a proxy: {source}")]
    #[non_exhaustive]
    BadProxy {
        /// The variable's name, in upper case.
        variable: &'static str,
        /// What is wrong with its value.
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    /// The builder was given no [`Upstream`](crate::Upstream).
    #[error("a gateway needs at least one upstream")]
    NoUpstream,
    /// The calling thread belongs to no Tokio runtime.
    #[error("a gateway must be started within a Tokio runtime: {0}")]
    NoRuntime(#[source] tokio::runtime::TryCurrentError),
    /// The system gave no random bytes.
    #[error("cannot make the gateway's token: {0}")]
    Token(#[source] io::Error),
    /// No loopback port could be opened.
    #[error("cannot open a loopback port for the gateway: {0}")]
    Listen(#[source] io::Error),
}
