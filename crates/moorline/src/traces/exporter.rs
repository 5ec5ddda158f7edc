//! Sends the spans of the tasks that this process drives, in the background.
//!
//! How far a task's spans have reached a collector is kept with the task, so that the next driver goes on from there.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use moorline_engine::{Engine, EngineError};
use moorline_store::TaskId;
use serde_json::json;
use tokio::sync::{Mutex, Semaphore};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use super::{
    TraceError,
    collector::Collector,
    feed::{SpanCursor, SpanFeed},
    fold::digest,
};

/// Past this many attaches whose spans are not yet sent, those of a new one stay in its journal.
const MAX_FOLLOWED: usize = 8192;
/// How many batches are in memory or on their way at once.
const MAX_BATCHES: usize = 8;
const RETRY_DELAYS: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(16)];

pub(crate) struct Exporter {
    collector: Collector,
    /// The name of the blob that holds a task's [`SpanCursor`] for this collector.
    mark: String,
    followed: TaskTracker,
    batches: Semaphore,
    /// A lock for each task, held while its spans are sent, so that none goes twice.
    send_locks: parking_lot::Mutex<HashMap<TaskId, Weak<Mutex<()>>>>,
    /// Cancelled when the program is about to end, and has no time for another try.
    ending: CancellationToken,
}

impl Exporter {
    pub(super) fn new(collector: Collector) -> Self {
        let (followed, batches) = (TaskTracker::new(), Semaphore::new(MAX_BATCHES));
        // A closed tracker still takes work, and can be waited for.
        followed.close();
        let mark =
            format!("spans sent to {:032x}", digest(&json!(collector.settings.url.as_str())));
        Self {
            collector,
            mark,
            followed,
            batches,
            send_locks: Default::default(),
            ending: CancellationToken::new(),
        }
    }

    pub(super) fn follow(self: &Arc<Self>, engine: Engine, task: TaskId) -> Option<DropGuard> {
        if self.followed.len() >= MAX_FOLLOWED {
            tracing::warn!(%task, "the collector is too far behind, so a task's spans are not sent");
            return None;
        }
        let (exporter, detached) = (Arc::clone(self), CancellationToken::new());
        let guard = detached.clone().drop_guard();
        self.followed.spawn(async move {
            if let Err(error) = exporter.send_family(&engine, task, &detached).await {
                tracing::warn!(%task, %error, "some spans were not sent");
            }
        });
        Some(guard)
    }

    pub(super) async fn finish(&self) {
        self.ending.cancel();
        self.followed.wait().await;
    }

    async fn send_family(
        &self,
        engine: &Engine,
        root: TaskId,
        detached: &CancellationToken,
    ) -> Result<(), TraceError> {
        if !self.send_task(engine, root, detached).await?.is_end {
            return Ok(());
        }
        // A child that settled just before a kill is never attached to again.
        for member in engine.family(root).await?.into_iter().skip(1) {
            self.send_task(engine, member, detached).await?;
        }
        Ok(())
    }

    fn send_lock_of(&self, task: TaskId) -> Arc<Mutex<()>> {
        let mut send_locks = self.send_locks.lock();
        send_locks.retain(|_, send_lock| send_lock.strong_count() > 0);
        let send_lock = send_locks.get(&task).and_then(Weak::upgrade).unwrap_or_default();
        send_locks.insert(task, Arc::downgrade(&send_lock));
        send_lock
    }

    /// Returns once all is sent that the journal held at the detach.
    async fn send_task(
        &self,
        engine: &Engine,
        task: TaskId,
        detached: &CancellationToken,
    ) -> Result<SpanCursor, TraceError> {
        let delay = self.collector.settings.delay;
        let pause = async || detached.run_until_cancelled(tokio::time::sleep(delay)).await;
        pause().await;
        let send_lock = self.send_lock_of(task);
        let _sending = send_lock.lock().await;
        let stored = engine.store().blob(task, &self.mark).await.map_err(EngineError::from)?;
        let mut sent: SpanCursor =
            stored.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        let (mut feed, mut retries) = (None, RETRY_DELAYS.iter());
        while !sent.is_end {
            let is_last = detached.is_cancelled();
            match self.send_new(engine, task, &mut feed, &mut sent).await {
                Ok(()) if is_last => break,
                Ok(()) => _ = pause().await,
                Err(error) if !error.is_temporary() => return Err(error),
                Err(error) if !is_last => {
                    tracing::warn!(%task, %error, "spans will be sent later");
                    detached
                        .run_until_cancelled(tokio::time::sleep(delay.max(RETRY_DELAYS[0])))
                        .await;
                }
                Err(error) => match retries.next().filter(|_| !self.ending.is_cancelled()) {
                    Some(delay) => {
                        self.ending.run_until_cancelled(tokio::time::sleep(*delay)).await;
                    }
                    None => return Err(error),
                },
            }
        }
        Ok(sent)
    }

    /// After an error `feed` is empty, and the next try reads again what was not sent.
    async fn send_new(
        &self,
        engine: &Engine,
        task: TaskId,
        feed: &mut Option<SpanFeed>,
        sent: &mut SpanCursor,
    ) -> Result<(), TraceError> {
        let _room = self.batches.acquire().await;
        let mut open = match feed.take() {
            Some(open) => open,
            None => SpanFeed::open(engine, task, self.collector.settings.has_content)
                .await?
                .after(*sent),
        };
        while let Some(batch) = open.next_batch().await? {
            self.collector.send(&batch).await?;
            *sent = open.cursor();
            let mark = json!(sent).to_string().into_bytes();
            if let Err(error) = engine.store().put_blob(task, &self.mark, mark).await {
                tracing::warn!(%task, %error, "some spans may be sent again");
            }
        }
        *feed = Some(open);
        Ok(())
    }
}
