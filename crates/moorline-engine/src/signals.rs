//! Everything that can interrupt a driver.

use std::{pin::pin, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use moorline_store::{Attachment, Changes, Interest, StoreError};
use tokio::sync::mpsc;

use crate::{
    Bound, Engine, EngineError, Pause, Task, ledger::Ledger, mailbox::Mailbox, wait::Waiter,
};

/// Why a driver stops short.
#[derive(Debug)]
pub(crate) enum Halt {
    /// The wait is over; the task goes on at the next.
    Detach,
    /// Someone else may be driving.
    Lost,
    Pause(Pause),
    /// A later release wrote something that this one may not skip.
    Newer(EngineError),
    Cancel,
    Trip(Bound),
    /// The turn is to go on with another agent.
    Move,
}

impl From<EngineError> for Halt {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Store(StoreError::Lost(_)) => Self::Lost,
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
    inbox: Box<dyn Changes>,
    pub(crate) mailbox: Mailbox,
}

impl Signals {
    pub(crate) async fn open(
        waiter: &Waiter,
        task: &Task,
        attachment: &dyn Attachment,
        ledger: &Ledger,
    ) -> Result<Self, EngineError> {
        let engine = waiter.engine.clone();
        let inbox = engine.store.subscribe(task.id, Interest::Inbox);
        let mailbox = Mailbox::new(task.id).with_letters_except(ledger.taken.iter().cloned());
        let mailbox = mailbox.read(&*engine.store).await?;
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
            inbox,
            mailbox,
        })
    }

    /// Returns `Ok` when there may be mail. Cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<(), Halt> {
        tokio::select! {
            biased;
            () = self.lost.clone() => Err(Halt::Lost),
            () = self.stop.clone() => Err(Halt::Detach),
            () = self.deadline.clone() => Err(Halt::Trip(Bound::Deadline)),
            Some(pause) = self.child_pauses.recv() => Err(pause.into()),
            () = self.inbox.changed() => Ok(()),
        }
    }

    pub(crate) async fn read_mail(&mut self) -> Result<(), Halt> {
        self.mailbox.refresh(&*self.engine.store).await?;
        self.check()
    }

    /// Whether the task may go on, by what is known now.
    pub(crate) fn check(&self) -> Result<(), Halt> {
        if self.mailbox.cancelled {
            Err(Halt::Cancel)
        } else if self.deadline_at_ms.is_some_and(|at| at <= self.engine.now_ms()) {
            Err(Halt::Trip(Bound::Deadline))
        } else {
            Ok(())
        }
    }

    /// Runs `work`, and drops it if the driver must halt.
    pub(crate) async fn guard<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Halt> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                signal = self.next() => signal?,
                done = &mut work => return Ok(done),
            }
            self.read_mail().await?;
        }
    }
}
