//! Ordering a test and the server without sleeps.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::watch;

pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// The server's runtime and timeout, so that a wait needs no timer from its caller.
#[derive(Clone, Debug)]
pub(crate) struct Timer {
    pub(crate) runtime: Handle,
    pub(crate) timeout: Duration,
}

impl Timer {
    pub(crate) fn until<T: Send + Sync + 'static>(
        &self,
        what: String,
        state: &watch::Sender<T>,
        mut holds: impl FnMut(&T) -> bool + Send + 'static,
    ) -> Wait {
        let mut state = state.subscribe();
        let done = Box::pin(async move { state.wait_for(|now| holds(now)).await.is_ok() });
        Wait { what, timer: self.clone(), done }
    }
}

/// Something to wait for: `.await` it on any runtime, or call [`Wait::blocking`].
///
/// Either way it panics, and so fails the test, once the server's
/// [timeout](crate::Builder::timeout) has passed.
#[must_use = "nothing is waited for until this is awaited or `blocking` is called"]
pub struct Wait {
    what: String,
    timer: Timer,
    done: BoxFuture<bool>,
}

impl Wait {
    /// Waits by blocking this thread.
    #[track_caller]
    pub fn blocking(self) {
        let (sender, receiver) = mpsc::channel();
        let runtime = self.timer.runtime.clone();
        let (failure, done) = self.bounded();
        runtime.spawn(async move { sender.send(done.await) });
        assert!(receiver.recv().unwrap_or(false), "{failure}");
    }

    fn bounded(self) -> (String, impl Future<Output = bool> + Send) {
        let Self { what, timer: Timer { timeout, .. }, done } = self;
        let failure = format!("the fake provider gave up waiting {timeout:?} for {what}");
        (failure, async move { tokio::time::timeout(timeout, done).await.unwrap_or(false) })
    }
}

impl IntoFuture for Wait {
    type Output = ();
    type IntoFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        let runtime = self.timer.runtime.clone();
        let (failure, done) = self.bounded();
        Box::pin(async move { assert!(runtime.spawn(done).await.unwrap_or(false), "{failure}") })
    }
}

impl fmt::Debug for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Wait").field(&self.what).finish()
    }
}

/// A named barrier that holds replies. It starts closed, and can be opened and closed any number
/// of times. Get one from [`FakeProvider::gate`](crate::FakeProvider::gate).
#[derive(Clone, Debug)]
pub struct Gate {
    name: Arc<str>,
    state: watch::Sender<GateState>,
    timer: Timer,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct GateState {
    open: bool,
    reached: usize,
    /// The arrivals up to this number may pass, even if the gate was closed again at once.
    #[serde(skip)]
    released: usize,
}

impl Gate {
    pub(crate) fn new(name: &str, timer: Timer) -> Self {
        Self { name: name.into(), state: watch::Sender::default(), timer }
    }

    /// Lets through everything that waits here now or arrives later.
    pub fn open(&self) {
        self.state.send_modify(|state| (state.open, state.released) = (true, state.reached));
    }

    /// Holds what arrives from now on.
    pub fn close(&self) {
        self.state.send_modify(|state| state.open = false);
    }

    /// Waits until `count` requests in all have reached this gate.
    pub fn reached(&self, count: usize) -> Wait {
        let what = format!("{count} request(s) to reach gate {:?}", self.name);
        self.timer.until(what, &self.state, move |state| state.reached >= count)
    }

    /// For handlers: reaches the gate, and waits until it is opened or the server is dropped.
    pub fn pass(&self) -> Wait {
        let ticket = self.arrive();
        let what = format!("gate {:?} to be opened", self.name);
        self.timer.until(what, &self.state, move |state| state.released >= ticket)
    }

    /// Like `pass`, but returns the failure.
    pub(crate) async fn hold(&self) -> Result<(), String> {
        let (failure, opened) = self.pass().bounded();
        if opened.await { Ok(()) } else { Err(failure) }
    }

    fn arrive(&self) -> usize {
        let mut ticket = 0;
        self.state.send_modify(|state| {
            state.reached += 1;
            ticket = state.reached;
            if state.open {
                state.released = ticket;
            }
        });
        ticket
    }

    pub(crate) fn state(&self) -> GateState {
        *self.state.borrow()
    }
}
