//! OpenTelemetry spans, as a fold over journals.
//!
//! The journal is the queue: spans are read from it in the background as the collector takes them, so a driver does no
//! more than say that it has attached, and a kill loses none.

mod collector;
mod exporter;
mod feed;
mod fold;
mod otlp;
mod requests;
mod settings;

use std::{sync::Arc, time::Duration};

use moorline_engine::{Engine, EngineError, Task};
use moorline_protocol::SpansSent;
use moorline_store::TaskId;

use self::{collector::Collector, exporter::Exporter, feed::SpanFeed};
use crate::{Environment, Moorline};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Why spans were not sent.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TraceError {
    /// No collector is set, or a variable has a value that cannot be used.
    #[error("{0}")]
    Settings(String),
    /// The collector gave no answer.
    #[error("cannot reach the collector at {origin}: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// Its scheme, host and port.
        origin: String,
        /// What went wrong.
        #[source]
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// The collector did not take all the spans.
    #[error("the collector at {origin} refused spans, with status {status}{why}")]
    #[non_exhaustive]
    Refused {
        /// Its scheme, host and port.
        origin: String,
        /// The HTTP status, which is 200 if it took some.
        status: u16,
        /// What it said, after a colon, or nothing.
        why: String,
    },
    /// A task cannot be read.
    #[error(transparent)]
    Engine(#[from] EngineError),
}

impl TraceError {
    /// Whether the same request may work later, as OTLP defines it.
    fn is_temporary(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Refused { status: 429 | 502..=504, .. })
    }
}

pub(crate) enum Traces {
    Off,
    /// The variables may be meant for another program, so tasks run all the same.
    Unusable(TraceError),
    On(Arc<Exporter>),
}

impl Traces {
    pub(crate) fn of(environment: &Environment) -> Self {
        if settings::endpoint(environment).is_err() {
            return Self::Off;
        }
        match Collector::of(environment) {
            Ok(collector) => Self::On(Arc::new(Exporter::new(collector))),
            Err(error) => {
                tracing::warn!(%error, "no spans are sent");
                Self::Unusable(error)
            }
        }
    }

    pub(crate) fn notice(&self) -> Option<String> {
        let Self::Unusable(error) = self else { return None };
        Some(format!("no spans are sent: {error}"))
    }

    /// Sends the task's spans as they come, and the last of them once the result is dropped.
    pub(crate) fn follow(&self, engine: &Engine, task: &Task) -> Option<Box<dyn Send>> {
        let Self::On(exporter) = self else { return None };
        if task.trace_parent().is_some_and(|caller| !caller.is_sampled) {
            return None;
        }
        Some(Box::new(exporter.follow(engine.clone(), task.id)?))
    }
}

impl Moorline {
    /// Gives the spans that are still on their way up to two seconds. Call it before the program ends; what is left goes
    /// with the task's next wait. With no collector it returns at once.
    pub async fn flush_traces(&self) {
        if let Traces::On(exporter) = &self.provisioner.traces
            && tokio::time::timeout(FLUSH_TIMEOUT, exporter.finish()).await.is_err()
        {
            tracing::warn!("the collector is slow, so some spans were not sent");
        }
    }

    /// Sends all the spans of a stored task and its descendants, even those that were sent before or were not sampled.
    ///
    /// # Errors
    /// If no collector is set, it cannot be reached or refuses spans, or a task cannot be read.
    pub async fn export_spans(&self, task: TaskId) -> Result<SpansSent, TraceError> {
        let (engine, collector) = (self.engine(), Collector::of(self.environment())?);
        let mut sent = SpansSent::new(task);
        for member in engine.family(task).await? {
            let mut feed = SpanFeed::open(engine, member, collector.settings.has_content).await?;
            while let Some(batch) = feed.next_batch().await? {
                collector.send(&batch).await?;
                sent.spans += batch.len();
            }
            if member == task {
                sent.trace_id = format!("{:032x}", feed.trace_id());
            }
            if !feed.cursor().is_end {
                sent.notices.push(format!(
                    "task {member} has not settled, so its own span is still to come"
                ));
            }
        }
        Ok(sent)
    }
}
