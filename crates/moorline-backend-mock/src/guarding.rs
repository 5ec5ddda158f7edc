//! Holds a script's calls to the spec's capability and guard, as a real backend would.

use std::sync::Arc;

use moorline_backend::{
    Action, ApprovalMode, Capability, Clearance, Guard, SessionSpec, ToolCall, Verdict,
};

#[derive(Clone)]
pub(crate) struct Gate {
    capability: Capability,
    approval: ApprovalMode,
    guard: Option<Arc<dyn Guard>>,
}

impl Gate {
    pub(crate) fn of(spec: &SessionSpec) -> Self {
        Self { capability: spec.capability, approval: spec.approval, guard: spec.guard.clone() }
    }

    /// The script says which calls ask under [`ApprovalMode::Prompt`], so only a guard adds to those.
    pub(crate) async fn clear(self, call: ToolCall) -> Clearance {
        let needs = match call.action {
            Action::Run { .. } => Capability::Execute,
            Action::Edit { .. } => Capability::ReadWrite,
            _ => Capability::ReadOnly,
        };
        let verdict = match &self.guard {
            _ if !needs.is_subset_of(self.capability) => {
                Verdict::Deny("This session's capability does not allow the call.".into())
            }
            Some(guard) => guard.check(&call).await.verdict,
            None => Verdict::Pass,
        };
        match verdict.under(self.approval, needs != Capability::ReadOnly) {
            Clearance::Ask(None) => Clearance::Run,
            clearance => clearance,
        }
    }
}
