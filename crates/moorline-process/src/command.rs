//! Describing a program, and starting it under a supervisor.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io::{self, Read},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncWriteExt};
use tracing::debug;

use crate::{Capture, Child, Error, Sandbox, child::drain, lifetime, supervisor};

/// A program to run under supervision. Its environment starts empty; nothing is inherited.
///
/// A bare program name is looked up in the `PATH` given here. The child runs in a session of its
/// own, with no controlling terminal.
#[derive(Clone)]
#[must_use]
pub struct Command {
    program: OsString,
    args: Vec<OsString>,
    env: BTreeMap<OsString, OsString>,
    folder: Option<PathBuf>,
    sandbox: Option<Sandbox>,
    lifetime_log: Option<PathBuf>,
}

impl std::fmt::Debug for Command {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The environment may hold keys.
        f.debug_struct("Command")
            .field("program", &self.program)
            .field("args", &self.args)
            .finish_non_exhaustive()
    }
}

impl Command {
    /// A command with no arguments and no variables.
    pub fn new(program: impl Into<OsString>) -> Self {
        let program = program.into();
        Self {
            program,
            args: Vec::new(),
            env: BTreeMap::new(),
            folder: None,
            sandbox: None,
            lifetime_log: None,
        }
    }

    /// Adds an argument.
    pub fn arg(self, arg: impl Into<OsString>) -> Self {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets a variable.
    pub fn env(self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.envs([(name, value)])
    }

    /// Sets variables; the last value for a name wins.
    pub fn envs(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        self.env.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        self
    }

    /// Sets the folder to run in. The default is the owner's.
    pub fn current_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folder = Some(folder.into());
        self
    }

    /// Confines the program and its descendants.
    pub fn sandbox(mut self, sandbox: impl Into<Option<Sandbox>>) -> Self {
        self.sandbox = sandbox.into();
        self
    }

    /// Has the supervisor append to this file when the program starts, when its tree is about to be killed, and when
    /// that is gone, even if the owner has been killed by then. A file that does not exist is passed over.
    ///
    /// A record is the byte `S`, `K` or `G`, and a time by the clock that stamps files, as nanoseconds since 1970 in eight
    /// little-endian bytes. The supervisor holds a shared `flock` on the file until its last record.
    pub fn log_lifetime(mut self, file: impl Into<PathBuf>) -> Self {
        self.lifetime_log = Some(file.into());
        self
    }

    /// Starts a long-lived child. The caller must read its stdout; its stderr is drained.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    ///
    /// # Errors
    /// If the program or its folder is missing, or the sandbox cannot be entered.
    pub fn spawn(&self) -> Result<Child, Error> {
        let mut child = self.spawn_undrained()?;
        child.drain_stderr();
        Ok(child)
    }

    /// Runs the program to its end. Dropping the future kills it and its descendants.
    ///
    /// # Errors
    /// As [`spawn`](Self::spawn). A failing status or a timeout is no error: the [`Output`] tells of both.
    pub async fn run(&self, options: RunOptions) -> Result<Output, Error> {
        let mut child = self.spawn_undrained()?;
        let (stdin, out_pipe, err_pipe) =
            (child.take_stdin(), child.take_stdout(), child.take_stderr());
        let mut stdout = Capture::new(options.output_limit);
        let mut stderr = stdout.clone();
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A program need not read its input.
                if let Err(error) = stdin.write_all(&options.stdin).await {
                    debug!(%error, "the program did not take all of its input");
                }
            }
        };
        let talk = async {
            tokio::join!(feed, collect(out_pipe, &mut stdout), collect(err_pipe, &mut stderr));
        };
        let finish = async {
            match tokio::time::timeout(options.timeout, child.wait()).await {
                Ok(status) => Ok((status?, false)),
                Err(_) => Ok::<_, Error>((child.kill().await?, true)),
            }
        };
        let (status, timed_out) = {
            tokio::pin!(talk, finish);
            tokio::select! {
                () = &mut talk => finish.await?,
                end = &mut finish => {
                    if tokio::time::timeout(crate::child::PIPE_GRACE, talk).await.is_err() {
                        debug!("a process outside the tree holds its pipes open");
                    }
                    end?
                }
            }
        };
        Ok(Output { status, timed_out, stdout, stderr })
    }

    /// As [`spawn`](Self::spawn), but stderr is the caller's to read, from [`Child::take_stderr`].
    ///
    /// # Errors
    /// As [`spawn`](Self::spawn).
    pub fn spawn_undrained(&self) -> Result<Child, Error> {
        self.try_start().map_err(|cause| match &self.folder {
            Some(folder) if !folder.is_dir() => Error::Folder(folder.clone()),
            _ => Error::Spawn { program: self.program.to_string_lossy().into_owned(), cause },
        })
    }

    fn try_start(&self) -> io::Result<Child> {
        let (mut lifeline, far_end) = UnixStream::pair()?;
        let mut command = tokio::process::Command::new(&self.program);
        command.args(&self.args).env_clear().envs(&self.env);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Some(folder) = &self.folder {
            command.current_dir(folder);
        }
        let log = self.lifetime_log.as_deref().and_then(lifetime::open);
        supervisor::install(
            &mut command,
            far_end.as_raw_fd(),
            log.as_ref().map(AsRawFd::as_raw_fd),
            self.sandbox.clone(),
        );
        let supervisor = command.spawn()?;
        drop(far_end);
        // Written before `spawn` could return, so this does not block.
        let mut id = [0; 4];
        lifeline.read_exact(&mut id)?;
        lifeline.set_nonblocking(true)?;
        let pid = u32::from_ne_bytes(id);
        // Not its arguments, which may hold a token.
        debug!(program = ?self.program, pid, sandboxed = self.sandbox.is_some(), "started a process");
        Ok(Child::new(supervisor, pid, lifeline))
    }
}

async fn collect(pipe: Option<impl AsyncRead + Unpin>, capture: &mut Capture) {
    drain(pipe, |bytes| capture.push(bytes)).await;
}

/// The input and the limits of [`Command::run`].
#[derive(Debug, Clone)]
#[must_use]
pub struct RunOptions {
    stdin: Vec<u8>,
    timeout: Duration,
    output_limit: usize,
}

impl Default for RunOptions {
    fn default() -> Self {
        Self { stdin: Vec::new(), timeout: Duration::from_secs(600), output_limit: 1 << 20 }
    }
}

impl RunOptions {
    /// No input, ten minutes, and 1 MiB each of stdout and stderr.
    pub fn new() -> Self {
        Self::default()
    }

    /// The program's input, which it need not read.
    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.stdin = bytes.into();
        self
    }

    /// How long the program may run before it is killed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How many bytes to keep of each of stdout and stderr.
    pub fn output_limit(mut self, bytes: usize) -> Self {
        self.output_limit = bytes;
        self
    }
}

/// How a command ended and what it printed. All of its descendants are gone.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Output {
    /// The program's own status.
    pub status: ExitStatus,
    /// Whether it was killed for running too long.
    pub timed_out: bool,
    /// Its standard output.
    pub stdout: Capture,
    /// Its standard error.
    pub stderr: Capture,
}
