//! Applies the session's rules and hooks, to the calls of its own tools and to those of an agent's.

use std::sync::Arc;

use moorline_backend::{Action, Guard, Ruling, ToolCall, ToolOutput, Verdict, async_trait};
use moorline_hooks::{Decision, HookEvent, HookInput, as_own_call};
use moorline_policy::Rules;
use serde_json::Value;

use super::Session;
use crate::{
    Denial,
    blocking::blocking,
    tools::{Selection, ToolError},
};

/// How many of the hooks' remarks for the model may wait for an agent's next result.
const MAX_WAITING_NOTES: usize = 64;

/// What the rules and the hooks make of a call that they do not deny.
pub(super) struct GuardOutcome {
    pub(super) verdict: Verdict,
    /// What a hook wants it to run with instead. The rules have yet to see that.
    pub(super) arguments: Option<Value>,
    /// For the model.
    pub(super) context: Vec<String>,
}

impl Session {
    /// Its rules and hooks, for an [agent that has tools of its own](crate::SessionOptions::for_agent). `None` if it has
    /// neither. The session's own tools follow them without this.
    pub fn guard(&self) -> Option<Arc<dyn Guard>> {
        let has_any = !self.rules().is_empty()
            || self.has_tool_hooks()
            || self.state.settings.all_hooks().handles(HookEvent::BeforeTool)
            || self.guard_fault().is_some();
        has_any.then(|| Arc::new(SessionGuard { session: self.clone() }) as _)
    }

    /// The rules that it follows.
    pub fn rules(&self) -> &Rules {
        &self.state.settings.rules
    }

    /// Why one of its guards cannot work, such as a file that does not parse. It then denies every call.
    pub fn guard_fault(&self) -> Option<String> {
        let settings = &self.state.settings;
        if let Some(why) = settings.hooks.lost_guards().next() {
            return Some(why.into());
        }
        if let Some(why) = settings.lost_rules.first() {
            return Some(why.clone());
        }
        match *settings.tools {
            // The caller's tools may have any name, so no matcher counts as misspelt.
            Selection::Own(_) => None,
            _ => settings.hooks.misspelt_guards().next(),
        }
    }

    fn has_tool_hooks(&self) -> bool {
        [HookEvent::BeforeTool, HookEvent::AfterTool]
            .into_iter()
            .any(|event| self.hooks().handles(event))
    }

    /// Applies the rules, and then the hooks, which see the call as one of `tool` with `arguments`.
    pub(super) async fn apply_guards(
        &self,
        call: &ToolCall,
        tool: &str,
        arguments: &Value,
    ) -> Result<GuardOutcome, ToolError> {
        if let Some(fault) = self.guard_fault() {
            return Err(ToolError::Denied(
                Denial::Hook,
                format!("No call runs until a guard is mended: {fault}"),
            ));
        }
        let by_rules = self.apply_rules(call).await?;
        let input = || HookInput::before_tool(call.id.as_str(), tool, arguments.clone());
        let outcome = self.state.hooks.run(HookEvent::BeforeTool, input).await;
        self.state.turns.lock().note_stop(outcome.stop);
        let by_hooks = match outcome.decision {
            Decision::Deny(reason) => {
                return Err(ToolError::Denied(Denial::Hook, format!("Denied by {reason}")));
            }
            Decision::Ask(reason) => Verdict::Doubt(reason),
            _ if outcome.approves => Verdict::Allow,
            _ => Verdict::Pass,
        };
        let verdict = if outcome.arguments.is_some() { by_hooks } else { by_rules.and(by_hooks) };
        Ok(GuardOutcome { verdict, arguments: outcome.arguments, context: outcome.context })
    }

    pub(super) async fn apply_rules(&self, call: &ToolCall) -> Result<Verdict, ToolError> {
        if self.rules().is_empty() {
            return Ok(Verdict::Pass);
        }
        let rules = Arc::clone(&self.state.settings.rules);
        let place = self.state.tool_context.paths.place_for_rules();
        // The rules' paths start at the root, and the action's at the session's folder.
        let mut call = call.clone();
        if let Action::Edit { paths, .. }
        | Action::Read { paths, .. }
        | Action::Search { paths, .. } = &mut call.action
        {
            for path in paths {
                *path = self.folder().join(&path).to_string_lossy().into();
            }
        }
        match blocking(move || rules.judge(&call, &place))
            .await
            .map_err(|error| error.to_string())?
        {
            Verdict::Deny(reason) => Err(ToolError::Denied(Denial::Rule, reason)),
            verdict => Ok(verdict),
        }
    }

    /// Runs the hooks that follow a call, and returns what they say for the model.
    pub(super) async fn hooks_after(
        &self,
        call: &ToolCall,
        output: &ToolOutput,
        has_effects: bool,
    ) -> Vec<String> {
        let _hooks = self.watch_hooks(HookEvent::AfterTool, has_effects).await;
        let ToolCall { id, name, arguments, .. } = call;
        let input = || {
            HookInput::after_tool(
                id.as_str(),
                name,
                arguments.clone(),
                &output.text,
                output.is_error,
            )
        };
        let mut outcome = self.state.hooks.run(HookEvent::AfterTool, input).await;
        self.state.turns.lock().note_stop(outcome.stop);
        if let Decision::Deny(feedback) = outcome.decision {
            outcome.context.push(format!("Feedback from {feedback}"));
        }
        outcome.context
    }
}

/// Judges the calls of tools that are not the session's own.
pub(super) struct SessionGuard {
    pub(super) session: Session,
}

impl SessionGuard {
    pub(super) async fn judge(&self, call: &ToolCall) -> Result<Ruling, ToolError> {
        let (session, (tool, arguments)) = (&self.session, as_own_call(call));
        let GuardOutcome { verdict, arguments: changed, mut context } =
            session.apply_guards(call, &tool, &arguments).await?;
        let mut ruling = Ruling::from(verdict);
        if let Some(changed) = changed {
            let mut rewritten = call.clone();
            if let (Action::Run { folder, .. }, Some(command)) =
                (&call.action, changed["command"].as_str())
            {
                rewritten.action = Action::run_in(command, folder.clone());
            }
            ruling.verdict = ruling.verdict.and(session.apply_rules(&rewritten).await?);
            if changed != arguments {
                context.push(format!("A hook changed this call's arguments to {changed}"));
                rewritten.arguments = changed;
                ruling.rewritten = Some(rewritten);
            }
        }
        let notes = &mut session.state.calls.lock().waiting_notes;
        notes.extend(context);
        notes.truncate(MAX_WAITING_NOTES);
        Ok(ruling)
    }

    /// Turns a refusal into a denial, and records it.
    pub(super) async fn conclude(
        &self,
        call: &ToolCall,
        judged: Result<Ruling, ToolError>,
    ) -> Ruling {
        let ruling = judged
            .unwrap_or_else(|error| Verdict::Deny(self.session.fail(call, error).text).into());
        self.session.state.recorder.flush().await;
        ruling
    }

    /// Runs the hooks that follow a call, and returns all that hooks have said for the model.
    pub(super) async fn notes_after(&self, call: &ToolCall, output: &ToolOutput) -> Vec<String> {
        let (session, (tool, arguments)) = (&self.session, as_own_call(call));
        let has_effects = !matches!(call.action, Action::Read { .. } | Action::Search { .. });
        let mut output = output.clone();
        session.state.shared.setup.secrets.redact(&mut output.text);
        let mut notes = std::mem::take(&mut session.state.calls.lock().waiting_notes);
        notes.extend(
            session
                .hooks_after(&ToolCall::new(call.id.clone(), tool, arguments), &output, has_effects)
                .await,
        );
        session.state.checkpointer.catch_up().await;
        notes
    }

    /// Whether the call is to one of the session's tools, and so goes through the guards when it runs.
    fn is_of_own_tool(&self, call: &ToolCall) -> bool {
        self.session.state.toolset().offers(&call.name)
    }
}

#[async_trait]
impl Guard for SessionGuard {
    async fn check(&self, call: &ToolCall) -> Ruling {
        if self.is_of_own_tool(call) {
            return Ruling::default();
        }
        self.conclude(call, self.judge(call).await).await
    }

    fn is_aimed_at(&self, kind: &Action) -> bool {
        self.session.rules().is_aimed_at(kind) || self.session.hooks().is_aimed_at(kind)
    }

    fn follows_up(&self) -> bool {
        self.session.has_tool_hooks()
    }

    async fn follow_up(&self, call: &ToolCall, output: &ToolOutput) -> Vec<String> {
        if self.is_of_own_tool(call) {
            return Vec::new();
        }
        self.notes_after(call, output).await
    }
}
