//! Which calls may run.

use moorline_backend::{ApprovalMode, Capability};

/// What one of an agent's own tools does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// Reads, searches or plans.
    Read,
    /// Changes files.
    Edit,
    /// Runs a command.
    Execute,
    /// Anything else, such as a tool of an MCP server.
    Unknown,
}

/// What becomes of a call that asks for permission.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It runs.
    Allow,
    /// The engine is asked.
    Ask,
    /// It is refused, for this reason.
    Deny(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub(crate) capability: Capability,
    pub(crate) approval: ApprovalMode,
    pub(crate) shell: bool,
}

impl Policy {
    pub(crate) fn verdict(self, effect: Effect) -> Verdict {
        let needs = match effect {
            Effect::Read => return Verdict::Allow,
            Effect::Execute if !self.shell => return Verdict::Deny("The shell is turned off."),
            Effect::Execute => Capability::Execute,
            Effect::Edit => Capability::ReadWrite,
            Effect::Unknown => Capability::All,
        };
        if !needs.is_subset_of(self.capability) {
            return Verdict::Deny("This session's capability does not allow the call.");
        }
        match self.approval {
            ApprovalMode::Always => Verdict::Allow,
            ApprovalMode::Prompt => Verdict::Ask,
            ApprovalMode::Never => Verdict::Deny("Calls with effects are denied in this session."),
        }
    }
}

#[test]
fn the_whole_table() {
    use {ApprovalMode::*, Capability::*};
    let row = |approval, shell| {
        let cell = |capability| {
            let policy = Policy { capability, approval, shell };
            let effects = [Effect::Read, Effect::Edit, Effect::Execute, Effect::Unknown];
            String::from_iter(effects.map(|effect| match policy.verdict(effect) {
                Verdict::Allow => 'y',
                Verdict::Ask => '?',
                Verdict::Deny(_) => '-',
            }))
        };
        [ReadOnly, ReadWrite, Execute, All].map(cell).join(" ")
    };
    assert_eq!(row(Always, true), "y--- yy-- y-y- yyyy");
    assert_eq!(row(Always, false), "y--- yy-- y--- yy-y");
    assert_eq!(row(Prompt, true), "y--- y?-- y-?- y???");
    assert_eq!(row(Prompt, false), "y--- y?-- y--- y?-?");
    assert_eq!([row(Never, true), row(Never, false)], ["y--- y--- y--- y---"; 2]);
}
