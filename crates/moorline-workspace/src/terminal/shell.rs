use std::time::Duration;

use moorline_process::Capture;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{ChildStderr, ChildStdin, ChildStdout},
};

use super::{
    Ending, OUTPUT_LIMIT,
    process::{Pipes, Process},
    script,
};

const STATE_LIMIT: usize = 4 << 20;

/// A shell that lives from one command to the next.
pub(super) struct Shell {
    process: Process,
    stdin: ChildStdin,
    output: Reader<ChildStdout>,
    reports: Reader<ChildStderr>,
    /// Goes out ahead of the first command.
    unsent: Vec<u8>,
}

pub(super) struct Finished {
    pub(super) output: String,
    pub(super) ending: Ending,
    pub(super) state: Option<Vec<u8>>,
}

impl Shell {
    pub(super) fn new((process, (stdin, stdout, stderr)): (Process, Pipes), state: &[u8]) -> Self {
        let marker = format!("{:032x}", fastrand::u128(..));
        let unsent = script::prelude(state, &marker);
        let output = Reader { pipe: stdout, marker: marker.clone(), pending: Vec::new() };
        let reports = Reader { pipe: stderr, marker, pending: Vec::new() };
        Self { process, stdin, output, reports, unsent }
    }

    pub(super) fn is_alive(&self) -> bool {
        self.process.is_alive()
    }

    pub(super) async fn run(&mut self, command: &str, timeout: Duration) -> Finished {
        let script = [std::mem::take(&mut self.unsent), script::foreground(command)].concat();
        let (mut output, mut state) = (Capture::new(OUTPUT_LIMIT), None);
        let exchange = async {
            let (_, _, report) = tokio::join!(
                self.stdin.write_all(&script),
                self.output.until_marker(&mut output),
                self.reports.report()
            );
            let code;
            (code, state) = report.unwrap_or_default();
            match code {
                Some(code) => Ending::Exited(code),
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
        Finished { output: output.text(), ending, state }
    }
}

struct Reader<Pipe> {
    pipe: Pipe,
    marker: String,
    /// Read, but perhaps the start of a marker.
    pending: Vec<u8>,
}

impl<Pipe: AsyncRead + Unpin> Reader<Pipe> {
    /// Reads a command's exit code (none if the shell is leaving) and the state that it left.
    async fn report(&mut self) -> Option<(Option<i32>, Option<Vec<u8>>)> {
        let mut report = Capture::new(STATE_LIMIT);
        self.until_marker(&mut report).await?;
        let mut state = report.bytes();
        let code: Vec<_> = state.drain(..=memchr::memchr(b'\n', &state)?).collect();
        let code = str::from_utf8(&code).ok().and_then(|code| code.trim().parse().ok());
        Some((code, (report.omitted() == 0).then_some(state)))
    }

    /// `None` if the stream ends first.
    async fn until_marker(&mut self, capture: &mut Capture) -> Option<()> {
        let marker = self.marker.as_bytes();
        loop {
            if let Some(at) = memchr::memmem::find(&self.pending, marker) {
                capture.push(&self.pending[..at]);
                self.pending.drain(..at + marker.len());
                return Some(());
            }
            let certain = self.pending.len().saturating_sub(marker.len());
            capture.push(self.pending.drain(..certain).as_slice());
            self.pending.reserve(16 * 1024);
            self.pipe.read_buf(&mut self.pending).await.ok().filter(|&read| read > 0)?;
        }
    }
}
