//! Accepts the agent's connections.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::relay::Relay;

/// Further connections wait in the system's backlog.
pub(crate) const MAX_CONNECTIONS: usize = 128;
/// Long, so that a client's pool gives up an idle connection before the gateway does.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A failure such as having no descriptor left would otherwise repeat at full speed.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Serves until the listener is gone. The connections' tasks end with this future.
pub(crate) async fn serve(listener: Weak<TcpListener>, relay: Arc<Relay>) {
    let accept = |context: &mut Context<'_>| match listener.upgrade() {
        Some(listener) => listener.poll_accept(context).map(Some),
        None => Poll::Ready(None),
    };
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = poll_fn(accept), if connections.len() < MAX_CONNECTIONS => match accepted {
                Some(Ok((stream, _))) => {
                    connections.spawn(serve_connection(stream, relay.clone()));
                }
                Some(Err(error)) => {
                    tracing::warn!(%error, "the gateway could not accept a connection");
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                }
                None => return,
            },
            Some(ended) = connections.join_next() => {
                if let Err(error) = ended {
                    tracing::warn!(%error, "a connection's task failed");
                }
            }
        }
    }
}

async fn serve_connection(stream: TcpStream, relay: Arc<Relay>) {
    if let Err(error) = stream.set_nodelay(true) {
        tracing::debug!(%error, "small writes to the agent may be delayed");
    }
    let service = service_fn(|request| async { Ok::<_, Infallible>(relay.answer(request).await) });
    // When the agent hangs up, hyper drops the answer in progress, and with it the upstream request.
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .serve_connection(TokioIo::new(stream), service);
    if let Err(error) = served.await {
        tracing::debug!(%error, "a connection to the gateway ended early");
    }
}
