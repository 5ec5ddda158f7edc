//! Prometheus metrics for sessions, calls and denials.

use moorline_checkpoint::CheckpointMetrics;
use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry, core::Collector};

use crate::{CallOutcome, Denial, tools};

const OUTCOMES: [&str; 3] = ["ok", "error", "cancelled"];
const GUARDS: [&str; 5] = ["capability", "confinement", "hook", "rule", "egress"];

/// The workspace's Prometheus metrics. Any number of handles may share one set.
#[derive(Clone, Debug)]
pub struct WorkspaceMetrics {
    pub(crate) sessions: IntGauge,
    pub(crate) toolset_swaps: IntCounter,
    pub(crate) orphaned_terminals: IntCounter,
    checkpoints: CheckpointMetrics,
    calls: IntCounterVec,
    denials: IntCounterVec,
}

impl WorkspaceMetrics {
    /// Adds the metrics to `registry`, with every series present at zero.
    ///
    /// # Errors
    /// If `registry` already has metrics of these names, or those of checkpoints.
    pub fn register(registry: &Registry) -> prometheus::Result<Self> {
        fn add<M: Collector + Clone + 'static>(to: &Registry, metric: M) -> prometheus::Result<M> {
            to.register(Box::new(metric.clone())).map(|()| metric)
        }
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("moorline_workspace");
        let sessions = opts("sessions", "Live sessions.");
        let swaps = opts("toolset_swaps_total", "Sessions' tools rebuilt after an MCP change.");
        let orphans =
            opts("orphaned_terminals_total", "Swaps that lost a terminal; a bug if not 0.");
        let calls = opts("tool_calls_total", "Tool calls that ran.");
        let denials = opts("denials_total", "Calls and connections that a guard stopped.");
        let metrics = Self {
            sessions: add(registry, IntGauge::with_opts(sessions)?)?,
            toolset_swaps: add(registry, IntCounter::with_opts(swaps)?)?,
            orphaned_terminals: add(registry, IntCounter::with_opts(orphans)?)?,
            checkpoints: CheckpointMetrics::register(registry)?,
            calls: add(registry, IntCounterVec::new(calls, &["tool", "outcome"])?)?,
            denials: add(registry, IntCounterVec::new(denials, &["guard"])?)?,
        };
        for tool in tools::builtin_names().chain(["mcp", "other"]) {
            for outcome in OUTCOMES {
                metrics.calls.get_metric_with_label_values(&[tool, outcome])?;
            }
        }
        for guard in GUARDS {
            metrics.denials.get_metric_with_label_values(&[guard])?;
        }
        Ok(metrics)
    }

    /// The part to give to a [store of your own](crate::WorkspaceOptions::checkpoints).
    pub fn checkpoints(&self) -> CheckpointMetrics {
        self.checkpoints.clone()
    }

    pub(crate) fn count_call(&self, tool: &str, outcome: CallOutcome) {
        let rest = if tool.starts_with(tools::MCP_PREFIX) { "mcp" } else { "other" };
        let tool = tools::builtin_names().find(|&name| name == tool).unwrap_or(rest);
        let outcome = match outcome {
            CallOutcome::Ok => "ok",
            CallOutcome::Error => "error",
            CallOutcome::Cancelled => "cancelled",
        };
        self.calls.with_label_values(&[tool, outcome]).inc();
    }

    pub(crate) fn count_denial(&self, by: Denial) {
        let guard = match by {
            Denial::Capability => "capability",
            Denial::Confinement => "confinement",
            Denial::Hook => "hook",
            Denial::Rule => "rule",
        };
        self.denials.with_label_values(&[guard]).inc();
    }

    pub(crate) fn count_denied_egress(&self) {
        self.denials.with_label_values(&["egress"]).inc();
    }
}
