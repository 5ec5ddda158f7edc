//! Reading tasks without driving them.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    path::PathBuf,
};

use moorline_backend::{ToolCall, Usage, UserMessage};
use moorline_store::{Changes, Interest, Position, TaskId};
use serde_json::Value;

use crate::{
    Engine, EngineError, Entry, MessageId, Pause, Record, Settlement, State, Task, TaskOptions,
    damage, host::child_of_call, inbox::InboxState, ledger::Ledger,
};

/// A task as it stands now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskView {
    /// The request.
    pub task: Task,
    /// Where it stands.
    pub state: State,
    /// Its terminal record, once it has one.
    pub settlement: Option<Settlement>,
    /// Why it is paused, if it is.
    pub pause: Option<Pause>,
    /// The folder that it works in now, or in a copy of.
    pub workspace: PathBuf,
    /// That copy, once it has begun in one.
    pub folder: Option<PathBuf>,
    /// Its options, with the agent that it was last [moved to](Engine::move_to_agent). A fallback does not show here.
    pub options: TaskOptions,
    /// The named agent that it has now.
    pub agent: Option<String>,
    /// The backend that it has now, or ended on, such as `http` or `claude`. A flow has none.
    pub backend: Option<String>,
    /// When it goes on, in Unix milliseconds, if it waits for a limit to end.
    pub wakes_at_ms: Option<u64>,
    /// The model, where known.
    pub model: Option<String>,
    /// How many turns have begun.
    pub turns: u32,
    /// How many calls have started.
    pub tool_calls: usize,
    /// Its own tokens so far.
    pub usage: Usage,
    /// Their price in US dollars, where known.
    pub cost_usd: Option<f64>,
    /// What was sent to it, in order.
    pub messages: Vec<MessageView>,
    /// The calls that wait for [`Engine::approve`].
    pub pending_approvals: Vec<ToolCall>,
    /// The calls that wait for [`Engine::answer`]. Each one's action has its questions.
    pub pending_questions: Vec<ToolCall>,
    /// What it has [pinned](crate::Rig::pin).
    pub pinned: Option<serde_json::Value>,
    /// Whether it has been asked to stop.
    pub cancel_requested: bool,
    /// Its children.
    pub children: Vec<TaskId>,
    /// The child that a call with no result yet has started.
    pub running_child: Option<TaskId>,
    /// The names of its committed [`Snapshots`](crate::Snapshots), oldest first.
    pub snapshots: Vec<String>,
    /// How many of those were taken before its first turn.
    pub snapshots_before_turns: usize,
}

/// A message and its reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MessageView {
    /// Its id.
    pub id: MessageId,
    /// What was said.
    pub message: UserMessage,
    /// Whether it was sent to steer.
    pub steer: bool,
    /// What its sender [stored with it](crate::Message::annotated).
    pub annotations: Value,
    /// Whether the agent has taken it.
    pub delivered: bool,
    /// Its reply, once there is one.
    pub reply: Option<Settlement>,
}

impl Engine {
    /// Where a task stands. Cheaper than [`inspect`](Self::inspect), and it reads only the journal's
    /// end: damage there counts as a pause, and earlier damage shows when the task is next read whole.
    ///
    /// # Errors
    /// If the task does not exist or is of a later release, or the store fails.
    pub async fn state(&self, id: TaskId) -> Result<State, EngineError> {
        // Asked first: a driver that is gone by now has already written its terminal record, if it had one.
        let attached = self.store.is_attached(id).await?;
        if let Some(settlement) = self.settlement(id).await? {
            return Ok(State::Settled(settlement.state));
        } else if attached {
            return Ok(State::Running);
        }
        match self.ends_in_a_pause(id).await {
            Err(error) if error.is_damage() => {
                tracing::debug!(%error, "a damaged task counts as paused");
                Ok(State::Paused)
            }
            Err(error) => Err(error),
            Ok(true) => Ok(State::Paused),
            Ok(false) => Ok(State::Resumable),
        }
    }

    async fn ends_in_a_pause(&self, id: TaskId) -> Result<bool, EngineError> {
        let (mut position, mut last_page) = (self.store.journal_tail(id).await?, Vec::new());
        loop {
            let page = self.store.read_journal(id, position).await?;
            if page.records.is_empty() {
                break;
            }
            (position, last_page) = (page.next, page.records);
        }
        for stored in last_page.into_iter().rev() {
            match Entry::decode(id, stored)?.record {
                Record::Unknown { .. } => {}
                record => return Ok(matches!(record, Record::Paused(_))),
            }
        }
        Ok(false)
    }

    /// Folds a task's journal and inbox.
    ///
    /// # Errors
    /// If the task does not exist or cannot be read.
    pub async fn inspect(&self, id: TaskId) -> Result<TaskView, EngineError> {
        let task = self.task(id).await?;
        let attached = self.store.is_attached(id).await?;
        let mut settlement = self.settlement(id).await?;
        let (mut ledger, mut replies) = (Ledger::default(), HashMap::new());
        let fold = |entry: Entry| {
            if let Some((messages, reply)) = ledger.apply_for_reply(&entry) {
                replies.extend(messages.iter().map(|id| (id.clone(), reply.clone())));
            }
        };
        self.follower(id).drain(fold).await?;
        let inbox = InboxState::new(id).with_messages_except([]).read(&*self.store).await?;
        if let Some(old) = settlement.as_mut().filter(|it| it.is_of_first_release()) {
            self.fill_in_newer_fields(old, &task, &ledger);
        }

        let state = match &settlement {
            Some(done) => State::Settled(done.state),
            None if attached => State::Running,
            None if ledger.pause.is_some() => State::Paused,
            None => State::Resumable,
        };
        let waiting = ledger.unanswered_calls(&inbox).filter(|_| settlement.is_none());
        let (pending_questions, pending_approvals) =
            waiting.cloned().partition(|call| call.action.is_question());
        let messages = inbox.messages.iter().map(|sent| MessageView {
            id: sent.id.clone(),
            message: sent.message.clone(),
            steer: sent.steer,
            annotations: sent.annotations.clone(),
            delivered: ledger.taken.contains(&sent.id),
            reply: replies.remove(&sent.id).or(settlement.as_ref().map(Settlement::for_unanswered)),
        });
        let children = self.children(&task, &inbox).await?;
        let open_calls = ledger.open_turn.iter().flat_map(|turn| turn.open_calls.keys());
        Ok(TaskView {
            running_child: open_calls
                .map(|call| child_of_call(id, call))
                .find(|child| children.contains(child)),
            state,
            pause: ledger.pause.clone().filter(|_| state == State::Paused),
            workspace: ledger.moved_to.clone().unwrap_or(task.workspace.clone()),
            options: match &inbox.chosen_agent {
                Some((agent, _)) => task.options.moved_to(agent),
                None => task.options.clone(),
            },
            agent: ledger.agents.current().unwrap_or(&task.options).agent.clone(),
            backend: match &settlement {
                Some(Settlement { backend: Some(name), .. }) => Some(name.clone()),
                _ => self.backend_name(&task, ledger.agents.current()),
            },
            wakes_at_ms: ledger.agents.wakes_at_ms.filter(|_| settlement.is_none()),
            folder: ledger.folder.clone(),
            model: ledger.model.clone().or(task.options.model.clone()),
            turns: ledger.turns,
            tool_calls: ledger.started_calls.len(),
            usage: ledger.spend().usage,
            cost_usd: ledger.spend().cost_usd,
            messages: messages.collect(),
            pinned: ledger.pinned.clone(),
            pending_approvals,
            pending_questions,
            cancel_requested: inbox.cancelled,
            children,
            snapshots: ledger.snapshots,
            snapshots_before_turns: ledger.snapshots_before_turns,
            settlement,
            task,
        })
    }

    /// `agent` is the one that the task has moved to, if any.
    pub(crate) fn backend_name(&self, task: &Task, agent: Option<&TaskOptions>) -> Option<String> {
        let options = task.flow.is_none().then(|| agent.unwrap_or(&task.options))?;
        self.provisioner.backend_name(options)
    }

    /// Adds to a terminal record the fields that the first release did not store.
    fn fill_in_newer_fields(&self, old: &mut Settlement, task: &Task, ledger: &Ledger) {
        old.backend = self.backend_name(task, ledger.agents.current());
        old.denials.clone_from(&ledger.denials.of_task);
    }

    /// A terminal record as it is reported. What the first release did not store in one comes from the journal.
    pub(crate) async fn reported(
        &self,
        id: TaskId,
        mut terminal: Settlement,
    ) -> Result<Settlement, EngineError> {
        if terminal.is_of_first_release() {
            let reading =
                async { Ok::<_, EngineError>((self.task(id).await?, self.ledger(id).await?)) };
            match reading.await {
                Ok((task, ledger)) => self.fill_in_newer_fields(&mut terminal, &task, &ledger),
                Err(error) if error.is_about_one_task() => {
                    tracing::debug!(%error, "giving the terminal record alone")
                }
                Err(error) => return Err(error),
            }
        }
        Ok(terminal)
    }

    pub(crate) async fn ledger(&self, id: TaskId) -> Result<Ledger, EngineError> {
        let mut ledger = Ledger::default();
        self.follower(id).drain(|entry| ledger.apply(&entry)).await.map(|()| ledger)
    }

    /// Reads a task's journal from the start.
    pub fn follower(&self, id: TaskId) -> Follower {
        self.follower_from(id, Position::START)
    }

    pub(crate) fn follower_from(&self, id: TaskId, position: Position) -> Follower {
        Follower {
            engine: self.clone(),
            task: id,
            position,
            page: VecDeque::new(),
            changes: None,
            is_at_damage: false,
        }
    }
}

/// Replays and follows a journal. It never drives the task. Its methods are cancel-safe.
pub struct Follower {
    engine: Engine,
    task: TaskId,
    position: Position,
    page: VecDeque<moorline_store::Record>,
    changes: Option<Box<dyn Changes>>,
    /// Set at the damage in a task that has been given up, past which nothing counts.
    pub(crate) is_at_damage: bool,
}

impl Follower {
    /// The next entry, if it is already there.
    ///
    /// # Errors
    /// If the task has been removed, a record is damaged or of a later release, or the store fails. In a task that was
    /// cancelled because of damage, the journal just ends there.
    pub async fn try_next(&mut self) -> Result<Option<Entry>, EngineError> {
        if self.is_at_damage {
            return Ok(None);
        }
        match self.read_next().await {
            Err(error) => {
                damage::unless_given_up(&*self.engine.store, self.task, error).await?;
                (self.is_at_damage, self.page) = (true, VecDeque::new());
                Ok(None)
            }
            entry => entry,
        }
    }

    async fn read_next(&mut self) -> Result<Option<Entry>, EngineError> {
        if self.page.is_empty() {
            let page = self.engine.store.read_journal(self.task, self.position).await?;
            (self.position, self.page) = (page.next, page.records.into());
        }
        self.page.pop_front().map(|stored| Entry::decode(self.task, stored)).transpose()
    }

    /// Waits for the next entry. `None` once the task has settled and every entry has been given.
    ///
    /// # Errors
    /// As [`try_next`](Self::try_next).
    pub async fn next(&mut self) -> Result<Option<Entry>, EngineError> {
        if self.changes.is_none() {
            self.changes = Some(self.engine.store.subscribe(self.task, Interest::Progress));
        }
        loop {
            let settled =
                self.page.is_empty() && self.engine.store.terminal(self.task).await?.is_some();
            let entry = self.try_next().await?;
            if entry.is_some() || settled {
                return Ok(entry);
            }
            if let Some(changes) = &mut self.changes {
                changes.changed().await;
            }
        }
    }

    pub(crate) async fn drain(&mut self, mut visit: impl FnMut(Entry)) -> Result<(), EngineError> {
        while let Some(entry) = self.try_next().await? {
            visit(entry);
        }
        Ok(())
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Follower")
            .field("task", &self.task)
            .field("position", &self.position)
            .finish_non_exhaustive()
    }
}
