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
    standing::Standing,
    wire::{ANSWER, Version},
};
use crate::{
    service::{Refusal, Service},
    waiting::{Holdup, next_look},
};

/// Waits until a blocking send should return.
pub(super) async fn next_stop(service: &Service, mut run: Run) -> Result<Standing, Refusal> {
    let watched = run.clone();
    tokio::select! {
        biased;
        stop = run.next_stop() => Ok(match stop? {
            Outcome::Settled(settlement) => Standing::Settled(Box::new(settlement)),
            Outcome::Paused(pause) => Standing::Paused(pause),
            _ => Standing::Working,
        }),
        Holdup { task, call, behind } = service.next_holdup(watched.task()) => {
            Ok(behind.map_or(Standing::Asking(task, call), Standing::Behind))
        }
    }
}

/// Waits until the task's standing has another summary than `told`.
async fn next_change(
    service: Arc<Service>,
    mut run: Run,
    told: String,
) -> Result<Standing, Refusal> {
    let mut follower = service.engine.follower(run.task().id);
    loop {
        while follower.try_next().await?.is_some() {}
        let standing = Standing::of(&service, run.task()).await?;
        if standing.summary() != told {
            return Ok(standing);
        }
        tokio::select! {
            stop = run.next_stop() => drop(stop?),
            looked = next_look(&mut follower) => looked?,
        }
    }
}

pub(super) type Updates = BoxStream<'static, Result<Value, RpcError>>;

/// What a stream was opened by. That of a message ends where a blocking send would return.
pub(super) enum Kind {
    NewTask,
    FollowUp,
    /// It ends only with the task. This is the [summary](Standing::summary) of what the client was last told.
    Subscription(String),
}

/// `first` is the task as it stands. Past updates are not replayed, but the text of the running reply is.
pub(super) async fn stream(
    service: Arc<Service>,
    version: Version,
    run: Run,
    first: Value,
    kind: Kind,
) -> Updates {
    let (task, is_new) = (run.task().clone(), matches!(kind, Kind::NewTask));
    let mut state = Streaming {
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
        // What is passed over here has not been told.
        let kind = std::mem::replace(&mut state.kind, Kind::FollowUp);
        // The task is named first even so, since a message that came with this request has been accepted.
        if let Err(error) = state.catch_up().await {
            return futures_util::stream::iter([Ok(first), Err(error)]).boxed();
        }
        state.kind = kind;
        state.queue.clear();
        if !state.reply.is_empty() {
            state.push_chunk(&state.reply.clone(), false);
        }
    }
    state.queue.push_front(first);
    let next = async |mut state: Streaming| {
        let update = state.next().await.transpose()?;
        state.is_over |= update.is_err();
        Some((update, state))
    };
    futures_util::stream::unfold(state, next).boxed()
}

struct Streaming {
    service: Arc<Service>,
    version: Version,
    task: Task,
    run: Run,
    kind: Kind,
    follower: Follower,
    /// Gives the next standing to tell. `None` until it is needed, and again when it is out of date.
    stop: Option<BoxFuture<'static, Result<Standing, Refusal>>>,
    /// Whether the last update is queued.
    is_over: bool,
    queue: VecDeque<Value>,
    /// What the client's copy of the answer holds. Each reply replaces the one before, since only the last is the answer.
    reply: String,
    reply_is_over: bool,
}

impl Streaming {
    async fn next(&mut self) -> Result<Option<Value>, RpcError> {
        while self.queue.is_empty() && !self.is_over {
            let mut stop = self.stop.take().unwrap_or_else(|| {
                let (service, run) = (Arc::clone(&self.service), self.run.clone());
                match &self.kind {
                    Kind::Subscription(told) => Box::pin(next_change(service, run, told.clone())),
                    _ => Box::pin(async move { next_stop(&service, run).await }),
                }
            });
            let entry = tokio::select! {
                biased;
                entry = self.follower.next() => entry?,
                standing = &mut stop => {
                    self.tell(standing?).await?;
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
        self.queue.push_back(self.version.status_update(
            &self.task,
            &Standing::Working,
            at_ms,
            false,
            tool,
        ));
        if let Kind::Subscription(told) = &mut self.kind
            && *told != Standing::Working.summary()
        {
            // If another call still waits, that has to be told again.
            (*told, self.stop) = (Standing::Working.summary(), None);
        }
    }

    fn translate(&mut self, Entry { record, at_ms, .. }: Entry) {
        match record {
            Record::TurnStarted { .. } => self.tell_working(at_ms, None),
            Record::Approval { .. } if matches!(self.kind, Kind::Subscription(_)) => {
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
                self.push_chunk(&text, !is_first);
            }
            Record::ReplyAbandoned
            | Record::Agent(EventKind::ReplyComplete(_) | EventKind::Result(_)) => {
                self.reply_is_over = true
            }
            _ => {}
        }
    }

    fn push_chunk(&mut self, text: &str, append: bool) {
        let chunk = self.version.artifact(ANSWER, text);
        self.queue.push_back(self.version.artifact_update(&self.task, chunk, append, false));
    }

    async fn tell(&mut self, standing: Standing) -> Result<(), RpcError> {
        self.catch_up().await?;
        if let Standing::Settled(settlement) = &standing {
            if let Some(answer) = settlement.result.as_deref() {
                let is_streamed = answer == self.reply && !answer.is_empty();
                let rest = if is_streamed { "" } else { answer };
                let last = self.version.answer_artifact(rest, settlement.structured.as_ref());
                self.queue.push_back(self.version.artifact_update(
                    &self.task,
                    last,
                    is_streamed,
                    true,
                ));
            }
            let notice = self.version.notice_artifact(&self.task);
            self.queue.extend(
                notice.map(|notice| self.version.artifact_update(&self.task, notice, false, true)),
            );
        }
        match &mut self.kind {
            Kind::Subscription(told) if !matches!(standing, Standing::Settled(_)) => {
                *told = standing.summary()
            }
            _ => self.is_over = true,
        }
        let since_ms = since_ms(&self.service.engine, &self.task, &standing).await;
        self.queue.push_back(self.version.status_update(
            &self.task,
            &standing,
            since_ms,
            self.is_over,
            None,
        ));
        Ok(())
    }
}
