//! Finds the hooks that match an event, and gathers their answers.

use std::{borrow::Cow, future::ready};

use moorline_policy::Place;
use moorline_process::Command;
use serde_json::{Value, json};
use tracing::{Instrument, debug, info_span, warn};

use crate::{
    Decision, Hook, HookContext, HookEvent, HookInput, HookOutcome, HookSet, Origin,
    claude::{self, CallView},
    copied_paths,
    hook::Dialect,
    private_copy::{self, Run},
};

impl HookSet {
    /// Whether any hook runs at `event`.
    pub fn handles(&self, event: HookEvent) -> bool {
        self.hooks().iter().any(|hook| hook.event == event)
    }

    /// Runs the matching hooks one after another; a guard's denial ends the round.
    ///
    /// `prepare` gives each command its environment and sandbox, or says why it must not run, which
    /// counts as a failure to start. Where the context has a copy, it must refuse a hook unless it can honour
    /// [`Hook::uses_original`] and [`Hook::needs_copy_as_original`]. Dropping the future kills the running hook.
    pub async fn run(
        &self,
        input: &HookInput,
        context: &HookContext,
        prepare: impl Fn(&Hook, Command) -> Result<Command, String>,
    ) -> HookOutcome {
        self.run_with(input, context, |hook, command| ready(prepare(hook, command))).await
    }

    /// As [`run`](Self::run), for a `prepare` that has to wait, such as one that reads files.
    pub async fn run_with<Prepared: Future<Output = Result<Command, String>>>(
        &self,
        input: &HookInput,
        context: &HookContext,
        prepare: impl Fn(&Hook, Command) -> Prepared,
    ) -> HookOutcome {
        let mut outcome = HookOutcome::default();
        let mut input = Cow::Borrowed(input);
        let event = input.event;
        for hook in self.hooks().iter().filter(|hook| hook.event == event) {
            for view in matching_views(hook, &input, context) {
                if !meets_rule(hook, view.as_ref(), context).await {
                    continue;
                }
                let stdin = payload(hook, &input, view.as_ref(), context);
                let span = info_span!("hook", name = hook.name, ?event, origin = ?hook.origin);
                let running = private_copy::run(hook, context, stdin, &prepare);
                let Run { ran, saw_original_paths, notice } =
                    running.instrument(span.clone()).await;
                outcome.notices.extend(notice);
                let _entered = span.enter();
                let earlier_context = outcome.context.len();
                let mut updated = match ran {
                    Ok(output) => {
                        debug!(status = %output.status, output.timed_out, "the hook has ended");
                        outcome.add_answer(hook, &output)
                    }
                    Err(why) => {
                        warn!(why, "the hook could not start");
                        outcome.fail(hook, &format!("could not start: {why}"));
                        None
                    }
                };
                if let Some(copy) = context.copy.as_ref().filter(|_| saw_original_paths) {
                    copied_paths::move_answer_to_copy(
                        &mut outcome,
                        earlier_context,
                        updated.as_mut(),
                        copy,
                    );
                }
                if let (Some(updated), Some(view), HookEvent::BeforeTool) = (updated, view, event) {
                    if hook.origin == Origin::Project {
                        // Otherwise an untrusted hook could choose a command that runs outside its own, tighter sandbox.
                        outcome.fail(hook, "may not rewrite a call until `moorline trust`");
                    } else if let Some(call) = &mut input.to_mut().call {
                        view.write_back(&updated, &mut call.arguments);
                        outcome.arguments = Some(call.arguments.clone());
                    }
                }
                if event.is_guard() && matches!(outcome.decision, Decision::Deny(_)) {
                    debug!("the hook denied it");
                    return outcome;
                }
            }
        }
        outcome
    }
}

/// One entry for each time the hook must run; `None` when the event has no tool call.
fn matching_views(hook: &Hook, input: &HookInput, context: &HookContext) -> Vec<Option<CallView>> {
    let matches = |name: &str| hook.matcher.as_ref().is_none_or(|matcher| matcher.matches(name));
    let Some(call) = &input.call else {
        let wanted = match &input.detail {
            Some(("source" | "reason", Value::String(word))) => matches(word),
            _ => true,
        };
        return if wanted { vec![None] } else { Vec::new() };
    };
    let mut views = claude::views(call, &context.cwd);
    let named = |view: &CallView| view.names.iter().any(|name| matches(name));
    match &hook.dialect {
        Dialect::Moorline if matches(&call.tool) || views.iter().any(named) => {
            views = vec![CallView::unchanged(call)];
        }
        Dialect::Moorline => views.clear(),
        Dialect::Claude { on_failure, condition, .. } => {
            let failed = call.result.as_ref().is_some_and(|&(_, failed)| failed);
            let meets =
                |view: &CallView| condition.as_ref().is_none_or(|c| c.matches(&view.as_rule()));
            views.retain(|view| failed == *on_failure && named(view) && meets(view));
        }
    }
    views.into_iter().map(Some).collect()
}

/// Whether the call is one that the hook's `if` names.
async fn meets_rule(hook: &Hook, view: Option<&CallView>, context: &HookContext) -> bool {
    let (Dialect::Claude { rule: Some(rule), .. }, Some(view)) = (&hook.dialect, view) else {
        return true;
    };
    let mut place = Place::new(hook.project.as_ref().unwrap_or(&context.project));
    (place.shell_folder, place.home) = (context.cwd.clone(), context.home.clone());
    place.copy.clone_from(&context.copy);
    let (rule, call) = (rule.clone(), view.as_call());
    tokio::task::spawn_blocking(move || rule.catches(&call, &place)).await.unwrap_or(true)
}

fn payload(
    hook: &Hook,
    input: &HookInput,
    view: Option<&CallView>,
    context: &HookContext,
) -> Value {
    let on_failure = matches!(hook.dialect, Dialect::Claude { on_failure: true, .. });
    let mut payload = json!({
        "event": input.event,
        "hook_event_name": claude::event_name(input.event, on_failure),
        "session_id": context.session_id,
        "cwd": context.cwd.to_string_lossy(),
        // Hooks read these keys without checking that they exist, and open the transcript.
        "transcript_path": "/dev/null",
        "permission_mode": "default",
    });
    if let Some((key, value)) = &input.detail {
        payload[key] = value.clone();
    }
    if let (Some(call), Some(view)) = (&input.call, view) {
        payload["tool_use_id"] = json!(call.id);
        payload["tool_name"] = json!(view.names[0]);
        payload["tool_input"] = view.input.clone();
        if let Some((output, failed)) = &call.result {
            let response = &mut payload["tool_response"];
            *response = json!({"output": output, "success": !failed});
            if view.names[0] == "Bash" {
                (response["stdout"], response["stderr"]) = (json!(output), json!(""));
            } else if let Some(path) = view.input.get("file_path") {
                response["filePath"] = path.clone();
            }
            if on_failure {
                payload["error"] = json!(output);
            }
        }
    }
    payload
}
