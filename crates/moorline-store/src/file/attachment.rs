//! The attach lock and the writes that need it.

use std::{
    fs::File,
    mem,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use fs2::FileExt;
use moorline_disk::Locked;
use tokio::task::JoinHandle;

use super::{
    TERMINAL,
    disk::{self, Context},
    inbox,
    log::{Log, LogKind},
    notifier::Notifier,
};
use crate::{Attachment, Interest, Position, Record, StoreError, TaskId};

pub(super) const LOCK: &str = "attach.lock";
/// How often to try for the lock again when only someone's [`is_locked`] stood in the way.
const PROBE_RETRIES: usize = 64;

/// Whether someone holds the attach lock. It tries a shared lock, which others can tell from a holder's exclusive one.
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

/// A task's lock and open journal. Blocking work shares it, so that the lock outlives a write whose future was dropped.
struct LockedTask {
    task: TaskId,
    folder: PathBuf,
    log: Log,
    // Dropped before the journal, whose closing is what wakes waiters in other processes.
    _lock: Locked,
    journal: File,
    announcer: Announcer,
}

/// Wakes this process's subscribers to a task: after each write, and once more when the lock has been let go.
struct Announcer {
    notifier: Arc<Notifier>,
    task: TaskId,
}

impl Announcer {
    fn announce(&self) {
        self.notifier.notify(self.task, Interest::Progress);
    }
}

impl Drop for Announcer {
    fn drop(&mut self) {
        self.announce();
    }
}

/// What the lock is taken for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// The journal is checked and mended, so that records can follow it.
    Drive,
    /// The journal is left as it is.
    Hold,
}

#[derive(Clone, Copy, PartialEq)]
enum WriteMode {
    /// Readers see the records.
    Flush,
    /// They are synced too.
    Commit,
}

pub(super) struct FileAttachment {
    held: Arc<LockedTask>,
    /// `None` if the journal was not read.
    last_seq: Option<u64>,
    buffer: Vec<u8>,
    /// A write whose caller may have stopped waiting. The next one waits for it, so that records stay in order.
    writing: Option<JoinHandle<Result<(), StoreError>>>,
    unsynced: bool,
    /// A write or a sync has failed, so no more are made: it may have left half a line, or dropped pages for good.
    broken: bool,
    /// This attachment has closed the inbox, which nothing opens again.
    has_closed_inbox: bool,
}

impl FileAttachment {
    pub(super) fn try_new(
        task: TaskId,
        folder: PathBuf,
        notifier: Arc<Notifier>,
        purpose: Purpose,
    ) -> Result<Option<Self>, StoreError> {
        let log = Log::new(task, &folder, LogKind::Journal);
        if purpose == Purpose::Drive && log.open()?.is_none() {
            disk::open_appending(&log.path)?;
            inbox::ensure(task, &folder)?;
            disk::sync_folder(&folder)?;
        }
        let Some(lock) = try_lock(&folder)? else { return Ok(None) };
        let journal = disk::open_appending(&log.path)?;
        let last_seq = match purpose {
            Purpose::Drive => Some(log.mend(&journal)?.seq()),
            Purpose::Hold => None,
        };
        let held = LockedTask {
            task,
            folder,
            log,
            _lock: lock,
            journal,
            announcer: Announcer { notifier, task },
        };
        Ok(Some(Self {
            held: Arc::new(held),
            last_seq,
            buffer: Vec::new(),
            writing: None,
            // A killed holder may have left records that were written but never synced.
            unsynced: last_seq.is_some_and(|seq| seq > 0),
            broken: false,
            has_closed_inbox: false,
        }))
    }

    async fn write_out(&mut self, mode: WriteMode) -> Result<(), StoreError> {
        let durably = mode == WriteMode::Commit;
        self.finish_writing().await?;
        if self.broken {
            return Err(StoreError::Unavailable(format!(
                "an earlier write to {} failed",
                self.held.log.path.display()
            )));
        }
        let bytes = mem::take(&mut self.buffer);
        if bytes.is_empty() && !(durably && self.unsynced) {
            return Ok(());
        }
        self.unsynced = !durably;
        let held = Arc::clone(&self.held);
        self.writing = Some(disk::start(move || {
            if !bytes.is_empty() {
                #[cfg(feature = "failpoints")]
                fail::fail_point!("journal_write");
                disk::write(&held.journal, &held.log.path, &bytes)?;
                held.announcer.announce();
            }
            if durably { disk::sync(&held.journal, &held.log.path) } else { Ok(()) }
        }));
        self.finish_writing().await
    }

    async fn finish_writing(&mut self) -> Result<(), StoreError> {
        let Some(writing) = &mut self.writing else { return Ok(()) };
        let written = disk::joined(writing.await);
        self.writing = None;
        self.broken = written.is_err();
        written
    }
}

#[async_trait]
impl Attachment for FileAttachment {
    fn append(&mut self, body: &[u8]) -> Result<Record, StoreError> {
        let Some(last_seq) = &mut self.last_seq else {
            let why = "a task that is only held takes no records; attach to it instead";
            return Err(StoreError::Unavailable(why.into()));
        };
        let record = Record::seal(*last_seq + 1, body)?;
        *last_seq += 1;
        self.buffer.extend_from_slice(record.json().as_bytes());
        self.buffer.push(b'\n');
        Ok(record)
    }

    async fn flush(&mut self) -> Result<(), StoreError> {
        self.write_out(WriteMode::Flush).await
    }

    async fn commit(&mut self) -> Result<(), StoreError> {
        self.write_out(WriteMode::Commit).await
    }

    async fn close_inbox(&mut self, if_read_to: Option<Position>) -> Result<bool, StoreError> {
        if self.has_closed_inbox && if_read_to.is_none() {
            return Ok(true);
        }
        let held = Arc::clone(&self.held);
        let is_closed =
            disk::blocking(move || inbox::close(held.task, &held.folder, if_read_to)).await?;
        self.has_closed_inbox |= is_closed;
        Ok(is_closed)
    }

    async fn settle(&mut self, terminal: &[u8]) -> Result<(), StoreError> {
        self.commit().await?;
        let (held, terminal) = (Arc::clone(&self.held), terminal.to_vec());
        let is_inbox_open = !self.has_closed_inbox;
        disk::blocking(move || {
            if held.folder.join(TERMINAL).exists() {
                return Err(StoreError::Closed(held.task));
            }
            if is_inbox_open {
                inbox::close(held.task, &held.folder, None)?;
            }
            disk::replace(&held.folder, TERMINAL, &terminal)?;
            held.announcer.announce();
            Ok(())
        })
        .await
    }

    async fn detach(mut self: Box<Self>) {
        if let Err(error) = self.finish_writing().await {
            tracing::warn!(%error, "the last write to the journal failed");
        }
    }
}
