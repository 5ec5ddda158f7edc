//! Holds a script's calls to the spec's capability and guard, and runs the host's tools, as a real backend would.

use std::sync::Arc;

use moorline_backend::{
    Action, ApprovalMode, BackendError, Capability, Clearance, EventKind, Guard, SessionSpec,
    SessionTools, ToolCall, ToolEffect, ToolOutput, Verdict,
};

use crate::resume;

#[derive(Clone)]
pub(crate) struct CallJudge {
    capability: Capability,
    approval: ApprovalMode,
    guard: Option<Arc<dyn Guard>>,
    /// The calls of these are not played from the script, but run.
    pub(crate) host_tools: Arc<SessionTools>,
}

/// The outcome of judging or running a call.
pub(crate) enum CallOutcome {
    /// The call as it is to run.
    Judged(ToolCall, Clearance),
    Ended(ToolCall, ToolOutput),
}

impl CallJudge {
    pub(crate) fn of(spec: &SessionSpec) -> Result<Self, BackendError> {
        let mut added_only = spec.clone();
        added_only.tools = None;
        Ok(Self {
            capability: spec.capability,
            approval: spec.approval,
            guard: spec.guard.clone(),
            host_tools: SessionTools::of(&added_only)?.into(),
        })
    }

    /// `None` unless the call is to an added tool or to `ask_user`.
    pub(crate) fn host_effect(&self, call: &ToolCall) -> Option<ToolEffect> {
        let offered = self.host_tools.definitions();
        offered.iter().find(|tool| tool.name == call.name).map(|tool| tool.effect)
    }

    /// The calls to an added tool or to `ask_user` that waited for a person when the spec's open turn was cut off.
    pub(crate) fn parked_in(&self, spec: &SessionSpec) -> Vec<ToolCall> {
        let mut parked: Vec<ToolCall> = Vec::new();
        let (_, resumed_turn) = resume::split(spec);
        for event in resumed_turn {
            match event {
                EventKind::ApprovalRequest { call, .. } if !parked.contains(call) => {
                    parked.push(call.clone())
                }
                EventKind::ToolStarted { call_id, .. } | EventKind::ToolResult { call_id, .. } => {
                    parked.retain(|call| call.id != *call_id)
                }
                _ => {}
            }
        }
        parked.retain(|call| self.host_effect(call).is_some());
        parked
    }

    pub(crate) async fn judge(self, mut call: ToolCall) -> CallOutcome {
        let Some(effect) = self.host_effect(&call) else {
            let clearance = self.clear_scripted(&call).await;
            return CallOutcome::Judged(call, clearance);
        };
        match self.host_tools.judge(&mut call).await {
            Ok(verdict) => {
                let clearance =
                    verdict.on(&call.action, self.approval, effect != ToolEffect::ReadOnly);
                CallOutcome::Judged(call, clearance)
            }
            Err(refusal) => CallOutcome::Ended(call, refusal),
        }
    }

    pub(crate) async fn run(self, call: ToolCall) -> CallOutcome {
        let output = self.host_tools.run(&call).await;
        CallOutcome::Ended(call, output)
    }

    /// The script says which calls ask under [`ApprovalMode::Prompt`], so only a guard adds to those.
    pub(crate) async fn clear_scripted(&self, call: &ToolCall) -> Clearance {
        let needs = match call.action {
            Action::Run { .. } => Capability::Execute,
            Action::Edit { .. } => Capability::ReadWrite,
            _ => Capability::ReadOnly,
        };
        let verdict = match &self.guard {
            _ if !needs.is_subset_of(self.capability) => {
                Verdict::Deny("This session's capability does not allow the call.".into())
            }
            Some(guard) => guard.check(call).await.verdict,
            None => Verdict::Pass,
        };
        match verdict.under(self.approval, needs != Capability::ReadOnly) {
            Clearance::Ask(None) => Clearance::Run,
            clearance => clearance,
        }
    }
}
