//! The state that the server's thread and the test's handle both use.

use std::any::Any;
use std::collections::HashMap;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::fit::fit;
use crate::gate::{BoxFuture, Timer};
use crate::log::Log;
use crate::response::Response;
use crate::seal::Seals;
use crate::sign_in::Issuer;
use crate::wire::Rendering;
use crate::{ApiError, Gate, Reply, Request, Script, Wire, connection};

/// How long an async handler may go on after teardown has opened the gates.
const ASYNC_GRACE: Duration = Duration::from_secs(1);

pub(super) type Panic = Box<dyn Any + Send>;

pub(super) enum Handler {
    Blocking(Arc<dyn Fn(&Request) -> Reply + Send + Sync>),
    Async(Arc<dyn Fn(Request) -> BoxFuture<Reply> + Send + Sync>),
}

#[derive(Debug)]
pub(crate) struct Options {
    pub(crate) lenient: bool,
    pub(crate) on_mismatch: Option<fn(&str)>,
    pub(crate) api_key: Option<String>,
    pub(crate) required_headers: Vec<String>,
    pub(crate) unverified_organization: bool,
    pub(crate) keep_requests: Option<usize>,
    pub(crate) timeout: Duration,
    pub(crate) request_timeout: Duration,
    pub(crate) token_lifetime: Duration,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) model_requests: usize,
    pub(crate) left: usize,
}

pub(crate) struct ServerState {
    pub(crate) options: Options,
    pub(crate) seals: Seals,
    pub(crate) issuer: Mutex<Issuer>,
    pub(crate) log: Mutex<Log>,
    pub(crate) counts: watch::Sender<Counts>,
    pub(super) port: u16,
    pub(super) timer: Timer,
    pub(super) script: Mutex<Script>,
    pub(super) stopping: watch::Sender<bool>,
    pub(super) first_failure: Mutex<Option<Panic>>,
    handler: Option<Handler>,
    /// Each running handler holds a receiver of this.
    running: watch::Sender<()>,
    gates: Mutex<HashMap<String, Gate>>,
    replies: AtomicU64,
}

impl ServerState {
    pub(super) fn new(
        options: Options,
        script: Script,
        handler: Option<Handler>,
        port: u16,
        runtime: tokio::runtime::Handle,
    ) -> Self {
        Self {
            timer: Timer { runtime, timeout: options.timeout },
            options,
            seals: Seals::new(port),
            issuer: Mutex::default(),
            log: Mutex::default(),
            counts: watch::Sender::default(),
            port,
            script: Mutex::new(script),
            stopping: watch::Sender::default(),
            first_failure: Mutex::default(),
            handler,
            running: watch::Sender::default(),
            gates: Mutex::default(),
            replies: AtomicU64::new(1),
        }
    }

    /// Serves until told to stop; then closes the clients, opens the gates and joins the handlers.
    pub(super) async fn run(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                () = self.stopped() => break,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((socket, client)) => {
                        connections.spawn(connection::serve(socket, client, Arc::clone(&self)));
                    }
                    // Most likely out of file descriptors, which takes a moment to clear.
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                },
            }
        }
        drop(listener);
        connections.shutdown().await;
        self.gates.lock().values().for_each(Gate::open);
        if tokio::time::timeout(self.options.timeout, self.running.closed()).await.is_err() {
            self.fail(Box::new("a handler of the fake provider never returned".to_owned()));
        }
    }

    async fn stopped(&self) {
        // This fails only once the sender is gone, and `self` holds it.
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }

    pub(crate) fn gate(&self, name: &str) -> Gate {
        let mut gates = self.gates.lock();
        let gate = gates.entry(name.into()).or_insert_with(|| Gate::new(name, self.timer.clone()));
        if *self.stopping.borrow() {
            gate.open();
        }
        gate.clone()
    }

    pub(crate) fn record(&self, request: &Request) {
        self.log.lock().push(request, self.options.keep_requests);
        if request.wire().is_some() {
            self.counts.send_modify(|counts| counts.model_requests += 1);
        }
    }

    pub(crate) fn fail(&self, failure: Panic) {
        self.first_failure.lock().get_or_insert(failure);
    }

    pub(crate) fn render(&self, wire: Wire, request: &Request, reply: &Reply) -> Response {
        let tag = format!("{:04x}{}", self.port, self.replies.fetch_add(1, Ordering::Relaxed));
        Rendering { wire, request, reply, seals: &self.seals, tag }.render()
    }

    pub(crate) async fn choose_reply(self: &Arc<Self>, request: &Request) -> Arc<Reply> {
        let found = self.find_reply(request).await;
        let fitted = found.and_then(|reply| Ok(fit(&reply, request)?.map_or(reply, Arc::new)));
        fitted.unwrap_or_else(|why| {
            if let Some(report) = self.options.on_mismatch {
                report(&why);
            }
            self.fail(Box::new(why.clone()));
            // Some agents retry a 500 whatever its headers say.
            let refusal = Reply::error(ApiError::status(400).message(why));
            Arc::new(refusal.with_header("x-should-retry", "false"))
        })
    }

    /// The script has the first word, and a handler takes what it leaves.
    async fn find_reply(self: &Arc<Self>, request: &Request) -> Result<Arc<Reply>, String> {
        if let Some(reply) = self.script.lock().answer(request)? {
            return Ok(reply);
        }
        let Some(handler) = &self.handler else {
            let (text, step) = (request.conversation().user_text(), request.conversation().step());
            let why = format!("the script ran out: no reply for step {step} of \"{text:.200}\"");
            let is_replay = self.script.lock().replies.is_replay;
            return if is_replay { Err(why) } else { Ok(Arc::new(final_error(why))) };
        };
        // A handler is a task of its own, so that it outlives a client that leaves.
        let (shared, request, running) =
            (Arc::clone(self), request.clone(), self.running.subscribe());
        let task = match handler {
            Handler::Blocking(handler) => {
                let handler = Arc::clone(handler);
                tokio::task::spawn_blocking(move || {
                    let _running = running;
                    shared.settle(catch_unwind(AssertUnwindSafe(|| handler(&request))))
                })
            }
            Handler::Async(handler) => {
                let handler = Arc::clone(handler);
                tokio::spawn(async move {
                    let _running = running;
                    let overdue = async {
                        shared.stopped().await;
                        tokio::time::sleep(ASYNC_GRACE.min(shared.options.timeout / 2)).await;
                    };
                    tokio::select! {
                        biased;
                        outcome = caught(async { handler(request).await }) => shared.settle(outcome),
                        () = overdue => Reply::stall(),
                    }
                })
            }
        };
        Ok(Arc::new(task.await.unwrap_or_else(|_| Reply::stall())))
    }

    fn settle(&self, outcome: Result<Reply, Panic>) -> Reply {
        outcome.unwrap_or_else(|panic| {
            self.fail(panic);
            final_error("the fake provider's handler panicked".into())
        })
    }
}

/// HTTP 500 that clients are told not to retry, so that a broken test fails quickly.
pub(crate) fn final_error(message: String) -> Reply {
    Reply::error(ApiError::status(500).message(message)).with_header("x-should-retry", "false")
}

async fn caught<T>(future: impl Future<Output = T>) -> Result<T, Panic> {
    let mut future = std::pin::pin!(future);
    poll_fn(|context| match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(context))) {
        Ok(poll) => poll.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    })
    .await
}
