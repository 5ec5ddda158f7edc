//! Posts to a task's inbox, and closes it. Both take the inbox file's own lock, so a post lands before the close or is
//! refused.

use std::path::Path;

use moorline_disk::crash_sweep;

use super::{
    TERMINAL, disk,
    log::{Log, LogKind},
};
use crate::{Position, Record, StoreError, TaskId};

const CLOSED: &str = "inbox.closed";

pub(super) fn ensure(task: TaskId, folder: &Path) -> Result<(), StoreError> {
    disk::open_appending(&Log::new(task, folder, LogKind::Inbox).path).map(drop)
}

pub(super) fn post(task: TaskId, folder: &Path, body: &[u8]) -> Result<(), StoreError> {
    let is_closed = || folder.join(CLOSED).exists() || folder.join(TERMINAL).exists();
    let log = Log::new(task, folder, LogKind::Inbox);
    let existed = log.path.exists();
    let inbox = disk::wait_for_lock(&log.path)?;
    if is_closed() {
        return Err(StoreError::Closed(task));
    }
    // Synced before the write, so that a post which fails here, as for want of a descriptor, is never read.
    if !existed {
        disk::sync_folder(folder)?;
    }
    let end = log.mend_end(&inbox.0)?;
    let line = format!("{}\n", Record::seal(end + 1, body)?.json());
    disk::write(&inbox.0, &log.path, line.as_bytes())?;
    disk::sync(&inbox.0, &log.path)
}

pub(super) fn close(
    task: TaskId,
    folder: &Path,
    if_read_to: Option<Position>,
) -> Result<bool, StoreError> {
    let log = Log::new(task, folder, LogKind::Inbox);
    let inbox = disk::wait_for_lock(&log.path)?;
    if let Some(read_to) = if_read_to
        && !log.read_page(&inbox.0, read_to)?.records.is_empty()
    {
        return Ok(false);
    }
    disk::open_appending(&folder.join(CLOSED))?;
    // Not synced: if a power loss reopens the inbox, what is then posted is still answered.
    crash_sweep::name_unsynced(&folder.join(CLOSED));
    Ok(true)
}
