//! A running child, and the handle that signals it.

use std::{
    io::{self, Write},
    net::Shutdown,
    os::unix::{ffi::OsStrExt, net::UnixStream},
    path::Path,
    process::ExitStatus,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::{ChildStderr, ChildStdin, ChildStdout},
    task::JoinHandle,
};
use tracing::{Instrument, debug, trace};

use crate::{Capture, Error, lifetime};

const STDERR_TAIL: usize = 16 * 1024;
/// A supervisor answers at once, unless someone has stopped it.
const MOVE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long to go on reading once the tree is gone. A pipe is still open then only if it was
/// handed to a process outside the tree.
pub(crate) const PIPE_GRACE: Duration = Duration::from_secs(2);

/// A running program. Dropping it kills the program and all of its descendants.
#[derive(Debug)]
pub struct Child {
    supervisor: tokio::process::Child,
    id: u32,
    killer: Killer,
    stdin: Option<ChildStdin>,
    stderr: Arc<Mutex<Capture>>,
    stderr_reader: Option<JoinHandle<()>>,
    /// More than one only after a move whose future was dropped.
    unconfirmed_moves: usize,
}

impl Child {
    pub(crate) fn new(mut supervisor: tokio::process::Child, id: u32, line: UnixStream) -> Self {
        Self {
            // Tokio would close it at the first `wait`.
            stdin: supervisor.stdin.take(),
            supervisor,
            id,
            killer: Killer { lifeline: Arc::new(line) },
            stderr: Arc::new(Mutex::new(Capture::tail_only(STDERR_TAIL))),
            stderr_reader: None,
            unconfirmed_moves: 0,
        }
    }

    /// The program's stderr, once, if it was [spawned undrained](crate::Command::spawn_undrained).
    pub fn take_stderr(&mut self) -> Option<ChildStderr> {
        self.supervisor.stderr.take()
    }

    pub(crate) fn drain_stderr(&mut self) {
        let tail = Arc::clone(&self.stderr);
        let reader = drain(self.take_stderr(), move |bytes| {
            tail.lock().unwrap_or_else(PoisonError::into_inner).push(bytes);
        });
        self.stderr_reader = Some(tokio::spawn(reader.in_current_span()));
    }

    /// The program's process id.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The ids of the descendants whose parents have ended. It is empty unless this is Linux, with a kernel that lists a
    /// process's children.
    pub fn orphans(&self) -> Vec<u32> {
        let list = self.supervisor.id().map(|id| format!("/proc/{id}/task/{id}/children"));
        let children = list.and_then(|list| std::fs::read_to_string(list).ok()).unwrap_or_default();
        let children = children.split_whitespace().filter_map(|id| id.parse().ok());
        children.filter(|&id| id != self.id).collect()
    }

    /// Ends the program's [lifetime log](crate::Command::log_lifetime) as if it were gone. It is for a program that is kept
    /// and works for nobody.
    pub fn end_lifetime_log(&self) {
        if let Err(error) = (&*self.killer.lifeline).write_all(&[lifetime::MOVE, 0]) {
            trace!(%error, "the process to log is gone already");
        }
    }

    /// Ends the program's [lifetime log](crate::Command::log_lifetime), and starts it in `file`. Give the program its new
    /// work only after this returns: until then, `file` says that nothing runs.
    ///
    /// # Errors
    /// [`Error::MoveLog`] if the program has ended, no file can have this path, or five seconds pass with no answer.
    pub async fn move_lifetime_log(&mut self, file: &Path) -> Result<(), Error> {
        let path = file.as_os_str().as_bytes();
        if !(1..lifetime::MAX_PATH_BYTES).contains(&path.len()) || path.contains(&0) {
            return Err(Error::MoveLog(io::ErrorKind::InvalidFilename.into()));
        }
        let moving = async {
            let mut lifeline = &*self.killer.lifeline;
            let mut answers = tokio::net::UnixStream::from_std(lifeline.try_clone()?)?;
            lifeline.write_all(&[&[lifetime::MOVE], path, &[0]].concat())?;
            self.unconfirmed_moves += 1;
            while self.unconfirmed_moves > 0 {
                answers.read_u8().await?;
                self.unconfirmed_moves -= 1;
            }
            Ok(())
        };
        let moved = tokio::time::timeout(MOVE_TIMEOUT, moving).await;
        moved.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(Error::MoveLog)
    }

    /// The program's input, the first time it is asked for. Drop it to send end-of-file.
    pub fn take_stdin(&mut self) -> Option<ChildStdin> {
        self.stdin.take()
    }

    /// The program's output, the first time it is asked for.
    pub fn take_stdout(&mut self) -> Option<ChildStdout> {
        self.supervisor.stdout.take()
    }

    /// The last 16 KiB of the program's stderr. It is complete once [`wait`](Self::wait) returns.
    pub fn stderr_tail(&self) -> String {
        self.stderr.lock().unwrap_or_else(PoisonError::into_inner).text()
    }

    /// A handle that signals or kills this child from elsewhere, without keeping it alive.
    pub fn killer(&self) -> Killer {
        self.killer.clone()
    }

    /// Waits until the program has exited and its descendants have been killed. Cancel-safe.
    ///
    /// # Errors
    /// If the system cannot report the exit, as when other code has reaped the child.
    pub async fn wait(&mut self) -> Result<ExitStatus, Error> {
        let status = self.supervisor.wait().await.map_err(Error::Wait)?;
        if let Some(reader) = &mut self.stderr_reader {
            if tokio::time::timeout(PIPE_GRACE, &mut *reader).await.is_err() {
                debug!(pid = self.id, "a process outside the tree holds its stderr open");
            }
            reader.abort();
            self.stderr_reader = None;
        }
        debug!(pid = self.id, %status, "a process has ended");
        Ok(status)
    }

    /// Kills the whole tree and waits until it is gone.
    ///
    /// # Errors
    /// As [`wait`](Self::wait).
    pub async fn kill(&mut self) -> Result<ExitStatus, Error> {
        self.killer.kill();
        self.wait().await
    }

    /// Sends SIGTERM, gives the program `grace` to exit, then kills the whole tree.
    ///
    /// # Errors
    /// As [`wait`](Self::wait).
    pub async fn shutdown(&mut self, grace: Duration) -> Result<ExitStatus, Error> {
        self.killer.terminate();
        match tokio::time::timeout(grace, self.wait()).await {
            Ok(status) => status,
            Err(_) => self.kill().await,
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.killer.kill();
        if let Some(reader) = &self.stderr_reader {
            reader.abort();
        }
    }
}

/// Signals a [`Child`] without waiting. Once the child is gone, its methods do nothing.
#[derive(Debug, Clone)]
pub struct Killer {
    lifeline: Arc<UnixStream>,
}

impl Killer {
    /// Sends SIGINT to the program's process group.
    pub fn interrupt(&self) {
        self.signal(libc::SIGINT);
    }

    /// Sends SIGTERM to the program's process group.
    pub fn terminate(&self) {
        self.signal(libc::SIGTERM);
    }

    /// Kills the program and all of its descendants.
    pub fn kill(&self) {
        if let Err(error) = self.lifeline.shutdown(Shutdown::Both) {
            trace!(%error, "the process to kill is gone already");
        }
    }

    fn signal(&self, signal: libc::c_int) {
        if let Err(error) = (&*self.lifeline).write(&[signal as u8]) {
            trace!(%error, signal, "the process to signal is gone already");
        }
    }
}

/// Reads `pipe` to its end.
pub(crate) async fn drain(pipe: Option<impl AsyncRead + Unpin>, mut sink: impl FnMut(&[u8])) {
    let Some(mut pipe) = pipe else { return };
    let mut buffer = Vec::with_capacity(16 * 1024);
    loop {
        match pipe.read_buf(&mut buffer).await {
            Ok(0) => return,
            Ok(_) => sink(&buffer),
            Err(error) => return debug!(%error, "cannot read a process's output"),
        }
        buffer.clear();
    }
}
