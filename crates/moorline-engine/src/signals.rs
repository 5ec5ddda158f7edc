//! Everything that can interrupt a driver.

use std::{pin::pin, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use moorline_store::{Attachment, Changes, Interest, StoreError};
use tokio::sync::mpsc;

use crate::{
    Bound, Engine, EngineError, Pause, Task, inbox::InboxState, ledger::Ledger, wait::Waiter,
};

/// Why a driver stops short.
#[derive(Debug)]
pub(crate) enum Halt {
    /// The wait is over; the task goes on at the next.
    Detach,
    /// The attach lock is gone, so someone else may be driving and nothing more may be written.
    LockLost,
    /// Trouble in the surroundings; the task goes on at the next attach.
    Pause(Pause),
    /// A later release wrote something that this one may not skip.
    Newer(EngineError),
    /// The task settles as cancelled.
    Cancel,
    /// The task settles as failed.
    BoundReached(Bound),
    /// The turn is to go on with another agent.
    Move,
}

impl From<EngineError> for Halt {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Store(StoreError::Lost(_)) => Self::LockLost,
            error if error.is_newer() => Self::Newer(error),
            error => Self::Pause(error.into()),
        }
    }
}

impl From<StoreError> for Halt {
    fn from(error: StoreError) -> Self {
        EngineError::from(error).into()
    }
}

impl From<Pause> for Halt {
    fn from(pause: Pause) -> Self {
        Self::Pause(pause)
    }
}

pub(crate) type Signal = Shared<BoxFuture<'static, ()>>;

pub(crate) fn after(delay: Option<Duration>) -> BoxFuture<'static, ()> {
    match delay {
        Some(delay) => tokio::time::sleep(delay).boxed(),
        None => std::future::pending().boxed(),
    }
}

pub(crate) struct Signals {
    engine: Engine,
    stop: Signal,
    pub(crate) lost: Signal,
    deadline_at_ms: Option<u64>,
    deadline: Signal,
    child_pauses: mpsc::Receiver<Pause>,
    pub(crate) child_pause_sender: mpsc::Sender<Pause>,
    inbox_changes: Box<dyn Changes>,
    pub(crate) inbox: InboxState,
}

impl Signals {
    pub(crate) async fn open(
        waiter: &Waiter,
        task: &Task,
        attachment: &dyn Attachment,
        ledger: &Ledger,
    ) -> Result<Self, EngineError> {
        let engine = waiter.engine.clone();
        let inbox_changes = engine.store.subscribe(task.id, Interest::Inbox);
        let inbox = InboxState::new(task.id).with_messages_except(ledger.taken.iter().cloned());
        let inbox = inbox.read(&*engine.store).await?;
        let time_left =
            task.deadline_at_ms.map(|at| Duration::from_millis(at.saturating_sub(engine.now_ms())));
        let (child_pause_sender, child_pauses) = mpsc::channel(1);
        Ok(Self {
            engine,
            stop: waiter.stop.clone(),
            lost: attachment.lost().shared(),
            deadline_at_ms: task.deadline_at_ms,
            deadline: after(time_left).shared(),
            child_pauses,
            child_pause_sender,
            inbox_changes,
            inbox,
        })
    }

    /// Waits for the next signal. `Ok` means that the inbox may have changed. Cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<(), Halt> {
        tokio::select! {
            biased;
            () = self.lost.clone() => Err(Halt::LockLost),
            () = self.stop.clone() => Err(Halt::Detach),
            () = self.deadline.clone() => Err(Halt::BoundReached(Bound::Deadline)),
            Some(pause) = self.child_pauses.recv() => Err(pause.into()),
            () = self.inbox_changes.changed() => Ok(()),
        }
    }

    /// Reads what is new in the inbox, and then [checks](Self::check) whether the task may go on.
    pub(crate) async fn read_inbox(&mut self) -> Result<(), Halt> {
        self.inbox.refresh(&*self.engine.store).await?;
        self.check()
    }

    /// Whether the task may go on, by what is known now.
    pub(crate) fn check(&self) -> Result<(), Halt> {
        if self.inbox.cancelled {
            Err(Halt::Cancel)
        } else if self.deadline_at_ms.is_some_and(|at| at <= self.engine.now_ms()) {
            Err(Halt::BoundReached(Bound::Deadline))
        } else {
            Ok(())
        }
    }

    /// Runs `work`, and drops it if the driver must halt.
    pub(crate) async fn unless_halted<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<T, Halt> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                signal = self.next() => signal?,
                done = &mut work => return Ok(done),
            }
            self.read_inbox().await?;
        }
    }
}
