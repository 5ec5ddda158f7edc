//! Following a task until it needs the client or ends. Updates are read from the journal as the client takes them,
//! so a slow client needs no buffer and holds up nothing.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use moorline_backend::{ApprovalMode, EventKind};
use moorline_engine::{Follower, Outcome, Record, Run, Task};
use serde_json::Value;

use super::{
    error::RpcError,
    standing::Standing,
    wire::{ANSWER, Version},
};
use crate::service::{Refusal, Service};

/// A child's request for approval is in the child's journal, which nothing here follows.
const APPROVAL_POLL: Duration = Duration::from_secs(1);

/// Waits until a blocking send should return.
pub(super) async fn next_stop(service: &Service, mut run: Run) -> Result<Standing, Refusal> {
    let watched = run.clone();
    let asking = async {
        let task = watched.task();
        // Any task may ask, by a rule or a guard. One that seldom does is not read unless it takes a while.
        if task.options.approve != ApprovalMode::Prompt && !task.options.questions {
            tokio::time::sleep(APPROVAL_POLL).await;
        }
        loop {
            match next_question(service, task).await {
                Ok(asking) => return asking,
                // The runner meets whatever lasts, and says so.
                Err(error) => tracing::warn!(%error, "cannot look for a request for approval"),
            }
            tokio::time::sleep(APPROVAL_POLL).await;
        }
    };
    tokio::select! {
        biased;
        stop = run.next_stop() => Ok(match stop? {
            Outcome::Settled(settlement) => Standing::Settled(Box::new(settlement)),
            Outcome::Paused(pause) => Standing::Paused(pause),
            _ => Standing::Working,
        }),
        asking = asking => Ok(asking),
    }
}

async fn next_question(service: &Service, task: &Task) -> Result<Standing, Refusal> {
    let mut follower = service.engine.follower(task.id);
    loop {
        while follower.try_next().await?.is_some() {}
        if let Some((_, call)) = service.pending_approval(task.id).await? {
            return Ok(Standing::Asking(call));
        }
        for earlier in service.engine.unsettled_predecessors(task).await? {
            if service.pending_approval(earlier).await?.is_some() {
                return Ok(Standing::Behind(earlier));
            }
        }
        let asked = async {
            while let Some(entry) = follower.next().await? {
                if matches!(entry.record, Record::Agent(EventKind::ApprovalRequest { .. })) {
                    return Ok::<_, Refusal>(());
                }
            }
            std::future::pending().await
        };
        tokio::time::timeout(APPROVAL_POLL, asked).await.unwrap_or(Ok(()))?;
    }
}

pub(super) type Updates = BoxStream<'static, Result<Value, RpcError>>;

/// `first` is the task as it stands. Past updates are not replayed, but the text of the running reply is.
pub(super) async fn stream(
    service: Arc<Service>,
    version: Version,
    run: Run,
    first: Value,
    is_new: bool,
) -> Updates {
    let task = run.task().clone();
    let follower = service.engine.follower(task.id);
    let stop = Box::pin(async move { next_stop(&service, run).await });
    let mut state = Streaming {
        version,
        task,
        follower,
        stop: Some(stop),
        queue: VecDeque::new(),
        reply: String::new(),
        reply_is_over: true,
    };
    if !is_new {
        // The task is named first even so, since a message that came with this request has been accepted.
        if let Err(error) = state.catch_up().await {
            return futures_util::stream::iter([Ok(first), Err(error)]).boxed();
        }
        state.queue.clear();
        if !state.reply.is_empty() {
            state.push_chunk(&state.reply.clone(), false, false);
        }
    }
    state.queue.push_front(first);
    let next =
        async |mut state: Streaming| state.next().await.transpose().map(|update| (update, state));
    futures_util::stream::unfold(state, next).boxed()
}

struct Streaming {
    version: Version,
    task: Task,
    follower: Follower,
    /// `None` once the last update is queued.
    stop: Option<futures_util::future::BoxFuture<'static, Result<Standing, Refusal>>>,
    queue: VecDeque<Value>,
    /// What the client's copy of the answer holds. Each reply replaces the one before, since only the last is the answer.
    reply: String,
    reply_is_over: bool,
}

impl Streaming {
    async fn next(&mut self) -> Result<Option<Value>, RpcError> {
        while self.queue.is_empty()
            && let Some(mut stop) = self.stop.take()
        {
            let entry = tokio::select! {
                biased;
                entry = self.follower.next() => entry?,
                standing = &mut stop => {
                    self.finish(standing?).await?;
                    break;
                }
            };
            match entry {
                Some(entry) => {
                    self.translate(entry.record);
                    self.stop = Some(stop);
                }
                None => self.finish(stop.await?).await?,
            }
        }
        Ok(self.queue.pop_front())
    }

    async fn catch_up(&mut self) -> Result<(), RpcError> {
        while let Some(entry) = self.follower.try_next().await? {
            self.translate(entry.record);
        }
        Ok(())
    }

    fn translate(&mut self, record: Record) {
        let mut working = |tool| {
            self.queue.push_back(self.version.status_update(
                &self.task,
                &Standing::Working,
                false,
                tool,
            ))
        };
        match record {
            Record::TurnStarted { .. } => working(None),
            Record::Agent(EventKind::ToolUse { call }) => working(Some(&call.name)),
            Record::Agent(EventKind::TextDelta { text }) => {
                let is_first = std::mem::take(&mut self.reply_is_over);
                if is_first {
                    self.reply.clear();
                }
                self.reply.push_str(&text);
                self.push_chunk(&text, !is_first, false);
            }
            Record::ReplyAbandoned
            | Record::Agent(EventKind::ReplyComplete(_) | EventKind::Result(_)) => {
                self.reply_is_over = true
            }
            _ => {}
        }
    }

    fn push_chunk(&mut self, text: &str, append: bool, is_last: bool) {
        self.queue.push_back(self.version.artifact_update(
            &self.task,
            self.version.artifact(ANSWER, text),
            append,
            is_last,
        ));
    }

    async fn finish(&mut self, standing: Standing) -> Result<(), RpcError> {
        self.catch_up().await?;
        if let Standing::Settled(settlement) = &standing {
            match settlement.result.as_deref() {
                Some(answer) if answer == self.reply && !answer.is_empty() => {
                    self.push_chunk("", true, true)
                }
                Some(answer) => self.push_chunk(answer, false, true),
                None => {}
            }
            let notice = self.version.notice_artifact(&self.task);
            self.queue.extend(
                notice.map(|notice| self.version.artifact_update(&self.task, notice, false, true)),
            );
        }
        self.queue.push_back(self.version.status_update(&self.task, &standing, true, None));
        Ok(())
    }
}
