//! A running agent's input and output. Neither waits for the other, so a full pipe cannot deadlock them.

use std::{collections::VecDeque, mem, process::ExitStatus, time::Duration};

use moorline_process::Child;
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{ChildStdin, ChildStdout},
};

use crate::{
    dialect::Outbox,
    launch::Litter,
    lines::{Lines, MAX_LINE_BYTES},
};

/// How long the agent has after SIGTERM.
const TERM_GRACE: Duration = Duration::from_secs(2);
const READ_BYTES: usize = 64 * 1024;

pub(super) struct Pipes {
    child: Child,
    stdin: Option<ChildStdin>,
    stdout: Option<ChildStdout>,
    unsent: VecDeque<u8>,
    input_ends: bool,
    lines: Lines,
    /// After `child`, so that it is dropped after the kill.
    _litter: Litter,
}

pub(super) enum Heard {
    Line(Value),
    Overflow,
    End,
}

impl Pipes {
    pub(super) fn new(mut child: Child, litter: Litter) -> Self {
        let (stdin, stdout) = (child.take_stdin(), child.take_stdout());
        let (unsent, lines) = (VecDeque::new(), Lines::default());
        Self { child, stdin, stdout, unsent, input_ends: false, lines, _litter: litter }
    }

    pub(super) fn queue(&mut self, outbox: &mut Outbox) {
        self.unsent.extend(mem::take(&mut outbox.input));
        self.input_ends |= mem::take(&mut outbox.input_ends);
    }

    /// Writes what is queued while it waits for a line. Cancel-safe.
    pub(super) async fn listen(&mut self) -> Heard {
        loop {
            if self.stdin.is_none() || (self.input_ends && self.unsent.is_empty()) {
                self.stdin = None;
                self.unsent.clear();
            }
            if let Some(line) = self.lines.next() {
                return Heard::Line(line);
            }
            if self.lines.buffer.len() > MAX_LINE_BYTES {
                return Heard::Overflow;
            }
            let Some(stdout) = &mut self.stdout else { return Heard::End };
            self.lines.buffer.reserve(READ_BYTES);
            let write = async {
                match (&mut self.stdin, self.unsent.as_slices().0) {
                    (Some(stdin), bytes @ [_, ..]) => stdin.write(bytes).await,
                    _ => std::future::pending().await,
                }
            };
            // An agent that asks without ever reading the answers is left to the silence timeout.
            let may_read = self.unsent.len() <= MAX_LINE_BYTES;
            tokio::select! {
                biased;
                written = write => match written {
                    Ok(bytes) => drop(self.unsent.drain(..bytes)),
                    // Its output or its exit will say why.
                    Err(_) => self.stdin = None,
                },
                read = stdout.read_buf(&mut self.lines.buffer), if may_read => if !matches!(read, Ok(1..)) {
                    self.stdout = None;
                    self.lines.finish();
                },
            }
        }
    }

    /// Closes the input and gives the agent `grace` to exit; then SIGTERM; then kills the tree.
    pub(super) async fn stop(&mut self, grace: Duration) -> Option<ExitStatus> {
        self.stdin = None;
        let exit = async {
            while let Heard::Line(_) = self.listen().await {}
            self.child.wait().await
        };
        match tokio::time::timeout(grace, exit).await {
            Ok(Ok(status)) => Some(status),
            _ => self.child.shutdown(TERM_GRACE).await.ok(),
        }
    }

    pub(super) fn stderr(&self) -> String {
        self.child.stderr_tail()
    }
}
