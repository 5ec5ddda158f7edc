//! Going on where a task would pause: with another agent, or once a limit has ended.

use std::time::Duration;

use moorline_backend::EventKind;
use moorline_store::TaskId;

use crate::{
    Engine, EngineError, Entry, Pause, Record, Task, TaskOptions,
    driver::{Afterwards, Driver},
    inbox::InboxRecord,
    signals::Halt,
};

/// A provider that keeps naming a time that has passed is not asked more often than this.
const SHORTEST_WAIT_MS: u64 = 1000;

/// Which agent a task has now, and which have failed it, as its journal tells.
#[derive(Debug, Default)]
pub(crate) struct AgentHistory {
    current: Option<Box<TaskOptions>>,
    /// The one that the task was last told to move to, and the number of that order.
    ordered: Option<(Box<TaskOptions>, u64)>,
    /// By name, the agents that have failed since a model last replied or the task last waited or paused.
    failed: Vec<(Option<String>, Pause)>,
    pub(crate) wakes_at_ms: Option<u64>,
    /// When the first wait since a model last replied began.
    waits_since_ms: Option<u64>,
}

impl AgentHistory {
    /// `None` while it has the agent that it was spawned with.
    pub(crate) fn current(&self) -> Option<&TaskOptions> {
        self.current.as_deref()
    }

    pub(crate) fn apply(&mut self, entry: &Entry) {
        match &entry.record {
            Record::AgentChosen { options, instead_of, because, order } => {
                (self.current, self.wakes_at_ms) = (Some(options.clone()), None);
                self.failed.extend(because.clone().map(|pause| (instead_of.clone(), pause)));
                if let Some(order) = order {
                    self.ordered = Some((options.clone(), *order));
                    self.start_afresh();
                }
            }
            Record::Waiting { until_ms, .. } => {
                self.failed.clear();
                self.wakes_at_ms = Some(*until_ms);
                self.waits_since_ms.get_or_insert(entry.at_ms);
            }
            Record::Agent(EventKind::Init { .. }) => self.wakes_at_ms = None,
            Record::Paused(_) | Record::Agent(EventKind::ReplyComplete(_)) => self.start_afresh(),
            _ => {}
        }
    }

    fn start_afresh(&mut self) {
        self.failed.clear();
        (self.wakes_at_ms, self.waits_since_ms) = (None, None);
    }
}

impl Engine {
    /// Has another agent do the rest of an unsettled task: at its next attach, or as soon as its driver is between two
    /// calls. The conversation goes with it.
    ///
    /// From `agent` come the name, model, effort, system prompt, approval mode and the provisioner's own settings. The
    /// task keeps its bounds, its check and its folder, and its capability does not widen.
    ///
    /// # Errors
    /// [`StoreError::Closed`](moorline_store::StoreError::Closed) once the task has begun to settle, and
    /// [`EngineError::IsFlow`].
    pub async fn move_to_agent(&self, id: TaskId, agent: TaskOptions) -> Result<(), EngineError> {
        self.require_agent(id).await?;
        InboxRecord::Agent { options: Box::new(agent) }.post(&*self.store, id).await
    }
}

impl Driver<'_> {
    pub(crate) fn is_told_to_move(&self) -> bool {
        let obeyed = self.journal.ledger.agents.ordered.as_ref().map_or(0, |(_, order)| *order);
        self.signals.inbox.chosen_agent.as_ref().is_some_and(|(_, order)| *order > obeyed)
    }

    /// Sits out a wait that is recorded, and obeys an order to move, which also ends such a wait.
    pub(crate) async fn wait_and_move_if_due(&mut self) -> Result<(), Halt> {
        let now_ms = self.waiter.engine.now_ms();
        if let Some(at_ms) = self.journal.ledger.agents.wakes_at_ms.filter(|&at_ms| at_ms > now_ms)
        {
            Box::pin(self.sleep(Duration::from_millis(at_ms - now_ms))).await?;
        }
        let order = self.signals.inbox.chosen_agent.as_ref().filter(|_| self.is_told_to_move());
        if let Some((agent, order)) = order.cloned() {
            Box::pin(self.change_agent(&agent, None, Some(order))).await?;
        }
        Ok(())
    }

    async fn sleep(&mut self, time: Duration) -> Result<(), Halt> {
        self.signals.check()?;
        self.waiter.leave_place();
        let mut alarm = std::pin::pin!(tokio::time::sleep(time));
        while !self.is_told_to_move() {
            tokio::select! {
                biased;
                signal = self.signals.next() => signal?,
                () = &mut alarm => break,
            }
            self.signals.read_inbox().await?;
        }
        self.signals.unless_halted(self.waiter.take_place()).await
    }

    /// Tries to avoid a pause: with an agent that has not failed yet, or else by waiting for the limit that ends first.
    /// Returns `Ok` if the turn is to be tried again, and otherwise the pause.
    pub(crate) async fn fail_over_or_wait(&mut self, mut pause: Pause) -> Result<(), Halt> {
        if !pause.is_about_the_agent() {
            return Err(pause.into());
        }
        // The trouble is a child's, which has already tried the same fallbacks.
        if pause.origin.is_some() {
            return Err(self.with_advice(pause).await.into());
        }
        self.journal.secrets.redact(&mut pause.error);
        if self.is_told_to_move() {
            return Ok(());
        }
        let others = self.other_agents();
        let failed = &self.journal.ledger.agents.failed;
        let failure_of = |agent: &TaskOptions| failed.iter().find(|(name, _)| *name == agent.agent);
        if let Some(untried) = others.iter().find(|agent| failure_of(agent).is_none()) {
            return self.change_agent(untried, Some(pause), None).await;
        }

        let earlier = others.iter().filter_map(|agent| Some((Some(agent), &failure_of(agent)?.1)));
        let limits = [(None, &pause)].into_iter().chain(earlier);
        let ends = limits
            .filter_map(|(agent, limit)| Some((self.time_to_wake(limit)?, agent, limit.clone())));
        let Some((until_ms, agent, because)) = ends.min_by_key(|(until_ms, ..)| *until_ms) else {
            return Err(self.with_advice(pause).await.into());
        };
        match agent {
            Some(agent) => self.change_agent(agent, Some(pause), None).await?,
            None => self.take_down_rig(Afterwards::GoesOn).await,
        }
        tracing::info!(until_ms, error = because.error, "waiting for a limit to end");
        self.journal.append(Record::Waiting { until_ms, because })?;
        Ok(self.journal.commit().await?)
    }

    /// Adds the provisioner's advice to a pause. A sub-agent gets none, since it changes agent only with its parent.
    async fn with_advice(&mut self, mut pause: Pause) -> Pause {
        let options = TaskOptions { fallbacks: self.other_agents(), ..self.options.clone() };
        let (engine, task) = (&self.waiter.engine, Task { options, ..self.task.clone() });
        if !task.is_subagent()
            && let Some(advice) = engine.provisioner.advice_on(engine, &pause, &task).await
        {
            pause.error.extend(["\n", &advice]);
        }
        pause
    }

    /// The task's own agent and its fallbacks, from the one after the present one round to the one before it.
    fn other_agents(&self) -> Vec<TaskOptions> {
        let own =
            self.journal.ledger.agents.ordered.as_ref().map_or(&self.task.options, |(own, _)| own);
        let fallbacks = self.task.options.fallbacks.iter().filter(|it| it.agent != own.agent);
        let mut all = Vec::from_iter([own].into_iter().chain(fallbacks).cloned());
        let present = all.iter().position(|agent| agent.agent == self.options.agent);
        all.rotate_left(present.unwrap_or_default());
        all.retain(|agent| agent.agent != self.options.agent);
        all
    }

    /// `None` unless the limit ends within the time that the task may wait.
    fn time_to_wake(&self, limit: &Pause) -> Option<u64> {
        let now_ms = self.waiter.engine.now_ms();
        let since_ms = self.journal.ledger.agents.waits_since_ms.unwrap_or(now_ms);
        let latest_ms = since_ms.saturating_add(self.options.wait_for_reset_ms?);
        let until_ms = limit.resets_at_ms?.max(now_ms);
        let is_in_time =
            until_ms <= latest_ms && self.task.deadline_at_ms.is_none_or(|at| until_ms < at);
        is_in_time.then(|| until_ms.max(now_ms + SHORTEST_WAIT_MS))
    }

    async fn change_agent(
        &mut self,
        agent: &TaskOptions,
        because: Option<Pause>,
        order: Option<u64>,
    ) -> Result<(), Halt> {
        self.take_down_rig(Afterwards::GoesOn).await;
        let options = self.task.options.moved_to(agent);
        let instead_of = std::mem::replace(&mut self.options, options.clone()).agent;
        let name = options
            .agent
            .as_ref()
            .map_or("its first agent".into(), |name| format!("the agent `{name}`"));
        let notice =
            because.as_ref().map(|pause| format!("went on with {name} ({}: {pause})", pause.code));
        // The fallbacks are in the request already.
        let options = Box::new(TaskOptions { fallbacks: Vec::new(), ..options });
        self.journal.abandon_partial_reply()?;
        self.journal.append(Record::AgentChosen { options, instead_of, because, order })?;
        self.journal.note(notice.as_slice())?;
        // The conversation is read afresh, since the next backend may need what this one has dropped from it.
        self.journal.conversation = None;
        Ok(self.journal.commit().await?)
    }
}
