//! Sets up and starts a server.

use std::fmt;
use std::io;
use std::net::Ipv4Addr;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpSocket;

use super::shared::{Handler, Options, ServerState};
use super::{Expectation, FakeProvider};
use crate::{Reply, Request, Script};

/// Sets up a [`FakeProvider`].
#[must_use = "nothing is served until `start` is called"]
pub struct Builder {
    options: Options,
    port: u16,
    script: Script,
    handler: Option<Handler>,
    expectations: Vec<Expectation>,
}

impl Builder {
    pub(super) fn new() -> Self {
        let options = Options {
            lenient: false,
            on_mismatch: None,
            api_key: None,
            required_headers: Vec::new(),
            unverified_organization: false,
            keep_requests: None,
            timeout: Duration::from_secs(60),
            request_timeout: Duration::from_secs(30),
            token_lifetime: Duration::from_secs(3600),
        };
        Self { options, port: 0, script: Script::new(), handler: None, expectations: Vec::new() }
    }

    /// Answers from a [`Script`], or from a list of replies in order.
    pub fn script(mut self, script: impl Into<Script>) -> Self {
        self.script = script.into();
        self
    }

    /// Answers the model requests that the script leaves. Each call has a thread of its own and may
    /// block. A panic in it is raised again when the server is dropped.
    pub fn handler(mut self, handler: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        self.handler = Some(Handler::Blocking(Arc::new(handler)));
        self
    }

    /// Like [`Builder::handler`], run on the server's own Tokio runtime. One that is still pending
    /// a second after the server is dropped is cancelled.
    pub fn async_handler<F>(
        mut self,
        handler: impl Fn(Request) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        self.handler = Some(Handler::Async(Arc::new(move |request| Box::pin(handler(request)))));
        self
    }

    /// Forwards model requests to the origin `upstream`, and saves its replies, without secrets,
    /// in `file`. The file is a script: [`Script::load`] replays it.
    ///
    /// # Errors
    /// If `upstream` is not an HTTP URL, or `file` exists already or cannot be written.
    #[cfg(feature = "record")]
    pub fn record(self, upstream: &str, file: impl Into<std::path::PathBuf>) -> io::Result<Self> {
        let recorder = Arc::new(crate::record::Recorder::new(upstream, file.into())?);
        Ok(self.async_handler(move |request| Arc::clone(&recorder).forward(request)))
    }

    /// Tells `report` at once of each request that does not fit the script. The test still fails
    /// when the server is dropped.
    pub fn on_mismatch(mut self, report: fn(&str)) -> Self {
        self.options.on_mismatch = Some(report);
        self
    }

    /// Accepts the requests that real providers refuse.
    pub fn lenient(mut self) -> Self {
        self.options.lenient = true;
        self
    }

    /// Answers 401 to requests that do not carry this key. By default any key will do, or none.
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        self.options.api_key = Some(key.into());
        self
    }

    /// Answers 400 to requests without this header, as Anthropic does without `anthropic-workspace-id`
    /// for a key that spans several workspaces.
    pub fn require_header(mut self, name: impl Into<String>) -> Self {
        self.options.required_headers.push(name.into());
        self
    }

    /// Refuses `reasoning.summary`, as OpenAI does for an organization that is not verified.
    pub fn unverified_organization(mut self) -> Self {
        self.options.unverified_organization = true;
        self
    }

    /// Listens on this loopback port instead of a free one.
    pub fn port(mut self, port: u16) -> Self {
        self.port = port;
        self
    }

    /// Keeps only the latest `count` requests, and at most 256 MiB of them. By default all are kept.
    pub fn keep_requests(mut self, count: usize) -> Self {
        self.options.keep_requests = Some(count);
        self
    }

    /// How long a gate holds a reply, and a [`Wait`](crate::Wait) waits, before the test is failed.
    /// The default is a minute.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = timeout;
        self
    }

    /// How long a request that has begun may take to arrive. The default is 30 seconds.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.options.request_timeout = timeout;
        self
    }

    /// How long the Codex access tokens from a sign-in or refresh last. The default is an hour.
    pub fn token_lifetime(mut self, lifetime: Duration) -> Self {
        self.options.token_lifetime = lifetime;
        self
    }

    /// Fails the test on drop unless the number of requests that match is within `times`.
    pub fn expect(
        mut self,
        what: impl Into<String>,
        times: impl RangeBounds<usize> + fmt::Debug + Send + Sync + 'static,
        matches: impl Fn(&Request) -> bool + Send + Sync + 'static,
    ) -> Self {
        let what = what.into();
        self.expectations.push(Box::new(move |shared| {
            let count = shared.log.lock().requests().iter().filter(|r| matches(r)).count();
            (!times.contains(&count)).then(|| format!("expected {times:?} of {what}, got {count}"))
        }));
        self
    }

    /// Fails the test on drop if any request was refused.
    pub fn expect_no_refusals(self) -> Self {
        self.expect("refused requests", 0..=0, |request| request.refusal().is_some())
    }

    /// Fails the test on drop if any ordered reply is left.
    pub fn expect_all_replies_used(mut self) -> Self {
        self.expectations.push(Box::new(|shared| {
            let left = shared.script.lock().replies.len();
            (left > 0).then(|| format!("{left} of the scripted replies went unused"))
        }));
        self
    }

    /// Binds loopback and serves from a thread of its own, so the caller needs no runtime.
    ///
    /// # Errors
    /// If the port is taken, or the socket, runtime or thread cannot be made.
    pub fn start(self) -> io::Result<FakeProvider> {
        let socket = TcpSocket::new_v4()?;
        // With a free port this could hand two servers the same one.
        socket.set_reuseaddr(self.port != 0)?;
        socket.bind((Ipv4Addr::LOCALHOST, self.port).into())?;
        let port = socket.local_addr()?.port();

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let listening = {
            let _context = handle.enter();
            socket.listen(1024)
        };
        let listener = match listening {
            Ok(listener) => listener,
            Err(error) => {
                // Dropping a runtime would panic in an async caller.
                runtime.shutdown_background();
                return Err(error);
            }
        };
        let shared =
            Arc::new(ServerState::new(self.options, self.script, self.handler, port, handle));
        let server = Arc::clone(&shared).run(listener);
        let thread = std::thread::Builder::new().name("fake-provider".into()).spawn(move || {
            runtime.block_on(server);
            runtime.shutdown_background();
        })?;
        Ok(FakeProvider { shared, thread: Some(thread), expectations: self.expectations })
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("options", &self.options).finish_non_exhaustive()
    }
}
