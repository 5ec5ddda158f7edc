//! The MCP server through which an agent reaches the host's tools.
//!
//! The agent starts a shell script that relays through named pipes, since a library has no program of its own to run.
//! That needs no port, so it works on a closed network, and every MCP client can start a program.

pub(crate) mod messages;

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    path::{Path, PathBuf},
    pin::Pin,
    task::{Context, Poll, ready},
};

use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::unix::pipe,
};
use tracing::{debug, warn};

use crate::{
    lines::{Lines, MAX_LINE_BYTES},
    pipe_script,
};

/// Agents put it before each tool's name. Some cannot take `_` or `-` here.
pub(crate) const NAME: &str = "hosttools";
/// More than one, since each sub-agent may open its own.
const MAX_CONNECTIONS: usize = 64;
const READ_BYTES: usize = 16 * 1024;

/// How an agent starts the MCP server that has the host's tools.
///
/// The driver judges and reports a call when it arrives there. So a dialect gives such a call the action
/// [`Mcp`](moorline_backend::Action::Mcp) with this server's name, and the driver lets it through.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ToolServer {
    /// The server's name.
    pub name: &'static str,
    /// The program, which speaks MCP on its standard input and output.
    pub command: &'static str,
    /// Its arguments.
    pub args: Vec<String>,
}

/// Makes the server's files in a new `folder`.
pub(crate) fn install(folder: &Path) -> io::Result<ToolServer> {
    let script = pipe_script::install(folder, "relay.sh", include_str!("relay.sh"), "connections")?;
    Ok(ToolServer { name: NAME, command: "/bin/sh", args: vec![script] })
}

/// The tool in `SERVER_TOOL`, which is how some agents name one of this server's.
pub(crate) fn tool_named(name: &str) -> Option<&str> {
    name.strip_prefix(NAME)?.strip_prefix('_')
}

/// Tells one of an agent's connections from another.
pub(crate) type ConnectionId = u64;

/// Our end of an installed server.
pub(crate) struct Listener {
    folder: PathBuf,
    arrivals: Incoming,
    /// Without a writer, that pipe would end whenever no relay is starting.
    _writer: pipe::Sender,
    connections: Vec<Connection>,
    pub(crate) was_reached: bool,
}

struct Connection {
    id: ConnectionId,
    incoming: Incoming,
    outgoing: pipe::Sender,
    unsent: VecDeque<u8>,
}

struct Incoming {
    pipe: pipe::Receiver,
    lines: Lines,
}

impl Listener {
    pub(crate) fn open(folder: PathBuf) -> io::Result<Self> {
        let path = folder.join("connections");
        let arrivals = Incoming::open(&path)?;
        let _writer = pipe::OpenOptions::new().open_sender(&path)?;
        Ok(Self { folder, arrivals, _writer, connections: Vec::new(), was_reached: false })
    }

    /// Writes what is queued while it waits for a message. `None` says that a connection has ended. Cancel-safe.
    pub(crate) async fn next(&mut self) -> (ConnectionId, Option<Value>) {
        poll_fn(|context| self.poll_next(context)).await
    }

    /// Does nothing if the connection has ended.
    pub(crate) fn send(&mut self, to: ConnectionId, message: &Value) {
        if let Some(connection) = self.connections.iter_mut().find(|it| it.id == to) {
            connection.unsent.extend(message.to_string().bytes().chain([b'\n']));
        }
    }

    fn poll_next(&mut self, context: &mut Context) -> Poll<(ConnectionId, Option<Value>)> {
        while let Poll::Ready(Ok(line)) = self.arrivals.poll_line(context) {
            self.was_reached = true;
            match self.accept(&line) {
                Ok(connection) => self.connections.push(connection),
                Err(error) => warn!(%error, "the agent cannot reach the host's tools"),
            }
        }
        for place in 0..self.connections.len() {
            match self.connections[place].poll_message(context) {
                Poll::Pending => {}
                Poll::Ready(Ok(message)) => {
                    return Poll::Ready((self.connections[place].id, Some(message)));
                }
                Poll::Ready(Err(error)) => {
                    debug!(%error, "a connection to the host's tools has ended");
                    return Poll::Ready((self.connections.remove(place).id, None));
                }
            }
        }
        Poll::Pending
    }

    /// A relay announces itself by its process id.
    fn accept(&self, line: &Value) -> io::Result<Connection> {
        let id = line.as_u64().ok_or(io::ErrorKind::InvalidData)?;
        let incoming = Incoming::open(&self.folder.join(format!("{id}.in")))?;
        let outgoing =
            pipe::OpenOptions::new().open_sender(self.folder.join(format!("{id}.out")))?;
        if self.connections.len() == MAX_CONNECTIONS {
            return Err(io::Error::other("it has too many connections"));
        }
        // The relay waits for this empty line.
        Ok(Connection { id, incoming, outgoing, unsent: [b'\n'].into() })
    }
}

impl Connection {
    fn poll_message(&mut self, context: &mut Context) -> Poll<io::Result<Value>> {
        while let bytes @ [_, ..] = self.unsent.as_slices().0 {
            match Pin::new(&mut self.outgoing).poll_write(context, bytes)? {
                Poll::Ready(written) => drop(self.unsent.drain(..written)),
                // One that asks without reading the answers has to wait.
                Poll::Pending if self.unsent.len() > MAX_LINE_BYTES => return Poll::Pending,
                Poll::Pending => break,
            }
        }
        self.incoming.poll_line(context)
    }
}

impl Incoming {
    fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { pipe: pipe::OpenOptions::new().open_receiver(path)?, lines: Lines::default() })
    }

    fn poll_line(&mut self, context: &mut Context) -> Poll<io::Result<Value>> {
        loop {
            if let Some(line) = self.lines.next() {
                return Poll::Ready(Ok(line));
            }
            if self.lines.buffer.len() > MAX_LINE_BYTES {
                return Poll::Ready(Err(io::Error::other("a line is over 64 MiB")));
            }
            let mut bytes = [0; READ_BYTES];
            let mut read = ReadBuf::new(&mut bytes);
            ready!(Pin::new(&mut self.pipe).poll_read(context, &mut read))?;
            if read.filled().is_empty() {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            self.lines.buffer.extend(read.filled());
        }
    }
}
