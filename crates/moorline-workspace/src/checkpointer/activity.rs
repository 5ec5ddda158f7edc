//! Tracks what a session's agent is doing at the moment, which decides whose the changes in its folder are.

use std::collections::{HashMap, HashSet};

use moorline_backend::{CallId, CallStage};
use moorline_checkpoint::Work;

/// How the session learns of the agent's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum CallVisibility {
    /// Every call goes through the session.
    #[default]
    OwnTools,
    /// The agent has tools of its own, and tells of their calls.
    Reported,
    /// The agent has tools of its own, and may use them at any time.
    Unreported,
}

/// A call of the session's that may change files which it does not name.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum CallKind {
    /// A shell command or a hook.
    Command,
    /// A tool of an MCP server or of the caller's.
    Tool,
    /// A child with this session in the same store.
    Child(String),
    /// A child of which nothing is known.
    UnknownChild,
}

#[derive(Default)]
pub(super) struct AgentActivity {
    /// `None` between turns.
    pub(super) visibility: Option<CallVisibility>,
    pub(super) calls: Vec<CallKind>,
    /// The children that have ended, and whose work has yet to be taken over.
    pub(super) ended_children: Vec<String>,
    /// The agent's own calls and jobs.
    pub(super) agent_calls: HashMap<CallId, CallStage>,
    /// Those of its calls that change only the paths that they have named.
    pub(super) editing: HashSet<CallId>,
    /// What the timeline was last told.
    pub(super) last_told: Option<Attribution>,
    pub(super) has_acted: bool,
}

/// Which changes the timeline should count as the agent's.
#[derive(Clone, PartialEq)]
pub(super) enum Attribution {
    Work(Work),
    /// Every change is to count as the agent's, even those of other sessions.
    Everything,
}

impl AgentActivity {
    /// What the timeline has yet to be told, if anything. `has_jobs` is about the session's terminal.
    pub(super) fn due(&self, has_jobs: bool) -> Option<Attribution> {
        let is_news = |wanted: &Attribution| {
            self.last_told.as_ref() != Some(wanted) || !self.ended_children.is_empty()
        };
        self.wanted(has_jobs).filter(is_news)
    }

    /// `None` if the timeline is to be left as it is.
    fn wanted(&self, has_jobs: bool) -> Option<Attribution> {
        let (visibility, is_told) =
            (self.visibility?, |stage| self.agent_calls.values().any(|known| *known == stage));
        // Lets the property test show that it notices attribution by turn.
        #[cfg(feature = "failpoints")]
        if (!self.calls.is_empty() || self.last_told == Some(Attribution::Everything))
            && fail::eval("by_turn", |_| ()).is_some()
        {
            return Some(Attribution::Everything);
        }
        let work = match self.calls.last() {
            _ if self.calls.contains(&CallKind::UnknownChild) => {
                return Some(Attribution::Everything);
            }
            _ if visibility == CallVisibility::Unreported
                || self.calls.contains(&CallKind::Tool) =>
            {
                Work::Tool
            }
            _ if self.calls.contains(&CallKind::Command) || is_told(CallStage::Running) => {
                Work::Command
            }
            _ if !self.editing.is_empty() => return None,
            Some(CallKind::Child(child)) => Work::Child(child.clone()),
            _ if has_jobs || is_told(CallStage::Background) => Work::Background,
            _ if visibility == CallVisibility::Reported => Work::Unannounced,
            _ => Work::Nothing,
        };
        Some(Attribution::Work(work))
    }
}
