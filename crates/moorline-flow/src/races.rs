//! Which branch of a race a step is in, and what that means for a pause.

use std::collections::{HashMap, HashSet};

use moorline_engine::{Pause, PauseCode};

use crate::{
    name::{is_within, scope_of},
    step::AttachState,
};

tokio::task_local! {
    /// The scopes of the branches that the running code is in, from the outermost race on.
    pub(crate) static BRANCHES: Vec<String>;
}

/// The branches of the races that are running, by their scopes.
#[derive(Default)]
pub(crate) struct Races {
    branches: HashMap<String, Branch>,
}

#[derive(Default)]
struct Branch {
    /// Its steps that are named elsewhere, as are those of an agent from outside the race.
    outside_steps: HashSet<String>,
    /// Whether the record says that another branch has won.
    has_lost: bool,
}

impl Races {
    pub(crate) fn enter(&mut self, branch: &str, has_lost: bool) {
        self.branches.insert(branch.into(), Branch { has_lost, ..Branch::default() });
    }

    /// Gives a test for the steps that were in the branch.
    pub(crate) fn leave<'a>(&mut self, branch: &'a str) -> impl Fn(&str) -> bool + use<'a> {
        let outside_steps = self.branches.remove(branch).unwrap_or_default().outside_steps;
        move |step| is_within(step, branch) || outside_steps.contains(step)
    }

    /// Notes a step that the running code has come to, and says whether that is in a branch which has lost.
    pub(crate) fn note_step(&mut self, step: &str) -> bool {
        for scope in BRANCHES.try_with(Vec::clone).unwrap_or_default() {
            if let Some(branch) = self.branches.get_mut(&scope).filter(|_| !is_within(step, &scope))
            {
                branch.outside_steps.insert(step.into());
            }
        }
        self.branches.iter().any(|(scope, branch)| branch.has_lost && self.has(scope, step))
    }

    fn has(&self, branch: &str, step: &str) -> bool {
        is_within(step, branch)
            || self.branches.get(branch).is_some_and(|it| it.outside_steps.contains(step))
    }
}

impl AttachState {
    /// What the flow is to pause for. A pause in a branch of a race does not count while a rival may still win.
    pub(crate) fn pause_in_force(&self) -> Option<&Pause> {
        let binds = |(step, pause): &&(String, Pause)| {
            pause.code == PauseCode::Program || !self.has_rival(step, None)
        };
        self.pauses.iter().find(binds).map(|(_, pause)| pause)
    }

    /// Whether `step` is in a race that another branch may still win. With `within`, only the races inside that branch
    /// count.
    fn has_rival(&self, step: &str, within: Option<&str>) -> bool {
        let branches = || self.races.branches.keys();
        branches()
            .filter(|own| {
                within.is_none_or(|outer| is_within(own, outer)) && self.races.has(own, step)
            })
            .any(|own| {
                branches().any(|rival| {
                    rival != own && scope_of(rival) == scope_of(own) && self.may_win(rival)
                })
            })
    }

    fn may_win(&self, branch: &str) -> bool {
        let mut paused = self.pauses.iter().filter(|(step, _)| self.races.has(branch, step));
        self.open.iter().any(|step| self.races.has(branch, step))
            && paused.all(|(step, _)| self.has_rival(step, Some(branch)))
    }
}
