//! The steps that are recorded, and which of them the code has come to in this attach.
//!
//! A step is found by its name, so branches may run in any order. Within one scope, though, a new step must not begin
//! while a recorded one is still to come: that is how a renamed step shows, before it could repeat its effect.

use std::collections::{BTreeMap, HashMap};

use moorline_engine::{Entry, Record, StepStart};
use moorline_store::TaskId;
use serde_json::Value;

use crate::name::{is_within, scope_of};

/// What is remembered of each step stays in memory while the flow runs.
const MAX_STEPS: usize = 1_000_000;

#[derive(Default)]
pub(crate) struct Replay {
    /// Those that the code has not come to.
    recorded: HashMap<String, Recorded>,
    /// Those that it has, each with its child while that is still wanted.
    reached: HashMap<String, Option<TaskId>>,
    /// By scope, how many are [`Expect::Next`].
    due: HashMap<String, usize>,
    /// The step that each record belongs to, by the record's number.
    by_seq: BTreeMap<u64, String>,
}

pub(crate) struct Recorded {
    pub(crate) start: StepStart,
    pub(crate) started_ms: u64,
    start_seq: u64,
    /// The number of the record, and the result.
    pub(crate) end: Option<(u64, Value)>,
    has_failed: bool,
    expect: Expect,
}

/// Whether the code has to come to a recorded step.
#[derive(Clone, Copy, PartialEq)]
enum Expect {
    Next,
    /// Before any new step of its scope, but the flow may also leave that scope out.
    IfScopeIsEntered,
    No,
}

impl Replay {
    pub(crate) fn apply(&mut self, entry: Entry) {
        let (seq, started_ms) = (entry.seq(), entry.at_ms);
        match entry.record {
            Record::StepStarted(start) => {
                *self.due.entry(scope_of(&start.step).into()).or_default() += 1;
                self.by_seq.insert(seq, start.step.clone());
                let (end, has_failed, expect) = (None, false, Expect::Next);
                let step = Recorded { start, started_ms, start_seq: seq, end, has_failed, expect };
                self.recorded.insert(step.start.step.clone(), step);
            }
            Record::StepEnded(end) => {
                if let Some(step) = self.recorded.get_mut(&end.step) {
                    (step.end, step.has_failed) = (Some((seq, end.result)), end.error.is_some());
                    self.by_seq.insert(seq, end.step);
                }
            }
            _ => {}
        }
    }

    /// Notes that the code has come to a step, and gives its record. The error says how the code is wrong.
    pub(crate) fn reach(&mut self, asked: &StepStart) -> Result<Option<Recorded>, String> {
        let name = &asked.step;
        if self.reached.len() >= MAX_STEPS {
            return Err(format!("a flow can have at most {MAX_STEPS} steps"));
        }
        if self.reached.insert(name.clone(), asked.task).is_some() {
            return Err(format!(
                "the step name `{name}` is used twice; give each step its own, or use `Flow::scope` in a loop"
            ));
        }
        let Some(step) = self.recorded.remove(name) else { return Ok(None) };
        if step.expect != Expect::No {
            count_down(&mut self.due, name);
        }
        if step.start.digest != asked.digest {
            let (before, now) = (&step.start.does, &asked.does);
            let difference = match before == now {
                true => format!("it differs further on, or in its options: {now}"),
                false => format!("\n  recorded: {before}\n  now:      {now}"),
            };
            return Err(no_longer_matches(&format!("the step `{name}` has changed: {difference}")));
        }
        if let Some((end_seq, _)) = step.end {
            self.finish(name);
            if step.has_failed {
                self.excuse_those_beside(name, step.start_seq, end_seq);
            }
        }
        Ok(Some(step))
    }

    /// A failure that is replayed comes at once, so `try_join!` may drop the other branches before they have begun.
    fn excuse_those_beside(&mut self, failed: &str, start_seq: u64, end_seq: u64) {
        for name in self.by_seq.range(start_seq..end_seq).map(|(_, name)| name) {
            let Some(step) = self.recorded.get_mut(name).filter(|step| step.expect != Expect::No)
            else {
                continue;
            };
            step.expect = Expect::IfScopeIsEntered;
            if scope_of(name) == scope_of(failed) {
                step.expect = Expect::No;
                count_down(&mut self.due, name);
            }
        }
    }

    pub(crate) fn finish(&mut self, step: &str) {
        if let Some(child) = self.reached.get_mut(step) {
            *child = None;
        }
    }

    /// Gives up the steps within `scope`, and returns the children that were still at work for them.
    pub(crate) fn abandon(&mut self, scope: &str) -> Vec<TaskId> {
        let reached = self.reached.iter_mut().filter(|(name, _)| is_within(name, scope));
        let mut children = Vec::from_iter(reached.filter_map(|(_, child)| child.take()));
        for (name, step) in self.recorded.iter_mut().filter(|(name, _)| is_within(name, scope)) {
            children.extend(step.start.task.filter(|_| step.end.is_none()));
            if std::mem::replace(&mut step.expect, Expect::No) != Expect::No {
                count_down(&mut self.due, name);
            }
        }
        children
    }

    pub(crate) fn has_due(&self, scope: &str) -> bool {
        self.due.get(scope).is_some_and(|&count| count > 0)
    }

    /// Says that the new step `name` has come where the record has another.
    pub(crate) fn out_of_turn(&self, name: &str) -> String {
        let is_due = |step: &&Recorded| {
            step.expect != Expect::No && scope_of(&step.start.step) == scope_of(name)
        };
        let due = self.recorded.values().filter(is_due).min_by_key(|step| step.start_seq);
        let due = due.map_or("", |step| &step.start.step);
        no_longer_matches(&format!(
            "it asks for a new step `{name}` where the record has `{due}` (branches that run side by side and wait for other things than steps each need a `Flow::scope`)"
        ))
    }

    /// For code that has come to its end: an error if it has left out a recorded step.
    pub(crate) fn require_all_reached(&self) -> Result<(), String> {
        let missed = self.recorded.values().filter(|step| step.expect == Expect::Next);
        match missed.min_by_key(|step| step.start_seq) {
            Some(step) => Err(no_longer_matches(&format!(
                "it has ended without the recorded step `{}`",
                step.start.step
            ))),
            None => Ok(()),
        }
    }
}

fn count_down(due: &mut HashMap<String, usize>, step: &str) {
    if let Some(count) = due.get_mut(scope_of(step)) {
        *count = count.saturating_sub(1);
    }
}

pub(crate) fn no_longer_matches(how: &str) -> String {
    format!(
        "the flow's code no longer matches its record: {how}\nPut the code back to go on, or run it under another name to start afresh."
    )
}
