//! Prometheus metrics for snapshots, turns and rewinds.

use std::time::Instant;

use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry};

use crate::error::{CheckpointError, Result};

/// The part of a folder's state that a metric is about.
#[derive(Clone, Copy)]
pub(crate) enum Domain {
    Files,
    Hunks,
    Git,
}

const DOMAINS: [&str; 3] = ["files", "hunks", "git"];
const BUCKETS: [f64; 9] = [0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 30.0];

/// Prometheus metrics for checkpoints and rewinds. Any number of stores may share one set.
#[derive(Clone, Debug)]
pub struct CheckpointMetrics {
    captures: IntCounterVec,
    capture_seconds: HistogramVec,
    finalizes: IntCounterVec,
    restores: IntCounterVec,
}

impl CheckpointMetrics {
    /// Adds the metrics to `registry`, with every series present at zero.
    ///
    /// # Errors
    /// If `registry` already has metrics of these names.
    pub fn register(registry: &Registry) -> prometheus::Result<Self> {
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("moorline_checkpoint");
        let counter = |opts, labels: [&str; 2], firsts: &[&str], seconds: &[&str]| {
            let counter = IntCounterVec::new(opts, &labels)?;
            for first in firsts {
                for second in seconds {
                    counter.get_metric_with_label_values(&[first, second])?;
                }
            }
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let seconds = HistogramOpts::from(opts("capture_seconds", "Time that a capture took."));
        let capture_seconds = HistogramVec::new(seconds.buckets(BUCKETS.into()), &["domain"])?;
        for domain in DOMAINS {
            capture_seconds.get_metric_with_label_values(&[domain])?;
        }
        registry.register(Box::new(capture_seconds.clone()))?;
        Ok(Self {
            capture_seconds,
            captures: counter(
                opts("captures_total", "Captures of a folder's state."),
                ["domain", "outcome"],
                &DOMAINS,
                &["ok", "too_large", "failed"],
            )?,
            finalizes: counter(
                opts("finalizes_total", "Ends of turns."),
                ["turn", "outcome"],
                &["completed", "incomplete"],
                &["recorded", "unchanged", "failed"],
            )?,
            restores: counter(
                opts("restores_total", "Rewinds and undos."),
                ["domain", "result"],
                &DOMAINS,
                &["restored", "unchanged", "conflict", "failed"],
            )?,
        })
    }
}

/// Counts into the metrics, if the store was given any.
#[derive(Clone, Debug, Default)]
pub(crate) struct Meter(pub(crate) Option<CheckpointMetrics>);

impl Meter {
    pub(crate) fn capture<T>(&self, domain: Domain, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        let result = work();
        if let Some(metrics) = &self.0 {
            let domain = DOMAINS[domain as usize];
            let outcome = match &result {
                Ok(_) => "ok",
                Err(CheckpointError::TooLarge { .. }) => "too_large",
                Err(_) => "failed",
            };
            metrics.captures.with_label_values(&[domain, outcome]).inc();
            let seconds = started.elapsed().as_secs_f64();
            metrics.capture_seconds.with_label_values(&[domain]).observe(seconds);
        }
        result
    }

    pub(crate) fn finalized(&self, completed: bool, outcome: &'static str) {
        if let Some(metrics) = &self.0 {
            let turn = if completed { "completed" } else { "incomplete" };
            metrics.finalizes.with_label_values(&[turn, outcome]).inc();
        }
    }

    pub(crate) fn restored(&self, domain: Domain, result: &'static str) {
        tracing::debug!(domain = DOMAINS[domain as usize], result, "a rewind has ended");
        if let Some(metrics) = &self.0 {
            metrics.restores.with_label_values(&[DOMAINS[domain as usize], result]).inc();
        }
    }
}
