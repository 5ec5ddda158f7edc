//! Waiting: drive the task if nobody does, else follow whoever does.

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, select},
};
use moorline_store::{Attachment, Interest, StoreError, TaskId};

use crate::{
    Engine, EngineError, Entry, Follower, MessageId, Outcome, Settlement, Task,
    driver::Driver,
    ledger::Ledger,
    mailbox::Mailbox,
    signals::{Halt, Signal, after},
};

/// Every wait is bounded, so that a cycle of waits ends.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

type Observer = Arc<dyn Fn(TaskId, &Entry) + Send + Sync>;

/// How to wait.
pub struct WaitOptions {
    message: Option<MessageId>,
    workspace: Option<PathBuf>,
    timeout: Duration,
    until: BoxFuture<'static, ()>,
    observer: Option<Observer>,
}

impl WaitOptions {
    /// Waits for the whole task, for up to 24 hours.
    pub fn new() -> Self {
        Self {
            message: None,
            workspace: None,
            timeout: DEFAULT_TIMEOUT,
            until: after(None),
            observer: None,
        }
    }

    /// Waits for the reply to one message instead.
    #[must_use]
    pub fn message(self, message: MessageId) -> Self {
        Self { message: Some(message), ..self }
    }

    /// If this wait drives the task, moves the task to this folder.
    #[must_use]
    pub fn workspace(self, folder: impl Into<PathBuf>) -> Self {
        Self { workspace: Some(folder.into()), ..self }
    }

    /// Sets how long to wait.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Also ends the wait when `signal` resolves. Unlike dropping the wait, this returns only once the agent has stopped.
    #[must_use]
    pub fn until(self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { until: signal.boxed(), ..self }
    }

    /// Shows `observer` each record that this wait writes, for the task or a relative, before it is durable.
    /// The driver waits for it, so it should be quick.
    #[must_use]
    pub fn observe(self, observer: impl Fn(TaskId, &Entry) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }
}

impl Default for WaitOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for WaitOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WaitOptions")
            .field("message", &self.message)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

impl Engine {
    /// Attaches and drives the task if nobody does, else waits for whoever does and takes over if they stop.
    ///
    /// The future may be dropped, and the process killed, at any moment: a later wait goes on from the journal.
    pub async fn wait(&self, id: TaskId, options: WaitOptions) -> Result<Outcome, EngineError> {
        let stop = select(after(Some(options.timeout)), options.until).map(drop).boxed().shared();
        let waiter = Waiter { engine: self.clone(), stop, observer: options.observer };
        waiter.wait(id, Goal { message: options.message, workspace: options.workspace }).await
    }
}

/// What one wait shares with the waits that it makes for relatives.
#[derive(Clone)]
pub(crate) struct Waiter {
    pub(crate) engine: Engine,
    pub(crate) stop: Signal,
    pub(crate) observer: Option<Observer>,
}

pub(crate) struct Goal {
    pub(crate) message: Option<MessageId>,
    pub(crate) workspace: Option<PathBuf>,
}

impl Waiter {
    /// Waits for a relative. Boxed, because drivers and waits call each other.
    pub(crate) fn wait_in(
        &self,
        id: TaskId,
        workspace: Option<PathBuf>,
    ) -> BoxFuture<'_, Result<Outcome, EngineError>> {
        self.wait(id, Goal { message: None, workspace }).boxed()
    }

    async fn wait(&self, id: TaskId, goal: Goal) -> Result<Outcome, EngineError> {
        use StoreError::{Damaged, Io, Unavailable};
        match self.attach_or_follow(id, &goal).await {
            Err(
                error @ (EngineError::Store(Damaged(_) | Io { .. } | Unavailable(_))
                | EngineError::Unreadable { .. }),
            ) => Ok(Outcome::Paused(error.into())),
            outcome => outcome,
        }
    }

    async fn attach_or_follow(&self, id: TaskId, goal: &Goal) -> Result<Outcome, EngineError> {
        let task = self.engine.task(id).await?;
        let mut finish = Finish::new(&self.engine, id, goal.message.as_ref()).await?;
        let mut changes = self.engine.store.subscribe(id, Interest::Progress);
        loop {
            if let Some(settlement) = finish.reached().await? {
                return Ok(Outcome::Settled(settlement));
            }
            if self.stop.clone().now_or_never().is_some() {
                return Ok(Outcome::Unfinished(self.engine.state(id).await?));
            }
            if let Some(attachment) = self.engine.store.try_attach(id).await? {
                if let Err(Halt::Pause(pause)) = self.drive(&task, attachment, goal).await {
                    return Ok(Outcome::Paused(pause));
                }
            } else {
                select(changes.changed(), self.stop.clone()).await;
            }
        }
    }

    async fn drive(
        &self,
        task: &Task,
        attachment: Box<dyn Attachment>,
        goal: &Goal,
    ) -> Result<(), Halt> {
        // The last holder may have settled it just before we got the lock.
        if self.engine.store.terminal(task.id).await?.is_some() {
            attachment.detach().await;
            return Ok(());
        }
        // Boxed, so that a task that only waits does not carry a driver's state.
        Box::pin(async { Driver::attach(self, task, attachment, goal).await?.run().await }).await
    }
}

/// Looks for what a wait is waiting for.
struct Finish<'a> {
    engine: &'a Engine,
    task: TaskId,
    message: Option<(&'a MessageId, Follower, Ledger)>,
}

impl<'a> Finish<'a> {
    async fn new(
        engine: &'a Engine,
        task: TaskId,
        message: Option<&'a MessageId>,
    ) -> Result<Self, EngineError> {
        if let Some(id) = message
            && !Mailbox::open(&*engine.store, task)
                .await?
                .letters
                .iter()
                .any(|letter| letter.id == *id)
        {
            return Err(EngineError::UnknownMessage(task, id.clone()));
        }
        Ok(Self {
            engine,
            task,
            message: message.map(|id| (id, engine.follower(task), Ledger::default())),
        })
    }

    async fn reached(&mut self) -> Result<Option<Settlement>, EngineError> {
        // Read before the journal, which is whole by the time this exists.
        let terminal = self.engine.settlement(self.task).await?;
        let Some((id, follower, ledger)) = &mut self.message else { return Ok(terminal) };
        follower.drain(|entry| ledger.apply(&entry)).await?;
        Ok(ledger
            .replies
            .get(id)
            .cloned()
            .flatten()
            .or(terminal.as_ref().map(Settlement::for_unanswered)))
    }
}
