//! What a session's agent is doing at the moment, which decides whose the changes in its folder are.

use std::collections::{HashMap, HashSet};

use moorline_backend::{CallId, CallStage};
use moorline_checkpoint::Work;

/// How a turn's changes come to be known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Sight {
    /// Every call goes through the session.
    #[default]
    OwnTools,
    /// The agent has tools of its own, and tells of their calls.
    Told,
    /// The agent has tools of its own, and may use them at any time.
    Blind,
}

/// A call of the session's that may change files which it does not name.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Busy {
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
pub(super) struct Doing {
    /// `None` between turns.
    pub(super) sight: Option<Sight>,
    pub(super) calls: Vec<Busy>,
    /// The children that have ended, and whose work has yet to be taken over.
    pub(super) ended_children: Vec<String>,
    /// The agent's own calls and jobs.
    pub(super) told: HashMap<CallId, CallStage>,
    /// Those of its calls that change only the paths that they have named.
    pub(super) editing: HashSet<CallId>,
    /// What the timeline was last told.
    pub(super) settled: Option<Wanted>,
    pub(super) has_acted: bool,
}

#[derive(Clone, PartialEq)]
pub(super) enum Wanted {
    Work(Work),
    /// Every change is to count as the agent's, even those of other sessions.
    Everything,
}

impl Doing {
    /// What the timeline has yet to be told, if anything. `has_jobs` is about the session's terminal.
    pub(super) fn due(&self, has_jobs: bool) -> Option<Wanted> {
        let is_news = |wanted: &Wanted| {
            self.settled.as_ref() != Some(wanted) || !self.ended_children.is_empty()
        };
        self.wanted(has_jobs).filter(is_news)
    }

    /// `None` if the timeline is to be left as it is.
    fn wanted(&self, has_jobs: bool) -> Option<Wanted> {
        let (sight, is_told) = (self.sight?, |stage| self.told.values().any(|told| *told == stage));
        // Lets the property test show that it notices attribution by turn.
        #[cfg(feature = "failpoints")]
        if (!self.calls.is_empty() || self.settled == Some(Wanted::Everything))
            && fail::eval("by_turn", |_| ()).is_some()
        {
            return Some(Wanted::Everything);
        }
        let work = match self.calls.last() {
            _ if self.calls.contains(&Busy::UnknownChild) => return Some(Wanted::Everything),
            _ if sight == Sight::Blind || self.calls.contains(&Busy::Tool) => Work::Tool,
            _ if self.calls.contains(&Busy::Command) || is_told(CallStage::Running) => {
                Work::Command
            }
            _ if !self.editing.is_empty() => return None,
            Some(Busy::Child(child)) => Work::Child(child.clone()),
            _ if has_jobs || is_told(CallStage::Background) => Work::Background,
            _ if sight == Sight::Told => Work::Unannounced,
            _ => Work::Nothing,
        };
        Some(Wanted::Work(work))
    }
}
