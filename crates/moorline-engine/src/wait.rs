//! Waiting: drive the task if nobody does, else follow whoever does.

use std::{fmt, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, select},
};
use moorline_store::{Attachment, Interest, Position, StoreError, TaskId};
use tracing::Instrument;

use crate::{
    Engine, EngineError, Entry, FlowBody, Follower, MessageId, Outcome, Pause, PauseCode,
    Preparation, Settlement, Task, damage,
    driver::Driver,
    error::if_found,
    inbox,
    ledger::Ledger,
    runner::Place,
    signals::{Halt, Signal, after},
    spending::FamilySpends,
};

/// Every wait is bounded, so that a cycle of waits ends.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub(crate) type Observer = Arc<dyn Fn(TaskId, &Entry) + Send + Sync>;

/// How to wait.
pub struct WaitOptions {
    message: Option<MessageId>,
    pub(crate) workspace: Option<PathBuf>,
    timeout: Duration,
    until: BoxFuture<'static, ()>,
    flow: Option<Arc<dyn FlowBody>>,
    pub(crate) observer: Option<Observer>,
    pub(crate) place: Option<Arc<Place>>,
    pub(crate) preparation: Option<Arc<dyn Preparation>>,
    /// The request, if the caller has only just stored it and holds a place for it.
    pub(crate) new_task: Option<Arc<Task>>,
}

impl WaitOptions {
    /// Waits for the whole task, for up to 24 hours.
    pub fn new() -> Self {
        Self {
            message: None,
            workspace: None,
            timeout: DEFAULT_TIMEOUT,
            until: after(None),
            flow: None,
            observer: None,
            place: None,
            preparation: None,
            new_task: None,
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

    /// Brings the code of the flow that the task runs.
    #[must_use]
    pub fn flow(self, body: Arc<dyn FlowBody>) -> Self {
        Self { flow: Some(body), ..self }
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

    /// Shows `observer` each record that this wait writes, for the task or a relative, before it is durable. A request
    /// for approval is shown once it can be answered. The driver waits for it, so it should be quick.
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
    ///
    /// # Errors
    /// If the task does not exist or is of a later release, or has no message with the id that is waited for. A task
    /// that fails is a settled [`Outcome`], and a store that fails is a pause.
    pub async fn wait(&self, id: TaskId, options: WaitOptions) -> Result<Outcome, EngineError> {
        let stop = select(after(Some(options.timeout)), options.until).map(drop).boxed().shared();
        let (observer, place, preparation) = (options.observer, options.place, options.preparation);
        let family_spends = FamilySpends::default();
        let waiter =
            Waiter { engine: self.clone(), stop, observer, place, preparation, family_spends };
        let WaitOptions { message, workspace, flow, new_task, .. } = options;
        waiter.wait(id, WaitGoal { message, workspace, flow }, new_task.as_deref()).await
    }
}

/// What one wait shares with the waits that it makes for relatives.
#[derive(Clone)]
pub(crate) struct Waiter {
    pub(crate) engine: Engine,
    pub(crate) stop: Signal,
    pub(crate) observer: Option<Observer>,
    /// A runner's place, which is given back for as long as the task only waits.
    pub(crate) place: Option<Arc<Place>>,
    pub(crate) preparation: Option<Arc<dyn Preparation>>,
    pub(crate) family_spends: FamilySpends,
}

/// What one wait asks of its own task, and does not pass on to relatives.
pub(crate) struct WaitGoal {
    pub(crate) flow: Option<Arc<dyn FlowBody>>,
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
        Box::pin(async move {
            let goal = WaitGoal { message: None, workspace, flow: None };
            let outcome = self.wait(id, goal, None).await;
            self.take_place().await;
            outcome
        })
    }

    /// Asks `children` and their descendants to stop.
    pub(crate) async fn cancel_children(&self, children: &[TaskId]) -> Result<(), Halt> {
        for &child in children {
            self.engine.cancel_tree(child).await?;
        }
        Ok(())
    }

    /// Waits until all of `children` have settled.
    pub(crate) async fn settle_children(&self, children: &[TaskId]) -> Result<(), Halt> {
        for &child in children {
            self.settle_relative(child, None).await?;
        }
        Ok(())
    }

    /// Waits until a child or an earlier task has settled, driving it if need be. One that has been removed counts as
    /// settled.
    pub(crate) async fn settle_relative(
        &self,
        id: TaskId,
        workspace: Option<PathBuf>,
    ) -> Result<(), Halt> {
        match if_found(self.wait_in(id, workspace).await)? {
            None | Some(Outcome::Settled(_)) => Ok(()),
            Some(Outcome::Paused(pause)) => {
                let error = format!("task {id} is paused: {pause}");
                Err(Pause { error, ..pause.passed_up_from(id) }.into())
            }
            Some(Outcome::Unfinished(_)) => Err(Halt::Detach),
        }
    }

    pub(crate) fn leave_place(&self) {
        if let Some(place) = &self.place {
            place.leave();
        }
    }

    /// Returns once this wait has its place, if it needs one, or is to stop.
    pub(crate) async fn take_place(&self) {
        if let Some(place) = &self.place {
            select(pin!(place.take()), self.stop.clone()).await;
        }
    }

    async fn wait(
        &self,
        id: TaskId,
        goal: WaitGoal,
        new_task: Option<&Task>,
    ) -> Result<Outcome, EngineError> {
        let outcome = paused_by_storage(self.attach_or_follow(id, &goal, new_task).await)?;
        if !matches!(&outcome, Outcome::Paused(pause) if pause.code == PauseCode::Corrupt) {
            return Ok(outcome);
        }
        match Box::pin(self.give_up_if_cancelled(id)).await {
            Ok(false) => Ok(outcome),
            Ok(true) => paused_by_storage(self.attach_or_follow(id, &goal, None).await),
            Err(Halt::Pause(pause)) => Ok(Outcome::Paused(pause)),
            Err(Halt::Newer(error)) => Err(error),
            Err(_) => Ok(Outcome::Unfinished(self.engine.state(id).await?)),
        }
    }

    async fn attach_or_follow(
        &self,
        id: TaskId,
        goal: &WaitGoal,
        new_task: Option<&Task>,
    ) -> Result<Outcome, EngineError> {
        let store = &self.engine.store;
        // A new task is seldom anyone else's yet, so it is tried before anything is read.
        if let Some(task) = new_task
            && let Ok(Some(attachment)) = store.try_attach(id).await
            && let Some(outcome) = self.drive(task, attachment, goal).await?
        {
            return Ok(outcome);
        }
        let task = match self.engine.task(id).await {
            Ok(task) => task,
            Err(error) => {
                damage::unless_given_up(&**store, id, error).await?;
                let given_up = self.engine.settlement(id).await?;
                return given_up.map(Outcome::Settled).ok_or(StoreError::NotFound(id).into());
            }
        };
        let mut awaited_end = AwaitedEnd::new(&self.engine, id, goal.message.as_ref()).await?;
        let mut changes = store.subscribe(id, Interest::Progress);
        let mut is_first_look = true;
        loop {
            let is_first_look = std::mem::take(&mut is_first_look);
            if let Some(settlement) = awaited_end.reached().await? {
                if is_first_look && goal.message.is_none() {
                    // Its driver may have been killed just after settling it.
                    drop(self.engine.provisioner.observe_attach(&self.engine, &task));
                }
                return Ok(Outcome::Settled(settlement));
            }
            if self.stop.clone().now_or_never().is_some() {
                return Ok(Outcome::Unfinished(self.engine.state(id).await?));
            }
            let has_place = self.place.as_ref().is_none_or(|place| place.is_taken());
            if !has_place && !store.is_attached(id).await? {
                self.take_place().await;
            } else if has_place && let Some(attachment) = store.try_attach(id).await? {
                if let Some(outcome) = self.drive(&task, attachment, goal).await? {
                    return Ok(outcome);
                }
            } else {
                self.leave_place();
                select(changes.changed(), self.stop.clone()).await;
            }
        }
    }

    /// `None` if the attach ends without deciding this wait, which must then look at the task again.
    async fn drive(
        &self,
        task: &Task,
        attachment: Box<dyn Attachment>,
        goal: &WaitGoal,
    ) -> Result<Option<Outcome>, EngineError> {
        let _observed = self.engine.provisioner.observe_attach(&self.engine, task);
        // Boxed, so that a task that only waits does not carry a driver's state.
        let driving = Box::pin(Driver::drive(self, task, attachment, goal));
        match driving.instrument(tracing::info_span!("attach", task = %task.id)).await {
            // The reply to a message is in the journal instead.
            Ok(Some(settlement)) if goal.message.is_none() => {
                Ok(Some(Outcome::Settled(settlement)))
            }
            Err(Halt::Pause(pause)) => Ok(Some(Outcome::Paused(pause))),
            Err(Halt::Newer(error)) => Err(error),
            _ => Ok(None),
        }
    }
}

fn paused_by_storage(outcome: Result<Outcome, EngineError>) -> Result<Outcome, EngineError> {
    use StoreError::{Damaged, Io, Unavailable};
    match outcome {
        Err(
            error @ (EngineError::Store(Damaged(_) | Io { .. } | Unavailable(_))
            | EngineError::Unreadable { .. }),
        ) => {
            tracing::warn!(%error, "the wait ends in a pause");
            Ok(Outcome::Paused(error.into()))
        }
        outcome => outcome,
    }
}

/// Looks for what a wait is waiting for.
struct AwaitedEnd<'a> {
    engine: &'a Engine,
    task: TaskId,
    message: Option<(&'a MessageId, Follower, Ledger)>,
}

impl<'a> AwaitedEnd<'a> {
    async fn new(
        engine: &'a Engine,
        task: TaskId,
        message: Option<&'a MessageId>,
    ) -> Result<Self, EngineError> {
        if let Some(id) = message {
            match inbox::find_message(&*engine.store, task, id, Position::START).await {
                Ok(Some(_)) => {}
                Ok(None) => return Err(EngineError::UnknownMessage(task, id.clone())),
                Err(error) => damage::unless_given_up(&*engine.store, task, error).await?,
            }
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
        let Some((id, follower, ledger)) = &mut self.message else {
            let Some(terminal) = terminal else { return Ok(None) };
            return Box::pin(self.engine.reported(self.task, terminal)).await.map(Some);
        };
        while let Some(entry) = follower.try_next().await? {
            if let Some((answered, reply)) = ledger.apply_for_reply(&entry)
                && answered.contains(id)
            {
                return Ok(Some(reply.clone()));
            }
        }
        Ok(terminal.as_ref().map(Settlement::for_unanswered))
    }
}
