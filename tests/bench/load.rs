//! A closed-loop load on a loopback server, over connections that are kept alive.

use std::time::{Duration, Instant};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::measure::median;

const ROUND: Duration = Duration::from_secs(2);

pub(crate) struct Load<'a> {
    pub(crate) address: &'a str,
    pub(crate) path: &'a str,
    pub(crate) connections: usize,
    /// The body of the Nth request.
    pub(crate) body: &'a dyn Fn(usize) -> String,
    /// What every response must hold.
    pub(crate) proof: &'a str,
}

impl Load<'_> {
    /// Responses a second: the median of three rounds, after one to warm up.
    pub(crate) fn rate(&self) -> f64 {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let sent = std::cell::Cell::new(0);
        let rounds = [(); 4].map(|()| {
            let (before, started) = (sent.get(), Instant::now());
            runtime.block_on(futures_util::future::join_all(
                (0..self.connections).map(|_| self.client(&sent, started + ROUND)),
            ));
            (sent.get() - before) as f64 / started.elapsed().as_secs_f64()
        });
        median(rounds[1..].iter().copied())
    }

    async fn client(&self, sent: &std::cell::Cell<usize>, until: Instant) {
        let mut connection = TcpStream::connect(self.address).await.unwrap();
        connection.set_nodelay(true).unwrap();
        let mut response = Vec::with_capacity(64 << 10);
        while Instant::now() < until {
            let body = (self.body)(sent.replace(sent.get() + 1));
            let head = format!(
                "POST {} HTTP/1.1\r\nHost: {}\r\nContent-Type: application/json",
                self.path, self.address
            );
            connection
                .write_all(
                    format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
                )
                .await
                .unwrap();
            response.clear();
            while !is_whole(&response) {
                assert!(
                    connection.read_buf(&mut response).await.unwrap() > 0,
                    "the server closed the connection"
                );
            }
            let text = str::from_utf8(&response).unwrap();
            assert!(text.contains(self.proof), "{text}");
        }
    }
}

fn is_whole(response: &[u8]) -> bool {
    let Some(end) = response.windows(4).position(|window| window == b"\r\n\r\n") else {
        return false;
    };
    let head = String::from_utf8_lossy(&response[..end]).to_lowercase();
    match head
        .lines()
        .find_map(|line| line.strip_prefix("content-length:")?.trim().parse::<usize>().ok())
    {
        Some(length) => response.len() >= end + 4 + length,
        None => response.ends_with(b"\r\n0\r\n\r\n"),
    }
}
