//! The journals of many tasks as one stream.

mod update;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashMap, HashSet},
    fmt,
};

use futures_util::{
    FutureExt, Stream, StreamExt,
    future::{BoxFuture, select},
    stream::{self, FuturesUnordered},
};
use moorline_backend::{CallId, EventKind, ToolCall};
use moorline_store::{Changes, Interest, TaskId};
use serde::{Deserialize, Serialize};

pub use self::update::Update;
use crate::{
    Engine, EngineError, Entry, Follower, Record, Spend, error::if_found, inbox::InboxState,
    ledger::Ledger,
};

/// How far a [`Progress`] has come. Store it as JSON to go on from there, in any process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Cursor(BTreeMap<TaskId, u64>);

/// Replays and follows some tasks and all their descendants, whoever drives them. It drives none itself, and holds
/// none up. Each task's records come in order, and the tasks are interleaved by time. Its methods are cancel-safe.
///
/// ```no_run
/// # async fn example(engine: moorline_engine::Engine, tasks: Vec<moorline_store::TaskId>) -> Result<(), moorline_engine::EngineError> {
/// let mut progress = engine.progress(tasks);
/// while let Some(update) = progress.next().await? {
///     update.line().inspect(|line| eprintln!("{line}"));
/// }
/// # Ok(()) }
/// ```
#[must_use]
pub struct Progress {
    engine: Engine,
    cursor: Cursor,
    total: Spend,
    seen: HashSet<TaskId>,
    /// Those that have yet to be looked up.
    new: Vec<(TaskId, FoundAs)>,
    sources: HashMap<TaskId, FollowedTask>,
    /// Those that may have more to give.
    stale: Vec<TaskId>,
    /// By the time of their next record, or of their spawn if none has been read.
    due: BinaryHeap<Reverse<(u64, TaskId)>>,
    watchers: FuturesUnordered<BoxFuture<'static, (TaskId, Subscriptions)>>,
}

type Subscriptions = [Box<dyn Changes>; 2];

#[derive(Clone)]
enum FoundAs {
    Named,
    /// It was found as the child of a task that works for this step.
    Child(Option<String>),
}

struct FollowedTask {
    step: Option<String>,
    journal: Follower,
    inbox: InboxState,
    ledger: Ledger,
    open_calls: HashMap<CallId, ToolCall>,
    is_opened: bool,
    next: Option<Entry>,
}

impl Engine {
    /// One stream of the progress of these tasks and their descendants, from their start.
    pub fn progress(&self, tasks: impl IntoIterator<Item = TaskId>) -> Progress {
        let mut progress = Progress {
            engine: self.clone(),
            cursor: Cursor::default(),
            total: Spend::default(),
            seen: HashSet::new(),
            new: Vec::new(),
            sources: HashMap::new(),
            stale: Vec::new(),
            due: BinaryHeap::new(),
            watchers: FuturesUnordered::new(),
        };
        for task in tasks {
            progress.add(task);
        }
        progress
    }
}

impl Progress {
    /// Leaves out the records that had been given when `cursor` was taken. What they cost still counts.
    pub fn after(self, cursor: Cursor) -> Self {
        Self { cursor, ..self }
    }

    /// Follows one more task.
    pub fn add(&mut self, task: TaskId) {
        if self.seen.insert(task) {
            self.new.push((task, FoundAs::Named));
        }
    }

    /// The place after the last update that was given.
    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    /// Waits for the next update. `None` once every task has settled and all their records have been given.
    ///
    /// # Errors
    /// If a task cannot be read, or one that was named does not exist.
    pub async fn next(&mut self) -> Result<Option<Update>, EngineError> {
        loop {
            if let Some(update) = self.next_known().await? {
                return Ok(Some(update));
            }
            if self.sources.is_empty() {
                return Ok(None);
            }
            let Some(woken) = self.watchers.next().await else { return Ok(None) };
            self.wake(woken);
        }
    }

    /// The next update, if it is already there. Unlike [`next`](Self::next), this looks at every task that is followed.
    ///
    /// # Errors
    /// As [`next`](Self::next).
    pub async fn try_next(&mut self) -> Result<Option<Update>, EngineError> {
        if let Some(update) = self.next_known().await? {
            return Ok(Some(update));
        }
        // The store tells of a change only a moment after it.
        self.stale.extend(self.sources.keys());
        self.next_known().await
    }

    async fn next_known(&mut self) -> Result<Option<Update>, EngineError> {
        loop {
            // A busy task must not keep the others from being heard.
            while let Some(Some(woken)) = self.watchers.next().now_or_never() {
                self.wake(woken);
            }
            self.catch_up().await?;
            let Some(Reverse((_, task))) = self.due.pop() else { return Ok(None) };
            self.stale.push(task);
            if let Some(update) = self.take(task) {
                return Ok(Some(update));
            }
        }
    }

    /// The same as a [`Stream`], which ends after an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Update, EngineError>> + Send + Unpin {
        Box::pin(stream::try_unfold(self, |mut progress| async move {
            Ok(progress.next().await?.map(|update| (update, progress)))
        }))
    }

    fn wake(&mut self, (task, subscriptions): (TaskId, Subscriptions)) {
        if self.sources.contains_key(&task) {
            self.stale.push(task);
            self.watchers.push(watch(task, subscriptions));
        }
    }

    /// Each task leaves its list only once it has been dealt with, so that nothing is lost if this is dropped.
    async fn catch_up(&mut self) -> Result<(), EngineError> {
        loop {
            if let Some((task, found_as)) = self.new.last().cloned() {
                self.look_up(task, found_as).await?;
                self.new.pop();
            } else if let Some(&task) = self.stale.last() {
                if if_found(self.read_on(task).await)?.is_none() {
                    self.sources.remove(&task);
                }
                self.stale.pop();
            } else {
                return Ok(());
            }
        }
    }

    async fn look_up(&mut self, id: TaskId, found_as: FoundAs) -> Result<(), EngineError> {
        let (task, step_above) = match (self.engine.task(id).await, found_as) {
            (Err(error), FoundAs::Child(_)) if error.is_not_found() => return Ok(()),
            (task, FoundAs::Child(step)) => (task?, step),
            (task, FoundAs::Named) => (task?, None),
        };
        let source = FollowedTask {
            step: task.step.or(step_above),
            journal: self.engine.follower(id),
            inbox: InboxState::new(id),
            ledger: Ledger::default(),
            open_calls: HashMap::new(),
            is_opened: false,
            next: None,
        };
        self.sources.insert(id, source);
        // Its journal is read only when its time has come, so that a long replay holds few at once.
        self.due.push(Reverse((task.created_ms, id)));
        Ok(())
    }

    async fn read_on(&mut self, task: TaskId) -> Result<(), EngineError> {
        let Some(source) = self.sources.get_mut(&task).filter(|source| source.next.is_none())
        else {
            return Ok(());
        };
        let store = &self.engine.store;
        if source.is_opened {
            source.next = source.journal.try_next().await?;
        }
        if source.next.is_none() {
            // Read before the rest, which is whole by the time this exists.
            let is_settled = store.terminal(task).await?.is_some();
            if !std::mem::replace(&mut source.is_opened, true) && !is_settled {
                let interests = [Interest::Progress, Interest::Inbox];
                self.watchers
                    .push(watch(task, interests.map(|interest| store.subscribe(task, interest))));
                // It may have settled just before the subscription.
                self.stale.insert(0, task);
            }
            source.inbox.refresh(&**store).await?;
            let found = source.inbox.children.drain(..).filter(|&child| self.seen.insert(child));
            self.new.extend(found.map(|child| (child, FoundAs::Child(source.step.clone()))));
            source.next = source.journal.try_next().await?;
            if is_settled && source.next.is_none() {
                self.sources.remove(&task);
                return Ok(());
            }
        }
        self.due.extend(source.next.as_ref().map(|entry| Reverse((entry.at_ms, task))));
        Ok(())
    }

    /// `None` if the task's journal has yet to be opened, or the cursor is past its next record.
    fn take(&mut self, task: TaskId) -> Option<Update> {
        let source = self.sources.get_mut(&task)?;
        let entry = source.next.take()?;
        let before = source.ledger.spend();
        source.ledger.apply(&entry);
        let spend = source.ledger.spend();
        let more_usd = spend.cost_usd.map(|usd| usd - before.cost_usd.unwrap_or_default());
        self.total.add(spend.usage.since(before.usage), more_usd);
        let call = source.call_of(&entry.record);

        let given = self.cursor.0.entry(task).or_default();
        (entry.seq() > *given).then(|| {
            *given = entry.seq();
            Update { task, step: source.step.clone(), entry, call, spend, total: self.total }
        })
    }
}

impl FollowedTask {
    fn call_of(&mut self, record: &Record) -> Option<ToolCall> {
        match record {
            Record::Agent(
                EventKind::ToolUse { call } | EventKind::ApprovalRequest { call, .. },
            ) => {
                self.open_calls.insert(call.id.clone(), call.clone());
                Some(call.clone())
            }
            Record::Agent(EventKind::ToolStarted { call_id, .. })
            | Record::Approval { call_id, .. } => self.open_calls.get(call_id).cloned(),
            Record::Agent(EventKind::ToolResult { call_id, .. }) => self.open_calls.remove(call_id),
            Record::TurnEnded { .. } => {
                self.open_calls.clear();
                None
            }
            _ => None,
        }
    }
}

fn watch(
    task: TaskId,
    mut subscriptions: Subscriptions,
) -> BoxFuture<'static, (TaskId, Subscriptions)> {
    Box::pin(async move {
        let [journal, inbox] = &mut subscriptions;
        select(journal.changed(), inbox.changed()).await;
        (task, subscriptions)
    })
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").field("following", &self.sources.len()).finish_non_exhaustive()
    }
}
