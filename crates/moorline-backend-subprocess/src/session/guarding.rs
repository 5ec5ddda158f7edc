//! Puts an agent's calls to the spec's guard.

use std::sync::Arc;

use moorline_backend::{Action, BackendError, Clearance, Ruling, ToolCall, ToolOutput, Verdict};
use serde_json::Value;

use super::driver::Driver;
use crate::{
    dialect::{self, Effect},
    policy::Policy,
    sequencer::{DriverAction, EndedCall},
};

impl Driver {
    /// `None` if the session was aborted meanwhile.
    async fn check(&mut self, call: &ToolCall) -> Option<Ruling> {
        match &self.spec.guard {
            Some(guard) => self.control.unless_aborted(guard.check(call)).await,
            None => Some(Ruling::default()),
        }
    }

    pub(super) async fn judge(
        &mut self,
        mut call: ToolCall,
        mut ticket: Value,
    ) -> Option<DriverAction> {
        let Ruling { mut verdict, rewritten, .. } = self.check(&call).await?;
        let protocol = &mut self.agent.as_mut()?.protocol;
        match (&call.action, &rewritten) {
            (_, None) => {}
            (Action::Run { .. }, Some(new))
                if let Action::Run { command, .. } = &new.action
                    && new.action != call.action
                    && call.arguments.is_object()
                    && protocol.rewrite(&mut ticket, command) =>
            {
                call.arguments["command"] = command.as_str().into();
                call.action = new.action.clone();
            }
            (_, Some(new)) => {
                let reason = format!(
                    "A guard allows this call only in another form, which you must write yourself: {}",
                    new.arguments
                );
                verdict = verdict.and(Verdict::Deny(reason));
            }
        }
        self.sequencer.rule(call, verdict, ticket)
    }

    /// What the guard has to say of a call that has run.
    pub(super) async fn follow_up(&mut self, call: &ToolCall, output: &ToolOutput) -> Vec<String> {
        let Some(guard) = self.spec.guard.as_ref().filter(|guard| guard.follows_up()) else {
            return Vec::new();
        };
        let guard = Arc::clone(guard);
        // The call's end comes first, so that what a hook changes is not taken for a late part of it.
        self.hand_over().await;
        self.control.unless_aborted(guard.follow_up(call, output)).await.unwrap_or_default()
    }

    /// Fails if the agent has run a call without asking, and it would not have been let through.
    pub(super) async fn review(&mut self, ended: EndedCall) -> Result<(), BackendError> {
        let EndedCall { call, output, effect, has_run: true, has_asked } = ended else {
            return Ok(());
        };
        if !has_asked && let Some(why) = self.objection_to(&call, effect).await {
            let (agent, ToolCall { id, name, .. }) = (self.backend.dialect.name(), &call);
            return Err(BackendError::Invalid(format!(
                "{agent} ran call {id} ({name}) without asking, and it should have been held back: {why}"
            )));
        }
        let follows_up = self.spec.guard.as_ref().is_some_and(|guard| guard.follows_up());
        if follows_up && self.agent.as_ref().is_some_and(|agent| !agent.protocol.reports_runs()) {
            let notes = self.follow_up(&call, &output).await;
            if let Some(turn) = &mut self.sequencer.turn {
                turn.notices.extend(notes);
            }
        }
        Ok(())
    }

    async fn objection_to(&mut self, call: &ToolCall, effect: Effect) -> Option<String> {
        let Ruling { verdict, rewritten, .. } = self.check(call).await?;
        // Agents run commands that they know to be harmless without asking, so only an edit counts as having effects
        // here.
        let is_edit = effect == Effect::Edit;
        if is_edit
            && let dialect::Verdict::Deny(why) =
                Policy::of(&self.backend, &self.spec).verdict(effect)
        {
            return Some(why.into());
        }
        match verdict.under(self.spec.approval, is_edit) {
            Clearance::Run => rewritten.map(|_| "a guard would have changed it".into()),
            Clearance::Ask(why) => Some(why.unwrap_or("it needed approval".into())),
            Clearance::Deny(why) => Some(why),
        }
    }
}
