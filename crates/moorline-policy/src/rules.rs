//! A set of rules, and what it makes of a call.

use std::path::{Path, PathBuf};

use moorline_backend::{Action, ToolCall, Verdict};
use serde::{Deserialize, Serialize};

use crate::{
    Place, Rule,
    operations::{Operation, Operations},
    rule::PathBases,
};

/// Allow, ask and deny rules. Deny beats ask, which beats allow. It can be stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Rules(Vec<Entry>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    effect: Effect,
    rule: Rule,
    /// What its `/path` starts at, from the task's folder.
    project: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Effect {
    Allow,
    Ask,
    Deny,
}

impl Rules {
    /// The most rules that Moorline takes from one list in a file.
    pub const MAX_IN_A_LIST: usize = 10_000;

    /// No rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Spares such calls the approval prompt, if all that they do is allowed.
    pub fn allow(self, rule: Rule) -> Self {
        self.with(Effect::Allow, rule)
    }

    /// Has a person approve such calls.
    pub fn ask(self, rule: Rule) -> Self {
        self.with(Effect::Ask, rule)
    }

    /// Refuses such calls.
    pub fn deny(self, rule: Rule) -> Self {
        self.with(Effect::Deny, rule)
    }

    /// Adds rules that were written for `project`, which is absolute or starts at the task's folder.
    pub fn and(mut self, more: Self, project: impl AsRef<Path>) -> Self {
        let moved =
            |entry: Entry| Entry { project: project.as_ref().join(&entry.project), ..entry };
        self.0.extend(more.0.into_iter().map(moved));
        self
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The ask and deny rules.
    pub fn restrictions(&self) -> impl Iterator<Item = &Rule> {
        self.0.iter().filter(|entry| entry.effect != Effect::Allow).map(|entry| &entry.rule)
    }

    /// Whether an ask or a deny rule could catch an action of this kind.
    pub fn is_aimed_at(&self, action: &Action) -> bool {
        self.restrictions().any(|rule| rule.may_catch(action))
    }

    /// What the rules say of a call. Blocks, since it follows the links in paths.
    pub fn judge(&self, call: &ToolCall, place: &Place) -> Verdict {
        if self.is_empty() {
            return Verdict::Pass;
        }
        let operations = Operations::of(call, place);
        let find = |effect, matches: &dyn Fn(&Rule, PathBases<'_>) -> bool| {
            let mut entries = self.0.iter().filter(|entry| entry.effect == effect);
            let found = entries.find(|entry| {
                matches(
                    &entry.rule,
                    PathBases { project: &place.folder.join(&entry.project), place },
                )
            });
            found.map(|entry| &entry.rule)
        };
        let catches = |rule: &Rule, bases: PathBases<'_>| rule.catches_any(&operations, bases);
        if let Some(rule) = find(Effect::Deny, &catches) {
            return Verdict::Deny(match operations.is_too_intricate {
                true => format!(
                    "Denied: this command is too long or too deeply nested to check against the rule `{rule}`. Split it into simpler ones."
                ),
                false => format!("Denied by the rule `{rule}`."),
            });
        }
        if let Some(rule) = find(Effect::Ask, &catches) {
            return Verdict::Ask(match operations.is_too_intricate {
                true => format!(
                    "it is too long or too deeply nested to check against the rule `{rule}`"
                ),
                false => format!("the rule `{rule}` asks for it"),
            });
        }
        let is_allowed = |operation: &Operation<'_>| {
            find(Effect::Allow, &|rule, bases| rule.covers(operation, bases)).is_some()
        };
        let is_whole_allowed = is_allowed(&Operation::Call(call))
            || (!operations.is_partly_unknown && operations.main.iter().all(is_allowed));
        // A question is for a person to answer.
        if is_whole_allowed && !call.action.is_question() { Verdict::Allow } else { Verdict::Pass }
    }

    fn with(mut self, effect: Effect, rule: Rule) -> Self {
        self.0.push(Entry { effect, rule, project: PathBuf::new() });
        self
    }
}
