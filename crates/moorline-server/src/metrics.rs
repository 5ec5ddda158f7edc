//! The server's metrics. Label sets are closed, and every series is present from the start.

use moorline_backend::EventKind;
use moorline_engine::{Record, Runner};
use parking_lot::Mutex;
use prometheus::{
    IntCounter, IntCounterVec, IntGauge, Opts, Registry,
    core::{Collector, Desc},
    proto::MetricFamily,
};

/// What is counted from the journals.
#[derive(Clone)]
pub(crate) struct Metrics {
    settled: IntCounterVec,
    pauses: IntCounter,
    turns: IntCounterVec,
    tokens: IntCounterVec,
    retries: IntCounter,
}

const TOKEN_KINDS: [&str; 4] = ["input", "output", "cache_read", "cache_write"];

impl Metrics {
    pub(crate) fn register(registry: &Registry) -> prometheus::Result<Self> {
        fn add<C: Collector + Clone + 'static>(
            registry: &Registry,
            metric: C,
        ) -> prometheus::Result<C> {
            registry.register(Box::new(metric.clone())).map(|()| metric)
        }
        let counter = |name, help| add(registry, IntCounter::new(name, help)?);
        let labelled = |name, help, label, values: &[&str]| {
            let counters = IntCounterVec::new(Opts::new(name, help), &[label])?;
            for value in values {
                counters.with_label_values(&[value]).reset();
            }
            add(registry, counters)
        };
        Ok(Self {
            settled: labelled(
                "moorline_tasks_total",
                "Tasks that ended here.",
                "state",
                &["succeeded", "failed", "cancelled"],
            )?,
            pauses: counter("moorline_task_pauses_total", "Attaches that ended in a pause.")?,
            turns: labelled(
                "moorline_turns_total",
                "Turns that ended here.",
                "outcome",
                &["answered", "failed"],
            )?,
            tokens: labelled(
                "moorline_tokens_total",
                "Tokens of the tasks that ended here.",
                "kind",
                &TOKEN_KINDS,
            )?,
            retries: counter(
                "moorline_provider_retries_total",
                "Model requests that were made again.",
            )?,
        })
    }

    pub(crate) fn count(&self, record: &Record) {
        match record {
            Record::Agent(EventKind::Retry { .. }) => self.retries.inc(),
            Record::Agent(EventKind::Result(result)) if result.trouble.is_none() => {
                self.turns
                    .with_label_values(&[if result.is_error { "failed" } else { "answered" }])
                    .inc();
            }
            Record::Paused(_) => self.pauses.inc(),
            Record::Completed(settlement) => {
                self.settled.with_label_values(&[settlement.state.to_string()]).inc();
                let usage = settlement.usage;
                let counts = [
                    usage.input_tokens,
                    usage.output_tokens,
                    usage.cache_read_tokens,
                    usage.cache_write_tokens,
                ];
                for (kind, count) in TOKEN_KINDS.into_iter().zip(counts) {
                    self.tokens.with_label_values(&[kind]).inc_by(count);
                }
            }
            _ => {}
        }
    }
}

/// The runner's own figures, read at each scrape.
pub(crate) struct RunnerMetrics {
    runner: Runner,
    unsettled: IntGauge,
    running: IntGauge,
    refused: IntCounter,
    sweep_errors: IntCounter,
    /// Two scrapes at once would each add the same difference to a counter.
    scraping: Mutex<()>,
}

impl RunnerMetrics {
    pub(crate) fn register(registry: &Registry, runner: Runner) -> prometheus::Result<()> {
        registry.register(Box::new(Self {
            runner,
            unsettled: IntGauge::new(
                "moorline_tasks_unsettled",
                "Tasks that this server is running, queueing or retrying.",
            )?,
            running: IntGauge::new(
                "moorline_tasks_running",
                "Tasks that hold one of this server's places.",
            )?,
            refused: IntCounter::new(
                "moorline_tasks_refused_total",
                "Tasks refused because the queue was full.",
            )?,
            sweep_errors: IntCounter::new(
                "moorline_sweep_errors_total",
                "Failed searches for abandoned tasks.",
            )?,
            scraping: Mutex::default(),
        }))
    }

    fn parts(&self) -> [&dyn Collector; 4] {
        [&self.unsettled, &self.running, &self.refused, &self.sweep_errors]
    }
}

impl Collector for RunnerMetrics {
    fn desc(&self) -> Vec<&Desc> {
        self.parts().into_iter().flat_map(Collector::desc).collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let _scraping = self.scraping.lock();
        let stats = self.runner.stats();
        self.unsettled.set(stats.unsettled as i64);
        self.running.set(stats.running as i64);
        self.refused.inc_by(stats.refused - self.refused.get());
        self.sweep_errors.inc_by(stats.adoption_errors - self.sweep_errors.get());
        self.parts().into_iter().flat_map(Collector::collect).collect()
    }
}
