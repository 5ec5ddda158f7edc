//! The server's connections: how many there may be, and how long one may say nothing.

use std::{io, pin::pin, sync::Arc, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
};

const LONGEST_IDLE: Duration = Duration::from_hours(365 * 24);
/// After the tasks have stopped, how long clients get to read their last reply.
const LAST_REPLY_TIME: Duration = Duration::from_secs(1);
/// Out of descriptors, accepting fails at once until one is closed.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
const TOO_MANY: &str = "the server has too many open connections; try again later\n";
/// Connections that are being told so. Any more are just closed.
const MAX_REFUSING: usize = 256;
/// Many clients read nothing until they have sent their whole request.
const REFUSAL_TIME: Duration = Duration::from_secs(10);

/// Serves a router over HTTP/1 with limits on its connections, which `axum::serve` does not have.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Connections {
    limit: u32,
    idle: Duration,
}

impl Default for Connections {
    fn default() -> Self {
        Self::new()
    }
}

impl Connections {
    /// Up to 16,384 connections, each closed after two minutes without a request.
    pub fn new() -> Self {
        Self { limit: 16_384, idle: Duration::from_secs(120) }
    }

    /// How many may be open, at least 1. Any more get 503.
    pub fn limit(self, limit: u32) -> Self {
        Self { limit: limit.max(1), ..self }
    }

    /// How long a connection may take to send the head of its next request, at most a year.
    pub fn idle_timeout(self, idle: Duration) -> Self {
        Self { idle: idle.min(LONGEST_IDLE), ..self }
    }

    /// Answers until `stop` is over. Let that include [`Server::drain`](crate::Server::drain), so that clients are told
    /// why they are refused while the server drains.
    pub async fn serve(
        self,
        listener: TcpListener,
        routes: Router,
        stop: impl Future<Output = ()>,
    ) {
        let places = Arc::new(Semaphore::new(self.limit as usize));
        let refusing = Arc::new(Semaphore::new(MAX_REFUSING));
        let (close, closing) = watch::channel(());
        let mut stop = pin!(stop);
        loop {
            let accepted = tokio::select! {
                () = &mut stop => break,
                accepted = listener.accept() => accepted,
            };
            let accepted = accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept"));
            let Ok((stream, _)) = accepted else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            let Ok(place) = Arc::clone(&places).try_acquire_owned() else {
                if let Ok(place) = Arc::clone(&refusing).try_acquire_owned() {
                    tokio::spawn(async move {
                        let told = tokio::time::timeout(REFUSAL_TIME, refuse(stream)).await;
                        tracing::debug!(?told, "refused a connection over the limit");
                        drop(place);
                    });
                }
                continue;
            };
            let serving = serve_client(stream, routes.clone(), self.idle, closing.clone());
            tokio::spawn(async move {
                serving.await;
                drop(place);
            });
        }
        drop((listener, close));
        if tokio::time::timeout(LAST_REPLY_TIME, places.acquire_many(self.limit)).await.is_err() {
            tracing::debug!("some clients have not read their last reply");
        }
    }
}

async fn refuse(mut stream: TcpStream) -> io::Result<()> {
    let reply = format!(
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\ncontent-length: {}\r\n\r\n{TOO_MANY}",
        TOO_MANY.len()
    );
    stream.write_all(reply.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with the request unread would reset the connection, and the client might never see the reply.
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}

/// A connection's errors are its client's, and end only that connection.
async fn serve_client(
    stream: TcpStream,
    routes: Router,
    idle: Duration,
    mut closing: watch::Receiver<()>,
) {
    if let Err(error) = stream.set_nodelay(true) {
        tracing::debug!(%error, "replies on a connection may be delayed");
    }
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(idle)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes))
    );
    let ended = tokio::select! {
        ended = &mut connection => ended,
        _ = closing.changed() => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = ended {
        tracing::debug!(%error, "a connection ended badly");
    }
}
