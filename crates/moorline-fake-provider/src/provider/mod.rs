//! The handle that a test holds.

mod builder;
mod shared;

use std::fmt;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

pub use builder::Builder;
pub(crate) use shared::ServerState;
#[cfg(feature = "record")]
pub(crate) use shared::final_error;

use crate::route::CODEX_ROOT;
use crate::{CodexTokens, Gate, Reply, Request, Script, Wait, Wire};

/// Says what is wrong, if anything.
type Expectation = Box<dyn Fn(&ServerState) -> Option<String> + Send + Sync>;

/// A running server.
///
/// Dropping it closes every client, opens every gate and joins every handler. Then it panics if a
/// handler panicked, a gate timed out, a request did not fit the script or an expectation is unmet, unless the thread is already
/// panicking.
#[must_use = "the server stops when this is dropped"]
pub struct FakeProvider {
    shared: Arc<ServerState>,
    thread: Option<JoinHandle<()>>,
    expectations: Vec<Expectation>,
}

impl FakeProvider {
    /// Starts a strict server that answers from a [`Script`], or from a list of replies in order.
    ///
    /// # Errors
    /// As [`Builder::start`].
    pub fn start(script: impl Into<Script>) -> io::Result<Self> {
        Self::builder().script(script).start()
    }

    /// Sets up a server with a handler, expectations or other options.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.shared.port).into()
    }

    /// `http://127.0.0.1:PORT`. This is also the issuer for a Codex sign-in.
    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    /// The base URL that the official client of a wire expects.
    pub fn base_url(&self, wire: Wire) -> String {
        self.url()
            + match wire {
                Wire::Chat | Wire::Responses => "/v1",
                Wire::Codex => CODEX_ROOT,
                Wire::Anthropic | Wire::Gemini => "",
            }
    }

    /// Adds an ordered reply to the script.
    pub fn push(&self, reply: Reply) {
        self.shared.script.lock().replies.push(reply);
    }

    /// Replaces the script.
    pub fn set_script(&self, script: impl Into<Script>) {
        *self.shared.script.lock() = script.into();
    }

    /// Every request read so far, answered or not, apart from those to `/__fake/`.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.log.lock().requests()
    }

    /// The requests that asked a model for a reply.
    pub fn model_requests(&self) -> Vec<Request> {
        self.requests().into_iter().filter(|request| request.wire().is_some()).collect()
    }

    /// How many requests were dropped to honour [`Builder::keep_requests`].
    pub fn dropped_requests(&self) -> usize {
        self.shared.log.lock().dropped
    }

    /// The gate of this name.
    pub fn gate(&self, name: &str) -> Gate {
        self.shared.gate(name)
    }

    /// Waits until `count` model requests in all have been read.
    pub fn received(&self, count: usize) -> Wait {
        let (shared, what) = (&self.shared, format!("{count} model request(s)"));
        shared.timer.until(what, &shared.counts, move |counts| counts.model_requests >= count)
    }

    /// Waits until `count` clients in all have gone away before their reply was complete.
    pub fn clients_left(&self, count: usize) -> Wait {
        let (shared, what) = (&self.shared, format!("{count} client(s) to go away"));
        shared.timer.until(what, &shared.counts, move |counts| counts.left >= count)
    }

    /// Issues Codex tokens without a sign-in. With a zero lifetime the access token has expired.
    pub fn issue_codex_tokens(&self, lifetime: Duration) -> CodexTokens {
        self.shared.issuer.lock().issue(lifetime)
    }

    /// Refuses every Codex access token issued so far. Refresh tokens stay good.
    pub fn revoke_codex_access_tokens(&self) {
        self.shared.issuer.lock().revoke_access_tokens();
    }
}

impl Drop for FakeProvider {
    fn drop(&mut self) {
        self.shared.stopping.send_replace(true);
        if let Some(Err(panic)) = self.thread.take().map(JoinHandle::join) {
            self.shared.fail(panic);
        }
        if std::thread::panicking() {
            return;
        }
        if let Some(failure) = self.shared.first_failure.lock().take() {
            // A message is raised afresh, so that it is printed among this test's own output.
            match failure.downcast::<String>() {
                Ok(message) => panic!("{message}"),
                Err(other) => std::panic::resume_unwind(other),
            }
        }
        let unmet: Vec<_> = self.expectations.iter().filter_map(|e| e(&self.shared)).collect();
        assert!(unmet.is_empty(), "{}\nrequests: {:#?}", unmet.join("\n"), self.requests());
    }
}

impl fmt::Debug for FakeProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FakeProvider").field(&self.url()).finish()
    }
}
