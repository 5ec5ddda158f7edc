//! HTTP/1.1 on one socket. A server library would decide when bytes are written and hide when a
//! client leaves, and those are the two things that this crate exists to control.

use std::io::{self, Write as _};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::provider::ServerState;
use crate::request::Head;
use crate::response::Response;
use crate::route::{Route, Routed, route};
use crate::{ApiError, Fault, Reply, Request, Wire};

const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_BODY_BYTES: usize = 128 << 20;
const MAX_HEADERS: usize = 128;

/// Why a connection ends.
enum End {
    /// The client went away.
    Left,
    /// The script or the client asked for it.
    Closed,
    /// The request cannot be read; this is the last thing said.
    Unreadable(u16, &'static str),
}

impl From<io::Error> for End {
    fn from(_: io::Error) -> Self {
        Self::Left
    }
}

const MALFORMED: End = End::Unreadable(400, "This is not a valid HTTP/1.1 request.");
const TOO_LARGE: End = End::Unreadable(413, "The body is larger than the limit of 128 MiB.");

struct Connection {
    socket: TcpStream,
    client: SocketAddr,
    shared: Arc<ServerState>,
    input: Vec<u8>,
}

pub(crate) async fn serve(socket: TcpStream, client: SocketAddr, shared: Arc<ServerState>) {
    // Without it the socket only gets slower.
    if let Err(error) = socket.set_nodelay(true) {
        tracing::debug!(%error, "small writes may be held back");
    }
    let mut connection = Connection { socket, client, shared, input: Vec::new() };
    let end = loop {
        if let Err(end) = connection.exchange().await {
            break end;
        }
    };
    if let End::Unreadable(status, why) = end {
        let response = Response::error(Wire::Chat, &ApiError::status(status).message(why));
        if connection.send_whole(&response.header("connection", "close")).await.is_err() {
            tracing::debug!("the client left before it was told what was wrong with its request");
        }
    }
}

impl Connection {
    async fn exchange(&mut self) -> Result<(), End> {
        if self.input.is_empty() {
            self.fill().await?;
        }
        let request = timeout(self.shared.options.request_timeout, self.read_request())
            .await
            .map_err(|_| End::Unreadable(408, "The request was not completed in time."))??;
        if request.route() != Route::Control {
            self.shared.record(&request);
        }
        let last = request.header("connection").is_some_and(|v| v.eq_ignore_ascii_case("close"));
        let sent = match route(&self.shared, &request) {
            Routed::Answered(response) if request.method() == "HEAD" => {
                Ok(self.socket.write_all(&response.head()).await?)
            }
            Routed::Answered(response) => self.send_whole(&response).await,
            Routed::ToModel(wire) => self.reply(wire, request).await,
        };
        if matches!(sent, Err(End::Left)) {
            self.shared.counts.send_modify(|counts| counts.left += 1);
        }
        sent.and(if last { Err(End::Closed) } else { Ok(()) })
    }

    async fn fill(&mut self) -> Result<(), End> {
        self.input.reserve(16 << 10);
        match self.socket.read_buf(&mut self.input).await? {
            0 => Err(End::Left),
            _ => Ok(()),
        }
    }

    async fn read_request(&mut self) -> Result<Request, End> {
        let head = loop {
            if let Some(head) = self.take_head()? {
                break head;
            }
            self.fill().await?;
        };
        if head.header("expect").is_some() {
            self.socket.write_all(b"HTTP/1.1 100 Continue\r\n\r\n").await?;
        }
        let body = match (head.header("transfer-encoding"), head.header("content-length")) {
            (Some(_), _) => self.read_chunks().await?,
            (None, Some(length)) => self.take(length.parse().map_err(|_| MALFORMED)?).await?,
            (None, None) => Vec::new(),
        };
        Ok(Request::new(self.client, head, body))
    }

    fn take_head(&mut self) -> Result<Option<Head>, End> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        let length = match parsed.parse(&self.input).map_err(|_| MALFORMED)? {
            httparse::Status::Complete(length) => length,
            _ if self.input.len() <= MAX_HEAD_BYTES => return Ok(None),
            _ => return Err(End::Unreadable(431, "The head is larger than the limit of 64 KiB.")),
        };
        let headers = parsed.headers.iter().map(|header| {
            (header.name.to_ascii_lowercase(), String::from_utf8_lossy(header.value).into_owned())
        });
        let head = Head {
            method: parsed.method.unwrap_or_default().into(),
            target: parsed.path.unwrap_or_default().into(),
            headers: headers.collect(),
        };
        self.input.drain(..length);
        Ok(Some(head))
    }

    async fn take(&mut self, length: usize) -> Result<Vec<u8>, End> {
        if length > MAX_BODY_BYTES {
            return Err(TOO_LARGE);
        }
        while self.input.len() < length {
            self.fill().await?;
        }
        let taken = self.input[..length].to_vec();
        self.input.drain(..length);
        Ok(taken)
    }

    async fn take_line(&mut self) -> Result<Vec<u8>, End> {
        loop {
            match self.input.iter().position(|byte| *byte == b'\n') {
                Some(end) => return self.take(end + 1).await,
                None if self.input.len() > MAX_HEAD_BYTES => return Err(MALFORMED),
                None => self.fill().await?,
            }
        }
    }

    async fn read_chunks(&mut self) -> Result<Vec<u8>, End> {
        let mut body = Vec::new();
        loop {
            let size = match httparse::parse_chunk_size(&self.take_line().await?) {
                Ok(httparse::Status::Complete((_, 0))) => break,
                Ok(httparse::Status::Complete((_, size))) => size,
                _ => return Err(MALFORMED),
            };
            if size > (MAX_BODY_BYTES - body.len()) as u64 {
                return Err(TOO_LARGE);
            }
            body.append(&mut self.take(size as usize).await?);
            self.take_line().await?;
        }
        while !self.take_line().await?.trim_ascii().is_empty() {}
        Ok(body)
    }

    /// Runs `work`, unless the client goes away first.
    async fn unless_client_leaves<T>(&mut self, work: impl Future<Output = T>) -> Result<T, End> {
        let departure =
            async { while self.input.len() <= MAX_BODY_BYTES && self.fill().await.is_ok() {} };
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = departure => Err(End::Left),
        }
    }

    async fn reply(&mut self, wire: Wire, request: Request) -> Result<(), End> {
        let shared = Arc::clone(&self.shared);
        let reply = self.unless_client_leaves(shared.choose_reply(&request)).await?;
        if reply.has(Fault::Stall) {
            return self.unless_client_leaves(std::future::pending()).await;
        }
        if reply.gate_at.is_none()
            && let Err(failure) = self.pass_gate(&reply).await?
        {
            let response = Response::error(wire, &ApiError::status(500).message(failure));
            return self.send_whole(&response.header("x-should-retry", "false")).await;
        }
        if reply.has(Fault::Disconnect) {
            return Err(End::Closed);
        }
        let response = shared.render(wire, &request, &reply);
        if reply.faults.is_empty() && reply.gate_at.is_none() {
            self.send_whole(&response).await
        } else {
            self.send_paced(&response, &reply).await
        }
    }

    /// The inner error says that the gate was never opened.
    async fn pass_gate(&mut self, reply: &Reply) -> Result<Result<(), String>, End> {
        let Some(name) = &reply.gate else { return Ok(Ok(())) };
        let gate = self.shared.gate(name);
        let passed = self.unless_client_leaves(gate.hold()).await?;
        Ok(passed.inspect_err(|failure| self.shared.fail(Box::new(failure.clone()))))
    }

    async fn send_whole(&mut self, response: &Response) -> Result<(), End> {
        let mut bytes = response.head();
        frame(&mut bytes, response, &response.body);
        if response.is_stream() {
            bytes.extend_from_slice(LAST_CHUNK);
        }
        Ok(self.socket.write_all(&bytes).await?)
    }

    async fn send_paced(&mut self, response: &Response, reply: &Reply) -> Result<(), End> {
        let (mut cut, mut stall, mut drip) = (None, None, None);
        for fault in &reply.faults {
            match *fault {
                Fault::CutAt(offset) => cut = Some(offset.min(response.body.len())),
                Fault::StallAfter(events) => stall = Some(response.offset_after(events)),
                Fault::DripMs(millis) => drip = Some(Duration::from_millis(millis)),
                _ => {}
            }
        }
        let gate = reply.gate_at.map(|events| response.offset_after(events));
        let mut stops: Vec<_> =
            [cut, stall, gate, Some(response.body.len())].into_iter().flatten().collect();
        if drip.is_some() {
            stops.extend(&response.event_ends);
        }
        stops.sort_unstable();
        stops.dedup();

        self.socket.write_all(&response.head()).await?;
        let write_size = if reply.has(Fault::OneByteWrites) { 1 } else { usize::MAX };
        let (mut sent, mut bytes) = (0, Vec::new());
        for stop in stops {
            if let Some(pause) = drip {
                self.unless_client_leaves(sleep(pause)).await?;
            }
            for piece in response.body[sent..stop].chunks(write_size) {
                bytes.clear();
                frame(&mut bytes, response, piece);
                self.socket.write_all(&bytes).await?;
            }
            sent = stop;
            if (gate == Some(stop) && self.pass_gate(reply).await?.is_err()) || cut == Some(stop) {
                return Err(End::Closed);
            }
            if stall == Some(stop) {
                return self.unless_client_leaves(std::future::pending()).await;
            }
        }
        if response.is_stream() {
            self.socket.write_all(LAST_CHUNK).await?;
        }
        Ok(())
    }
}

const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// Appends a piece of the body, as a chunk if the response is a stream.
fn frame(bytes: &mut Vec<u8>, response: &Response, piece: &[u8]) {
    bytes.reserve(piece.len() + 32);
    if !response.is_stream() {
        bytes.extend_from_slice(piece);
    } else if !piece.is_empty() {
        let _ = write!(bytes, "{:x}\r\n", piece.len());
        bytes.extend_from_slice(piece);
        bytes.extend_from_slice(b"\r\n");
    }
}
