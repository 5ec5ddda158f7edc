//! The server's connections: how many there may be, and how long one may say nothing.

use std::{io::Write, pin::pin, sync::Arc, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
};

/// After the tasks have stopped, how long clients get to read their last reply.
const FAREWELL: Duration = Duration::from_secs(1);
/// Out of descriptors, accepting fails at once until one is closed.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
const TOO_MANY: &str = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n\r\n\
    the server has too many open connections; try again later\n";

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
                // A new socket has room for this, so the write does not wait.
                let _ = stream.into_std().map(|mut stream| stream.write(TOO_MANY.as_bytes()));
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
