//! Limits how many of a runner's tasks run at once.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// One task's claim to be among those that run at once. Its children run in it too.
pub(crate) struct Place {
    places: Arc<Semaphore>,
    taken: Mutex<Option<OwnedSemaphorePermit>>,
}

impl Place {
    pub(super) fn new(places: Arc<Semaphore>) -> Self {
        Self { places, taken: Mutex::default() }
    }

    pub(crate) fn is_taken(&self) -> bool {
        self.taken.lock().is_some()
    }

    /// Queues for a place, unless this task has one. Cancel-safe.
    pub(crate) async fn take(&self) {
        // Acquiring fails only on a closed semaphore, and nothing closes this one.
        if !self.is_taken()
            && let Ok(place) = Arc::clone(&self.places).acquire_owned().await
        {
            *self.taken.lock() = Some(place);
        }
    }

    pub(crate) fn leave(&self) {
        *self.taken.lock() = None;
    }
}
