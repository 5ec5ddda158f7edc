//! What one turn has spent, and how often it has gone wrong.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use moorline_backend::{ToolOutput, Usage};
use serde::{Deserialize, Serialize};

use crate::reply::{Correction, ModelReply, Stop};

const MAX_REMEMBERED_STEPS: usize = 64;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct TurnTally {
    pub(crate) usage: Usage,
    pub(crate) cost_usd: Option<f64>,
    pub(crate) replies: u32,
    pub(crate) empty_replies_in_a_row: u32,
    pub(crate) schema_corrections: u32,
    /// How often each step has failed since something new last worked, by its fingerprint.
    failures: BTreeMap<String, u32>,
}

impl TurnTally {
    pub(crate) fn spend(&mut self, usage: Usage, cost_usd: Option<f64>) {
        self.usage += usage;
        self.cost_usd = cost_usd.map(|cost| cost + self.cost_usd.unwrap_or(0.0)).or(self.cost_usd);
    }

    /// The user may have mended whatever made a call fail.
    pub(super) fn note_message(&mut self) {
        self.failures.clear();
    }

    pub(super) fn note_step(&mut self, reply: &ModelReply, outputs: &[ToolOutput]) {
        self.empty_replies_in_a_row = match reply.correction {
            Some(Correction::Empty(_)) => self.empty_replies_in_a_row + 1,
            _ => 0,
        };
        self.schema_corrections +=
            u32::from(matches!(reply.correction, Some(Correction::Schema(_))));
        if outputs.is_empty() {
            return;
        }
        // A new step in which something worked is progress, such as an edit between two runs of a failing test, so the
        // counts start again. Repeating the same successful read is not.
        let step = fingerprint(reply);
        let something_worked = outputs.iter().any(|output| !output.is_error);
        if !self.failures.contains_key(&step)
            && (something_worked || self.failures.len() == MAX_REMEMBERED_STEPS)
        {
            self.failures.clear();
        }
        // A call that a crash has cut off is no failure of the model's.
        *self.failures.entry(step).or_default() +=
            u32::from(outputs.iter().any(|output| output.is_error && !output.interrupted));
    }

    /// How often the calls of this reply have been made before, and failed, with no progress since.
    pub(crate) fn failures_of(&self, reply: &ModelReply) -> u32 {
        self.failures.get(&fingerprint(reply)).copied().unwrap_or(0)
    }
}

/// Another Rust release may hash differently, which only starts the count again.
fn fingerprint(reply: &ModelReply) -> String {
    let mut hasher = DefaultHasher::new();
    for call in reply.calls() {
        call.name.hash(&mut hasher);
        // A call that is cut off each time fails the same way, wherever the cut falls.
        if reply.stop != Stop::OutOfTokens {
            call.arguments.hash(&mut hasher);
        }
    }
    format!("{:x}", hasher.finish())
}

#[test]
fn calls_that_crashes_cut_off_do_not_count_as_the_model_failing() {
    let (mut tally, reply) = (TurnTally::default(), ModelReply::default());
    tally.note_step(&reply, &[ToolOutput::interrupted()]);
    assert_eq!(tally.failures_of(&reply), 0);
    tally.note_step(&reply, &[ToolOutput::error("no such file")]);
    assert_eq!(tally.failures_of(&reply), 1);
}
