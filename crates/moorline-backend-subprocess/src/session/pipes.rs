//! A running agent's input and output. Neither waits for the other, so a full pipe cannot deadlock them.

use std::{
    collections::VecDeque,
    io, mem,
    ops::RangeInclusive,
    process::ExitStatus,
    time::{Duration, SystemTime},
};

use moorline_process::Child;
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{ChildStdin, ChildStdout},
};
use tracing::{debug, warn};

use super::orphans::Orphans;
use crate::{
    dialect::{Outbox, Report},
    hook::Hook,
    launch::TempFiles,
    lines::{Lines, MAX_LINE_BYTES},
    tool_server::{ConnectionId, Listener},
    wire_log::WireLog,
};

/// How long the agent has after SIGTERM.
const TERM_GRACE: Duration = Duration::from_secs(2);
/// How long a line may lie in the pipe of a reader that is waiting for it, on a busy machine.
const MAX_WAKE_DELAY: Duration = Duration::from_millis(100);
const READ_BYTES: usize = 64 * 1024;

pub(super) struct Pipes {
    child: Child,
    stdin: Option<ChildStdin>,
    stdout: Option<ChildStdout>,
    unsent: VecDeque<u8>,
    input_ends: bool,
    lines: Lines,
    hook: Option<Hook>,
    tools: Option<Listener>,
    orphans: Orphans,
    /// When the agent wrote the latest line.
    pub(super) written: RangeInclusive<SystemTime>,
    /// After `child`, so that it is dropped after the kill.
    temp_files: TempFiles,
    log: WireLog,
}

pub(super) enum PipeEvent {
    Line(Value),
    /// Something that the agent does not say itself.
    Inferred(Report),
    /// A message to the host's tools, or the end of a connection to them.
    Client(ConnectionId, Option<Value>),
    HookFailed(io::Error),
    Overflow,
    End,
}

impl Pipes {
    pub(super) fn new(
        mut child: Child,
        hook: Option<Hook>,
        tools: Option<Listener>,
        temp_files: TempFiles,
        log: WireLog,
    ) -> Self {
        let (stdin, stdout) = (child.take_stdin(), child.take_stdout());

        let written = SystemTime::now()..=SystemTime::now();
        Self {
            child,
            stdin,
            stdout,
            unsent: VecDeque::new(),
            input_ends: false,
            lines: Lines::default(),
            hook,
            tools,
            orphans: Orphans::default(),
            written,
            temp_files,
            log,
        }
    }

    pub(super) fn queue(&mut self, outbox: &mut Outbox) {
        self.log.sent(&outbox.input);
        self.unsent.extend(mem::take(&mut outbox.input));
        self.input_ends |= mem::take(&mut outbox.input_ends);
        for (connection, message) in outbox.tool_replies.drain(..) {
            if let Some(tools) = &mut self.tools {
                tools.send(connection, &message);
            }
        }
        for (ticket, output) in outbox.hook_answers.drain(..) {
            if let Some(Err(error)) = self.hook.as_ref().map(|hook| hook.answer(ticket, &output)) {
                warn!(%error, "cannot answer the agent's hook");
            }
        }
    }

    /// What must be reported ahead of `report`.
    pub(super) fn inferred_before(&mut self, report: &Report) -> Option<Report> {
        self.orphans.before(report, &self.child)
    }

    /// Writes what is queued while it waits for a line. Cancel-safe.
    pub(super) async fn listen(&mut self) -> PipeEvent {
        loop {
            if self.stdin.is_none() || (self.input_ends && self.unsent.is_empty()) {
                self.stdin = None;
                self.unsent.clear();
            }
            if let Some(line) = self.lines.next() {
                self.log.received(&line);
                return PipeEvent::Line(line);
            }
            if self.lines.buffer.len() > MAX_LINE_BYTES {
                return PipeEvent::Overflow;
            }
            let Some(stdout) = &mut self.stdout else { return PipeEvent::End };
            self.lines.buffer.reserve(READ_BYTES);
            let write = async {
                match (&mut self.stdin, self.unsent.as_slices().0) {
                    (Some(stdin), bytes @ [_, ..]) => stdin.write(bytes).await,
                    _ => std::future::pending().await,
                }
            };
            let hook_event = async {
                match &mut self.hook {
                    Some(hook) => hook.next().await,
                    None => std::future::pending().await,
                }
            };
            let client = async {
                match &mut self.tools {
                    Some(tools) => tools.next().await,
                    None => std::future::pending().await,
                }
            };
            // An agent that asks without ever reading the answers is left to the silence timeout.
            let may_read = self.unsent.len() <= MAX_LINE_BYTES;
            let waits_since = SystemTime::now();
            tokio::select! {
                biased;
                written = write => match written {
                    Ok(bytes) => drop(self.unsent.drain(..bytes)),
                    // Its output or its exit will say why.
                    Err(error) => {
                        debug!(%error, "cannot write to the agent");
                        self.stdin = None;
                    }
                },
                read = stdout.read_buf(&mut self.lines.buffer), if may_read => if !matches!(read, Ok(1..)) {
                    debug!(error = read.err().map(display), "the agent's output has ended");
                    self.stdout = None;
                    self.lines.finish();
                } else {
                    // What was there at once may have come at any time since the last read.
                    let now = SystemTime::now();
                    let earliest = if waits_since + MAX_WAKE_DELAY < now { now - MAX_WAKE_DELAY } else { *self.written.end() };
                    self.written = earliest..=now;
                },
                // After the output, which tells of what led up to it.
                event = hook_event => {
                    if let Ok(line) = &event {
                        self.log.received(line);
                    }
                    return event.map_or_else(PipeEvent::HookFailed, PipeEvent::Line);
                }
                (connection, message) = client => {
                    if let Some(line) = &message {
                        self.log.received(line);
                    }
                    return PipeEvent::Client(connection, message);
                }
                report = self.orphans.ended(&self.child) => return PipeEvent::Inferred(report),
            }
        }
    }

    /// Closes the input and gives the agent `grace` to exit; then SIGTERM; then kills the tree.
    pub(super) async fn stop(&mut self, grace: Duration) -> Option<ExitStatus> {
        (self.stdin, self.tools) = (None, None);
        let exit = async {
            while let PipeEvent::Line(_) | PipeEvent::Inferred(_) = self.listen().await {}
            self.child.wait().await
        };
        let status = match tokio::time::timeout(grace, exit).await {
            Ok(Ok(status)) => Ok(status),
            _ => self.child.shutdown(TERM_GRACE).await,
        };
        self.temp_files.remove().await;
        status.inspect_err(|error| warn!(%error, "cannot stop the agent")).ok()
    }

    pub(super) fn has_tool_server(&self) -> bool {
        self.tools.is_some()
    }

    pub(super) fn ignores_tool_server(&self) -> bool {
        self.tools.as_ref().is_some_and(|tools| !tools.was_reached)
    }

    pub(super) fn end_lifetime_log(&self) {
        self.child.end_lifetime_log();
    }

    pub(super) async fn move_lifetime_log(
        &mut self,
        file: &std::path::Path,
    ) -> Result<(), moorline_process::Error> {
        self.child.move_lifetime_log(file).await
    }

    pub(super) fn stderr(&self) -> String {
        self.child.stderr_tail()
    }
}
