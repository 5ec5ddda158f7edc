//! Writes a session's `events.jsonl`, off the async threads.

use std::{
    fs::{DirBuilder, File},
    io::{self, Write},
    mem,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_backend::SessionId;
use moorline_disk::log;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::runtime::Handle;

use crate::{WorkspaceEvent, WorkspaceEventKind, blocking::blocking, config::sha256_hex};

/// Past this, whoever records an event waits for the disk.
const MAX_QUEUED: usize = 4096;

pub(crate) struct EventLog {
    pub(crate) path: PathBuf,
    queue: Mutex<Vec<WorkspaceEvent>>,
    writer: Mutex<Writer>,
}

#[derive(Default)]
struct Writer {
    file: Option<File>,
    /// For the next flush to report.
    failure: Option<io::Error>,
}

#[derive(Serialize)]
struct Line<'a> {
    format: u32,
    #[serde(flatten)]
    event: &'a WorkspaceEvent,
}

impl EventLog {
    pub(crate) fn new(home: &Path, session: &SessionId) -> Self {
        let path = home.join("sessions").join(folder_name(session)).join("events.jsonl");
        Self { path, queue: Mutex::default(), writer: Mutex::default() }
    }

    /// Starts to write an event.
    pub(crate) fn append(self: &Arc<Self>, event: WorkspaceEvent) {
        let mut queue = self.queue.lock();
        queue.push(event);
        let queued = queue.len();
        drop(queue);
        match Handle::try_current() {
            Ok(runtime) if queued == 1 => {
                let log = Arc::clone(self);
                runtime.spawn_blocking(move || log.write_queue());
            }
            Ok(_) if queued < MAX_QUEUED => {}
            _ => self.write_queue(),
        }
    }

    pub(crate) async fn flush(self: &Arc<Self>) -> io::Result<()> {
        let log = Arc::clone(self);
        let failure = blocking(move || {
            log.write_queue();
            log.writer.lock().failure.take()
        });
        failure.await?.map_or(Ok(()), Err)
    }

    fn write_queue(&self) {
        let mut writer = self.writer.lock();
        let events = mem::take(&mut *self.queue.lock());
        if let Err(error) = events.iter().try_for_each(|event| writer.write(&self.path, event)) {
            tracing::warn!(path = ?self.path, %error, "cannot write the event log");
            writer.failure = Some(error);
        }
    }
}

impl Writer {
    fn write(&mut self, path: &Path, event: &WorkspaceEvent) -> io::Result<()> {
        let line = log::json_lines(&[Line { format: 1, event }])?;
        let mut file = match self.file.take() {
            // One with no links has been deleted.
            Some(file) if file.metadata()?.nlink() > 0 => file,
            _ => open(path)?,
        };
        file.write_all(&line)?;
        if event.kind == WorkspaceEventKind::SessionEnded {
            return file.sync_data();
        }
        self.file = Some(file);
        Ok(())
    }
}

fn open(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    if log::length_if_whole(&file)?.is_none() {
        // Ends a torn line, which would otherwise swallow the next one.
        file.write_all(b"\n")?;
    }
    Ok(file)
}

/// An id is any text, so an unusual one is replaced by its hash.
fn folder_name(session: &SessionId) -> String {
    let id = session.as_str();
    let plain =
        id.len() < 64 && id.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    if plain { id.into() } else { sha256_hex(id.as_bytes()) }
}
