//! The settings of one server.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

/// How to reach one server.
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct ServerConfig {
    pub(crate) name: String,
    pub(crate) transport: Transport,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) headers: BTreeMap<String, String>,
    pub(crate) folder: Option<PathBuf>,
    pub(crate) only: Option<Vec<String>>,
    pub(crate) start_timeout: Duration,
    pub(crate) call_timeout: Duration,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Transport {
    Stdio {
        program: String,
        args: Vec<String>,
    },
    Http(String),
    /// The older HTTP transport: one event stream, and a URL to post to.
    Sse(String),
}

impl ServerConfig {
    /// A program that speaks MCP on its stdin and stdout.
    pub fn stdio(
        name: impl Into<String>,
        program: impl Into<String>,
        args: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let args = args.into_iter().map(Into::into).collect();
        Self::new(name.into(), Transport::Stdio { program: program.into(), args })
    }

    /// A streamable HTTP endpoint.
    pub fn http(name: impl Into<String>, url: impl Into<String>) -> Self {
        Self::new(name.into(), Transport::Http(url.into()))
    }

    pub(crate) fn new(name: String, transport: Transport) -> Self {
        Self {
            name,
            transport,
            env: BTreeMap::new(),
            headers: BTreeMap::new(),
            folder: None,
            only: None,
            start_timeout: Duration::from_secs(30),
            call_timeout: Duration::from_secs(300),
        }
    }

    /// Sets a variable for a stdio server, on top of the hub's environment.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets a header for an HTTP server.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    /// Sets the folder that a stdio server runs in.
    pub fn current_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folder = Some(folder.into());
        self
    }

    /// How long it has to start and list its tools. The default is 30 seconds.
    pub fn start_timeout(mut self, timeout: Duration) -> Self {
        self.start_timeout = timeout;
        self
    }

    /// How long one call may take. The default is five minutes.
    pub fn call_timeout(mut self, timeout: Duration) -> Self {
        self.call_timeout = timeout;
        self
    }

    /// The server's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The tokens in its headers. A server may repeat them, as when it refuses one.
    #[cfg(feature = "client")]
    pub(crate) fn secrets(&self) -> moorline_backend::Secrets {
        use moorline_backend::Secrets;
        Secrets::new(
            self.headers.iter().filter_map(|(name, value)| Secrets::in_header(name, value)),
        )
    }
}

impl fmt::Debug for ServerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Arguments, URLs, variables and headers may all hold tokens.
        f.debug_struct("ServerConfig").field("name", &self.name).finish_non_exhaustive()
    }
}
