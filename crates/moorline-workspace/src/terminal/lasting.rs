//! A terminal that one session hands to the next.

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Terminal;

/// A shell, with its background jobs and temp folder, that outlives the [sessions that use it](crate::SessionOptions::shell).
/// Clones share it, and dropping the last kills its processes.
#[derive(Clone, Default)]
pub struct LastingShell {
    slot: Arc<Slot>,
}

#[derive(Default)]
struct Slot {
    terminal: Mutex<Option<Arc<Terminal>>>,
}

impl LastingShell {
    /// One that has run nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The names of the jobs that run in the background.
    pub fn jobs(&self) -> Vec<String> {
        self.slot.terminal.lock().iter().flat_map(|terminal| terminal.running()).collect()
    }

    /// Kills its processes and waits until they are gone. A later session gets a new shell.
    pub async fn close(&self) {
        let terminal = self.slot.terminal.lock().take();
        if let Some(terminal) = terminal {
            terminal.closing.cancel();
            terminal.closed().await;
            terminal.jail.close();
        }
    }

    /// The terminal, if it `fits`. Otherwise that one is killed, and another is made.
    pub(crate) fn terminal(
        &self,
        fits: impl FnOnce(&Terminal) -> bool,
        make: impl FnOnce(CancellationToken) -> Arc<Terminal>,
    ) -> Arc<Terminal> {
        let mut slot = self.slot.terminal.lock();
        if let Some(misfit) = slot.take_if(|terminal| !fits(terminal)) {
            misfit.closing.cancel();
        }
        Arc::clone(slot.get_or_insert_with(|| make(CancellationToken::new())))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(terminal) = self.terminal.get_mut() {
            terminal.closing.cancel();
        }
    }
}

impl fmt::Debug for LastingShell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LastingShell").field("jobs", &self.jobs()).finish()
    }
}
