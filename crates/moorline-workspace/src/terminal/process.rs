//! A shell's tree of processes, and how it ended.

use std::{
    fmt,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
};

use moorline_process::Command;
use tokio::{
    process::{ChildStderr, ChildStdin, ChildStdout},
    sync::watch,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

pub(super) type Pipes = (ChildStdin, ChildStdout, ChildStderr);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProcessEnd {
    Exited(i32),
    Signalled(i32),
    TimedOut,
    Killed,
}

impl fmt::Display for ProcessEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "exit code {code}"),
            Self::Signalled(signal) => write!(f, "ended by signal {signal}"),
            Self::TimedOut => f.write_str("timed out"),
            Self::Killed => f.write_str("killed"),
        }
    }
}

/// A process tree that is killed when this is dropped or its token is cancelled. A tracked task
/// owns the child, so that the terminal can wait for trees that nobody else is waiting for.
pub(super) struct Process {
    pub(super) stop: CancellationToken,
    ending: watch::Receiver<Option<ProcessEnd>>,
    /// The log that its supervisor writes to by now.
    current_log: watch::Receiver<Option<PathBuf>>,
}

impl Process {
    pub(super) fn spawn(
        command: &Command,
        stop: CancellationToken,
        mut log: watch::Receiver<Option<PathBuf>>,
        tracker: &TaskTracker,
    ) -> Result<(Self, Pipes), String> {
        let mut child = command.spawn_undrained().map_err(|error| error.to_string())?;
        let mut pipes = || Some((child.take_stdin()?, child.take_stdout()?, child.take_stderr()?));
        let pipes = pipes().ok_or("the shell has no pipes")?;
        let (report, ending) = watch::channel(None);
        let (report_log, current_log) = watch::channel(log.borrow().clone());
        let stopped = stop.clone();
        let lost =
            |error: &moorline_process::Error| tracing::warn!(%error, "lost sight of a shell");
        tracker.spawn(
            async move {
                let status = loop {
                    tokio::select! {
                        biased;
                        Ok(()) = log.changed() => {}
                        status = stopped.run_until_cancelled(child.wait()) => break status,
                    }
                    let wanted = log.borrow_and_update().clone();
                    match &wanted {
                        _ if wanted == *report_log.borrow() => {}
                        None => child.end_lifetime_log(),
                        Some(file) => {
                            if let Err(error) = child.move_lifetime_log(file).await {
                                break Some(Err(error));
                            }
                        }
                    }
                    report_log.send_replace(wanted);
                };
                let natural =
                    status.and_then(|status| status.inspect_err(lost).ok()).and_then(|s| {
                        s.code().map(ProcessEnd::Exited).or(s.signal().map(ProcessEnd::Signalled))
                    });
                if let Err(error) = child.kill().await {
                    lost(&error);
                }
                report.send_replace(Some(natural.unwrap_or(ProcessEnd::Killed)));
            }
            .in_current_span(),
        );
        Ok((Self { stop, ending, current_log }, pipes))
    }

    /// Waits until it notes its lifetime in `log`, or is gone.
    pub(super) async fn until_it_logs_to(&self, log: &Path) {
        let mut current = self.current_log.clone();
        if current.wait_for(|current| current.as_deref() == Some(log)).await.is_err() {
            tracing::debug!("a shell has ended before it was handed over");
        }
    }

    pub(super) fn watch(&self) -> ProcessWatch {
        ProcessWatch { stop: self.stop.clone(), ending: self.ending.clone() }
    }

    pub(super) fn is_alive(&self) -> bool {
        self.ending.borrow().is_none()
    }

    /// Waits until the whole tree is gone.
    pub(super) async fn wait(&self) -> ProcessEnd {
        let mut ending = self.ending.clone();
        ending.wait_for(Option::is_some).await.ok().and_then(|e| *e).unwrap_or(ProcessEnd::Killed)
    }

    pub(super) async fn time_out(&self) -> ProcessEnd {
        self.stop.cancel();
        self.wait().await;
        ProcessEnd::TimedOut
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

/// Follows a [`Process`] without keeping it alive.
#[derive(Clone)]
pub(super) struct ProcessWatch {
    stop: CancellationToken,
    ending: watch::Receiver<Option<ProcessEnd>>,
}

impl ProcessWatch {
    pub(super) async fn gone_if_stopped(mut self) {
        if self.stop.is_cancelled() && self.ending.wait_for(Option::is_some).await.is_err() {
            tracing::debug!("the runtime has dropped a shell's owner");
        }
    }
}
