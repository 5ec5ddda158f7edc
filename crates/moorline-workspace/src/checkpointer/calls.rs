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

use super::{Attribution, CallKind, Checkpointer, boundary_error};
use crate::{blocking::blocking, error::Optional};

/// How often it checks whether a background job has ended, or takes a snapshot between an agent CLI's calls.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// In a folder that is slow to look at, it waits this many times as long as a look took.
const REST_PER_LOOK: u32 = 20;

/// A call counts as running until this is dropped. Call [`Checkpointer::catch_up`] after that.
#[must_use]
pub(crate) struct RunningCall {
    checkpointer: Arc<Checkpointer>,
    call: CallKind,
}

impl Drop for RunningCall {
    fn drop(&mut self) {
        let mut activity = self.checkpointer.activity.lock();
        if let Some(place) = activity.calls.iter().position(|call| *call == self.call)
            && let CallKind::Child(child) = activity.calls.remove(place)
        {
            activity.ended_children.push(child);
        }
    }
}

impl Checkpointer {
    /// Takes the checkpoint before a call. The error says why it must not run.
    pub(crate) async fn enter(self: &Arc<Self>, call: CallKind) -> Result<RunningCall, String> {
        self.activity.lock().calls.push(call.clone());
        let running = RunningCall { checkpointer: Arc::clone(self), call };
        if !self.is_up_to_date() {
            let this = Arc::clone(self);
            let updated =
                blocking(move || this.update_timeline(None).map_err(|error| this.refusal(&error)));
            updated.await.map_err(|error| error.to_string())??;
        }
        Ok(running)
    }

    /// Takes the checkpoint after the calls and jobs that have ended, if there are any.
    pub(crate) async fn catch_up(self: &Arc<Self>) {
        if !self.is_up_to_date() {
            self.terminal.stopped_shell_is_gone().await;
            let this = Arc::clone(self);
            blocking(move || this.notice_if_failed(this.update_timeline(None)))
                .await
                .or_log("take a checkpoint", self.timeline.folder());
        }
        self.keep_looking();
    }

    /// Takes in that a call of an agent's own tool has started or stopped. Blocks.
    pub(crate) fn follow(&self, report: &CallActivity) -> Result<(), BoundaryError> {
        let CallActivity { call, stage, since, paths, .. } = report;
        if *stage == CallStage::Stopped {
            {
                let mut activity = self.activity.lock();
                activity.agent_calls.remove(call);
                activity.editing.remove(call);
                if !activity.editing.is_empty() {
                    return Ok(());
                }
                // An edit's stretch lasts until the timeline is told again.
                activity.last_told = None;
            }
            let ended = match since {
                Some(since) => self.timeline.after_edits_since(*since.end()),
                None => self.timeline.after_edits(),
            };
            self.notice_if_failed(ended.and_then(|()| self.update_timeline(since.clone())));
            return Ok(());
        }
        // A link is followed, as the agent's tool will. Where that fails, the call is watched like a command.
        let real = |path| self.place.resolve(path).ok().map(|path| path.real().to_owned());
        let named: Option<Vec<_>> =
            paths.iter().map(|path| real(path).filter(|_| path.is_absolute())).collect();
        let taken = match named.filter(|named| !named.is_empty() && since.is_none()) {
            Some(named) => {
                let _order = self.order.lock();
                self.activity.lock().has_acted = true;
                self.activity.lock().editing.insert(call.clone());
                self.unless_too_large(
                    self.timeline.before_edits(named.iter().map(|path| self.relative(path))),
                )
            }
            None => {
                self.activity.lock().agent_calls.insert(call.clone(), *stage);
                self.update_timeline(since.clone())
            }
        };
        taken.map_err(boundary_error)
    }

    /// Turns a failed checkpoint after a call into a notice, since the call can no longer be refused. Its stretch stays
    /// open until the next checkpoint that can be saved.
    pub(super) fn notice_if_failed(&self, taken: Result<(), CheckpointError>) {
        if let Err(error) = taken {
            self.recorder
                .notice(format!("the checkpoint after a call could not be saved: {error}"));
        }
    }

    /// Starts to [look](moorline_checkpoint::Timeline::look) at the folder now and then, if the turn needs that.
    pub(crate) fn keep_looking(self: &Arc<Self>) {
        if matches!(
            self.activity.lock().last_told,
            Some(Attribution::Work(Work::Background | Work::Unannounced))
        ) {
            let look = || tokio::spawn(look_now_and_then(Arc::downgrade(self)).in_current_span());
            self.periodic_look.lock().get_or_insert_with(|| AbortOnDropHandle::new(look()));
        }
    }
}

async fn look_now_and_then(checkpointer: Weak<Checkpointer>) {
    let mut rest = LOOK_EVERY;
    loop {
        tokio::time::sleep(rest).await;
        let (Some(this), began) = (checkpointer.upgrade(), Instant::now()) else { return };
        let look = move || this.update_timeline(None).and_then(|()| this.timeline.look());
        if let Ok(Err(error)) = blocking(look).await {
            tracing::debug!(%error, "cannot look at the folder between calls");
        }
        rest = LOOK_EVERY.max(began.elapsed() * REST_PER_LOOK);
    }
}
