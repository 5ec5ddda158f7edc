//! Keeps the timeline in step with calls as they start and stop.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use moorline_backend::{BoundaryError, CallActivity, CallStage};
use moorline_checkpoint::{CheckpointError, Work};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{Busy, Checkpointer, Wanted, boundary_error};
use crate::{blocking::blocking, error::Optional};

/// How often it looks whether a background job has ended, or what has changed while an agent CLI was not at work.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// In a folder that is slow to look at, it waits this many times as long as a look took.
const REST_PER_LOOK: u32 = 20;

/// A call counts as running until this is dropped. Call [`Checkpointer::catch_up`] after that.
#[must_use]
pub(crate) struct Running {
    checkpointer: Arc<Checkpointer>,
    call: Busy,
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut doing = self.checkpointer.doing.lock();
        if let Some(place) = doing.calls.iter().position(|call| *call == self.call)
            && let Busy::Child(child) = doing.calls.remove(place)
        {
            doing.ended_children.push(child);
        }
    }
}

impl Checkpointer {
    /// Takes the checkpoint before a call. The error says why it must not run.
    pub(crate) async fn enter(self: &Arc<Self>, call: Busy) -> Result<Running, String> {
        self.doing.lock().calls.push(call.clone());
        let running = Running { checkpointer: Arc::clone(self), call };
        if !self.is_settled() {
            let this = Arc::clone(self);
            let settled = blocking(move || this.settle(None).map_err(|error| this.refusal(&error)));
            settled.await.map_err(|error| error.to_string())??;
        }
        Ok(running)
    }

    /// Takes the checkpoint after the calls and jobs that have ended, if there are any.
    pub(crate) async fn catch_up(self: &Arc<Self>) {
        if !self.is_settled() {
            self.terminal.stopped_shell_is_gone().await;
            let this = Arc::clone(self);
            blocking(move || this.put_up_with(this.settle(None)))
                .await
                .or_log("take a checkpoint", self.timeline.folder());
        }
        self.keep_looking();
    }

    /// For a call of the agent's own. Blocks.
    pub(crate) fn follow(&self, activity: &CallActivity) -> Result<(), BoundaryError> {
        let CallActivity { call, stage, since, paths, .. } = activity;
        if *stage == CallStage::Stopped {
            {
                let mut doing = self.doing.lock();
                doing.told.remove(call);
                doing.editing.remove(call);
                if !doing.editing.is_empty() {
                    return Ok(());
                }
                // An edit's stretch lasts until the timeline is told again.
                doing.settled = None;
            }
            let ended = match since {
                Some(since) => self.timeline.after_edits_since(*since.end()),
                None => self.timeline.after_edits(),
            };
            self.put_up_with(ended.and_then(|()| self.settle(since.clone())));
            return Ok(());
        }
        // A link is followed, as the agent's tool will. Where that fails, the call is watched like a command.
        let real = |path| self.place.resolve(path).ok().map(|path| path.real().to_owned());
        let named: Option<Vec<_>> =
            paths.iter().map(|path| real(path).filter(|_| path.is_absolute())).collect();
        let taken = match named.filter(|named| !named.is_empty() && since.is_none()) {
            Some(named) => {
                let _order = self.order.lock();
                self.doing.lock().has_acted = true;
                self.doing.lock().editing.insert(call.clone());
                self.unless_too_large(
                    self.timeline.before_edits(named.iter().map(|path| self.relative(path))),
                )
            }
            None => {
                self.doing.lock().told.insert(call.clone(), *stage);
                self.settle(since.clone())
            }
        };
        taken.map_err(boundary_error)
    }

    /// A call that is over cannot be refused. Its stretch stays open until the next checkpoint that can be saved.
    pub(super) fn put_up_with(&self, taken: Result<(), CheckpointError>) {
        if let Err(error) = taken {
            self.recorder
                .notice(format!("the checkpoint after a call could not be saved: {error}"));
        }
    }

    /// Starts the task that looks now and then, if the turn needs one.
    pub(crate) fn keep_looking(self: &Arc<Self>) {
        if matches!(
            self.doing.lock().settled,
            Some(Wanted::Work(Work::Background | Work::Unannounced))
        ) {
            let look = || tokio::spawn(look_now_and_then(Arc::downgrade(self)).in_current_span());
            self.looker.lock().get_or_insert_with(|| AbortOnDropHandle::new(look()));
        }
    }
}

async fn look_now_and_then(checkpointer: Weak<Checkpointer>) {
    let mut rest = LOOK_EVERY;
    loop {
        tokio::time::sleep(rest).await;
        let (Some(this), began) = (checkpointer.upgrade(), Instant::now()) else { return };
        let look = move || this.settle(None).and_then(|()| this.timeline.look());
        if let Ok(Err(error)) = blocking(look).await {
            tracing::debug!(%error, "cannot look at the folder between calls");
        }
        rest = LOOK_EVERY.max(began.elapsed() * REST_PER_LOOK);
    }
}
