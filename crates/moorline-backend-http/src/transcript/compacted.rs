//! What a compaction stores in its event, and how it cuts long results.

use moorline_backend::{EventKind, ToolOutput, Usage};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Totals;
use crate::clip::clip;
use crate::gauge::IMAGE_WEIGHT;

const FORMAT: u32 = 1;
const SHORTENED_NOTE: &str = "[This result was too large for your context, so its middle was left \
    out. The same call would be cut again: ask for a smaller part.]\n";

/// The stored state of a compaction event.
#[derive(Deserialize, Serialize)]
pub(crate) struct Compacted {
    pub(crate) format: u32,
    /// How many of the latest entries stay.
    pub(crate) keep: usize,
    /// The weight that each result of the latest step is cut to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) result_limit: Option<usize>,
    /// What the summary took, and any reply that was thrown away before it.
    pub(crate) usage: Usage,
    pub(crate) cost_usd: Option<f64>,
    /// In a shortened history, what the dropped events added up to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) totals: Option<Totals>,
}

impl Compacted {
    pub(crate) fn keeping(keep: usize) -> Self {
        let usage = Usage::default();
        Self { format: FORMAT, keep, result_limit: None, usage, cost_usd: None, totals: None }
    }

    pub(crate) fn into_event(self, summary: String) -> EventKind {
        EventKind::compaction(summary, Some(json!(self)))
    }

    pub(crate) fn read(state: &Value) -> Option<Self> {
        let compacted = Self::deserialize(state)
            .inspect_err(|error| tracing::debug!(%error, "a compaction is another backend's"));
        compacted.ok().filter(|compacted| compacted.format == FORMAT)
    }
}

pub(crate) fn result_weight(output: &ToolOutput) -> usize {
    output.text.len() + output.images.len() * IMAGE_WEIGHT
}

/// Cuts a result to a weight of about `limit`, and tells the model why.
pub(super) fn shorten_result(output: &mut ToolOutput, limit: usize) {
    if result_weight(output) > limit {
        output.images.truncate(limit / 2 / IMAGE_WEIGHT);
        let text = output.text.strip_prefix(SHORTENED_NOTE).unwrap_or(&output.text);
        let kept = clip(text, limit - output.images.len() * IMAGE_WEIGHT);
        output.text = format!("{SHORTENED_NOTE}{kept}");
    }
}
