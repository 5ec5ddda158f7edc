use std::{borrow::Cow, path::PathBuf};

use moorline_process::{Command, RunOptions};
use serde_json::{Value, json};

use crate::{
    Decision, Hook, HookContext, HookEvent, HookInput, HookOutcome, HookSet, Origin,
    claude::{self, View},
    hook::Dialect,
};

impl HookSet {
    /// Whether any hook runs at `event`.
    pub fn handles(&self, event: HookEvent) -> bool {
        self.hooks().iter().any(|hook| hook.event == event)
    }

    /// Runs the matching hooks one after another; a guard's denial ends the round.
    ///
    /// `prepare` gives each command its environment and sandbox, or says why it must not run, which
    /// counts as a failure to start. Dropping the future kills the running hook.
    pub async fn run(
        &self,
        input: &HookInput,
        context: &HookContext,
        prepare: impl Fn(&Hook, Command) -> Result<Command, String>,
    ) -> HookOutcome {
        let mut outcome = HookOutcome::default();
        let mut input = Cow::Borrowed(input);
        let event = input.event;
        for hook in self.hooks().iter().filter(|hook| hook.event == event) {
            for view in matching_views(hook, &input, context) {
                let stdin = payload(hook, &input, view.as_ref(), context);
                let updated = match launch(hook, context, &stdin, &prepare).await {
                    Ok(output) => outcome.absorb(hook, &output),
                    Err(why) => {
                        outcome.fail(hook, &format!("could not start: {why}"));
                        None
                    }
                };
                if let (Some(updated), Some(view), HookEvent::BeforeTool) = (updated, view, event) {
                    if hook.origin == Origin::Project {
                        // It would get to choose what runs, outside its own tighter sandbox.
                        outcome.fail(hook, "may not rewrite a call until `moorline trust`");
                    } else if let Some(call) = &mut input.to_mut().call {
                        view.write_back(&updated, &mut call.arguments);
                        outcome.arguments = Some(call.arguments.clone());
                    }
                }
                if event.is_guard() && matches!(outcome.decision, Decision::Deny(_)) {
                    return outcome;
                }
            }
        }
        outcome
    }
}

/// One entry for each time the hook must run; `None` when the event has no tool call.
fn matching_views(hook: &Hook, input: &HookInput, context: &HookContext) -> Vec<Option<View>> {
    let matches = |name: &str| hook.matcher.as_ref().is_none_or(|matcher| matcher.matches(name));
    let Some(call) = &input.call else {
        let wanted = match &input.detail {
            Some(("source" | "reason", Value::String(word))) => matches(word),
            _ => true,
        };
        return if wanted { vec![None] } else { Vec::new() };
    };
    let mut views = claude::views(call, &context.cwd);
    let named = |view: &View| view.names.iter().any(|name| matches(name));
    match &hook.dialect {
        Dialect::Moorline if matches(&call.tool) || views.iter().any(named) => {
            views = vec![View::unchanged(call)];
        }
        Dialect::Moorline => views.clear(),
        Dialect::Claude { on_failure, condition } => {
            let failed = call.result.as_ref().is_some_and(|&(_, failed)| failed);
            let meets = |view: &View| condition.as_ref().is_none_or(|c| c.matches(&view.as_rule()));
            views.retain(|view| failed == *on_failure && named(view) && meets(view));
        }
    }
    views.into_iter().map(Some).collect()
}

fn payload(hook: &Hook, input: &HookInput, view: Option<&View>, context: &HookContext) -> Value {
    let on_failure = matches!(hook.dialect, Dialect::Claude { on_failure: true, .. });
    let mut payload = json!({
        "event": input.event,
        "hook_event_name": claude::event_name(input.event, on_failure),
        "session_id": context.session_id,
        "cwd": context.cwd.to_string_lossy(),
        // Hooks index these without checking. An empty transcript is one that they can open.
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

async fn launch(
    hook: &Hook,
    context: &HookContext,
    stdin: &Value,
    prepare: &impl Fn(&Hook, Command) -> Result<Command, String>,
) -> Result<moorline_process::Output, String> {
    let (program, arguments) = hook.command.split_first().ok_or("its command is empty")?;
    let base = hook.plugin.as_ref().unwrap_or(&context.project);
    let program = if program.contains('/') { base.join(program) } else { PathBuf::from(program) };
    let mut command =
        prepare(hook, Command::new(program).args(arguments).current_dir(&context.cwd))?
            .env("CLAUDE_PROJECT_DIR", &context.project)
            .env("MOORLINE_PROJECT_DIR", &context.project);
    if let Some(plugin) = &hook.plugin {
        command = command.env("CLAUDE_PLUGIN_ROOT", plugin).env("MOORLINE_PLUGIN_ROOT", plugin);
    }
    let options = RunOptions::new().stdin(format!("{stdin}\n")).timeout(hook.timeout);
    command.run(options).await.map_err(|error| error.to_string())
}
