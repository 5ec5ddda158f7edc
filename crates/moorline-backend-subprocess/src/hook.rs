//! Lets an agent that does not ask over its own protocol wait for us in one of its hooks.
//!
//! The hook is a shell script that talks through named pipes, since a library has no program of its own to run.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader, Lines, Take},
    net::unix::pipe,
};

use crate::{lines::MAX_LINE_BYTES, pipe_script};

/// A protocol receives each event as a line with the hook's ticket under this key, and the event under `input`.
pub(crate) const TICKET: &str = "moorline/hook";
/// The ticket of a waiter inside the agent's own process. A hook's is its process id, which is never 0.
pub(crate) const RESIDENT: u64 = 0;
/// Enough for the tickets of a million calls.
const MAX_REQUEST_BYTES: u64 = 8 << 20;

/// Makes the hook's files in a new `folder`, and returns the command line for the agent's settings.
pub(crate) fn install(folder: &Path) -> io::Result<String> {
    let script = pipe_script::install(folder, "hook.sh", include_str!("hook.sh"), "requests")?;
    // Both agents take status 2 for a refusal, and any other failure for no objection.
    Ok(format!("/bin/sh {} || exit 2", shlex::try_quote(&script).map_err(io::Error::other)?))
}

/// Makes the pipe on which the [`RESIDENT`] hears that it has an answer. Returns its path, and the answer's.
pub(crate) fn install_resident(folder: &Path) -> io::Result<[PathBuf; 2]> {
    let ready = file(folder, RESIDENT, "ready");
    mkfifoat(CWD, &ready, Mode::RUSR | Mode::WUSR)?;
    Ok([ready, file(folder, RESIDENT, "answer")])
}

fn file(folder: &Path, ticket: u64, extension: &str) -> PathBuf {
    folder.join(format!("{ticket}.{extension}"))
}

/// Our end of an installed hook. Its files are small and in a scratch folder, so they are read on the spot.
pub(crate) struct Hook {
    folder: PathBuf,
    requests: Lines<BufReader<Take<pipe::Receiver>>>,
    /// Without a writer, the pipe would end whenever no hook is running.
    _writer: pipe::Sender,
}

impl Hook {
    pub(crate) fn open(folder: PathBuf) -> io::Result<Self> {
        let (path, options) = (folder.join("requests"), pipe::OpenOptions::new());
        let requests =
            BufReader::new(options.open_receiver(&path)?.take(MAX_REQUEST_BYTES)).lines();
        Ok(Self { folder, requests, _writer: options.open_sender(&path)? })
    }

    /// Waits for the next event. Cancel-safe.
    pub(crate) async fn next(&mut self) -> io::Result<Value> {
        let line = self.requests.next_line().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        let ticket: u32 = line.parse().map_err(io::Error::other)?;
        let input = fs::File::open(file(&self.folder, ticket.into(), "input"))?;
        let input = io::BufReader::new(io::Read::take(input, MAX_LINE_BYTES as u64));
        Ok(json!({TICKET: ticket, "input": serde_json::from_reader::<_, Value>(input)?}))
    }

    /// Has the hook print `output` and end.
    pub(crate) fn answer(&self, ticket: u64, output: &Value) -> io::Result<()> {
        fs::write(file(&self.folder, ticket, "answer"), output.to_string())?;
        // It fails rather than waits if the agent has stopped the hook meanwhile.
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let ready = rustix::fs::open(file(&self.folder, ticket, "ready"), flags, Mode::empty())?;
        Ok(rustix::io::write(ready, b"\n").map(drop)?)
    }
}
