//! Feeds commands to the persistent shell, and reads each one's output and report up to a random marker.

use std::{path::Path, time::Duration};

use moorline_process::Capture;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{ChildStderr, ChildStdin, ChildStdout},
};

use super::{
    ProcessEnd,
    output::Output,
    process::{Pipes, Process},
    script,
    state::ShellState,
};

const STATE_LIMIT: usize = 4 << 20;

/// A shell that lives from one command to the next.
pub(super) struct Shell {
    process: Process,
    stdin: ChildStdin,
    output: MarkedPipe<ChildStdout>,
    reports: MarkedPipe<ChildStderr>,
    /// Goes out ahead of the first command.
    unsent: Vec<u8>,
}

impl Shell {
    pub(super) fn new(process: Process, (stdin, stdout, stderr): Pipes, state: &[u8]) -> Self {
        let marker = format!("{:032x}", fastrand::u128(..));
        let unsent = script::prelude(state, &marker);
        let output = MarkedPipe { pipe: stdout, marker: marker.clone(), pending: Vec::new() };
        let reports = MarkedPipe { pipe: stderr, marker, pending: Vec::new() };
        Self { process, stdin, output, reports, unsent }
    }

    pub(super) fn is_alive(&self) -> bool {
        self.process.is_alive()
    }

    pub(super) async fn until_it_logs_to(&self, log: &Path) {
        self.process.until_it_logs_to(log).await;
    }

    /// Returns how the command ended, and the state that it left if the shell could say.
    pub(super) async fn run(
        &mut self,
        command: &str,
        timeout: Duration,
        output: &mut Output,
    ) -> (ProcessEnd, Option<ShellState>) {
        let script = [std::mem::take(&mut self.unsent), script::foreground(command)].concat();
        let mut state = None;
        let exchange = async {
            let printed = async {
                while let Some(piece) = self.output.next_piece().await {
                    output.push(&piece.bytes);
                    output.keep_up().await;
                    if piece.is_last {
                        break;
                    }
                }
            };
            let (written, (), report) =
                tokio::join!(self.stdin.write_all(&script), printed, self.reports.report());
            if let Err(error) = written {
                tracing::debug!(%error, "the shell did not take the whole command");
            }
            let code;
            (code, state) = report.unwrap_or_default();
            match code {
                Some(code) => ProcessEnd::Exited(code),
                None => self.process.wait().await,
            }
        };
        let ending = match tokio::time::timeout(timeout, exchange).await {
            Ok(ending) => ending,
            Err(_) => self.process.time_out().await,
        };
        if !self.is_alive() {
            output.push(&self.output.pending);
        }
        (ending, state)
    }
}

struct MarkedPipe<Pipe> {
    pipe: Pipe,
    marker: String,
    /// Read, but perhaps the start of a marker.
    pending: Vec<u8>,
}

struct Piece {
    bytes: Vec<u8>,
    /// Whether the marker came after it.
    is_last: bool,
}

impl<Pipe: AsyncRead + Unpin> MarkedPipe<Pipe> {
    /// Reads a command's exit code (none if the shell is leaving) and the state that it left.
    async fn report(&mut self) -> Option<(Option<i32>, Option<ShellState>)> {
        let mut report = Capture::new(STATE_LIMIT);
        loop {
            let piece = self.next_piece().await?;
            report.push(&piece.bytes);
            if piece.is_last {
                break;
            }
        }
        let bytes = report.bytes();
        let (code, state) = bytes.split_at(memchr::memchr(0, &bytes)?);
        let code = String::from_utf8_lossy(code).parse().ok();
        Some((code, ShellState::parse(&state[1..]).filter(|_| report.omitted() == 0)))
    }

    /// `None` if the stream ends before the marker. Cancel-safe.
    async fn next_piece(&mut self) -> Option<Piece> {
        let marker = self.marker.as_bytes();
        loop {
            if let Some(at) = memchr::memmem::find(&self.pending, marker) {
                let bytes = self.pending[..at].to_vec();
                self.pending.drain(..at + marker.len());
                return Some(Piece { bytes, is_last: true });
            }
            if self.pending.len() > marker.len() {
                let held = self.pending.split_off(self.pending.len() - marker.len());
                return Some(Piece {
                    bytes: std::mem::replace(&mut self.pending, held),
                    is_last: false,
                });
            }
            self.pending.reserve(16 * 1024);
            let read = self.pipe.read_buf(&mut self.pending).await;
            let read =
                read.inspect_err(|error| tracing::debug!(%error, "cannot read from the shell"));
            read.ok().filter(|&read| read > 0)?;
        }
    }
}
