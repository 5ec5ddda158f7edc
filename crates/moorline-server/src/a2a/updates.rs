//! Following a task until it needs the client or ends. Updates are read from the journal as the client takes them,
//! so a slow client needs no buffer and holds up nothing.

use std::{collections::VecDeque, sync::Arc};

use futures_util::{StreamExt, future::BoxFuture, stream::BoxStream};
use moorline_backend::EventKind;
use moorline_engine::{Entry, Follower, Outcome, Record, Run, Task};
use serde_json::Value;

use super::{
    error::RpcError,
    since::since_ms,
    task_status::TaskStatus,
    wire::{ANSWER, Chunk, Version},
};
use crate::{
    service::{Refusal, Service},
    waiting::{BlockingCall, next_look},
};

/// Waits until a blocking send should return.
pub(super) async fn next_stop(service: &Service, mut run: Run) -> Result<TaskStatus, Refusal> {
    let watched = run.clone();
    tokio::select! {
        biased;
        stop = run.next_stop() => Ok(match stop? {
            Outcome::Settled(settlement) => TaskStatus::Settled(Box::new(settlement)),
            Outcome::Paused(pause) => TaskStatus::Paused(pause),
            _ => TaskStatus::Working,
        }),
        BlockingCall { task, call, behind } = service.next_blocking_call(watched.task()) => {
            Ok(behind.map_or(TaskStatus::Asking(task, call), TaskStatus::Behind))
        }
    }
}

/// Waits until the task's status has another summary than `told`.
async fn next_change(
    service: Arc<Service>,
    mut run: Run,
    told: String,
) -> Result<TaskStatus, Refusal> {
    let mut follower = service.engine.follower(run.task().id);
    loop {
        while follower.try_next().await?.is_some() {}
        let task_status = TaskStatus::of(&service, run.task()).await?;
        if task_status.summary() != told {
            return Ok(task_status);
        }
        tokio::select! {
            stop = run.next_stop() => drop(stop?),
            looked = next_look(&mut follower) => looked?,
        }
    }
}

pub(super) type Updates = BoxStream<'static, Result<Value, RpcError>>;

/// What a stream was opened by. That of a message ends where a blocking send would return.
pub(super) enum StreamKind {
    NewTask,
    FollowUp,
    /// It ends only with the task. This is the [summary](TaskStatus::summary) of what the client was last told.
    Subscription(String),
}

/// `first` is the task as it stands. Past updates are not replayed, but the text of the running reply is.
pub(super) async fn stream(
    service: Arc<Service>,
    version: Version,
    run: Run,
    first: Value,
    kind: StreamKind,
) -> Updates {
    let (task, is_new) = (run.task().clone(), matches!(kind, StreamKind::NewTask));
    let mut state = UpdateStream {
        follower: service.engine.follower(task.id),
        service,
        version,
        task,
        run,
        kind,
        stop: None,
        is_over: false,
        queue: VecDeque::new(),
        reply: String::new(),
        reply_is_over: true,
    };
    if !is_new {
        // The journal so far is read without being sent. The kind is swapped meanwhile, so that a subscription does not
        // note those updates as told.
        let kind = std::mem::replace(&mut state.kind, StreamKind::FollowUp);
        // The task is named first even so, since a message that came with this request has been accepted.
        if let Err(error) = state.catch_up().await {
            return futures_util::stream::iter([Ok(first), Err(error)]).boxed();
        }
        state.kind = kind;
        state.queue.clear();
        if !state.reply.is_empty() {
            state.push_chunk(&state.reply.clone(), Chunk { append: false, is_last: false });
        }
    }
    state.queue.push_front(first);
    let next = async |mut state: UpdateStream| {
        let update = state.next().await.transpose()?;
        state.is_over |= update.is_err();
        Some((update, state))
    };
    futures_util::stream::unfold(state, next).boxed()
}

struct UpdateStream {
    service: Arc<Service>,
    version: Version,
    task: Task,
    run: Run,
    kind: StreamKind,
    follower: Follower,
    /// Gives the next status to tell. `None` until it is needed, and again when it is out of date.
    stop: Option<BoxFuture<'static, Result<TaskStatus, Refusal>>>,
    /// Whether the last update is queued.
    is_over: bool,
    queue: VecDeque<Value>,
    /// What the client's copy of the answer holds. Each reply replaces the one before, since only the last is the answer.
    reply: String,
    reply_is_over: bool,
}

impl UpdateStream {
    async fn next(&mut self) -> Result<Option<Value>, RpcError> {
        while self.queue.is_empty() && !self.is_over {
            let mut stop = self.stop.take().unwrap_or_else(|| {
                let (service, run) = (Arc::clone(&self.service), self.run.clone());
                match &self.kind {
                    StreamKind::Subscription(told) => {
                        Box::pin(next_change(service, run, told.clone()))
                    }
                    _ => Box::pin(async move { next_stop(&service, run).await }),
                }
            });
            let entry = tokio::select! {
                biased;
                entry = self.follower.next() => entry?,
                task_status = &mut stop => {
                    self.tell(task_status?).await?;
                    continue;
                }
            };
            match entry {
                Some(entry) => {
                    self.stop = Some(stop);
                    self.translate(entry);
                }
                None => self.tell(stop.await?).await?,
            }
        }
        Ok(self.queue.pop_front())
    }

    async fn catch_up(&mut self) -> Result<(), RpcError> {
        while let Some(entry) = self.follower.try_next().await? {
            self.translate(entry);
        }
        Ok(())
    }

    fn tell_working(&mut self, at_ms: u64, tool: Option<&str>) {
        let is_final = false;
        let update =
            self.version.status_update(&self.task, &TaskStatus::Working, at_ms, is_final, tool);
        self.queue.push_back(update);
        if let StreamKind::Subscription(told) = &mut self.kind
            && *told != TaskStatus::Working.summary()
        {
            // If another call still waits, that has to be told again.
            (*told, self.stop) = (TaskStatus::Working.summary(), None);
        }
    }

    fn translate(&mut self, Entry { record, at_ms, .. }: Entry) {
        match record {
            Record::TurnStarted { .. } => self.tell_working(at_ms, None),
            Record::Approval { .. } if matches!(self.kind, StreamKind::Subscription(_)) => {
                self.tell_working(at_ms, None)
            }
            Record::Agent(EventKind::ToolUse { call }) => {
                self.tell_working(at_ms, Some(&call.name))
            }
            Record::Agent(EventKind::TextDelta { text }) => {
                let is_first = std::mem::take(&mut self.reply_is_over);
                if is_first {
                    self.reply.clear();
                }
                self.reply.push_str(&text);
                self.push_chunk(&text, Chunk { append: !is_first, is_last: false });
            }
            Record::ReplyAbandoned
            | Record::Agent(EventKind::ReplyComplete(_) | EventKind::Result(_)) => {
                self.reply_is_over = true
            }
            _ => {}
        }
    }

    fn push_chunk(&mut self, text: &str, chunk: Chunk) {
        let artifact = self.version.artifact(ANSWER, text);
        self.queue.push_back(self.version.artifact_update(&self.task, artifact, chunk));
    }

    async fn tell(&mut self, task_status: TaskStatus) -> Result<(), RpcError> {
        self.catch_up().await?;
        if let TaskStatus::Settled(settlement) = &task_status {
            if let Some(answer) = settlement.result.as_deref() {
                let is_streamed = answer == self.reply && !answer.is_empty();
                let rest = if is_streamed { "" } else { answer };
                let last = self.version.answer_artifact(rest, settlement.structured.as_ref());
                let chunk = Chunk { append: is_streamed, is_last: true };
                self.queue.push_back(self.version.artifact_update(&self.task, last, chunk));
            }
            if let Some(notice) = self.version.notice_artifact(&self.task) {
                let whole = Chunk { append: false, is_last: true };
                self.queue.push_back(self.version.artifact_update(&self.task, notice, whole));
            }
        }
        match &mut self.kind {
            StreamKind::Subscription(told) if !matches!(task_status, TaskStatus::Settled(_)) => {
                *told = task_status.summary()
            }
            _ => self.is_over = true,
        }
        let since_ms = since_ms(&self.service.engine, &self.task, &task_status).await;
        self.queue.push_back(self.version.status_update(
            &self.task,
            &task_status,
            since_ms,
            self.is_over,
            None,
        ));
        Ok(())
    }
}
