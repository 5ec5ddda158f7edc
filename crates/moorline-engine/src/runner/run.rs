//! One task in a runner: the handle to it, and the loop that drives it.

use std::{fmt, sync::Arc, time::Duration};

use moorline_store::{Created, StoreError};
use tokio::sync::{Notify, watch};

use super::{Place, RunnerError, RunnerState};
use crate::{EngineError, Outcome, Pause, Settlement, Task};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(super) enum Phase {
    Active,
    /// It will be tried again.
    Paused(Pause),
    Settled(Box<Settlement>),
    /// It is no longer in the store.
    Gone,
}

/// A task that a [`Runner`](super::Runner) has taken on. Dropping this stops nothing.
#[derive(Clone)]
pub struct Run {
    task: Arc<Task>,
    /// Closes when the runner stops driving the task, settled or not.
    phase: watch::Receiver<Phase>,
    retry_now: Arc<Notify>,
}

impl Run {
    pub(super) fn new(task: Task) -> (Self, watch::Sender<Phase>) {
        let (publish, phase) = watch::channel(Phase::Active);
        (Self { task: Arc::new(task), phase, retry_now: Arc::default() }, publish)
    }

    /// The task's request.
    pub fn task(&self) -> &Task {
        &self.task
    }

    /// Why the task is paused, while it waits to be tried again.
    pub fn pause(&self) -> Option<Pause> {
        match &*self.phase.borrow() {
            Phase::Paused(pause) => Some(pause.clone()),
            _ => None,
        }
    }

    /// Waits until the task has settled or next pauses. A pause from before this handle was got does not count, nor one
    /// that it has already given. Cancel-safe.
    ///
    /// # Errors
    /// [`RunnerError::Draining`] if the runner stops first, and [`StoreError::NotFound`] if the task is deleted.
    pub async fn next_stop(&mut self) -> Result<Outcome, RunnerError> {
        loop {
            let is_closed = self.phase.changed().await.is_err();
            match self.phase.borrow_and_update().clone() {
                Phase::Settled(settlement) => return Ok(Outcome::Settled(*settlement)),
                Phase::Gone => {
                    return Err(EngineError::from(StoreError::NotFound(self.task.id)).into());
                }
                _ if is_closed => return Err(RunnerError::Draining),
                Phase::Paused(pause) => return Ok(Outcome::Paused(pause)),
                Phase::Active => {}
            }
        }
    }

    /// A handle that has seen all so far. A paused task is tried again now.
    pub(super) fn join(&self) -> Self {
        let mut run = self.clone();
        if matches!(*run.phase.borrow_and_update(), Phase::Paused(_)) {
            run.retry_now.notify_one();
        }
        run
    }

    /// Ends a wait for the next try, even one that is only about to begin.
    pub(super) fn wake(&self) {
        self.retry_now.notify_one();
    }

    /// `before` is the run of the task that this one continues.
    pub(super) async fn drive(
        self,
        runner: &RunnerState,
        created: Created,
        before: Option<Self>,
        publish: &watch::Sender<Phase>,
    ) {
        // The engine keeps a conversation in order by itself; this only keeps a task that has to wait from attaching.
        if let Some(mut before) = before {
            // It fails when that run has ended, which will do as well.
            drop(before.phase.wait_for(|phase| !matches!(phase, Phase::Active)).await);
        }
        let (place, mut delay) = (Arc::new(Place::new(Arc::clone(&runner.places))), FIRST_RETRY);
        let mut new_task = (created == Created::New).then(|| Arc::clone(&self.task));
        while runner.draining.run_until_cancelled(place.take()).await.is_some() {
            let mut options = runner.wait_options();
            options.place = Some(Arc::clone(&place));
            options.new_task = new_task.take();
            let outcome = runner.engine.wait(self.task.id, options).await;
            place.leave();
            let phase = match outcome {
                Ok(Outcome::Settled(settlement)) => Phase::Settled(Box::new(settlement)),
                Ok(Outcome::Paused(pause)) => Phase::Paused(pause),
                Ok(Outcome::Unfinished(_)) => continue,
                Err(error) => {
                    tracing::warn!(task = %self.task.id, %error, "cannot drive a task");
                    if error.is_not_found() { Phase::Gone } else { Phase::Paused(error.into()) }
                }
            };
            let is_over = !matches!(phase, Phase::Paused(_));
            publish.send_replace(phase);
            if is_over {
                return;
            }
            let next_try = tokio::time::timeout(delay, self.retry_now.notified());
            runner.draining.run_until_cancelled(next_try).await;
            delay = LONGEST_RETRY.min(delay * 2);
            publish.send_replace(Phase::Active);
        }
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("task", &self.task.id).finish_non_exhaustive()
    }
}
