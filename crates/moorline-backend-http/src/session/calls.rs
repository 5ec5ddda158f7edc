//! Running the calls of one reply.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{FutureExt, StreamExt, stream};
use moorline_backend::{
    Approval, Clearance, EventKind, Secrets, ToolCall, ToolDefinition, ToolEffect, ToolOutput,
    TurnResult,
};
use serde_json::Value;

use super::state::ToolLoop;
use crate::reply::{Block, ModelReply, Part, Stop};
use crate::transcript::{CallProgress, Entry};

const MAX_PARALLEL_READS: usize = 16;
const MAX_PARALLEL_CHILDREN: usize = 8;
/// From this many failures of the same calls on, the model is warned with each.
const FAILURES_TO_WARN: u32 = 3;
const FAILURES_TO_STOP: u32 = 8;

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

/// Why something about its reply forbids running this call, if it does.
fn refusal_by_reply(call: &ToolCall, reply: &ModelReply) -> Option<ToolOutput> {
    // Servers may close the JSON of a cut call, so that it reads as whole with its end missing.
    let is_last = |block: &Block| matches!(&block.part, Part::Call(c) if c.id == call.id);
    match reply.stop {
        Stop::OutOfTokens if reply.blocks.last().is_some_and(is_last) => {
            Some(ToolOutput::error(format!(
                "Error: this call to `{}` was too long: your reply reached the output limit and was \
                 cut off, so the call was not run. The same call would be cut again. Do the work in \
                 several smaller calls, such as a short file first and additions to it afterwards.",
                call.name
            )))
        }
        Stop::Refused => Some(ToolOutput::error("This call was not run: its reply was refused.")),
        // The provider has dropped a call, and the others may count on it.
        Stop::MalformedCall => Some(ToolOutput::error(
            "This call was not run, because another call in the same reply was malformed. Make them all again.",
        )),
        _ if reply.has_masked_call && call.arguments.to_string().contains(Secrets::MASK) => {
            Some(ToolOutput::error(
                "Error: this call was not run, because its arguments held the provider's key, which is never stored \
                 or given to a tool. Do the work without that text, or tell the user.",
            ))
        }
        _ => None,
    }
}

/// Which of its neighbours a call runs at the same time as.
#[derive(Clone, Copy, Default, PartialEq)]
enum BatchKind {
    #[default]
    Alone,
    Reads,
    Children,
}

/// Calls that have been recorded as started, and are to run together.
#[derive(Default)]
struct Batch {
    batch_kind: BatchKind,
    calls: Vec<ToolCall>,
}

impl ToolLoop {
    /// The end of a turn whose model has gone on making the same failing calls, though warned.
    pub(super) fn result_if_stuck(&self) -> Option<TurnResult> {
        let Entry::Step(reply, outputs) = self.transcript.entries().last()? else { return None };
        let failures = self.transcript.totals.turn.failures_of(reply);
        let (call, output) = reply.calls().zip(outputs).find(|(_, output)| output.is_error)?;
        (failures >= FAILURES_TO_STOP).then(|| {
            let cause = output.text.lines().next().unwrap_or_default();
            TurnResult::error(format!(
                "the model was stopped after repeating the same failing call to `{}` {failures} \
                 times: {cause:.300}",
                call.name
            ))
        })
    }

    /// Gives every open call a result. Neighbouring read-only calls run together, and so do
    /// children that cannot get in each other's way. All others run alone and in order.
    pub(super) async fn run_open_calls(&mut self) {
        let calls = self.transcript.open_calls();
        if calls.is_empty() {
            return;
        }
        let offered = self.tools.definitions();
        let mut batch = Batch::default();
        for (mut call, progress) in calls {
            let effect = offered.iter().find(|tool| tool.name == call.name).map(|tool| tool.effect);
            let batch_kind = self.batch_kind_of(&call, effect);
            if batch_kind != batch.batch_kind {
                self.run_together(std::mem::take(&mut batch)).await;
            }
            let refusal_by_reply =
                self.transcript.open_reply().and_then(|reply| refusal_by_reply(&call, reply));
            let cleared = match (progress, effect) {
                (CallProgress::Started { repeatable: false }, _) => Err(ToolOutput::interrupted()),
                _ if let Some(refusal) = refusal_by_reply => Err(refusal),
                (_, None) => Err(unknown_tool(&call, &offered)),
                // It passed its guards before the crash.
                (CallProgress::Started { .. }, _) => Ok(()),
                _ if !call.arguments.is_object() => Err(bad_arguments(&call)),
                (_, Some(effect)) => self.get_clearance(&mut call, effect).await,
            };
            if let Err(refusal) = cleared {
                self.finish_call(call, refusal).await;
                continue;
            }
            let repeatable = matches!(effect, Some(ToolEffect::ReadOnly | ToolEffect::Idempotent));
            self.record(EventKind::tool_started(call.id.clone(), repeatable)).await;
            // A guard may have rewritten it.
            let batch_kind = self.batch_kind_of(&call, effect);
            if batch_kind != batch.batch_kind {
                self.run_together(std::mem::take(&mut batch)).await;
            }
            batch.batch_kind = batch_kind;
            batch.calls.push(call);
            if batch_kind == BatchKind::Alone {
                self.run_together(std::mem::take(&mut batch)).await;
            }
        }
        self.run_together(batch).await;
    }

    fn batch_kind_of(&self, call: &ToolCall, effect: Option<ToolEffect>) -> BatchKind {
        match effect {
            _ if self.spec.sequential_tools => BatchKind::Alone,
            Some(ToolEffect::ReadOnly) => BatchKind::Reads,
            Some(ToolEffect::Idempotent) if self.tools.runs_side_by_side(call) => {
                BatchKind::Children
            }
            _ => BatchKind::Alone,
        }
    }

    /// Asks the guards, and a person if need be, and changes `call` if a guard rewrites it. The error is the result of
    /// a call that is not to run. A question always ends that way, with its answer as the result.
    async fn get_clearance(
        &mut self,
        call: &mut ToolCall,
        effect: ToolEffect,
    ) -> Result<(), ToolOutput> {
        let verdict = self.tools.judge(call).await?;
        let has_effects = effect != ToolEffect::ReadOnly;
        let reason = match verdict.on(&call.action, self.spec.approval, has_effects) {
            Clearance::Run => return Ok(()),
            Clearance::Deny(reason) => return Err(ToolOutput::denied(reason)),
            Clearance::Ask(reason) => reason,
        };
        self.control.expect_approval(&call.id);
        self.record(EventKind::approval_request_for(call.clone(), reason)).await;
        match self.control.approval().await {
            answer if call.action.is_question() => Err(ToolOutput::of_answer(&answer)),
            Approval::Allow => Ok(()),
            Approval::Deny { reason } if !reason.trim().is_empty() => {
                Err(ToolOutput::denied(reason))
            }
            _ => Err(ToolOutput::denied("The user denied this call.")),
        }
    }

    async fn run_together(&mut self, Batch { batch_kind, calls }: Batch) {
        let tools = Arc::clone(&self.tools);
        let run = move |call: ToolCall| {
            let tools = Arc::clone(&tools);
            async move { (tools.run(&call).await, call) }
        };
        if batch_kind == BatchKind::Children {
            // A slow child must not keep the next from starting, and none may stand still while a result is stored.
            let numbered =
                calls.into_iter().enumerate().map(|(at, call)| run(call).map(move |ran| (at, ran)));
            let running = stream::iter(numbered).buffer_unordered(MAX_PARALLEL_CHILDREN);
            for (output, call) in running.collect::<BTreeMap<_, _>>().await.into_values() {
                self.finish_call(call, output).await;
            }
            return;
        }
        let mut running = stream::iter(calls).map(run).buffered(MAX_PARALLEL_READS);
        while let Some((output, call)) = running.next().await {
            self.finish_call(call, output).await;
        }
    }

    async fn finish_call(&mut self, call: ToolCall, mut output: ToolOutput) {
        self.exchange.redactor.secrets.redact(&mut output.text);
        let tally = &self.transcript.totals.turn;
        let failures = 1 + self.transcript.open_reply().map_or(0, |reply| tally.failures_of(reply));
        if output.is_error && !output.interrupted && failures >= FAILURES_TO_WARN {
            output.text.push_str(&format!(
                "\n\nWarning: you have now made this same call {failures} times, and it has failed \
                 each time. Do something else, or tell the user what is in the way. At \
                 {FAILURES_TO_STOP} repeats the task is stopped."
            ));
        }
        self.record(EventKind::ToolResult { call_id: call.id, output }).await;
    }
}
