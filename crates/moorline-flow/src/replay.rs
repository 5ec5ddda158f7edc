//! The steps that are recorded, and which of them the code has come to in this attach.
//!
//! A step is found by its name. Where the code leaves the record, nothing recorded may be left
//! there: that is how a renamed step or scope shows, before it could repeat its effect.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use moorline_engine::{Entry, Record, StepStart};
use moorline_store::TaskId;
use serde_json::Value;

use crate::name::{is_within, own_name, scope_of};

/// What is remembered of each step stays in memory while the flow runs.
const MAX_STEPS: usize = 1_000_000;

#[derive(Default)]
pub(crate) struct Replay {
    /// Those that the code has not come to.
    recorded: HashMap<String, Recorded>,
    /// Those that it has, each with its child while that is still wanted.
    reached: HashMap<String, Option<TaskId>>,
    /// The steps that it must still come to, by the number of their first record.
    due: BTreeMap<u64, String>,
    /// For each recorded scope, the steps and scopes directly in it that the code has not come to.
    unvisited: HashMap<String, BTreeSet<String>>,
    /// The recorded scopes that are items of an `each`.
    items: Vec<String>,
    /// Set once a step has been waited for in vain.
    pub(crate) is_out_of_order: bool,
}

pub(crate) struct Recorded {
    pub(crate) start: StepStart,
    pub(crate) started_ms: u64,
    start_seq: u64,
    /// The number of the record, and the result.
    pub(crate) end: Option<(u64, Value)>,
}

impl Replay {
    pub(crate) fn apply(&mut self, entry: Entry) {
        let (seq, started_ms) = (entry.seq(), entry.at_ms);
        match entry.record {
            Record::StepStarted(start) => {
                let mut name = start.step.as_str();
                while !name.is_empty()
                    && self.unvisited.entry(scope_of(name).into()).or_default().insert(name.into())
                {
                    name = scope_of(name);
                }
                self.due.insert(seq, start.step.clone());
                self.recorded.insert(
                    start.step.clone(),
                    Recorded { start, started_ms, start_seq: seq, end: None },
                );
            }
            Record::StepEnded(end) => {
                if let Some(step) = self.recorded.get_mut(&end.step) {
                    step.end = Some((seq, end.result));
                }
            }
            _ => {}
        }
    }

    /// Notes that the code has come to a scope or a step.
    pub(crate) fn visit(&mut self, name: &str) {
        if let Some(names) = self.unvisited.get_mut(scope_of(name)) {
            names.remove(name);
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
        self.visit(name);
        self.due.remove(&step.start_seq);
        if step.start.digest != asked.digest {
            let (before, now) = (&step.start.does, &asked.does);
            let difference = match before == now {
                true => {
                    format!("it differs further on, or in its options, such as its check: {now}")
                }
                false => format!("\n  recorded: {before}\n  now:      {now}"),
            };
            return Err(no_longer_matches(&format!("the step `{name}` has changed: {difference}")));
        }
        if step.end.is_some() {
            self.finish(name);
        }
        Ok(Some(step))
    }

    /// The number of the first record that the replay has yet to come to.
    pub(crate) fn waits_at(&self) -> Option<u64> {
        self.due.keys().next().copied().filter(|_| !self.is_out_of_order)
    }

    pub(crate) fn finish(&mut self, step: &str) {
        if let Some(child) = self.reached.get_mut(step) {
            *child = None;
        }
    }

    /// Gives up the steps that have lost a race, and returns the children that were still at work for them.
    pub(crate) fn abandon(&mut self, has_lost: impl Fn(&str) -> bool) -> Vec<TaskId> {
        let reached = self.reached.iter_mut().filter(|(name, _)| has_lost(name));
        let mut children = Vec::from_iter(reached.filter_map(|(_, child)| child.take()));
        for (_, step) in self.recorded.extract_if(|name, _| has_lost(name)) {
            children.extend(step.start.task.filter(|_| step.end.is_none()));
            self.due.remove(&step.start_seq);
        }
        children
    }

    /// For a step that is not recorded: an error if the record has something else where its name leaves the record.
    pub(crate) fn require_room_for(&self, step: &StepStart) -> Result<(), String> {
        let mut new = step.step.as_str();
        while !scope_of(new).is_empty() && !self.unvisited.contains_key(scope_of(new)) {
            new = scope_of(new);
        }
        let renamed = self.unvisited.get(scope_of(new)).and_then(BTreeSet::first);
        match renamed.or_else(|| self.moved_to(step)) {
            Some(recorded) => {
                Err(no_longer_matches(&format!("it has `{new}` where the record has `{recorded}`")))
            }
            None => Ok(()),
        }
    }

    /// A recorded step that the code has passed over, and that differs from this one only in its scope.
    fn moved_to(&self, new: &StepStart) -> Option<&String> {
        self.due.values().find(|old| {
            own_name(old) == own_name(&new.step)
                && self.recorded.get(*old).is_some_and(|it| it.start.digest == new.digest)
                // An item that waits for its turn has the same steps as any other.
                && !self.items.iter().any(|item| is_within(old, item) && !is_within(&new.step, item))
        })
    }

    /// Notes that a scope is that of an item of [`Flow::each`](crate::Flow::each).
    pub(crate) fn note_item(&mut self, scope: &str) {
        if self.unvisited.contains_key(scope) {
            self.items.push(scope.into());
        }
    }

    /// For code that has come to its end: an error if it has left out a recorded step.
    pub(crate) fn require_all_reached(&self, error: Option<&String>) -> Result<(), String> {
        let Some(step) = self.due.values().next() else { return Ok(()) };
        let error = error.map(|error| format!(", with the error: {error}")).unwrap_or_default();
        Err(no_longer_matches(&format!("it has ended without the recorded step `{step}`{error}")))
    }
}

pub(crate) fn no_longer_matches(how: &str) -> String {
    format!(
        "the flow's code no longer matches its record: {how}\nPut the code back to go on, or run it under another key to start afresh."
    )
}
