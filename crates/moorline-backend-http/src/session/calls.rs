//! Running the calls of one reply.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use moorline_backend::{
    Admission, Approval, ApprovalMode, EventKind, ToolCall, ToolDefinition, ToolEffect, ToolOutput,
    ToolProvider, async_trait,
};
use serde_json::Value;

use super::turn::Agent;
use crate::transcript::Progress;

const MAX_PARALLEL_CALLS: usize = 16;

/// Stands in when the host offers nothing.
#[derive(Default)]
pub(super) struct NoTools(Arc<[ToolDefinition]>);

#[async_trait]
impl ToolProvider for NoTools {
    fn tools(&self) -> Arc<[ToolDefinition]> {
        Arc::clone(&self.0)
    }

    async fn call(&self, call: &ToolCall) -> ToolOutput {
        unknown_tool(call, &[])
    }
}

enum Verdict {
    Run,
    Ask,
    Refuse(ToolOutput),
}

fn decide(mode: ApprovalMode, effect: ToolEffect, admission: Admission) -> Verdict {
    let deny = |why: String| Verdict::Refuse(ToolOutput::denied(why));
    match (admission, mode) {
        (Admission::Refuse(output), _) => Verdict::Refuse(output),
        (Admission::Ask { .. }, ApprovalMode::Prompt) => Verdict::Ask,
        (Admission::Ask { reason }, _) => deny(format!(
            "This call was denied: it needs approval, and nobody can be asked. {reason}"
        )),
        (Admission::Allow, _) if effect == ToolEffect::ReadOnly => Verdict::Run,
        (Admission::Allow, ApprovalMode::Always) => Verdict::Run,
        (Admission::Allow, ApprovalMode::Prompt) => Verdict::Ask,
        (Admission::Allow, ApprovalMode::Never) => deny(
            "This call was denied: calls with effects are not approved in this session.".into(),
        ),
        _ => deny("This call was denied by a guard.".into()),
    }
}

fn unknown_tool(call: &ToolCall, offered: &[ToolDefinition]) -> ToolOutput {
    let names: Vec<_> = offered.iter().map(|tool| tool.name.as_str()).collect();
    let names = if names.is_empty() { "none".into() } else { names.join(", ") };
    ToolOutput::error(format!("Error: unknown tool `{}`. The tools are: {names}.", call.name))
}

fn bad_arguments(call: &ToolCall) -> ToolOutput {
    let problem = match call.arguments.as_str().map(serde_json::from_str::<Value>) {
        Some(Err(error)) => format!("not valid JSON ({error})"),
        _ => "not a JSON object".into(),
    };
    ToolOutput::error(format!(
        "Error: the arguments of `{}` are {problem}, so it was not run. Call it again with one JSON object.",
        call.name
    ))
}

impl Agent {
    /// Gives every open call a result. Neighbouring read-only calls run together, all others alone
    /// and in order.
    pub(super) async fn run_open_calls(&mut self) {
        let calls = self.transcript.open_calls();
        if calls.is_empty() {
            return;
        }
        let offered = self.tools.tools();
        let mut batch = Vec::new();
        for (call, progress) in calls {
            let effect = offered.iter().find(|tool| tool.name == call.name).map(|tool| tool.effect);
            let alone = self.spec.sequential_tools || effect != Some(ToolEffect::ReadOnly);
            if alone {
                self.run_together(std::mem::take(&mut batch)).await;
            }
            let cleared = match (progress, effect) {
                (Progress::Started { repeatable: false }, _) => Err(ToolOutput::interrupted()),
                (_, None) => Err(unknown_tool(&call, &offered)),
                // It passed its guards before the crash.
                (Progress::Started { .. }, _) => Ok(()),
                _ if !call.arguments.is_object() => Err(bad_arguments(&call)),
                (_, Some(effect)) => self.clear(&call, effect).await,
            };
            if let Err(refusal) = cleared {
                self.finish_call(call, refusal).await;
                continue;
            }
            let repeatable = matches!(effect, Some(ToolEffect::ReadOnly | ToolEffect::Idempotent));
            self.record(EventKind::tool_started(call.id.clone(), repeatable)).await;
            batch.push(call);
            if alone {
                self.run_together(std::mem::take(&mut batch)).await;
            }
        }
        self.run_together(batch).await;
    }

    /// Asks the guards, and a person if need be.
    async fn clear(&mut self, call: &ToolCall, effect: ToolEffect) -> Result<(), ToolOutput> {
        match decide(self.spec.approval, effect, self.tools.admit(call).await) {
            Verdict::Run => return Ok(()),
            Verdict::Refuse(output) => return Err(output),
            Verdict::Ask => self.control.expect_approval(&call.id),
        }
        self.record(EventKind::approval_request(call.clone())).await;
        match self.control.approval().await {
            Approval::Allow => Ok(()),
            Approval::Deny { reason } if !reason.trim().is_empty() => {
                Err(ToolOutput::denied(reason))
            }
            _ => Err(ToolOutput::denied("The user denied this call.")),
        }
    }

    async fn run_together(&mut self, calls: Vec<ToolCall>) {
        let tools = Arc::clone(&self.tools);
        let run = move |call: ToolCall| {
            let tools = Arc::clone(&tools);
            async move { (tools.call(&call).await, call) }
        };
        let mut running = stream::iter(calls).map(run).buffered(MAX_PARALLEL_CALLS);
        while let Some((output, call)) = running.next().await {
            self.finish_call(call, output).await;
        }
    }

    async fn finish_call(&mut self, call: ToolCall, mut output: ToolOutput) {
        self.exchange.redactor.text(&mut output.text);
        self.record(EventKind::ToolResult { call_id: call.id, output }).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_whole_approval_table() {
        let ask = Admission::Ask { reason: "why".into() };
        let refuse = Admission::Refuse(ToolOutput::denied("no"));
        // The verdicts under `Always`, `Prompt` and `Never`.
        let table = [
            (Admission::Allow, ToolEffect::ReadOnly, ["run", "run", "run"]),
            (Admission::Allow, ToolEffect::Idempotent, ["run", "ask", "deny"]),
            (Admission::Allow, ToolEffect::Mutating, ["run", "ask", "deny"]),
            (ask.clone(), ToolEffect::ReadOnly, ["deny", "ask", "deny"]),
            (ask, ToolEffect::Mutating, ["deny", "ask", "deny"]),
            (refuse.clone(), ToolEffect::ReadOnly, ["deny"; 3]),
            (refuse, ToolEffect::Mutating, ["deny"; 3]),
        ];
        for (admission, effect, expected) in table {
            let modes = [ApprovalMode::Always, ApprovalMode::Prompt, ApprovalMode::Never];
            let verdicts = modes.map(|mode| match decide(mode, effect, admission.clone()) {
                Verdict::Run => "run",
                Verdict::Ask => "ask",
                Verdict::Refuse(_) => "deny",
            });
            assert_eq!(verdicts, expected, "{admission:?} {effect:?}");
        }
    }
}
