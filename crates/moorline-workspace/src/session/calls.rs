//! The way of a call: guards, then the tool, then the hooks that follow it.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use moorline_backend::{
    Admission, CallId, ToolCall, ToolDefinition, ToolOutput, ToolProvider, async_trait,
};
use moorline_hooks::{Decision, HookEvent, HookInput};
use moorline_process::Capture;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::Session;
use crate::{
    CallOutcome, Denial, WorkspaceEventKind,
    tools::{self, Selection, ToolError},
};

const MAX_ADMITTED: usize = 256;
/// Above what the built-in tools allow themselves, so this cuts only MCP results and the like.
const MAX_OUTPUT: usize = 160 * 1024;

#[derive(Default)]
pub(super) struct Calls {
    running: BTreeMap<u64, (CallId, CancellationToken)>,
    next: u64,
    admitted: VecDeque<Admitted>,
}

/// A call that has passed the guards, with what the hooks added.
struct Admitted {
    call: ToolCall,
    arguments: Option<Value>,
    context: Vec<String>,
}

impl Calls {
    pub(super) fn running(&self) -> usize {
        self.running.len()
    }

    pub(super) fn cancel(&self, wanted: impl Fn(&CallId) -> bool) -> usize {
        let calls = self.running.values().filter(|(id, _)| wanted(id));
        calls.map(|(_, token)| token.cancel()).fold(0, |count, ()| count + 1)
    }

    pub(super) fn end_turn(&mut self) {
        self.cancel(|_| true);
        self.admitted.clear();
    }

    fn take_admitted(&mut self, call: &ToolCall) -> Option<Admitted> {
        self.admitted.remove(self.admitted.iter().position(|admitted| admitted.call == *call)?)
    }
}

#[async_trait]
impl ToolProvider for Session {
    fn tools(&self) -> Arc<[ToolDefinition]> {
        self.0.toolset.lock().definitions(&self.0.settings)
    }

    async fn admit(&self, call: &ToolCall) -> Admission {
        let judged = self.cancellable(call, self.judge(call)).await;
        let (admitted, ask) = match judged.unwrap_or_else(|| Err(self.cancelled())) {
            Ok(judged) => judged,
            Err(output) => return Admission::Refuse(self.fit(output)),
        };
        let mut calls = self.0.calls.lock();
        calls.take_admitted(call);
        if calls.admitted.len() == MAX_ADMITTED {
            calls.admitted.pop_front();
        }
        calls.admitted.push_back(admitted);
        ask.map_or(Admission::Allow, |reason| Admission::Ask { reason })
    }

    async fn call(&self, call: &ToolCall) -> ToolOutput {
        let output = self.cancellable(call, async {
            let admitted = self.0.calls.lock().take_admitted(call);
            match admitted {
                Some(admitted) => self.run(admitted).await,
                None => match self.judge(call).await {
                    Ok((admitted, None)) => self.run(admitted).await,
                    Ok((_, Some(ask))) => self.fail(call, ToolError::Denied(Denial::Hook, ask)),
                    Err(output) => output,
                },
            }
        });
        self.fit(output.await.unwrap_or_else(|| self.cancelled()))
    }
}

impl Session {
    /// Runs the guards. A call that passes may come with a reason to ask a person first.
    async fn judge(&self, call: &ToolCall) -> Result<(Admitted, Option<String>), ToolOutput> {
        tools::check(self, call).map_err(|error| self.fail(call, error))?;
        let input = || HookInput::before_tool(call.id.as_str(), &call.name, call.arguments.clone());
        let outcome = self.run_hooks(HookEvent::BeforeTool, input).await;
        let mut ask = match outcome.decision {
            Decision::Deny(reason) => {
                return Err(
                    self.fail(call, ToolError::Denied(Denial::Hook, format!("Denied by {reason}")))
                );
            }
            Decision::Ask(reason) => Some(reason),
            _ => None,
        };
        if let Selection::Own(tools) = &self.0.settings.tools {
            match tools.admit(call).await {
                Admission::Refuse(output) => return Err(output),
                Admission::Ask { reason } => ask = Some(reason),
                _ => {}
            }
        }
        Ok((
            Admitted { call: call.clone(), arguments: outcome.arguments, context: outcome.context },
            ask,
        ))
    }

    async fn run(&self, Admitted { mut call, arguments, mut context }: Admitted) -> ToolOutput {
        if let Some(arguments) = arguments {
            context.push(format!("A hook changed this call's arguments to {arguments}"));
            call.arguments = arguments;
        }
        if let Err(refusal) = self.checkpoint_before(&call).await {
            return ToolOutput::error(refusal);
        }
        let mut span = Span::start(self, &call);
        let mut output =
            tools::run(self, &call).await.unwrap_or_else(|error| self.fail(&call, error));
        span.outcome = if output.is_error { CallOutcome::Error } else { CallOutcome::Ok };
        drop(span);

        self.0.shared.secrets.redact(&mut output.text);
        if !output.denied {
            let ToolCall { id, name, arguments, .. } = call;
            let input = || {
                HookInput::after_tool(id.as_str(), &name, arguments, &output.text, output.is_error)
            };
            let outcome = self.run_hooks(HookEvent::AfterTool, input).await;
            context.extend(outcome.context);
            if let Decision::Deny(feedback) = outcome.decision {
                context.push(format!("Feedback from {feedback}"));
            }
        }
        for text in context {
            output.text.extend(["\n\n", &text]);
        }
        output
    }

    fn fail(&self, call: &ToolCall, error: ToolError) -> ToolOutput {
        match error {
            ToolError::Failed(text) => ToolOutput::error(text),
            ToolError::Denied(by, text) => {
                self.0.shared.count(|metrics| metrics.count_denial(by));
                self.0.recorder.record(WorkspaceEventKind::ToolDenied {
                    call: call.id.clone(),
                    tool: call.name.clone(),
                    by,
                });
                ToolOutput::denied(text)
            }
        }
    }

    /// Makes an output safe to journal and to send to a model.
    fn fit(&self, mut output: ToolOutput) -> ToolOutput {
        self.0.shared.secrets.redact(&mut output.text);
        if output.text.len() > MAX_OUTPUT {
            let mut capture = Capture::new(MAX_OUTPUT);
            capture.push(output.text.as_bytes());
            output.text = capture.text();
        }
        output
    }

    fn cancelled(&self) -> ToolOutput {
        let why = if self.0.ending.is_cancelled() {
            "its session has ended"
        } else {
            "it may have taken effect"
        };
        let mut output = ToolOutput::error(format!("This call was cancelled; {why}."));
        output.interrupted = true;
        output
    }

    /// Counts `work` as a running call, and drops it when that call is cancelled.
    async fn cancellable<T>(&self, call: &ToolCall, work: impl Future<Output = T>) -> Option<T> {
        struct Registered<'a>(&'a Session, u64);

        impl Drop for Registered<'_> {
            fn drop(&mut self) {
                self.0.0.calls.lock().running.remove(&self.1);
            }
        }

        let token = self.0.ending.child_token();
        let _registered = {
            let mut calls = self.0.calls.lock();
            calls.next += 1;
            let key = calls.next;
            calls.running.insert(key, (call.id.clone(), token.clone()));
            Registered(self, key)
        };
        tokio::select! {
            biased;
            () = token.cancelled() => None,
            result = work => Some(result),
        }
    }
}

/// Records a call's start, and its end even when its future is dropped.
struct Span<'a> {
    session: &'a Session,
    call: &'a ToolCall,
    outcome: CallOutcome,
}

impl<'a> Span<'a> {
    fn start(session: &'a Session, call: &'a ToolCall) -> Self {
        session.0.recorder.record(WorkspaceEventKind::ToolStarted {
            call: call.id.clone(),
            tool: call.name.clone(),
        });
        Self { session, call, outcome: CallOutcome::Cancelled }
    }
}

impl Drop for Span<'_> {
    fn drop(&mut self) {
        let Self { session, call, outcome } = *self;
        session.0.shared.count(|metrics| metrics.count_call(&call.name, outcome));
        session.0.recorder.record(WorkspaceEventKind::ToolEnded { call: call.id.clone(), outcome });
    }
}
