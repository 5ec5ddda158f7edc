//! Where a session's events and notices go.

use std::{
    fs::{DirBuilder, File},
    io::Write,
    mem,
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use moorline_backend::{SessionId, TurnReport};
use parking_lot::Mutex;
use serde::Serialize;

use crate::{WorkspaceEvent, WorkspaceEventKind, shared::Shared, trust::sha256_hex};

const MAX_LISTED: usize = 256;

pub(crate) struct Recorder {
    session: SessionId,
    shared: Arc<Shared>,
    pub(crate) log_path: Option<PathBuf>,
    log: Mutex<Log>,
    report: Mutex<TurnReport>,
}

enum Log {
    Unopened,
    Open(File),
    Ended,
}

#[derive(Serialize)]
struct Line<'a> {
    format: u32,
    #[serde(flatten)]
    event: &'a WorkspaceEvent,
}

impl Recorder {
    pub(crate) fn new(session: SessionId, shared: Arc<Shared>) -> Self {
        let home = shared.options.event_log.then(|| shared.home());
        let log_path =
            home.map(|home| home.join("sessions").join(folder_name(&session)).join("events.jsonl"));
        Self { session, shared, log_path, log: Mutex::new(Log::Unopened), report: Mutex::default() }
    }

    pub(crate) fn record(&self, kind: WorkspaceEventKind) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let event =
            WorkspaceEvent { session: self.session.clone(), at_ms: now.as_millis() as u64, kind };
        // Held throughout, so that the file and the bus agree on the order.
        let mut log = self.log.lock();
        if matches!(*log, Log::Ended) {
            return;
        }
        if let Some(path) = &self.log_path
            && let Err(error) = log.append(path, &event)
        {
            self.notice(format!("cannot write {}: {error}", path.display()));
        }
        if event.kind == WorkspaceEventKind::SessionEnded {
            *log = Log::Ended;
        }
        self.shared.publish(event);
    }

    /// Queues text for the user, for the next turn boundary.
    pub(crate) fn notice(&self, text: String) {
        push_once(&mut self.report.lock().notices, text);
    }

    pub(crate) fn egress_denied(&self, target: String) {
        self.shared.count(|metrics| metrics.count_denied_egress());
        push_once(&mut self.report.lock().denied_egress, target.clone());
        self.record(WorkspaceEventKind::EgressDenied { target });
    }

    pub(crate) fn take_notices(&self) -> Vec<String> {
        mem::take(&mut self.report.lock().notices)
    }

    pub(crate) fn take_report(&self) -> TurnReport {
        mem::take(&mut self.report.lock())
    }
}

impl Log {
    /// Unbuffered, so that a killed process loses nothing.
    fn append(&mut self, path: &Path, event: &WorkspaceEvent) -> std::io::Result<()> {
        let mut line = serde_json::to_vec(&Line { format: 1, event })?;
        line.push(b'\n');
        let mut file = match mem::replace(self, Self::Unopened) {
            Self::Open(file) => file,
            _ => open(path)?,
        };
        file.write_all(&line)?;
        if event.kind == WorkspaceEventKind::SessionEnded {
            file.sync_data()?;
        }
        *self = Self::Open(file);
        Ok(())
    }
}

fn open(path: &Path) -> std::io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    let mut last = *b"\n";
    file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
    if &last != b"\n" {
        // A torn line must not swallow the next one.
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

pub(crate) fn push_once(list: &mut Vec<String>, text: String) {
    if list.len() < MAX_LISTED && !list.contains(&text) {
        list.push(text);
    }
}
