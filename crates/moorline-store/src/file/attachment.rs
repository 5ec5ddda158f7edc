//! The attach lock and the writes that need it.

use std::{
    fs::File,
    mem,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use fs2::FileExt;

use super::{
    TERMINAL,
    disk::{self, Context, Locked},
    inbox,
    log::{Kind, Log},
    notifier::Notifier,
};
use crate::{Attachment, Interest, Position, Record, StoreError, TaskId};

pub(super) const LOCK: &str = "attach.lock";
/// How often to try again when only a prober stood in the way.
const PROBE_RETRIES: usize = 64;

/// Probes with a shared lock, which an attacher can tell from a real holder.
pub(super) fn is_locked(folder: &Path) -> Result<bool, StoreError> {
    let path = folder.join(LOCK);
    let Some(file) = File::open(&path).if_present("open", &path)? else { return Ok(false) };
    let probe = Locked(file);
    Ok(!acquired(FileExt::try_lock_shared(&probe.0), &path)?)
}

fn acquired(attempt: std::io::Result<()>, path: &Path) -> Result<bool, StoreError> {
    match attempt {
        Err(error) if error.kind() == fs2::lock_contended_error().kind() => Ok(false),
        other => other.map(|()| true).at("lock", path),
    }
}

fn try_lock(folder: &Path) -> Result<Option<Locked>, StoreError> {
    let path = folder.join(LOCK);
    for _ in 0..PROBE_RETRIES {
        // Closing a file that was open for writing wakes the other waiters, so do that only with a chance of the lock.
        if is_locked(folder)? {
            break;
        }
        let lock = Locked(disk::open_appending(&path)?);
        if acquired(FileExt::try_lock_exclusive(&lock.0), &path)? {
            return Ok(Some(lock));
        }
        std::thread::yield_now();
    }
    Ok(None)
}

/// Shared with blocking work, so that the lock outlives a write whose future was dropped.
struct Held {
    task: TaskId,
    folder: PathBuf,
    log: Log,
    // Dropped before the journal, whose closing is what wakes waiters in other processes.
    _lock: Locked,
    journal: File,
    notifier: Announcer,
}

struct Announcer(Arc<Notifier>, TaskId);

impl Announcer {
    fn announce(&self) {
        self.0.notify(self.1, Interest::Progress);
    }
}

impl Drop for Announcer {
    fn drop(&mut self) {
        self.announce();
    }
}

pub(super) struct FileAttachment {
    held: Arc<Held>,
    last_seq: u64,
    buffer: Vec<u8>,
    unsynced: bool,
    /// A failed write may have left half a line, and a failed sync may have dropped pages for good.
    broken: bool,
}

impl FileAttachment {
    pub(super) fn try_new(
        task: TaskId,
        folder: PathBuf,
        notifier: Arc<Notifier>,
    ) -> Result<Option<Self>, StoreError> {
        let Some(lock) = try_lock(&folder)? else { return Ok(None) };
        let log = Log::new(task, &folder, Kind::Journal);
        let existed = log.path.exists();
        let journal = disk::open_appending(&log.path)?;
        if !existed {
            inbox::ensure(task, &folder)?;
            disk::sync_folder(&folder)?;
        }
        let last_seq = log.mend(&journal)?.seq();
        let held =
            Held { task, folder, log, _lock: lock, journal, notifier: Announcer(notifier, task) };
        // A killed holder may have left records that were written but never synced.
        Ok(Some(Self {
            held: Arc::new(held),
            last_seq,
            buffer: Vec::new(),
            unsynced: last_seq > 0,
            broken: false,
        }))
    }

    fn guarded(&mut self, write: Result<(), StoreError>) -> Result<(), StoreError> {
        self.broken = write.is_err();
        write
    }
}

#[async_trait]
impl Attachment for FileAttachment {
    fn append(&mut self, body: &[u8]) -> Result<Record, StoreError> {
        let record = Record::seal(self.last_seq + 1, body)?;
        self.last_seq += 1;
        self.buffer.extend_from_slice(record.json().as_bytes());
        self.buffer.push(b'\n');
        Ok(record)
    }

    async fn flush(&mut self) -> Result<(), StoreError> {
        if self.broken {
            return Err(StoreError::Unavailable(format!(
                "an earlier write to {} failed",
                self.held.log.path.display()
            )));
        }
        if self.buffer.is_empty() {
            return Ok(());
        }
        self.unsynced = true;
        #[cfg(feature = "failpoints")]
        fail::fail_point!("journal_write");
        let written =
            disk::write(&self.held.journal, &self.held.log.path, &mem::take(&mut self.buffer));
        self.held.notifier.announce();
        self.guarded(written)
    }

    async fn commit(&mut self) -> Result<(), StoreError> {
        self.flush().await?;
        if !self.unsynced {
            return Ok(());
        }
        let held = Arc::clone(&self.held);
        let synced = disk::blocking(move || disk::sync(&held.journal, &held.log.path)).await;
        self.unsynced = false;
        self.guarded(synced)
    }

    async fn close_inbox(&mut self, if_read_to: Option<Position>) -> Result<bool, StoreError> {
        let held = Arc::clone(&self.held);
        disk::blocking(move || inbox::close(held.task, &held.folder, if_read_to)).await
    }

    async fn settle(&mut self, terminal: &[u8]) -> Result<(), StoreError> {
        if self.held.folder.join(TERMINAL).exists() {
            return Err(StoreError::Closed(self.held.task));
        }
        self.commit().await?;
        let (held, terminal) = (Arc::clone(&self.held), terminal.to_vec());
        disk::blocking(move || {
            inbox::close(held.task, &held.folder, None)?;
            disk::replace(&held.folder, TERMINAL, &terminal)?;
            held.notifier.announce();
            Ok(())
        })
        .await
    }
}
