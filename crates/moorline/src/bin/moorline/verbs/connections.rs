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

/// After the tasks have stopped, how long clients get to read their last reply.
const FAREWELL: Duration = Duration::from_secs(1);
/// Out of descriptors, accepting fails at once until one is closed.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
const TOO_MANY: &str = "the server has too many open connections; try again later\n";
/// Connections that are being told so. Any more are just closed.
const MAX_REFUSING: usize = 256;
/// Many clients read nothing until they have sent their whole request.
const REFUSAL_TIME: Duration = Duration::from_secs(10);

pub(super) struct Connections {
    pub(super) limit: u32,
    /// How long a connection may take to send the head of its next request.
    pub(super) idle: Duration,
}

impl Connections {
    /// Answers until `stop` is over, so that clients are told why they are refused while the server drains.
    pub(super) async fn serve(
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
            let Ok((stream, _)) = accepted else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            let Ok(place) = Arc::clone(&places).try_acquire_owned() else {
                if let Ok(place) = Arc::clone(&refusing).try_acquire_owned() {
                    tokio::spawn(async move {
                        let _ = tokio::time::timeout(REFUSAL_TIME, refuse(stream)).await;
                        drop(place);
                    });
                }
                continue;
            };
            let conversation = converse(stream, routes.clone(), self.idle, closing.clone());
            tokio::spawn(async move {
                conversation.await;
                drop(place);
            });
        }
        drop((listener, close));
        let _ = tokio::time::timeout(FAREWELL, places.acquire_many(self.limit)).await;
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
async fn converse(
    stream: TcpStream,
    routes: Router,
    idle: Duration,
    mut closing: watch::Receiver<()>,
) {
    let _ = stream.set_nodelay(true);
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(idle)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes))
    );
    tokio::select! {
        _ = &mut connection => return,
        _ = closing.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
