//! One task's spans in batches, and where they belong in the trace.

use std::collections::HashSet;

use moorline_backend::EventKind;
use moorline_engine::{Engine, EngineError, Follower, Record, Task};
use moorline_store::TaskId;
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    fold::{SpanFold, SpanKey, digest, span_id},
    otlp::Span,
};
use crate::landing::RESOLVING;

/// A batch ends with the record that takes it past this.
const BATCH_BYTES: usize = 512 << 10;

/// How far a task's spans have been given.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct SpanCursor {
    /// The last record of the journal.
    seq: u64,
    /// Whether the task's own span has been given, which comes last.
    pub(super) is_end: bool,
}

pub(super) struct SpanFeed {
    engine: Engine,
    follower: Follower,
    fold: SpanFold,
    cursor: SpanCursor,
}

impl SpanFeed {
    pub(super) async fn open(
        engine: &Engine,
        task: TaskId,
        has_content: bool,
    ) -> Result<Self, EngineError> {
        let (follower, task) = (engine.follower(task), engine.task(task).await?);
        let trace_id = match task.trace_parent() {
            Some(caller) => caller.trace_id,
            None => digest(&json!(["trace", root_by(engine, &task, |task| task.parent).await?])),
        };
        let fold = SpanFold::new(task, trace_id, has_content);
        Ok(Self { engine: engine.clone(), follower, fold, cursor: SpanCursor::default() })
    }

    /// Leaves out the spans up to there.
    pub(super) fn after(self, cursor: SpanCursor) -> Self {
        Self { cursor, ..self }
    }

    pub(super) fn cursor(&self) -> SpanCursor {
        self.cursor
    }

    pub(super) fn trace_id(&self) -> u128 {
        self.fold.trace_id
    }

    /// `None` if no more spans have ended yet.
    pub(super) async fn next_batch(&mut self) -> Result<Option<Vec<Span>>, EngineError> {
        if self.cursor.is_end {
            return Ok(None);
        }
        // Read before the journal, which is whole by the time this exists.
        let settlement = self.engine.settlement(self.fold.task.id).await?;
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(entry) = self.follower.try_next().await? {
            let spans = self.fold.apply(&entry);
            if entry.seq() > self.cursor.seq {
                self.cursor.seq = entry.seq();
                bytes += spans.iter().map(Span::encoded_len).sum::<usize>();
                batch.extend(spans);
            }
            if bytes > BATCH_BYTES {
                return Ok(Some(batch));
            }
            // The driver may have only this thread.
            tokio::task::coop::consume_budget().await;
        }
        if let Some(end) = settlement {
            let (engine, task) = (&self.engine, &self.fold.task);
            let conversation = match &task.context {
                Some(context) => context.clone(),
                None => root_by(engine, task, Task::previous_in_conversation).await?.to_string(),
            };
            let above = span_above(engine, task).await?;
            batch.extend(self.fold.finish(&end, above, &conversation));
            self.cursor.is_end = true;
        }
        Ok((!batch.is_empty()).then_some(batch))
    }
}

/// `None` if the relative is gone or damaged, which must not keep a task's own spans back.
fn if_readable<T>(read: Result<T, EngineError>) -> Result<Option<T>, EngineError> {
    match read {
        Err(error) if error.is_not_found() || error.is_about_one_task() => Ok(None),
        read => read.map(Some),
    }
}

/// Follows `link` from task to task, and gives the last: the topmost parent, or a conversation's first task.
async fn root_by(
    engine: &Engine,
    task: &Task,
    link: fn(&Task) -> Option<TaskId>,
) -> Result<TaskId, EngineError> {
    let (mut first, mut next, mut seen) = (task.id, link(task), HashSet::new());
    while let Some(id) = next.filter(|&id| seen.insert(id)) {
        first = id;
        next = if_readable(engine.task(id).await)?.as_ref().and_then(link);
    }
    Ok(first)
}

/// The caller's span, or the step or call that started a child, or else its parent's own span.
async fn span_above(engine: &Engine, task: &Task) -> Result<Option<u64>, EngineError> {
    let Some(parent) = task.parent else {
        return Ok(task.trace_parent().map(|caller| caller.span_id));
    };
    if let Some(step) = &task.step {
        return Ok(Some(span_id(parent, SpanKey::Step(step.trim_end_matches(RESOLVING)))));
    }
    let mut follower = engine.follower(parent);
    while let Some(entry) = if_readable(follower.try_next().await)?.flatten() {
        if let Record::Agent(EventKind::ToolStarted { call_id, .. }) = &entry.record
            && task.is_child_of_call(call_id)
        {
            return Ok(Some(span_id(parent, SpanKey::Call(call_id, entry.seq()))));
        }
    }
    Ok(Some(span_id(parent, SpanKey::Task)))
}
